apiVersion: v1
kind: ConfigMap
metadata: {name: sluice}
data: {greeting: hello}
