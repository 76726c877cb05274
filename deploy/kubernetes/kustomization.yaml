apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - service-account.yaml
  - logs
  - training
  - labels
  - tables
labels:
  - pairs: {app.kubernetes.io/name: inferlog}
    includeSelectors: true
images:
  - name: inferlog
    newTag: 0.3.0
# The generated names hold a hash, so a change of settings rolls the workers.
configMapGenerator:
  - name: inferlog-environment
    literals:
      # With its namespace, because KEDA looks it up from another.
      - INFERLOG_BROKER=kafka.my-namespace.svc:9092
      - INFERLOG_STORE=s3://my-bucket/inferlog
  - name: inferlog-settings
    files: [inferlog.toml]
