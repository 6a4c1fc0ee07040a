apiVersion: v1
kind: ConfigMap
metadata: {name: patched}
data: {greeting: hello}
