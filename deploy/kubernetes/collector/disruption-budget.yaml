apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: inferlog-collector
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: collector}
