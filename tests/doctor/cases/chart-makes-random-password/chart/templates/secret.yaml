apiVersion: v1
kind: Secret
metadata: {name: dice}
data:
  password: {{ printf "placeholder-never-print-this%s" (randAlphaNum 9) | b64enc }}
