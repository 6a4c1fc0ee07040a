apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: spare, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: empty
  destination: {server: "https://kubernetes.default.svc", namespace: spare}
  syncPolicy:
    automated: {prune: true, allowEmpty: true}
    syncOptions: [CreateNamespace=true]
