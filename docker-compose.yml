# The whole pipeline on one machine, with dummy keys. docs/deployment.md describes it.
name: inferlog

x-keys: &keys
  AWS_ACCESS_KEY_ID: inferlog
  AWS_SECRET_ACCESS_KEY: inferlog-dummy

x-settings: &settings
  <<: *keys
  AWS_EC2_METADATA_DISABLED: "true"
  INFERLOG_BROKER: kafka:29092
  INFERLOG_STORE: s3://inferlog/data
  INFERLOG_STORAGE__ENDPOINT_URL: http://seaweedfs:8333
  INFERLOG_STORAGE__REGION: us-east-1

x-inferlog: &inferlog
  build:
    context: .
    dockerfile: deploy/Dockerfile
  environment: *settings
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]

x-traffic: &traffic
  <<: *inferlog
  profiles: [traffic]
  init: true
  entrypoint: [sh, -c]
  volumes: ["./deploy/compose:/deploy/compose:ro"]
  depends_on:
    prepare: {condition: service_completed_successfully}
  restart: unless-stopped

x-capture: &capture
  <<: *inferlog
  profiles: [capture]
  volumes: ["spool:/var/spool/inferlog"]
  # A capture source needs Kafka, and no key to the store.
  environment:
    INFERLOG_BROKER: kafka:29092
    INFERLOG_HTTP_HOST: 0.0.0.0
    INFERLOG_HTTP_PORT: "9464"
    INFERLOG_LOG_FORMAT: json
  stop_grace_period: 30s
  healthcheck: &ready
    test:
      - CMD
      - python
      - -c
      - import urllib.request; urllib.request.urlopen("http://127.0.0.1:9464/readyz")
    interval: 10s
    timeout: 5s
    start_period: 60s
  depends_on:
    prepare: {condition: service_completed_successfully}
  restart: unless-stopped

services:
  kafka:
    image: apache/kafka:4.1.1
    environment:
      KAFKA_NODE_ID: "1"
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: INSIDE://:29092,OUTSIDE://:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: INSIDE://kafka:29092,OUTSIDE://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: INSIDE:PLAINTEXT,OUTSIDE:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: INSIDE
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: "1"
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: "1"
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: [CMD, /opt/kafka/bin/kafka-topics.sh, --bootstrap-server, "kafka:29092", --list]
      interval: 20s
      timeout: 20s
      start_period: 60s
    restart: unless-stopped

  # Before 4.18, two writers could both win a conditional write.
  seaweedfs:
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -s3
      - -ip=127.0.0.1
      - -s3.ip.bind=0.0.0.0
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
    environment: *keys
    ports: ["127.0.0.1:8333:8333"]
    volumes: ["seaweedfs:/data"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]
      interval: 5s
      start_period: 60s
    restart: unless-stopped

  prepare:
    <<: *inferlog
    entrypoint: [python, /deploy/compose/prepare.py]
    volumes: ["./deploy/compose:/deploy/compose:ro"]
    depends_on:
      kafka: {condition: service_healthy}
      seaweedfs: {condition: service_healthy}

  # No published port and no container name, so that --scale worker=N works.
  worker:
    <<: *inferlog
    command: [worker, --log-format, json]
    environment:
      <<: *settings
      INFERLOG_HTTP_HOST: 0.0.0.0
      INFERLOG_HTTP_PORT: "9464"
      INFERLOG_MEMORY: 256MiB
      # Short, so that there are files to look at soon.
      INFERLOG_LOGS__MAX_AGE: "10"
      INFERLOG_TRAINING__MAX_AGE: "10"
      INFERLOG_MODELS: '{"ranker": {"sample_pct": 10}}'
    mem_limit: 768m
    stop_grace_period: 40s
    healthcheck: *ready
    depends_on:
      prepare: {condition: service_completed_successfully}
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:9090/-/ready"]
      interval: 10s
      start_period: 30s
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/inferlog.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasource.yml:/etc/grafana/provisioning/datasources/inferlog.yml:ro
      - ./deploy/grafana/provider.yml:/etc/grafana/provisioning/dashboards/inferlog.yml:ro
      - ./deploy/grafana/dashboard.json:/etc/grafana/dashboards/inferlog.json:ro
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]
      interval: 10s
      start_period: 60s
    depends_on:
      prometheus: {condition: service_healthy}
    restart: unless-stopped

  events:
    <<: *traffic
    command: ["python /deploy/compose/traffic.py events 500 | inferlog send events -"]

  examples:
    <<: *traffic
    command: ["python /deploy/compose/traffic.py examples 100 | inferlog send examples -"]

  proxy:
    <<: *capture
    command:
      [proxy, --upstream, "http://127.0.0.1:8500", --host, 0.0.0.0, --port, "8000", --spool, /var/spool/inferlog]
    ports: ["127.0.0.1:8000:8000"]

  # Put your own server here. It shares the proxy's network, as in a pod, so no call can go round.
  model:
    <<: *inferlog
    profiles: [capture]
    entrypoint: [python, /deploy/compose/model.py, "8500"]
    environment: {}
    volumes: ["./deploy/compose:/deploy/compose:ro"]
    network_mode: service:proxy
    restart: unless-stopped

  collector:
    <<: *capture
    command: [collect, --host, 0.0.0.0, --port, "8001", --spool, /var/spool/inferlog]
    ports: ["127.0.0.1:8001:8001"]

volumes:
  kafka:
  seaweedfs:
  prometheus:
  spool:
