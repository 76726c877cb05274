apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [deployment.yaml]
labels:
  - pairs: {app.kubernetes.io/component: tables}
    includeSelectors: true
