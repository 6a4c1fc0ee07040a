apiVersion: v1
kind: ConfigMap
metadata: {name: bakery}
data: {greeting: hello}
