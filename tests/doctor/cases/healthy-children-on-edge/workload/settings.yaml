apiVersion: v1
kind: ConfigMap
metadata: {name: till}
data: {greeting: hello}
