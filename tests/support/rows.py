"""Aggregate rows in pandas, independently of `monitor.sources`: the oracle for the SQL, and test input without it."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd

from monitor.config import Model
from monitor.counts import NO_BIN, UNLABELLED, Counts, CountsChange, CountTables, Grid, Layout
from monitor.counts.tables import FAULT_REASONS, FAULTS_DTYPE, LABELS_DTYPE, LAG_STEPS, SCORES_DTYPE, SLICES_DTYPE


def make_model(predictions=None, outcomes=None, **settings):
    """Return a model for the columns of `Stream.generate_rows()`. A key whose value is None is omitted."""

    def remove_none_values(keys):
        return {key: value for key, value in keys.items() if value is not None}

    predictions = {"table": "predictions", "id": "id", "time": "scored_at", "score": "score"} | (predictions or {})
    outcomes = {"label": "label", "time": "labelled_at"} | (outcomes or {})
    return Model.model_validate(
        {
            "source": "db",
            "predictions": remove_none_values(predictions),
            "outcomes": remove_none_values(outcomes),
            **settings,
        }
    )


def aggregate_rows(rows, model, at=None, layout=None):
    """Return the counts of `rows` as of the time `at`.

    Times are epoch seconds. Labels and logged decisions are class indexes. A label or label time of NaN means
    no label; a score of NaN means NULL.
    """
    predictions, outcomes = model.predictions, model.outcomes
    cutoff = np.inf if at is None else at.timestamp()
    rows = rows[rows[predictions.time] < cutoff]
    row_count = len(rows)
    time = rows[predictions.time].to_numpy(float)
    hour = (time // 3600).astype(int)
    is_labelled = rows[outcomes.label].notna().to_numpy()
    if outcomes.time:
        is_labelled = is_labelled & (rows[outcomes.time].to_numpy(float) < cutoff)
        lag = np.maximum(0, np.nan_to_num(rows[outcomes.time].to_numpy(float)) // 3600 - hour)
    else:
        lag = np.full(row_count, model.maturity_hours)
    label = np.where(is_labelled, rows[outcomes.label].fillna(0), UNLABELLED).astype(int)
    lag = np.where(is_labelled, lag, 0).astype(int)

    columns = dict(enumerate(predictions.scores.values())) or ({1: predictions.score} if predictions.score else {})
    scores = rows[list(columns.values())].to_numpy(float)
    layout = layout or _infer_layout(rows, model, label, scores)
    max_score = layout.grid.max_score if layout.grid else None
    is_null, is_infinite = np.isnan(scores).any(axis=1), np.isinf(scores).any(axis=1)
    is_out_of_range = ((scores < 0) | (scores > max_score)).any(axis=1) if max_score else np.zeros(row_count, bool)
    names = ["score_null", "score_infinite", "score_out_of_range"]
    reason = np.select([is_null, is_infinite, is_out_of_range], [FAULT_REASONS.index(name) for name in names], -1)
    has_valid_score = reason < 0
    scores = np.where(has_valid_score[:, None], scores, 0.5)

    if predictions.decision:
        decision = rows[predictions.decision].to_numpy(int)
    elif predictions.scores:
        decision = scores.argmax(axis=1)
    else:
        threshold = np.full(row_count, model.get_threshold_at(datetime(1971, 1, 1, tzinfo=UTC)))
        for step in model.threshold_steps:
            threshold[time >= step.start.timestamp()] = step.value
        decision = (scores[:, 0] > threshold) | ((scores[:, 0] == threshold) & (model.ties == "positive"))
    decision = decision.astype(int)
    is_counted = has_valid_score | bool(predictions.decision)

    weight = rows[predictions.weight].to_numpy(float) if predictions.weight else np.ones(row_count)
    ipw = weight / rows[predictions.label_probability].to_numpy(float) if predictions.label_probability else weight
    is_minority = is_labelled & (label != layout.background)
    common_columns = {
        "hour": hour,
        "label": label,
        "decision": decision,
        "row_count": 1,
        "weight": weight,
        "ipw_sum": ipw,
        "ipw_squared_sum": ipw**2,
    }

    def build_table(dtype, mask, **columns):
        table = np.zeros(row_count, dtype)
        for name in dtype.names:
            table[name] = (common_columns | columns)[name]
        return table.compress(mask)

    true_class_bin, scored, loss, brier = NO_BIN, 0, 0, 0
    if columns:
        true_class_score = scores[np.arange(row_count), label] if predictions.scores else scores[:, 0]
        true_class_bin = np.where(is_minority & has_valid_score, layout.grid.assign_bins(true_class_score), NO_BIN)
    if max_score:
        scored = ipw * (is_labelled & has_valid_score)
        loss = brier = scored * (true_class_score / max_score - (1 if predictions.scores else label)) ** 2
        if predictions.scores:
            truth = label[:, None] == np.arange(len(columns))
            brier = scored * ((scores / max_score - truth) ** 2).sum(axis=1) / (2 if len(columns) == 2 else 1)
    rounded_lag = np.where(is_minority | (outcomes.time is None), lag, LAG_STEPS[np.searchsorted(LAG_STEPS, lag)])
    label_columns = {"lag": rounded_lag, "bin": true_class_bin, "scored": scored, "loss": loss, "brier": brier}
    labels = build_table(LABELS_DTYPE, is_counted, **label_columns)

    parts = [CountTables(labels=labels, faults=build_table(FAULTS_DTYPE, ~has_valid_score, reason=reason))]
    for score, of_class in zip(scores.T, columns, strict=True):
        table = build_table(
            SCORES_DTYPE,
            has_valid_score,
            of_class=of_class,
            bin=layout.grid.assign_bins(score),
            flagged=decision != layout.background,
            truth=np.where(is_labelled, label == of_class, UNLABELLED),
            score=weight * score,
            low=score,
            high=score,
        )
        parts.append(CountTables(scores=table))
    for column, (name, values) in enumerate(layout.slices.items()):
        value = pd.Index(values).get_indexer(rows[name].astype(str))
        table = build_table(SLICES_DTYPE, is_counted, column=column, value=value, lag=lag * is_minority)
        parts.append(CountTables(slices=table))
    return Counts(layout).apply_change(CountsChange(CountTables.from_sum(parts)))


def _infer_layout(rows, model, label, scores):
    names = model.class_names
    if model.is_binary:
        background = 0
    elif model.background:
        background = names.index(model.background)
    else:
        background = int(np.bincount(label[label >= 0]).argmax())
    grid = Grid.from_scores(model.score_type, scores[:5000]) if scores.shape[1] else None
    slices = {name: tuple(sorted(rows[name].astype(str).unique())) for name in model.slices}
    return Layout(names, background, grid, slices)
