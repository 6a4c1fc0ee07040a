apiVersion: apps/v1
kind: Deployment
metadata: {name: ferry}
spec:
  replicas: 12
  strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector: {matchLabels: {app: ferry}}
  template:
    metadata: {labels: {app: ferry}}
    spec:
      containers:
        - name: main
          image: none
          command: [sh, -c, "sleep 0; exec redis-server --port 9000 --save ''"]
          readinessProbe: {tcpSocket: {port: 9000}}
