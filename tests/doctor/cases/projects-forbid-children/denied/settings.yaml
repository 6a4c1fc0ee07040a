apiVersion: v1
kind: ConfigMap
metadata: {name: vault-denied}
data: {greeting: hello}
