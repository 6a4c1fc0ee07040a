apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: scratch, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: scratch}
  syncPolicy:
    automated: {prune: true}
    syncOptions: [CreateNamespace=true]
