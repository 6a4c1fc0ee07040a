apiVersion: apps/v1
kind: Deployment
metadata: {name: key}
spec:
  selector: {matchLabels: {app: key}}
  template:
    metadata: {labels: {app: key}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
          env: [{name: SALT, valueFrom: {secretKeyRef: {name: pantry, key: salt}}}]
---
apiVersion: v1
kind: Secret
metadata: {name: pantry}
stringData: {sugar: placeholder-never-print-this}
