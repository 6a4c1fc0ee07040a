apiVersion: v1
kind: Service
metadata: {name: spelling}
spec:
  clusterIP: None
  publishNotReadyAdresses: true
