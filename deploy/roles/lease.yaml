apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argotether-lease
rules:
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, create, update, delete]}
