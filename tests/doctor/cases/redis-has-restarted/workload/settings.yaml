apiVersion: v1
kind: ConfigMap
metadata: {name: pond}
data: {greeting: hello}
