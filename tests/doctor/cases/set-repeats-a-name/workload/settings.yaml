apiVersion: v1
kind: ConfigMap
metadata: {name: orchard}
data: {greeting: hello}
