apiVersion: apps/v1
kind: Deployment
metadata:
  name: inferlog-tables
spec:
  # Two would be safe, and would only do each other's work again.
  replicas: 1
  strategy: {type: Recreate}
  template:
    spec:
      serviceAccountName: inferlog
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: sync
          image: inferlog
          args: [table, sync, $(INFERLOG_STORE), --follow, --config, /etc/inferlog/inferlog.toml]
          envFrom:
            - configMapRef: {name: inferlog-environment}
            - secretRef: {name: inferlog-secrets, optional: true}
          resources:
            requests: {cpu: 500m, memory: 1Gi}
            limits: {memory: 2Gi}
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
        - name: tmp
          emptyDir: {sizeLimit: 16Mi}
