# docs/operations.md says what to do for each.
groups:
  - name: inferlog
    rules:
      - alert: InferlogNoWorker
        expr: absent(inferlog_ready)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No worker is running, or none is scraped.

      - alert: InferlogWorkerDown
        expr: up{job="inferlog"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer."

      - alert: InferlogWorkerUnready
        expr: inferlog_ready == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is not ready; its /readyz says why."

      - alert: InferlogStoreErrors
        expr: sum by (agent) (rate(inferlog_store_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Store calls of the {{ $labels.agent }} agent keep failing."

      # Three times the longer of the two default age limits.
      - alert: InferlogFallingBehind
        expr: max by (topic) (inferlog_oldest_uncommitted_seconds) > 900
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topic }} has uncommitted records that are over 15 minutes old."

      # With nothing buffered, the age of the oldest record shows no stall.
      - alert: InferlogPartitionStalled
        expr: max by (topic, partition) (inferlog_stalled_seconds) > 300
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.topic }}/{{ $labels.partition }} has not been read for 5 minutes."

      # A worker finds expired offsets as it starts, often before its first scrape, which increase() misses.
      - alert: InferlogRecordsExpired
        expr: |
          sum by (topic) (
            increase(inferlog_expired_offsets_total[1h]) > 0
            or (inferlog_expired_offsets_total > 0 unless inferlog_expired_offsets_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "Kafka deleted records of {{ $labels.topic }} before they were read."

      # A worker counts what senders tell it, once Kafka is back. A name's series may begin above 0.
      - alert: InferlogCallsLost
        expr: |
          sum by (agent, name) (
            increase(inferlog_lost_total[1h]) > 0
            or (inferlog_lost_total > 0 unless inferlog_lost_total offset 1h)
          )
        labels: {severity: critical}
        annotations:
          summary: "Senders have dropped messages that were meant for the {{ $labels.agent }} agent."

      - alert: InferlogSenderDropping
        expr: sum by (instance, reason) (increase(inferlog_capture_dropped_total[5m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is dropping calls from the log ({{ $labels.reason }})."

      # A quarter of the default --max-spool.
      - alert: InferlogSpoolAtRisk
        expr: inferlog_capture_queued_bytes > 2^28 or inferlog_capture_spool_failing == 1
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: "The spool of {{ $labels.instance }} is filling up, or can't be written."

      - alert: InferlogManyRejects
        expr: |
          sum by (agent, name) (rate(inferlog_records_rejected_total[5m]))
            / sum by (agent, name) (rate(inferlog_records_read_total[5m])) > 0.01
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Over 1% of one name's records become dead letters in the {{ $labels.agent }} agent."

      - alert: InferlogRepeatedFencing
        expr: sum by (agent) (increase(inferlog_fencings_total[30m])) > 10
        for: 35m
        labels: {severity: warning}
        annotations:
          summary: "Workers of the {{ $labels.agent }} agent keep taking each other's commits."

      - alert: InferlogRepeatedRebalances
        expr: max by (agent) (increase(inferlog_rebalances_total[10m])) > 5
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "The group of the {{ $labels.agent }} agent does not settle."

      - alert: InferlogNoticesFailing
        expr: sum(rate(inferlog_notice_errors_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Notices are not being delivered.
