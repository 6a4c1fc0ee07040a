apiVersion: argoproj.io/v1alpha1
kind: AppProject
metadata: {name: chapel, namespace: argocd}
spec:
  sourceRepos: ["*"]
  destinations: [{server: "*", namespace: "*"}]
  clusterResourceWhitelist: [{group: "*", kind: "*"}]
  syncWindows:
    - {kind: deny, schedule: "0 HOUR * * *", duration: 3h, timeZone: Asia/Tokyo, applications: ["*"], manualSync: true}
