apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: belfry-root, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: belfry}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
