apiVersion: v1
kind: ConfigMap
metadata: {name: chapel}
data: {greeting: hello}
