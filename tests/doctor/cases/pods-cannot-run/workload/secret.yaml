apiVersion: apps/v1
kind: Deployment
metadata: {name: churn}
spec:
  selector: {matchLabels: {app: churn}}
  template:
    metadata: {labels: {app: churn}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
          envFrom: [{secretRef: {name: milk}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: press}
spec:
  selector: {matchLabels: {app: press}}
  template:
    metadata: {labels: {app: press}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
          envFrom: [{secretRef: {name: milk}}]
