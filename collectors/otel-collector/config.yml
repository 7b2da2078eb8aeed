# For the contrib distribution of the OpenTelemetry Collector, at the version in compose.yml.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: 0.0.0.0:4317
      http:
        endpoint: 0.0.0.0:4318

processors:
  memory_limiter:
    check_interval: 1s
    limit_mib: 1536
    spike_limit_mib: 256

  tail_sampling:
    # Agents run for minutes, and a violation comes last. So an undecided trace is held for long, and
    # is sent on the moment a policy matches: it is in Jaeger by the time the alert's link is opened.
    sampling_strategy: span-ingest
    decision_wait: 15m
    # Must exceed the traces that start within decision_wait, or the oldest are lost undecided.
    num_traces: 50000
    decision_cache:
      sampled_cache_size: 500000
    policies:
      - name: violations
        type: string_attribute
        string_attribute:
          key: hopguard.violation
          values: [".+"]
          enabled_regex_matching: true
      - name: ping-pong
        type: boolean_attribute
        boolean_attribute:
          key: hopguard.ping_pong
          value: true
      - name: errors
        type: status_code
        status_code:
          status_codes: [ERROR]
      # A share of everything else.
      - name: healthy
        type: probabilistic
        probabilistic:
          sampling_percentage: ${env:HEALTHY_TRACES_PERCENT:-10}

  batch: {}

exporters:
  otlp_grpc:
    endpoint: jaeger:4317
    tls:
      insecure: true
  prometheus:
    endpoint: 0.0.0.0:8889

service:
  pipelines:
    traces:
      receivers: [otlp]
      processors: [memory_limiter, tail_sampling, batch]
      exporters: [otlp_grpc]
    # No memory_limiter here: a flood of traces must not hold back the metrics that page someone.
    metrics:
      receivers: [otlp]
      exporters: [prometheus]
