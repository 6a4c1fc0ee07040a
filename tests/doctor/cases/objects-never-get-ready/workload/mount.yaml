apiVersion: apps/v1
kind: Deployment
metadata: {name: mount}
spec:
  selector: {matchLabels: {app: mount}}
  template:
    metadata: {labels: {app: mount}}
    spec:
      volumes: [{name: keys, secret: {secretName: keys}}]
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
