apiVersion: v1
kind: ConfigMap
metadata: {name: chores, annotations: {argocd.argoproj.io/hook: PostSync}}
data: {greeting: hello}
