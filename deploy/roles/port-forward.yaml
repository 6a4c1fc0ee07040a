# `create` alone is enough where raw SPDY gets through to the API server.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: argotether-port-forward
rules:
  - {apiGroups: [""], resources: [services], verbs: [get, list]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch]}
  - {apiGroups: [""], resources: [pods/portforward], verbs: [get, create]}
