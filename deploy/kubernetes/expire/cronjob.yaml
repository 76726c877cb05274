apiVersion: batch/v1
kind: CronJob
metadata:
  name: inferlog-expire
  labels: &labels {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: expire}
spec:
  # Days are those of UTC. A query fails if its days go while it runs, so this comes after the report.
  schedule: 0 2 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # Each try finishes what the one before has left.
      backoffLimit: 3
      activeDeadlineSeconds: 21600
      template:
        metadata:
          labels: *labels
        spec:
          restartPolicy: Never
          serviceAccountName: inferlog
          enableServiceLinks: false
          securityContext:
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: expire
              image: inferlog
              args:
                - expire
                - $(INFERLOG_STORE)
                # The overlay must set this. Until it does, the job fails and deletes nothing.
                - --keep-days=$(KEEP_DAYS)
                - --config=/etc/inferlog/inferlog.toml
              envFrom:
                - configMapRef: {name: inferlog-environment}
                - secretRef: {name: inferlog-secrets, optional: true}
              resources:
                requests: {cpu: 250m, memory: 512Mi}
                limits: {memory: 2Gi}
              securityContext:
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: settings, mountPath: /etc/inferlog, readOnly: true}
          volumes:
            - name: settings
              configMap: {name: inferlog-settings}
