apiVersion: v1
kind: Namespace
metadata: {name: wharf-small}
---
apiVersion: v1
kind: ResourceQuota
metadata: {name: berths, namespace: wharf-small}
spec: {hard: {pods: "0"}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: quota, namespace: wharf-small}
spec:
  selector: {matchLabels: {app: quota}}
  template:
    metadata: {labels: {app: quota}}
    spec:
      containers:
        - name: main
          image: none
          command: [sleep, "1200"]
