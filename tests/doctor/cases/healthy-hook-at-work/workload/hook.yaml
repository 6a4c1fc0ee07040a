apiVersion: batch/v1
kind: Job
metadata:
  name: loom-migrate
  annotations: {argocd.argoproj.io/hook: PreSync}
spec:
  template:
    spec:
      restartPolicy: Never
      containers: [{name: migrate, image: none, command: [sh, -c, "until [ -e loom-done ]; do sleep 0.5; done"]}]
