apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: stuck-cluster, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {name: nowhere, namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
