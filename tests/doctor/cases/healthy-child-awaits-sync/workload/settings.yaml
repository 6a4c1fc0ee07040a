apiVersion: v1
kind: ConfigMap
metadata: {name: diary}
data: {greeting: hello}
