apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: bridge, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: flux
  destination: {server: "https://kubernetes.default.svc", namespace: bridge}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
