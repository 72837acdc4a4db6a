route:
  receiver: on-call
  group_by: [model, alertname]
receivers:
  - name: on-call # Add slack_configs, pagerduty_configs or another integration. Until then, alerts show only in the UI.
