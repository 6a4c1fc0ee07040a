apiVersion: v1
kind: ConfigMap
metadata: {name: mirror}
data: {greeting: hello}
