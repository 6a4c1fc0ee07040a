apiVersion: v1
kind: ConfigMap
metadata: {name: barn}
data: {greeting: hello}
