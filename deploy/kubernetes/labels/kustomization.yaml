apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../worker]
nameSuffix: -labels
labels:
  - pairs: {app.kubernetes.io/component: labels}
    includeSelectors: true
patches:
  - path: scaling.yaml
