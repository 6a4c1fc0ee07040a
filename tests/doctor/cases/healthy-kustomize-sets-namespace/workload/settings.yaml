apiVersion: v1
kind: ConfigMap
metadata: {name: relay}
data: {greeting: hello}
