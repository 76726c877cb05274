# Whoever reaches Dask can run code with the workers' rights to the store, so only inferlog's own jobs may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: inferlog-dask
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/name: inferlog}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [dask-scheduler, dask-worker]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/name: inferlog}
            matchExpressions:
              - key: app.kubernetes.io/component
                operator: In
                values: [dask-scheduler, dask-worker, tables, report, dataset]
