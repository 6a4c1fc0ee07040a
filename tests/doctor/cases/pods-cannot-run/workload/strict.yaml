apiVersion: v1
kind: Namespace
metadata:
  name: dairy-strict
  labels: {pod-security.kubernetes.io/enforce: restricted}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: strict, namespace: dairy-strict}
spec:
  selector: {matchLabels: {app: strict}}
  template:
    metadata: {labels: {app: strict}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
