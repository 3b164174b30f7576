apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: ftbus-broker
  namespace: ftbus
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: ftbus, app.kubernetes.io/component: broker}
