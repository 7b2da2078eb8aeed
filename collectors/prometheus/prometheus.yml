global:
  scrape_interval: 5s

rule_files:
  - alerts.yml

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  - job_name: hopguard
    # Keeps the job and instance that the Collector gives each app. The alerts' links need them.
    honor_labels: true
    static_configs:
      # The Collector. For an app set up with metrics="prometheus", add its own host:9464.
      - targets: ["collector:8889"]
