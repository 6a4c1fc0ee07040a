apiVersion: v1
kind: Pod
metadata: {name: busy}
spec:
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: none
      # Its old lines are 1,024 bytes each, so that the node's reads never end within one.
      command:
        - bash
        - -c
        - |
          for ((line = 0; line < 4000; line++)); do printf '24h ago: %01014d\n' "$line"; done
          for ((line = 1; ; line++)); do echo "$line"; sleep 0.1; done
---
apiVersion: v1
kind: Pod
metadata: {name: quiet}
spec:
  terminationGracePeriodSeconds: 0
  containers:
    - name: main
      image: none
      command:
        - bash
        - -c
        - |
          echo '72h ago: started'
          until [ -e "$LAB_DIR/speak" ]; do sleep 0.1; done
          echo '48h ago: late'
          sleep infinity
