apiVersion: v1
kind: ConfigMap
metadata: {name: ferry}
data: {greeting: hello}
