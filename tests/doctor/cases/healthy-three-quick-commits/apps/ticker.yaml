apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: ticker, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    targetRevision: stable
    path: chart
    helm: {parameters: [{name: tick, value: tick-0}]}
  destination: {server: "https://kubernetes.default.svc", namespace: ticker}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
