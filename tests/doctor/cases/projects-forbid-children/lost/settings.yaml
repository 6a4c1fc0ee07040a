apiVersion: v1
kind: ConfigMap
metadata: {name: vault-lost}
data: {greeting: hello}
