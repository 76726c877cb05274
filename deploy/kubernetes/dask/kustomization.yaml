# A Dask cluster for `table sync`, `report` and `dataset`, for an overlay that has the base among its resources.
# The base's table sync then runs on it. Give other commands --scheduler=tcp://inferlog-dask:8786.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scheduler.yaml, workers.yaml, network-policy.yaml]
images:
  - name: inferlog
    newTag: 0.3.0
patches:
  - target: {kind: Deployment, name: inferlog-tables}
    patch: |
      - {op: add, path: /spec/template/spec/containers/0/args/-, value: "--scheduler=tcp://inferlog-dask:8786"}
