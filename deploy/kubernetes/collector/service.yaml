apiVersion: v1
kind: Service
metadata:
  name: inferlog-collector
spec:
  selector: {app.kubernetes.io/name: inferlog, app.kubernetes.io/component: collector}
  ports:
    - {name: http, port: 80, targetPort: events}
