apiVersion: v1
kind: ConfigMap
metadata: {name: move-old}
data: {greeting: hello}
