apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: chores, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: hooks
  destination: {server: "https://kubernetes.default.svc", namespace: chores}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
