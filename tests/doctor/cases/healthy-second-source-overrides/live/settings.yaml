apiVersion: v1
kind: ConfigMap
metadata: {name: layers}
data: {greeting: ahoy}
