apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: vault-lost, namespace: argocd}
spec:
  project: vault-lost
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: lost
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
