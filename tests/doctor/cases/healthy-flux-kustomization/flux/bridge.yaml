apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata: {name: bridge}
spec: {path: ./bridge}
