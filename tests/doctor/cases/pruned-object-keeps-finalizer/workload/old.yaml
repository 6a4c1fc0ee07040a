apiVersion: v1
kind: ConfigMap
metadata: {name: old, finalizers: [operator.example.com/cleanup]}
data: {greeting: hello}
