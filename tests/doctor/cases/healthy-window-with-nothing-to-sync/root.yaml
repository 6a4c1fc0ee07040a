apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: abbey-root, namespace: argocd}
spec:
  project: abbey
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: abbey}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
