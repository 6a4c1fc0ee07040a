apiVersion: v1
kind: ConfigMap
metadata: {name: abbey}
data: {greeting: hello}
