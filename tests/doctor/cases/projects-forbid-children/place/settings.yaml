apiVersion: v1
kind: ConfigMap
metadata: {name: vault-place}
data: {greeting: hello}
