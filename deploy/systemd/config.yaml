# Keep `state`: the unit can write nowhere else. Replace the rest with what `recall-monitor init URL` prints.
state:
  url: sqlite:////var/lib/recall-monitor/recall-monitor.db
sources:
  warehouse:
    url: ${DATABASE_URL}
models:
  my-model:
    source: warehouse
    predictions: {table: predictions, time: scored_at, score: score}
    outcomes: {label: label, time: labelled_at}
