apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: digest, namespace: argocd}
spec:
  project: default
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: chart
    helm: {valueFiles: [../live.yaml], parameters: [{name: token, value: placeholder-never-print-this}]}
  destination: {server: "https://kubernetes.default.svc", namespace: digest}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
