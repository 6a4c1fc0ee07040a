apiVersion: policy/v1beta1
kind: PodDisruptionBudget
metadata: {name: stuck}
spec: {maxUnavailable: 1}
