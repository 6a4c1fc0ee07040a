# For --core where Argo CD has `application.namespaces`. argocd-server then watches applications across the cluster,
# whichever namespaces are listed. Bind it with a ClusterRoleBinding, beside the Role argotether-core.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: argotether-core-any-namespace
rules:
  - {apiGroups: [""], resources: [events], verbs: [create, list]}
  - apiGroups: [argoproj.io]
    resources: [applications, applicationsets]
    verbs: [get, list, watch, create, update, patch, delete]
