apiVersion: batch/v1
kind: CronJob
metadata:
  name: inferlog-report
  labels: &labels {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: report}
spec:
  # Once yesterday's calls are committed.
  schedule: 30 0 * * *
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # A finding fails the job, and would fail a second try too.
      backoffLimit: 0
      activeDeadlineSeconds: 3600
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
            - name: report
              image: inferlog
              args:
                - report
                - $(INFERLOG_STORE)
                - $(REPORT_MODEL)
                - --config=/etc/inferlog/inferlog.toml
                - --since=28d
                - --fail-on=accuracy,errors,lost,type,nulls,volume
                - --fail-since=1d
                - --json
                - -o
                - $(REPORT_PAGE)
              envFrom:
                - configMapRef: {name: inferlog-environment}
                - secretRef: {name: inferlog-secrets, optional: true}
              resources:
                requests: {cpu: 500m, memory: 1Gi}
                limits: {memory: 3Gi}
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
            # A join of labels moves here what doesn't fit in memory.
            - name: tmp
              emptyDir: {sizeLimit: 10Gi}
