apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: argocd
resources: [port-forward.yaml, direct.yaml, core.yaml, lend.yaml, lease.yaml]
