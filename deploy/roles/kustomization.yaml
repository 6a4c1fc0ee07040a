apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: argocd
resources: [port-forward.yaml, direct.yaml, core.yaml, core-any-namespace.yaml, lend.yaml, lease.yaml]
