apiVersion: v1
kind: ConfigMap
metadata: {name: harbour-inventory, namespace: default}
data: {greeting: hello}
