apiVersion: v1
kind: Secret
metadata: {name: digest}
stringData:
  token: {{ .Values.token }}
