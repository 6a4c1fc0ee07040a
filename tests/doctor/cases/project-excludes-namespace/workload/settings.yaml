apiVersion: v1
kind: ConfigMap
metadata: {name: routes}
data: {greeting: hello}
