apiVersion: v1
kind: ConfigMap
metadata: {name: beacon}
data: {greeting: hello}
