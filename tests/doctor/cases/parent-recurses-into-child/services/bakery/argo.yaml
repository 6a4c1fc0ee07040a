apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: bakery, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: services/bakery/manifests
  destination: {server: "https://kubernetes.default.svc", namespace: bakery}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
