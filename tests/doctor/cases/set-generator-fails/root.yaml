apiVersion: argoproj.io/v1alpha1
kind: ApplicationSet
metadata: {name: hive-root, namespace: argocd}
spec:
  generators:
    - list:
        elements: []
    - git:
        repoURL: https://git.example.com/team/gitops.git
        revision: gone
        directories: [{path: "cells/*"}]
  template:
    metadata: {name: "hive-{{path.basename}}"}
    spec:
      project: default
      source:
        repoURL: https://git.example.com/team/gitops.git
        path: "{{path}}"
      destination: {server: "https://kubernetes.default.svc", namespace: "hive-{{path.basename}}"}
      syncPolicy:
        automated: {}
        syncOptions: [CreateNamespace=true]
