apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlog-dask-scheduler
  labels: &labels {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: dask-scheduler}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: *labels}
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: inferlog
          command: [dask, scheduler]
          args: [--host=0.0.0.0, --port=8786, --no-dashboard, "--dashboard-address=127.0.0.1:0"]
          ports:
            - {name: dask, containerPort: 8786}
          readinessProbe:
            tcpSocket: {port: dask}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            # Tasks' results pass through it.
            limits: {memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
---
apiVersion: v1
kind: Service
metadata:
  name: inferlog-dask
spec:
  selector: {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: dask-scheduler}
  ports:
    - {name: dask, port: 8786, targetPort: dask}
