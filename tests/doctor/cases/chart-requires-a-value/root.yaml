apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: tannery-root, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: chart
    helm:
      parameters:
        - {name: password, value: placeholder-never-print-this}
  destination: {server: "https://kubernetes.default.svc", namespace: tannery}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
