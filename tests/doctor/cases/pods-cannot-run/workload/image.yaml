apiVersion: apps/v1
kind: Deployment
metadata: {name: image}
spec:
  selector: {matchLabels: {app: image}}
  template:
    metadata: {labels: {app: image}}
    spec:
      containers:
        - name: main
          image: registry.invalid/dairy:1
          command: [sleep, "1200"]
