from dataclasses import replace

import pytest

from monitor.alerts.rules import labels_stalled
from tests.support.rule_runner import get_episode_days, run_rule
from tests.support.simulation import (
    FLAGGED,
    UNFLAGGED,
    Shift,
    Simulation,
    delay_weekend_reviews,
    make_all_negative_feed,
    make_batch_feed,
    make_stalled_feed,
)

pytestmark = pytest.mark.filterwarnings("error")

HEALTHY_SIMULATION = Simulation(days=70, positives_per_day=50, rings_per_year=0, seed=2)
LATE_LABELS = {"flagged_lag_hours": 3, "unflagged_lag_hours": 7 * 24}


def run_on_simulation(rule, **changes):
    simulation = replace(HEALTHY_SIMULATION, **changes)
    return get_episode_days(run_rule(rule, simulation), simulation)


@pytest.mark.parametrize("stream", [{}, LATE_LABELS, {"positives_only": True}])
@pytest.mark.parametrize(("decisions", "expected_text"), [(FLAGGED, " flagged rows"), (UNFLAGGED, " unflagged rows")])
def test_stall_is_one_episode_that_names_its_series(decisions, expected_text, stream):
    simulation = replace(HEALTHY_SIMULATION, feed=make_stalled_feed(decisions, 40, 55), **stream)
    [alert] = run_rule(labels_stalled.evaluate_labels_stalled, simulation)
    [(since, until)] = get_episode_days([alert], simulation)
    assert 40 < since < 46 and 55 < until < 62
    assert expected_text in alert.explanation.summary


def test_all_negative_labels_are_a_stall():
    simulation = replace(HEALTHY_SIMULATION, feed=make_all_negative_feed(40, 55))
    [alert] = run_rule(labels_stalled.evaluate_labels_stalled, simulation)
    [(since, until)] = get_episode_days([alert], simulation)
    assert 40 < since < 46 and 55 < until < 58
    assert "misses" in alert.explanation.summary


@pytest.mark.parametrize(
    "stream",
    [
        {"feed": make_batch_feed([0, 1])},
        {"feed": make_batch_feed([0, 1], every=168)},
        {"feed": delay_weekend_reviews},
        {"feed": delay_weekend_reviews, "positives_only": True},
        {"shifts": (Shift(35, prior_factor=0.3),), "positives_only": True},
        {"shifts": (Shift(35, recall=0),), "positives_only": True},
        {"shifts": (Shift(35, recall=0),), **LATE_LABELS},
        {"audit_rate": 0.005},
    ],
)
def test_regular_pauses_and_model_changes_do_not_fire(stream):
    assert run_on_simulation(labels_stalled.evaluate_labels_stalled, **stream) == []
