apiVersion: v1
kind: ConfigMap
metadata: {name: tannery}
data:
  tag: {{ required (printf "image.tag is required, beside %s" .Values.password) .Values.image.tag | quote }}
