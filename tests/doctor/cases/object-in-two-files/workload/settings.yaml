apiVersion: v1
kind: ConfigMap
metadata: {name: twin}
data: {greeting: hello}
