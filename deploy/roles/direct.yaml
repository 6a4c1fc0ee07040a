apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argotether-direct
rules:
  - {apiGroups: [""], resources: [services], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
