apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: vault-kind, namespace: argocd}
spec:
  project: vault-kind
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: kind
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
