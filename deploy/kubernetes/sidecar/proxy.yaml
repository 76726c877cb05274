apiVersion: apps/v1
kind: Deployment
metadata:
  name: any
spec:
  template:
    spec:
      # As an init container that restarts, it starts before the model server and stops after it.
      initContainers:
        - name: inferlog-proxy
          restartPolicy: Always
          image: inferlog
          args:
            - proxy
            - --upstream=$(UPSTREAM)
            - --model=$(MODEL)
            - --host=0.0.0.0
            - --port=9480
            - --http-port=9464
            - --spool=/var/spool/inferlog
          env:
            - name: UPSTREAM
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['inferlog/upstream']"}
            - name: MODEL
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['inferlog/model']"}
            - name: INFERLOG_BROKER
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['inferlog/broker']"}
            - {name: INFERLOG_HTTP_HOST, value: 0.0.0.0}
            - {name: INFERLOG_LOG_FORMAT, value: json}
          envFrom:
            - secretRef: {name: inferlog-door-secrets, optional: true}
          ports:
            - {name: inferlog-proxy, containerPort: 9480}
            - {name: inferlog-http, containerPort: 9464}
          startupProbe:
            httpGet: {path: /healthz, port: inferlog-http}
            periodSeconds: 1
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: inferlog-http}
            timeoutSeconds: 5
          # No CPU limit: throttling would delay every call.
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {memory: 768Mi}
          securityContext:
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: inferlog-spool, mountPath: /var/spool/inferlog}
      # It outlasts a crash of the container. To outlast the pod too, replace it by a persistent volume.
      volumes:
        - name: inferlog-spool
          emptyDir: {sizeLimit: 2Gi}
