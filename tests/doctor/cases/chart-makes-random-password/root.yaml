apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: dice, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: chart
  destination: {server: "https://kubernetes.default.svc", namespace: dice}
  syncPolicy:
    automated: {prune: true}
    syncOptions: [CreateNamespace=true]
