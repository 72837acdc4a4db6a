"""Rows and labels that reach the tables late with their original timestamps, evaluated as the daemon does."""

import json
from functools import cache

import numpy as np
import pandas as pd
import pytest

from monitor.alerts import lifecycle
from monitor.alerts.rules import predictions_stalled
from monitor.alerts.state import AlertState
from monitor.state.serialization import ALERTS_FORMAT
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.parameters import limit_quick_cases
from tests.support.rows import aggregate_rows, make_model
from tests.support.rule_runner import round_trip_alert_state, run_rule_step

MONDAY = 24 * 20458  # hour 0 of every stream
DAY, WEEK = 24, 168
START = 29 * DAY + 7  # the first evaluation, on a Tuesday
STALLS = {"PredictionsStalled", "LabelsStalled"}
MODEL = make_model(capacity={"alerts_per_day": 60}, alerts={"min_recall": 0.6})
# Cheaper, for the tests that assert only on one stall alert.
MINIMAL_MODEL = make_model({"score": None, "decision": "flagged"})


@cache
def generate_rows(collapse_at=np.inf):
    """500 rows a day for 60 days, with recall 0.8 until the hour `collapse_at`."""
    random, size = np.random.default_rng(0), 60 * 500
    hour = np.sort(random.uniform(0, 60 * DAY, size))
    label = random.random(size) < 0.08
    is_flagged = random.random(size) < np.where(label, np.where(hour < collapse_at, 0.8, 0.1), 0.01)
    lag = random.lognormal(np.log(2), 0.6, size)
    return pd.DataFrame(
        {
            "scored_at": 3600 * (MONDAY + hour),
            "score": np.where(is_flagged, 0.501, 0) + 0.498 * random.random(size),
            "flagged": is_flagged.astype(int),
            "label": label.astype(int),
            "labelled_at": 3600 * (MONDAY + hour + lag),
        }
    )


# A schedule maps the hours of the timestamps to the hours at which they reach the table.
def load_live(hours):
    return hours


def build_replica(lag):
    return lambda hours: hours + lag


def build_batches(load_hours, cutoffs=None):
    load_hours = np.append(load_hours, np.inf)
    return lambda hours: load_hours[np.searchsorted(load_hours[:-1] if cutoffs is None else cutoffs, hours)]


def build_outage(schedule, start, end=np.inf):
    """The loads between the hours `start` and `end` are backfilled at `end`."""
    return lambda hours: np.where((start <= schedule(hours)) & (schedule(hours) < end), end, schedule(hours))


MIDNIGHTS = np.arange(0, 70 * DAY, DAY)
WEEKDAYS = MIDNIGHTS[MIDNIGHTS % WEEK < 5 * DAY]
JITTER = np.resize([3, 9, 4, 3, 8, 9, 3], len(MIDNIGHTS))
NIGHTLY = build_batches(MIDNIGHTS + 6, MIDNIGHTS)


def load_with_live_writer(hours):
    return np.where(np.arange(len(hours)) % 30 == 0, hours, NIGHTLY(hours))


SCHEDULES = {
    "replica_3h": build_replica(3),
    "replica_14h": build_replica(14),
    "every_6h": build_batches(np.arange(2, 70 * DAY, 6)),
    "nightly": NIGHTLY,
    "weekdays": build_batches(WEEKDAYS + 6, WEEKDAYS),
    "weekly": build_batches(MIDNIGHTS[::7] + 6, MIDNIGHTS[::7]),
    "live_writer": load_with_live_writer,
    "jitter": build_batches(MIDNIGHTS + JITTER),
}


def run_daemon(hours, predictions=load_live, outcomes=load_live, flagged_outcomes=None, rows=None, model=MODEL):
    """Evaluate at each of `hours`. Return (name, since, until) of each episode, in hours of the stream."""
    rows = generate_rows() if rows is None else rows
    rows = rows[rows["scored_at"] < 3600 * (MONDAY + max(hours) + DAY)]
    scored, labelled = (rows[column].to_numpy() / 3600 - MONDAY for column in ("scored_at", "labelled_at"))
    row_loaded = predictions(scored)
    label_loaded = np.where(rows["score"] > 0.5, (flagged_outcomes or outcomes)(labelled), outcomes(labelled))
    layout, state, counts = aggregate_rows(rows[:5000], model).layout, AlertState(), None
    previous_hour = -np.inf
    for hour in hours:
        now = hour_to_datetime(MONDAY + hour)
        # Only the days that changed are recounted, which keeps these tests fast.
        is_changed = np.any([(previous_hour < at) & (at <= hour) for at in (row_loaded, label_loaded)], axis=0)
        is_recounted = np.isin(scored // DAY, scored[is_changed] // DAY) & (row_loaded <= hour)
        if is_recounted.any():
            visible = rows.assign(label=rows["label"].where(label_loaded <= hour))[is_recounted]
            recounted = aggregate_rows(visible, model, now, layout)
            counts = type(recounted)(layout, (counts.days if counts else {}) | recounted.days)
        _, state = lifecycle.evaluate_alerts(state, counts, model, now, past_has_changed=True)
        state = round_trip_alert_state(state)
        previous_hour = hour
    return [
        (alert.key.name, floor_to_hour(alert.since) - MONDAY, alert.until and floor_to_hour(alert.until) - MONDAY)
        for alert in state.episodes
    ]


def list_hours(day_count, step=3):
    return range(START, START + day_count * DAY, step)


def assert_only_first_wait_warns(episodes, first_load):
    names = [name for name, _, _ in episodes]
    assert set(names) <= STALLS
    assert len(names) == len(set(names))
    assert all(since < first_load and until is not None and until <= first_load + 6 for _, since, until in episodes)


@pytest.mark.parametrize(
    ("name", "table"),
    limit_quick_cases([("nightly", "outcomes"), *((name, "both") for name in SCHEDULES), ("weekly", "outcomes")], 4),
)
def test_regular_load_warns_only_during_first_wait(name, table):
    schedule = SCHEDULES[name]
    hours = {"weekly": list_hours(15, 12), "weekdays": list_hours(8, 6), "jitter": list_hours(5)}.get(name)
    episodes = run_daemon(hours or list_hours(2), schedule if table == "both" else load_live, schedule)
    assert_only_first_wait_warns(episodes, first_load=schedule(np.array([START, START]))[1])


def test_nightly_labels_of_unflagged_rows_do_not_delay_warning_for_flagged_rows():
    failure = 32 * DAY
    *first_wait, (name, since, until) = run_daemon(
        list_hours(4), outcomes=NIGHTLY, flagged_outcomes=build_outage(load_live, failure)
    )
    assert_only_first_wait_warns(first_wait, first_load=30 * DAY + 6)
    assert (name, until) == ("LabelsStalled", None)
    assert failure < since <= failure + 18


@pytest.mark.parametrize(
    ("name", "table", "expected"),
    [("weekdays", "outcomes", "LabelsStalled"), ("live_writer", "predictions", "PredictionsStalled")],
)
def test_failed_load_warns_and_its_backfill_does_not_mask_next_failure(name, table, expected):
    first_failure, backfill, second_failure = 36 * DAY + 6, 38 * DAY + 6, 39 * DAY + 6

    def load_with_failures(hours):
        loaded = build_outage(build_outage(SCHEDULES[name], first_failure, backfill), second_failure)(hours)
        return np.where(SCHEDULES[name](hours) == hours, hours, loaded)

    episodes = run_daemon(range(START - 2, second_failure + DAY, 6), model=MINIMAL_MODEL, **{table: load_with_failures})
    _, (first_since, first_until), (second_since, second_until) = (e[1:] for e in episodes if e[0] == expected)
    assert first_failure < first_since <= first_failure + 18
    assert backfill <= first_until <= backfill + 6
    assert second_failure < second_since <= second_failure + 18
    assert second_until is None


@pytest.mark.parametrize("outage_hours", [30, 96])
def test_backfilled_outage_of_live_stream_does_not_delay_next_warning(outage_hours):
    backfill = 31 * DAY + outage_hours
    failure = backfill + 18
    schedule = build_outage(build_outage(load_live, 31 * DAY, backfill), failure)
    episodes = run_daemon(
        [*range(START, failure, 6), failure, failure + 3, failure + 6], predictions=schedule, model=MINIMAL_MODEL
    )
    _, (since, until) = (episode[1:] for episode in episodes if episode[0] == "PredictionsStalled")
    assert failure < since <= failure + 4
    assert until is None


def test_collapse_fires_at_first_evaluation_after_its_load():
    episodes = run_daemon(list_hours(4), NIGHTLY, NIGHTLY, rows=generate_rows(collapse_at=31 * DAY))
    [since] = [since for name, since, _ in episodes if name == "RecallCollapse"]
    assert 32 * DAY + 4 < since <= 32 * DAY + 7  # the evaluations before and after the load


def test_unloaded_labels_are_not_negatives_for_daily_warnings():
    rows = generate_rows()
    rows = rows.assign(label=rows["label"].where(rows["label"] == 1))
    model = make_model(outcomes={"missing": "negative"})
    episodes = run_daemon(list_hours(14, 12), outcomes=SCHEDULES["weekly"], rows=rows, model=model)
    assert {name for name, _, _ in episodes} == {"LabelsStalled"}
    assert all(until <= 35 * DAY + 7 for _, _, until in episodes)


def test_load_delay_stored_by_previous_release_still_applies():
    now = MONDAY + 30 * DAY + 5  # 29 hours after the newest row
    counts = aggregate_rows(generate_rows(), MODEL, hour_to_datetime(MONDAY + 29 * DAY))

    def run_from_memory(memory):
        state = ALERTS_FORMAT.load(json.dumps({"memory": {"predictions_stalled": memory}}))
        rule = predictions_stalled.evaluate_predictions_stalled
        return run_rule_step(rule, state, counts, MODEL, None, Period(now - 1, now)).episodes

    memory = {"newest": now - 30, "judged_until": now - 1}
    assert run_from_memory(memory)
    assert not run_from_memory(memory | {"load_delay": [29, now - 23]})
