apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: argocd
# core-any-namespace.yaml is left out, so that an administrator of this one namespace can apply the rest.
resources: [port-forward.yaml, direct.yaml, core.yaml, lend.yaml, lease.yaml]
