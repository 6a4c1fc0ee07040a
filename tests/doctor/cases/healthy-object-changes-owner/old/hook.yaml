apiVersion: v1
kind: ConfigMap
metadata: {name: move-hook, annotations: {argocd.argoproj.io/hook: PreSync}}
data: {greeting: hello}
