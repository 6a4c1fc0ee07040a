apiVersion: v1
kind: ServiceAccount
metadata:
  name: argotether
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: argotether-port-forward
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: argotether-port-forward}
subjects: [{kind: ServiceAccount, name: argotether}]
