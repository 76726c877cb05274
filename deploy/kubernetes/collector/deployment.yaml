apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlog-collector
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: collector}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels: {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: collector}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      # It needs no right to the store, so not the workers' service account.
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: collector
          image: inferlog
          args: [collect, --host, 0.0.0.0, --port, "8080", --http-port, "9464", --spool, /var/spool/inferlog]
          env:
            - {name: INFERLOG_HTTP_HOST, value: 0.0.0.0}
            - {name: INFERLOG_LOG_FORMAT, value: json}
          envFrom:
            - configMapRef: {name: inferlog-environment}
            - secretRef: {name: inferlog-door-secrets, optional: true}
          ports:
            - {name: events, containerPort: 8080}
            - {name: http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          # It goes on listening until the service has stopped sending to it.
          lifecycle:
            preStop:
              sleep: {seconds: 5}
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 768Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: spool, mountPath: /var/spool/inferlog}
      # It outlasts a crash of the container. To outlast the pod too, replace it by a persistent volume.
      volumes:
        - name: spool
          emptyDir: {sizeLimit: 3Gi}
