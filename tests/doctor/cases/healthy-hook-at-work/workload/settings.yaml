apiVersion: v1
kind: ConfigMap
metadata: {name: loom}
data: {greeting: hello}
