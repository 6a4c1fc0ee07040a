# Name your own Secret here for --token-secret or --password-secret.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argotether-lend
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [argocd-initial-admin-secret], verbs: [get]}
