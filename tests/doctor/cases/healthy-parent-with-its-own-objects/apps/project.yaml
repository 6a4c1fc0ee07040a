apiVersion: argoproj.io/v1alpha1
kind: AppProject
metadata:
  name: harbour
  annotations: {argocd.argoproj.io/sync-wave: "-1"}
spec:
  sourceRepos: ["*"]
  destinations: [{server: "https://kubernetes.default.svc", namespace: "*"}]
