"""Snapshots of simulated models in each state that a view must render, computed by the production code."""

from dataclasses import replace
from datetime import timedelta
from functools import cache

import numpy as np

from monitor.alerts import lifecycle
from monitor.alerts.state import AlertState
from monitor.demo.stream import Incident, Stream
from monitor.evaluation.evaluate import evaluate_model
from monitor.results import Snapshot
from monitor.time_utils import floor_to_hour
from tests.support.rows import aggregate_rows, make_model

NOW = Stream.start + timedelta(days=50)
COST_SETTINGS = {"costs": {"false_negative": 1000, "false_positive": 50}, "capacity": {"false_alarms_per_day": 20}}
SCRIPT_ELEMENT = "<script>document.title='run'</script>"
SPECIAL_STRINGS = (SCRIPT_ELEMENT, '"><b id="made">', "[bold red]x[/] :smile:", "\x1b[2J\x9b1m\nnext", "東京" * 40)


def evaluate_snapshot(name, rows, model, at=NOW):
    counts = aggregate_rows(rows, model, at)
    state = lifecycle.evaluate_closed_hours(AlertState(), counts, model, floor_to_hour(at))
    state = lifecycle.evaluate_open_hour(state, counts, model, at)
    return Snapshot(name, evaluate_model(counts, model, at, state.reference), state.episodes, last_success_time=at)


def generate_rows(*incidents, **settings):
    return Stream(**{"days": 50, "prior": 0.02, "incidents": incidents, **settings}).generate_rows()


@cache
def make_healthy_snapshot():
    return evaluate_snapshot("card-fraud", generate_rows(), make_model())


@cache
def make_learning_snapshot():
    return evaluate_snapshot("new-model", generate_rows(start=NOW - timedelta(days=5)), make_model())


@cache
def make_collapsed_snapshot():
    rows = generate_rows(Incident(42, shift=-6), flagged_lag_hours=2, unflagged_lag_hours=24)
    return evaluate_snapshot("card-fraud", rows, make_model(slices=["region"], **COST_SETTINGS))


@cache
def make_recovered_snapshot():
    rows = generate_rows(Incident(30, 35, separation=2), Incident(45, shift=-7))
    return evaluate_snapshot("loan-default", rows, make_model(**COST_SETTINGS))


@cache
def make_slice_collapse_snapshot():
    """One region collapses, and every region has a name that could be parsed as markup."""
    rows = generate_rows(Incident(38, separation=1.5, region="north"))
    rows["region"] = rows["region"].cat.rename_categories(SPECIAL_STRINGS)
    return evaluate_snapshot("claims & <i>returns</i>", rows, make_model(slices=["region"]))


@cache
def make_multi_class_snapshot():
    names = ["ok", "spam", "scam", "abuse"]
    rows = generate_rows()
    random = np.random.default_rng(1)
    rows["label"] = label = random.choice(4, len(rows), p=[0.9, 0.06, 0.02, 0.02])
    is_degraded = (label == 2) & (rows["scored_at"] > (NOW - timedelta(days=8)).timestamp()).to_numpy()
    signal = random.normal(size=(len(rows), 4)) + np.eye(4)[label] * np.where(is_degraded, 1, 3.5)[:, None]
    odds = np.exp(3.5 * signal) * [0.9, 0.06, 0.02, 0.02]
    rows[names] = odds / odds.sum(axis=1, keepdims=True)
    model = make_model({"score": None, "scores": dict(zip(names, names, strict=True))}, slices=["region"])
    return evaluate_snapshot("moderation", rows, model)


@cache
def make_source_failure_snapshot():
    """Its evaluation is three hours older than NOW."""
    error = 'connection to server at "db.internal", port 5432 failed:\n\tConnection refused'
    last_snapshot = evaluate_snapshot("payments", generate_rows(), make_model(), NOW - timedelta(hours=3))
    state = AlertState(episodes=last_snapshot.episodes)
    for minutes in range(179, 0, -1):
        state = lifecycle.record_source_failure(state, error, NOW - timedelta(minutes=minutes))
    return replace(last_snapshot, episodes=state.episodes, error=error)


def make_starting_snapshot():
    return Snapshot("just-added", None)


def make_unevaluated_failure_snapshot():
    return Snapshot("unreachable", None, error="no such table: predictions")


@cache
def make_margin_snapshot():
    rows = generate_rows()
    rows["score"] = 40 * np.log(rows["score"] / (1 - rows["score"]))
    return evaluate_snapshot("svm", rows, make_model(score_type="margin", **COST_SETTINGS))


@cache
def make_decision_only_snapshot():
    return evaluate_snapshot("rules", generate_rows(), make_model({"score": None, "decision": "flagged"}))


@cache
def make_flagged_labels_only_snapshot():
    return evaluate_snapshot("reviews-only", generate_rows(unflagged_label_rate=0), make_model(**COST_SETTINGS))


@cache
def make_stalled_snapshot():
    """Predictions stopped 10 days before NOW, so the shorter windows are empty."""
    return evaluate_snapshot("stopped", generate_rows(days=40), make_model(slices=["region"]))


SNAPSHOT_FACTORIES = [
    make_healthy_snapshot,
    make_learning_snapshot,
    make_collapsed_snapshot,
    make_recovered_snapshot,
    make_slice_collapse_snapshot,
    make_multi_class_snapshot,
    make_source_failure_snapshot,
    make_starting_snapshot,
    make_unevaluated_failure_snapshot,
    make_margin_snapshot,
    make_decision_only_snapshot,
    make_flagged_labels_only_snapshot,
    make_stalled_snapshot,
]
