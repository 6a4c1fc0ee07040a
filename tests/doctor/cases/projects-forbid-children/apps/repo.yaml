apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: vault-repo, namespace: argocd}
spec:
  project: vault-repo
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: repo
  destination: {server: "https://kubernetes.default.svc", namespace: default}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
