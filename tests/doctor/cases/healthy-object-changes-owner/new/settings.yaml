apiVersion: v1
kind: ConfigMap
metadata: {name: move-new}
data: {greeting: hello}
