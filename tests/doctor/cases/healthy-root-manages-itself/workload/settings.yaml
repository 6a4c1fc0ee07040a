apiVersion: v1
kind: ConfigMap
metadata: {name: ring}
data: {greeting: hello}
