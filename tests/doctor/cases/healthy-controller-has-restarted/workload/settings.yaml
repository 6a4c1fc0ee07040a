apiVersion: v1
kind: ConfigMap
metadata: {name: moat}
data: {greeting: hello}
