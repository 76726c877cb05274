apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlog
spec:
  # No replicas: KEDA sets them, and every apply would undo that.
  minReadySeconds: 10
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      serviceAccountName: inferlog
      # A service named inferlog would add INFERLOG_* variables of its own.
      enableServiceLinks: false
      # shutdown_timeout for the last commits, and time to leave the group.
      terminationGracePeriodSeconds: 40
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: inferlog
          args: [worker, --config, /etc/inferlog/inferlog.toml]
          env:
            - name: INFERLOG_AGENT
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['app.kubernetes.io/component']"}
          envFrom:
            - configMapRef: {name: inferlog-environment}
            - secretRef: {name: inferlog-secrets, optional: true}
          ports:
            - {name: http, containerPort: 9464}
          # The port opens once Kafka and the store have answered.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 4
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # No CPU limit: compression and uploads run on threads beside the agent's core.
          resources:
            requests: {cpu: "1", memory: 768Mi}
            limits: {memory: 768Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: settings, mountPath: /etc/inferlog, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: settings
          configMap: {name: inferlog-settings}
        # Halves of calls wait here when memory is short.
        - name: tmp
          emptyDir: {sizeLimit: 3Gi}
