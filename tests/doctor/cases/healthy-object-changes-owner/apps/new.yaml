apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: move-new, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: new
  destination: {server: "https://kubernetes.default.svc", namespace: move}
  syncPolicy:
    syncOptions: [CreateNamespace=true]
