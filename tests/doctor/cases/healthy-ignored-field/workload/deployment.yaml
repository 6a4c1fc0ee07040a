apiVersion: apps/v1
kind: Deployment
metadata: {name: swarm}
spec:
  replicas: 0
  selector: {matchLabels: {app: swarm}}
  template:
    metadata: {labels: {app: swarm}}
    spec: {containers: [{name: main, image: idle, command: [sleep, "3600"]}]}
