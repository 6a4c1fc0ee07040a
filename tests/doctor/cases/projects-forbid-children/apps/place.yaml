apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: vault-place, namespace: argocd}
spec:
  project: vault-place
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: place
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
