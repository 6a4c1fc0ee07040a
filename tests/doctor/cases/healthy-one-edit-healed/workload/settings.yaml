apiVersion: v1
kind: ConfigMap
metadata: {name: mended}
data: {greeting: hello}
