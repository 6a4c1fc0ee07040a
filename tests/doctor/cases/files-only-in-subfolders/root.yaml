apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: depot, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: services
  destination: {server: "https://kubernetes.default.svc", namespace: depot}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
