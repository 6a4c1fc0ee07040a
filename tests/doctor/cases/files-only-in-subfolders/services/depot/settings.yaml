apiVersion: v1
kind: ConfigMap
metadata: {name: depot}
data: {greeting: hello}
