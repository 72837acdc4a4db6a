from dataclasses import replace

import pytest

from monitor.alerts.rules import catch_rate, recall
from tests.support.rule_runner import get_episode_days, run_rule
from tests.support.simulation import (
    FLAGGED,
    Shift,
    Simulation,
    make_stalled_feed,
)

pytestmark = pytest.mark.filterwarnings("error")

HEALTHY_SIMULATION = Simulation(days=70, positives_per_day=50, rings_per_year=0, seed=2)
LATE_LABELS = {"flagged_lag_hours": 3, "unflagged_lag_hours": 7 * 24}


def run_on_simulation(rule, **changes):
    simulation = replace(HEALTHY_SIMULATION, **changes)
    return get_episode_days(run_rule(rule, simulation), simulation)


def test_fires_before_late_false_negatives_fire_collapse():
    stream = {"shifts": (Shift(35, 50, recall=0.2),), **LATE_LABELS}
    [(warning_day, until)], [(collapse_day, _)] = (
        run_on_simulation(catch_rate.evaluate_catch_rate, **stream),
        run_on_simulation(recall.evaluate_recall_collapse, **stream),
    )
    assert 35 < warning_day < min(38, collapse_day)
    assert 50 < until < 60


def test_does_not_fire_if_both_outcomes_have_same_delay():
    assert (
        run_on_simulation(
            catch_rate.evaluate_catch_rate,
            shifts=(Shift(35, recall=0.2),),
            flagged_lag_hours=72,
            unflagged_lag_hours=72,
        )
        == []
    )


def test_persistently_low_prior_fires_once_and_resolves():
    [(_, until)] = run_on_simulation(
        catch_rate.evaluate_catch_rate, days=90, shifts=(Shift(35, prior_factor=0.3),), **LATE_LABELS
    )
    assert until < 70


@pytest.mark.parametrize(
    "stream",
    [LATE_LABELS, {"shifts": (Shift(35, recall=0.1),)}, {"feed": make_stalled_feed(FLAGGED, 35), **LATE_LABELS}],
)
def test_does_not_fire_if_healthy_or_labels_are_immediate_or_stalled(stream):
    assert run_on_simulation(catch_rate.evaluate_catch_rate, **stream) == []
