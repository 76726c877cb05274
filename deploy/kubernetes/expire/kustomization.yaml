# A daily `inferlog expire`, for an overlay that has the base among its resources.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [cronjob.yaml]
images:
  - name: inferlog
    newTag: 0.3.0
