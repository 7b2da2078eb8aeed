# Alerts on hopguard's metrics. Replace http://localhost:16686 with your Jaeger's address.
#
# They read the time of the last violation and not the counter, because increase() misses both a
# series that is born at 1 and a restart that takes it from 1 to 1.
#
# A link searches the service in the label service_name, which setup()'s own endpoint adds, or else
# in job, which a collector sets to the service's name after any "namespace/".
#
# The link of a stop lists only stopped requests, so that corrected ones don't bury it. Other links
# name no outcome: the workflow span keeps only one outcome, and a search could find nothing.
groups:
  - name: hopguard-violations
    interval: 5s
    rules:
      # The age of each violation of the last five minutes, whether or not its process still runs.
      - record: hopguard:recent_violation:age_seconds
        expr: |
          time() - max by (job, service_name, guard, sender, receiver, rule, mode, outcome, tool, constraint) (
            max_over_time(hopguard_violation_last_time_seconds[5m])
          ) < 300

      - alert: HopguardHopLimitExceeded
        expr: hopguard:recent_violation:age_seconds{rule=~"hop_limit|ping_pong"}
        # An older hopguard sends no outcome. Its violations are critical, unless only observed.
        labels: &severity
          severity: >-
            {{ if or (eq $labels.outcome "corrected" "fallback" "observed") (eq $labels.mode "observe") -}}
            warning{{ else }}critical{{ end }}
        annotations:
          summary: &summary >-
            {{ $labels.rule }} in guard {{ $labels.guard }}:
            {{ $labels.sender }}{{ if ne $labels.receiver "none" }} -> {{ $labels.receiver }}{{ end }}
            {{- if $labels.tool }} calls {{ $labels.tool }}{{ end }}
            {{- if and $labels.constraint (ne $labels.constraint "none") }}, against constraint {{ $labels.constraint }}{{ end }}
            {{- if eq $labels.mode "observe" }} (observed, not stopped)
            {{- else if eq $labels.outcome "corrected" }} (corrected, not stopped)
            {{- else if eq $labels.outcome "fallback" }} (stopped, with a fallback){{ end }}
          description: A request ran out of hops, or two agents kept repeating themselves.
          jaeger_url: &search >-
            http://localhost:16686/search?lookback=2d&service=
            {{- or $labels.service_name (reReplaceAll "^.*/" "" $labels.job) | urlquery }}&tags=
            {{- printf `{"hopguard.violation":%q,"gen_ai.workflow.name":%q` $labels.rule $labels.guard | urlquery }}
            {{- if eq $labels.outcome "stopped" }}{{ urlquery `,"hopguard.outcome":"stopped"` }}{{ end }}%7D

      - alert: HopguardToolLoop
        expr: hopguard:recent_violation:age_seconds{rule="tool_loop"}
        labels: *severity
        annotations:
          summary: *summary
          description: An agent kept making the very same tool call.
          jaeger_url: *search

      - alert: HopguardBudgetExceeded
        expr: hopguard:recent_violation:age_seconds{rule="budget"}
        labels: *severity
        annotations:
          summary: *summary
          description: A request ran out of tool calls, model calls, tokens or time.
          jaeger_url: *search

      - alert: HopguardTampering
        expr: hopguard:recent_violation:age_seconds{rule=~"request_altered|constraint_dropped|constraint_altered|envelope_rejected"}
        labels: *severity
        annotations:
          summary: *summary
          description: The user's words, a constraint or an envelope did not arrive intact.
          jaeger_url: *search

      - alert: HopguardToolBlocked
        expr: hopguard:recent_violation:age_seconds{rule=~"tool_blocked|tool_not_allowed"}
        labels: *severity
        annotations:
          summary: *summary
          description: An agent called a tool that it may not use.
          jaeger_url: *search

      - alert: HopguardUnknownReceiver
        expr: hopguard:recent_violation:age_seconds{rule="unknown_receiver"}
        labels: *severity
        annotations:
          summary: *summary
          description: An agent handed off to a name that the guard doesn't know.
          jaeger_url: *search

      - alert: HopguardOtherViolation
        expr: |
          hopguard:recent_violation:age_seconds{
            rule!~"hop_limit|ping_pong|request_altered|constraint_dropped|constraint_altered",
            rule!~"tool_blocked|tool_not_allowed|unknown_receiver|envelope_rejected|tool_loop|budget"
          }
        labels: *severity
        annotations:
          summary: *summary
          description: A call broke a rule that has no alert of its own.
          jaeger_url: *search

  - name: hopguard-trend
    interval: 1m
    rules:
      # The share of requests that used over three quarters of a limit, given at least 20 requests.
      - record: hopguard:requests_near_limit:ratio15m
        expr: |
          1 - sum by (job, service_name, guard) (increase(hopguard_request_limit_used_bucket{le="0.75"}[15m]))
            / (sum by (job, service_name, guard) (increase(hopguard_request_limit_used_count[15m])) >= 20)

      # Compared with the past week, so that a team that always runs close to its limit stays quiet.
      - alert: HopguardNearHopLimit
        expr: |
          hopguard:requests_near_limit:ratio15m > 0.1
          unless hopguard:requests_near_limit:ratio15m
            <= 2 * avg_over_time(hopguard:requests_near_limit:ratio15m[7d] offset 30m)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: >-
            {{ humanizePercentage $value }} of requests in guard {{ $labels.guard }}
            use over three quarters of a hop limit
          description: Requests are creeping up to max_hops or max_total_hops.
          jaeger_url: >-
            http://localhost:16686/search?lookback=1h&service=
            {{- or $labels.service_name (reReplaceAll "^.*/" "" $labels.job) | urlquery }}&tags=
            {{- printf `{"gen_ai.workflow.name":%q}` $labels.guard | urlquery }}
