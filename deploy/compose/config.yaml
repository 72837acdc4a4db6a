server:
  external_url: http://localhost:9788
notify:
  alertmanager: [{url: "http://alertmanager:9093"}]
sources:
  demo:
    url: ${DEMO_DATABASE_URL}
models:
  card-fraud:
    source: demo
    every: 5s
    predictions: {table: demo_predictions, id: id, time: scored_at, score: score}
    outcomes: {table: demo_outcomes, id: prediction_id, label: is_fraud, time: labelled_at}
    threshold: 0.2
    costs: {false_negative: 200, false_positive: 50}
    capacity: {false_alarms_per_day: 30}
    training: {prior: 0.02}
    slices: [region]
    labels: {team: risk}
