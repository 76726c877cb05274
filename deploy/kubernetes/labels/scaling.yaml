apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: inferlog
spec:
  scaleTargetRef: {name: inferlog-labels}
  triggers:
    - type: kafka
      metadata:
        bootstrapServersFromEnv: INFERLOG_BROKER
        consumerGroup: inferlog-labels
        offsetResetPolicy: earliest
        # Buffered records count as lag: one worker's records a second, times labels.max_age.
        lagThreshold: "500000"
