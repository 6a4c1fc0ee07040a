apiVersion: apps/v1
kind: Deployment
metadata: {name: attic}
spec:
  selector: {matchLabels: {app: attic}}
  template:
    metadata: {labels: {app: attic}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
