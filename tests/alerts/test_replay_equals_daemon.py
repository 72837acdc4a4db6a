"""All rules together, through the lifecycle."""

from dataclasses import replace

import numpy as np
import pytest

from monitor.alerts.lifecycle import evaluate_closed_hours
from monitor.alerts.state import AlertState
from monitor.demo.stream import Incident, Stream
from monitor.time_utils import floor_to_hour, hour_to_datetime
from tests.support.parameters import limit_quick_cases
from tests.support.rows import aggregate_rows, make_model
from tests.support.rule_runner import round_trip_alert_state

STREAM = Stream(days=44, rows_per_day=400, prior=0.05, separation=3.4)
START = floor_to_hour(STREAM.start)
END = START + 44 * 24


@pytest.mark.parametrize(
    ("seed", "lag", "onset", "logs_decisions"), limit_quick_cases([(1, 30, 24, True), (2, 0, 16, False)], 1)
)
def test_daemon_and_backtest_produce_same_episodes(seed, lag, onset, logs_decisions):
    """Compare one long step with many short ones, each on point-in-time counts and followed by a restart."""
    model = make_model(
        {"decision": "flagged" if logs_decisions else None},
        slices=["region"],
        costs={"false_negative": 1000, "false_positive": 50},
        capacity={"alerts_per_day": 30},
        alerts={"min_recall": 0.5},
    )
    incidents = Incident(onset, onset + 5, shift=-5), Incident(onset + 6, prior_factor=3)
    rows = replace(
        STREAM, incidents=incidents, seed=seed, flagged_lag_hours=lag / 10, unflagged_lag_hours=lag
    ).generate_rows()
    day = (rows.scored_at - 3600 * START) / 86400
    rows.loc[day.between(8, 9), "score"] = np.nan
    rows.loc[day > 39, "labelled_at"] = np.nan
    rows = rows[~day.between(11.2, 12.5)]
    final = aggregate_rows(rows, model)
    backtest = evaluate_closed_hours(AlertState(), final, model, END)

    # Each transition is evaluated in a step of one hour; the other steps have random lengths.
    changes = {floor_to_hour(time) for alert in backtest.episodes for time in (alert.since, alert.until) if time}
    random_hours = np.random.default_rng(seed).integers(START, END, 5).tolist()
    state = AlertState()
    for end in sorted({*changes, *(change - 1 for change in changes), *random_hours, END}):
        state = round_trip_alert_state(
            evaluate_closed_hours(state, aggregate_rows(rows, model, hour_to_datetime(end), final.layout), model, end)
        )
    assert state.episodes == backtest.episodes
    assert state.reference == backtest.reference
    assert len({alert.key.name for alert in state.episodes}) >= 6
