# Nothing here asks for a password, so every port is published on loopback only.
name: hopguard

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.161.0
    command: [--config=/etc/hopguard/config.yml]
    environment:
      # Keeps every trace, so that a first run shows up. Lower it under real traffic.
      HEALTHY_TRACES_PERCENT: ${HEALTHY_TRACES_PERCENT:-100}
    volumes: ["./otel-collector:/etc/hopguard:ro"]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.20.0
    command: [--config=/etc/hopguard/config.yml]
    volumes: ["./jaeger:/etc/hopguard:ro"]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.13.4
    command:
      - --config.file=/etc/hopguard/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.external-url=http://localhost:9090
    volumes: ["./prometheus:/etc/hopguard:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  alertmanager:
    image: prom/alertmanager:v0.34.1
    command:
      - --config.file=/etc/hopguard/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.external-url=http://localhost:9093
      - --cluster.listen-address=
    volumes: ["./alertmanager:/etc/hopguard:ro", "alertmanager:/alertmanager"]
    ports: ["127.0.0.1:9093:9093"]

  grafana:
    image: grafana/grafana:13.2.4
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/hopguard/hopguard.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/hopguard:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  prometheus:
  alertmanager:
