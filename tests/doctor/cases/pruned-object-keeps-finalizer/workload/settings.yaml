apiVersion: v1
kind: ConfigMap
metadata: {name: cellar}
data: {greeting: hello}
