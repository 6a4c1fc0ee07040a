apiVersion: v1
kind: ConfigMap
metadata: {name: grove}
data: {greeting: hello}
