apiVersion: argoproj.io/v1alpha1
kind: AppProject
metadata: {name: abbey, namespace: argocd}
spec:
  sourceRepos: ["*"]
  destinations: [{server: "*", namespace: "*"}]
  clusterResourceWhitelist: [{group: "*", kind: "*"}]
