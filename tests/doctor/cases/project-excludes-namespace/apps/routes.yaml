apiVersion: argoproj.io/v1alpha1
kind: Application
metadata: {name: routes, namespace: squad-routes}
spec:
  project: routes
  source:
    repoURL: https://git.example.com/team/gitops.git
    path: workload
  destination: {server: "https://kubernetes.default.svc", namespace: squad-routes}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
