apiVersion: argoproj.io/v1alpha1
kind: AppProject
metadata: {name: barn, namespace: argocd}
spec:
  sourceRepos: ["*"]
  destinations: [{server: "*", namespace: "*"}]
  clusterResourceWhitelist: [{group: "*", kind: "*"}]
