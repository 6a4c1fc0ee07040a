apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: layers, namespace: argocd}
spec:
  project: default
  sources:
    - {repoURL: "https://git.example.com/team/gitops.git", path: base}
    - {repoURL: "https://git.example.com/team/gitops.git", path: live}
  destination: {server: "https://kubernetes.default.svc", namespace: layers}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
