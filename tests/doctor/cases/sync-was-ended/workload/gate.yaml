apiVersion: v1
kind: Service
metadata: {name: gate}
spec: {type: LoadBalancer, ports: [{port: 80}]}
