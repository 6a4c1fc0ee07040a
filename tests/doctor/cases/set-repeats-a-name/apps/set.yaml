apiVersion: argoproj.io/v1alpha1
kind: ApplicationSet
metadata: {name: orchard, namespace: argocd}
spec:
  generators:
    - list:
        elements: [{fruit: pear, row: one}, {fruit: pear, row: two}]
  template:
    metadata: {name: "orchard-{{fruit}}"}
    spec:
      project: default
      source:
        repoURL: https://git.example.com/team/gitops.git
        path: workload
      destination: {server: "https://kubernetes.default.svc", namespace: "orchard-{{fruit}}"}
      syncPolicy:
        automated: {}
        syncOptions: [CreateNamespace=true]
