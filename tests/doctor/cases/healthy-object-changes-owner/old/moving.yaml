apiVersion: v1
kind: ConfigMap
metadata: {name: moving}
data: {greeting: hello}
