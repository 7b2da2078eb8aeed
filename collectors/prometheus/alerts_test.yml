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

  - name: observe mode is a warning, from an older hopguard that sends no outcome too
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

  - name: a corrected tool loop warns, and its first stop then pages
    interval: 1m
    input_series:
      - series: hopguard_violation_last_time_seconds{job="shop",guard="support",sender="billing",receiver="none",mode="enforce",rule="tool_loop",outcome="corrected",tool="search",constraint="none"}
        values: _x10 600x20
      - series: hopguard_violation_last_time_seconds{job="shop",guard="support",sender="billing",receiver="none",mode="enforce",rule="tool_loop",outcome="stopped",tool="search",constraint="none"}
        values: _x12 720x18
    alert_rule_test:
      - {eval_time: 9m, alertname: HopguardToolLoop, exp_alerts: []}
      - eval_time: 10m
        alertname: HopguardToolLoop
        exp_alerts:
          - &corrected
            exp_labels: {severity: warning, job: shop, guard: support, sender: billing, receiver: none, mode: enforce, rule: tool_loop, outcome: corrected, tool: search, constraint: none}
            exp_annotations:
              summary: "tool_loop in guard support: billing calls search (corrected, not stopped)"
              description: &loop An agent kept making the very same tool call.
              jaeger_url: http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22tool_loop%22%2C%22gen_ai.workflow.name%22%3A%22support%22%7D
      - eval_time: 12m
        alertname: HopguardToolLoop
        exp_alerts:
          - *corrected
          - exp_labels: {severity: critical, job: shop, guard: support, sender: billing, receiver: none, mode: enforce, rule: tool_loop, outcome: stopped, tool: search, constraint: none}
            exp_annotations:
              summary: "tool_loop in guard support: billing calls search"
              description: *loop
              jaeger_url: http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22tool_loop%22%2C%22gen_ai.workflow.name%22%3A%22support%22%2C%22hopguard.outcome%22%3A%22stopped%22%7D
      - {eval_time: 17m, alertname: HopguardToolLoop, exp_alerts: []}

  - name: a spent budget that ends in a last answer warns
    interval: 1m
    input_series:
      - series: hopguard_violation_last_time_seconds{job="shop",guard="support",sender="billing",receiver="none",mode="enforce",rule="budget",outcome="fallback"}
        values: _x10 600x20
    alert_rule_test:
      - {eval_time: 9m, alertname: HopguardBudgetExceeded, exp_alerts: []}
      - eval_time: 10m
        alertname: HopguardBudgetExceeded
        exp_alerts:
          - exp_labels: {severity: warning, job: shop, guard: support, sender: billing, receiver: none, mode: enforce, rule: budget, outcome: fallback}
            exp_annotations:
              summary: "budget in guard support: billing (stopped, with a fallback)"
              description: A request ran out of tool calls, model calls, tokens or time.
              jaeger_url: http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22budget%22%2C%22gen_ai.workflow.name%22%3A%22support%22%7D
      - {eval_time: 15m, alertname: HopguardBudgetExceeded, exp_alerts: []}

  - name: each blocked tool has its own alert, which names it and any constraint
    interval: 1m
    input_series:
      - series: hopguard_violation_last_time_seconds{job="shop",guard="support",sender="billing",receiver="none",mode="enforce",rule="tool_blocked",outcome="blocked",tool="erase",constraint="C1"}
        values: 0x5
      - series: hopguard_violation_last_time_seconds{job="shop",guard="support",sender="billing",receiver="none",mode="enforce",rule="tool_not_allowed",outcome="blocked",tool="refund",constraint="none"}
        values: 0x5
    alert_rule_test:
      - eval_time: 1m
        alertname: HopguardToolBlocked
        exp_alerts:
          - exp_labels: {severity: critical, job: shop, guard: support, sender: billing, receiver: none, mode: enforce, rule: tool_blocked, outcome: blocked, tool: erase, constraint: C1}
            exp_annotations:
              summary: "tool_blocked in guard support: billing calls erase, against constraint C1"
              description: &blocked An agent called a tool that it may not use.
              jaeger_url: http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22tool_blocked%22%2C%22gen_ai.workflow.name%22%3A%22support%22%7D
          - exp_labels: {severity: critical, job: shop, guard: support, sender: billing, receiver: none, mode: enforce, rule: tool_not_allowed, outcome: blocked, tool: refund, constraint: none}
            exp_annotations:
              summary: "tool_not_allowed in guard support: billing calls refund"
              description: *blocked
              jaeger_url: http://localhost:16686/search?lookback=2d&service=shop&tags=%7B%22hopguard.violation%22%3A%22tool_not_allowed%22%2C%22gen_ai.workflow.name%22%3A%22support%22%7D

  - name: only three outcomes are warnings, and a missing or a later one is critical
    interval: 1m
    input_series:
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="hop_limit",mode="enforce",outcome="corrected"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="ping_pong",mode="enforce",outcome="fallback"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="unknown_receiver",mode="enforce",outcome="corrected"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="route_refused",mode="enforce",outcome="corrected"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="request_altered",mode="observe",outcome="observed"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="tool_blocked",mode="observe",outcome="observed"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="tool_blocked",mode="enforce",outcome="blocked"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="budget",mode="enforce",outcome="stopped"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="budget",mode="enforce",outcome="new_outcome"}', values: 0x9}
      - {series: 'hopguard_violation_last_time_seconds{job="shop",rule="tool_loop",mode="enforce"}', values: 0x9}
    promql_expr_test:
      - expr: count by (alertname, outcome, severity) (ALERTS{alertstate="firing"})
        eval_time: 1m
        exp_samples:
          - {labels: '{alertname="HopguardHopLimitExceeded",outcome="corrected",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardHopLimitExceeded",outcome="fallback",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardUnknownReceiver",outcome="corrected",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardOtherViolation",outcome="corrected",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardTampering",outcome="observed",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardToolBlocked",outcome="observed",severity="warning"}', value: 1}
          - {labels: '{alertname="HopguardToolBlocked",outcome="blocked",severity="critical"}', value: 1}
          - {labels: '{alertname="HopguardBudgetExceeded",outcome="stopped",severity="critical"}', value: 1}
          - {labels: '{alertname="HopguardBudgetExceeded",outcome="new_outcome",severity="critical"}', value: 1}
          - {labels: '{alertname="HopguardToolLoop",severity="critical"}', value: 1}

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
