apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlog-dask-workers
  labels: &labels {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: dask-worker}
spec:
  replicas: 4
  selector: {matchLabels: *labels}
  template:
    metadata:
      labels: *labels
    spec:
      # Tasks read and write the store themselves.
      serviceAccountName: inferlog
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: inferlog
          command: [dask, worker]
          # Kubernetes starts a worker again, so it needs no nanny.
          args:
            - tcp://inferlog-dask:8786
            - --nthreads=1
            - --no-nanny
            - --no-dashboard
            - --dashboard-address=127.0.0.1:0
          envFrom:
            - secretRef: {name: inferlog-secrets, optional: true}
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 3Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        # A join of labels moves here what doesn't fit in memory.
        - name: tmp
          emptyDir: {sizeLimit: 10Gi}
