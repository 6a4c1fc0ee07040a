apiVersion: argoproj.io/v1alpha1
kind: AppProject
metadata:
  name: vault-repo
  annotations: {argocd.argoproj.io/sync-wave: "-1"}
spec:
  sourceRepos: ["https://git.example.com/*"]
  destinations: [{server: "https://kubernetes.default.svc", namespace: "*"}]
