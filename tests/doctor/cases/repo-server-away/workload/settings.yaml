apiVersion: v1
kind: ConfigMap
metadata: {name: pier}
data: {greeting: hello}
