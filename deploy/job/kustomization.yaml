apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: argocd
resources: [../roles, access.yaml, job.yaml]
images:
  # Build it from the Dockerfile, and put your registry here.
  - {name: argotether, newName: registry.example.com/argotether, newTag: 0.1.0}
