apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: argocd
resources: [../roles, access.yaml, job.yaml]
images:
  # Put the name of a release's image here, or of one that you built from the Dockerfile.
  - {name: argotether, newName: registry.example.com/argotether, newTag: 0.1.0}
