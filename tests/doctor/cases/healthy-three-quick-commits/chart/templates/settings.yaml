apiVersion: v1
kind: ConfigMap
metadata: {name: ticker}
data:
  tick: {{ .Values.tick }}
