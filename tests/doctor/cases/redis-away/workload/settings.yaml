apiVersion: v1
kind: ConfigMap
metadata: {name: well}
data: {greeting: hello}
