apiVersion: v1
kind: ConfigMap
metadata: {name: vault-repo}
data: {greeting: hello}
