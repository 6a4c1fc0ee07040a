apiVersion: v1
kind: ConfigMap
metadata: {name: hive}
data: {greeting: hello}
