# Every key is described in docs/config.md. `recall-monitor init URL` writes a config for your own tables.
# A model needs only `source`, `predictions` and `outcomes`. Relative paths start at this file.

sources:
  warehouse:
    url: ${DATABASE_URL}  # such as postgresql://reader@db.example.com/risk
    # password_file: /run/secrets/database
    timezone: UTC  # of timestamps that carry none
    timeout: 10m

state:
  url: sqlite:///recall-monitor.db

server:
  listen: 127.0.0.1:9788
  # external_url: https://monitor.example.com  # for links in alerts

# notify:
#   alertmanager: [{url: "http://localhost:9093"}]
#   webhook: [{url: "http://localhost:8080/hook"}]
#   apprise: [{url: "${SLACK_URL}"}]

models:
  card-fraud:
    source: warehouse
    every: 1m
    predictions:
      table: predictions  # or `query:`
      id: id
      time: scored_at
      score: score
      # decision: flagged  # the logged decision, which wins over `threshold`
    outcomes:
      table: outcomes  # leave out if the labels are in the predictions table
      id: prediction_id
      label: label
      time: labelled_at
      positive: 1
      missing: unknown  # or `negative`, if only positives are ever reported
    threshold: 0.5
    costs: {false_negative: 1000, false_positive: 50}
    capacity: {false_alarms_per_day: 200}
    training:
      prior: 0.01  # the share of positives in training
    windows: [1d, 7d, 28d]
    # slices: [region, model_version]
    labels: {team: risk}  # added to alerts, for routing
    alerts:
      false_pages_per_year: 1
      min_recall: 0.5
