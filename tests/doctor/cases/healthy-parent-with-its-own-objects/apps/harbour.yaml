apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: harbour, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {name: edge, namespace: harbour}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
