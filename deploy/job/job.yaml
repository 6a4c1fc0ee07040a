# Syncs one application, with argotether as a native sidecar (Kubernetes 1.29 and later).
# The Secret argocd-ci holds an Argo CD token, which only the sidecar sees.
apiVersion: batch/v1
kind: Job
metadata:
  name: sync-shop
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: argotether
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532 # lets the other container's user read the local token
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: argotether
          image: argotether
          restartPolicy: Always
          args:
            - run
            - --in-cluster
            - --admin=0.0.0.0:8079
            - --token-file=/argocd-ci/token
            - --local-token-file=/shared/token
          ports: [{name: admin, containerPort: 8079}]
          startupProbe: {httpGet: {path: /readyz, port: admin}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /healthz, port: admin}}
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 256Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: argocd-ci, mountPath: /argocd-ci, readOnly: true}
            - {name: shared, mountPath: /shared}
            - {name: scratch, mountPath: /tmp}
      containers:
        - name: sync
          image: quay.io/argoproj/argocd:v3.4.3
          command: [sh, -ec, 'ARGOCD_AUTH_TOKEN=$(cat /shared/token) exec argocd app sync shop']
          env:
            - {name: ARGOCD_SERVER, value: "localhost:8080"}
            - {name: ARGOCD_OPTS, value: --insecure}
          securityContext: *confined
          volumeMounts: [{name: shared, mountPath: /shared, readOnly: true}]
      volumes:
        - {name: argocd-ci, secret: {secretName: argocd-ci}}
        - {name: shared, emptyDir: {medium: Memory}}
        - {name: scratch, emptyDir: {}}
