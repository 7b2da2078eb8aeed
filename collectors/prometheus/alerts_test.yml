# promtool test rules alerts_test.yml
# The clock starts at 0, so a violation at minute 10 has the value 600.
rule_files: [alerts.yml]
evaluation_interval: 1m
group_eval_order: [hopguard-violations, hopguard-trend]

tests:
  - name: the first violation fires, with names and a link, and clears five minutes later
    interval: 1m
    input_series:
      - series: &looping hopguard_violation_last_time_seconds{job="shop",instance="a",guard="support",sender="billing",receiver="triage",rule="hop_limit",mode="enforce"}
        values: _x10 600x20
    alert_rule_test:
      - {eval_time: 9m, alertname: HopguardHopLimitExceeded, exp_alerts: []}
      - eval_time: 10m
        alertname: HopguardHopLimitExceeded
        exp_alerts: &page
          - exp_labels: {severity: critical, job: shop, guard: support, sender: billing, receiver: triage, rule: hop_limit, mode: enforce}
            exp_annotations: &annotations
              summary: "hop_limit in guard support: billing -> triage"
              description: &description A request ran out of hops, or two agents kept repeating themselves.
              jaeger_url: &link http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22hop_limit%22%2C%22gen_ai.workflow.name%22%3A%22support%22%7D
      - {eval_time: 14m, alertname: HopguardHopLimitExceeded, exp_alerts: *page}
      - {eval_time: 15m, alertname: HopguardHopLimitExceeded, exp_alerts: []}

  - name: a process that dies after one scrape still fires
    interval: 1m
    input_series:
      - {series: *looping, values: _x10 600 stale}
    alert_rule_test:
      - {eval_time: 14m, alertname: HopguardHopLimitExceeded, exp_alerts: *page}
      - {eval_time: 15m, alertname: HopguardHopLimitExceeded, exp_alerts: []}

  - name: the first violation after a restart fires again
    interval: 1m
    input_series:
      - {series: *looping, values: 0x10 stale _x8 1200x5}
    alert_rule_test:
      - {eval_time: 19m, alertname: HopguardHopLimitExceeded, exp_alerts: []}
      - {eval_time: 20m, alertname: HopguardHopLimitExceeded, exp_alerts: *page}

  - name: workers that answer in turn with old violations stay quiet
    interval: 1m
    input_series:
      - {series: *looping, values: _x10 10 20 10 20 10 20}
    alert_rule_test:
      - {eval_time: 15m, alertname: HopguardHopLimitExceeded, exp_alerts: []}

  - name: two workers with the same violation make one alert
    interval: 1m
    input_series:
      - {series: *looping, values: _x10 600x5}
      - series: hopguard_violation_last_time_seconds{job="shop",instance="b",guard="support",sender="billing",receiver="triage",rule="hop_limit",mode="enforce"}
        values: _x10 590x5
    alert_rule_test:
      - {eval_time: 11m, alertname: HopguardHopLimitExceeded, exp_alerts: *page}

  - name: observe mode is a warning
    interval: 1m
    input_series:
      - series: hopguard_violation_last_time_seconds{job="shop",instance="a",guard="support",sender="billing",receiver="triage",rule="hop_limit",mode="observe"}
        values: 0x5
    alert_rule_test:
      - eval_time: 1m
        alertname: HopguardHopLimitExceeded
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, guard: support, sender: billing, receiver: triage, rule: hop_limit, mode: observe}
            exp_annotations:
              description: *description
              jaeger_url: *link
              summary: "hop_limit in guard support: billing -> triage (observed, not stopped)"

  - name: the service comes from its label when scraped, and from the job when pushed
    interval: 1m
    input_series:
      - series: hopguard_violation_last_time_seconds{job="pods",service_name="shop",instance="a",guard="support",sender="billing",receiver="triage",rule="hop_limit",mode="enforce"}
        values: 0x5
      - series: hopguard_violation_last_time_seconds{job="retail/shop",instance="b",guard="support",sender="billing",receiver="triage",rule="hop_limit",mode="enforce"}
        values: 0x5
    alert_rule_test:
      - eval_time: 1m
        alertname: HopguardHopLimitExceeded
        exp_alerts:
          - exp_labels: {severity: critical, job: pods, service_name: shop, guard: support, sender: billing, receiver: triage, rule: hop_limit, mode: enforce}
            exp_annotations: *annotations
          - exp_labels: {severity: critical, job: retail/shop, guard: support, sender: billing, receiver: triage, rule: hop_limit, mode: enforce}
            exp_annotations: *annotations

  - name: each rule raises one alert, and a rule from a later release is not lost
    interval: 1m
    input_series:
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="hop_limit"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="ping_pong"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="request_altered"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="constraint_dropped"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="constraint_altered"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="tool_blocked"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="tool_not_allowed"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="unknown_receiver"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="no_request"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="route_refused"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="new_rule"}', values: 0x9}
    promql_expr_test:
      - expr: count by (alertname, rule) (ALERTS{alertstate="firing",severity="critical"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="HopguardHopLimitExceeded",rule="hop_limit"}', value: 1}
          - {labels: '{alertname="HopguardHopLimitExceeded",rule="ping_pong"}', value: 1}
          - {labels: '{alertname="HopguardTampering",rule="request_altered"}', value: 1}
          - {labels: '{alertname="HopguardTampering",rule="constraint_dropped"}', value: 1}
          - {labels: '{alertname="HopguardTampering",rule="constraint_altered"}', value: 1}
          - {labels: '{alertname="HopguardToolBlocked",rule="tool_blocked"}', value: 1}
          - {labels: '{alertname="HopguardToolBlocked",rule="tool_not_allowed"}', value: 1}
          - {labels: '{alertname="HopguardUnknownReceiver",rule="unknown_receiver"}', value: 1}
          - {labels: '{alertname="HopguardOtherViolation",rule="no_request"}', value: 1}
          - {labels: '{alertname="HopguardOtherViolation",rule="route_refused"}', value: 1}
          - {labels: '{alertname="HopguardOtherViolation",rule="new_rule"}', value: 1}
      - {expr: ALERTS, eval_time: 6m, exp_samples: []}

  - name: requests that creep up to the limit warn, until they go back
    interval: 1m
    input_series:
      - series: &requests hopguard_request_limit_used_count{job="shop",instance="a",guard="support"}
        values: 0+10x180
      - series: &with_room hopguard_request_limit_used_bucket{job="shop",instance="a",guard="support",le="0.75"}
        values: 0+10x60 605+5x59 910+10x59
    alert_rule_test:
      - {eval_time: 60m, alertname: HopguardNearHopLimit, exp_alerts: []}
      - eval_time: 80m
        alertname: HopguardNearHopLimit
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, guard: support}
            exp_annotations:
              summary: 50% of requests in guard support use over three quarters of a hop limit
              description: Requests are creeping up to max_hops or max_total_hops.
              jaeger_url: http://localhost:16686/search?lookback=1h&service=shop&tags=%7B%22gen_ai.workflow.name%22%3A%22support%22%7D
      - {eval_time: 140m, alertname: HopguardNearHopLimit, exp_alerts: []}

  - name: healthy traffic stays quiet, across a restart
    interval: 1m
    input_series:
      - {series: *requests, values: 0+100x30 0+100x30}
      - {series: *with_room, values: 0+95x30 0+95x30}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[1h])", eval_time: 60m, exp_samples: []}

  - name: a handful of long requests is not a trend
    interval: 1m
    input_series:
      - {series: *requests, values: 0+1x60}
      - {series: *with_room, values: 0x60}
    promql_expr_test:
      - {expr: "count_over_time(ALERTS[1h])", eval_time: 60m, exp_samples: []}

  - name: a team that always runs close to its limit is warned once, when it is new
    interval: 1m
    input_series:
      - {series: *requests, values: 0+10x120}
      - {series: *with_room, values: 0x120}
    promql_expr_test:
      - expr: count(ALERTS{alertname="HopguardNearHopLimit",alertstate="firing"})
        eval_time: 15m
        exp_samples: [{labels: "{}", value: 1}]
      - {expr: "count_over_time(ALERTS[80m])", eval_time: 120m, exp_samples: []}
