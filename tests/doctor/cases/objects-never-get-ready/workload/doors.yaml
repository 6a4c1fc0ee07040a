apiVersion: v1
kind: Service
metadata: {name: gate}
spec: {type: LoadBalancer, ports: [{port: 80}]}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {name: gate}
spec: {defaultBackend: {service: {name: gate, port: {number: 80}}}}
