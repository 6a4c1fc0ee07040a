apiVersion: apps/v1
kind: Deployment
metadata: {name: crash}
spec:
  selector: {matchLabels: {app: crash}}
  template:
    metadata: {labels: {app: crash}}
    spec:
      containers:
        - name: main
          image: none
          command: [sh, -c, "echo placeholder-never-print-this; exit 3"]
          readinessProbe: {tcpSocket: {port: 9000}}
