apiVersion: v1
kind: ConfigMap
metadata: {name: harbour}
data: {greeting: hello}
