apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: move-old, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: old
  destination: {server: "https://kubernetes.default.svc", namespace: move}
  syncPolicy:
    automated: {selfHeal: true}
    syncOptions: [CreateNamespace=true]
