apiVersion: batch/v1
kind: CronJob
metadata: {name: chime}
spec:
  schedule: "0 * * * *"
  suspend: true
  jobTemplate:
    spec:
      template:
        spec: {restartPolicy: Never, containers: [{name: main, image: none, command: ["true"]}]}
