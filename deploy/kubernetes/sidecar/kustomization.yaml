# Adds `inferlog proxy` to each of your own Deployments that has this label.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - path: proxy.yaml
    target: {kind: Deployment, labelSelector: inferlog/proxy=true}
images:
  - name: inferlog
    newTag: 0.3.0
