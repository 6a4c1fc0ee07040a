apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: till-edge, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {name: edge, namespace: till}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
