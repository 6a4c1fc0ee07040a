apiVersion: apps/v1
kind: Deployment
metadata: {name: room}
spec:
  selector: {matchLabels: {app: room}}
  template:
    metadata: {labels: {app: room}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
          resources: {requests: {cpu: "500"}}
