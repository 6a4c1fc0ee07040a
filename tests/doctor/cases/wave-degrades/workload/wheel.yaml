apiVersion: apps/v1
kind: Deployment
metadata: {name: wheel, annotations: {argocd.argoproj.io/sync-wave: "2"}}
spec:
  progressDeadlineSeconds: 3
  selector: {matchLabels: {app: wheel}}
  template:
    metadata: {labels: {app: wheel}}
    spec:
      containers:
        - name: main
          image: none
          command: [sh, -c, "sleep 1200"]
          readinessProbe: {tcpSocket: {port: 9000}}
