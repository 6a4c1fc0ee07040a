apiVersion: v1
kind: ConfigMap
metadata: {name: stuck}
data: {greeting: hello}
