apiVersion: v1
kind: Secret
metadata: {name: stuck}
data: {token: placeholder-never-print-this}
