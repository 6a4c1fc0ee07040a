apiVersion: apps/v1
kind: Deployment
metadata: {name: tent}
spec:
  selector: {matchLabels: {app: tent}}
  template:
    metadata: {labels: {app: tent}}
    spec:
      terminationGracePeriodSeconds: 300
      containers:
        - name: main
          image: none
          command: [sh, -c, "trap '' TERM; until [ -e tent-done ]; do sleep 0.5; done"]
