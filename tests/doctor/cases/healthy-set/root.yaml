apiVersion: argoproj.io/v1alpha1
kind: ApplicationSet
metadata: {name: grove-root, namespace: argocd}
spec:
  generators:
    - list:
        elements: [{site: oak}, {site: elm}]
  template:
    metadata: {name: "grove-{{site}}"}
    spec:
      project: default
      source:
        repoURL: https://git.example.com/team/gitops.git
        path: workload
      destination: {server: "https://kubernetes.default.svc", namespace: "grove-{{site}}"}
      syncPolicy:
        automated: {}
        syncOptions: [CreateNamespace=true]
