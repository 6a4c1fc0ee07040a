apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: vault-root, namespace: argocd, finalizers: [audit.example.com/keep]}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: vault}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
