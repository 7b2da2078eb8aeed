route:
  receiver: ticket
  group_by: [alertname, job, service_name, guard, severity]
  group_wait: 1s
  group_interval: 1m
  repeat_interval: 4h
  routes:
    - receiver: page
      matchers: ['severity="critical"']

# Put your own addresses here, or another integration such as pagerduty_configs or slack_configs.
receivers:
  - name: page
    webhook_configs: [{url: "http://page.invalid/"}]
  - name: ticket
    webhook_configs: [{url: "http://ticket.invalid/"}]
