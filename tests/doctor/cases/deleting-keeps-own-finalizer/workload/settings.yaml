apiVersion: v1
kind: ConfigMap
metadata: {name: vault}
data: {greeting: hello}
