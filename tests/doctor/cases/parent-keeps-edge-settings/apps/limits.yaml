apiVersion: v1
kind: ConfigMap
metadata: {name: beacon-limits}
data: {greeting: hello}
