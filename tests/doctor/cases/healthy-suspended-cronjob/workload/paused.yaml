apiVersion: apps/v1
kind: Deployment
metadata: {name: rope}
spec:
  paused: true
  selector: {matchLabels: {app: rope}}
  template:
    metadata: {labels: {app: rope}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
