apiVersion: v1
kind: ConfigMap
metadata: {name: lock}
data: {greeting: hello}
