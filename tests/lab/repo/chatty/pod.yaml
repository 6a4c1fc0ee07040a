apiVersion: v1
kind: Pod
metadata: {name: chatty}
spec:
  terminationGracePeriodSeconds: 0
  containers:
    - name: counter
      image: none
      command: [bash, -c, 'for ((line = 1; ; line++)); do echo "$line"; sleep 0.1; done']
