apiVersion: v1
kind: ConfigMap
metadata: {name: atlas}
data: {greeting: hello}
