apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: chapel-east, namespace: argocd}
spec:
  project: chapel
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: chapel-east}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
