"""ScoresBroken, as timelines in hours from a Monday."""

import numpy as np
import pytest

from monitor.alerts.rules import scores_broken
from tests.support.rule_runner import run_rule_on_traffic
from tests.support.simulation import SCHEDULES, SMOOTH_BIN_WEIGHTS, simulate_hourly_volume

RULE = scores_broken.evaluate_scores_broken
DAY = 24
TIED = np.array([0.97, 0.02, 0.01])
pytestmark = pytest.mark.filterwarnings("error")


def make_constant_series(value, days=60):
    return np.full(days * DAY, float(value))


@pytest.mark.parametrize("schedule", SCHEDULES[:-1])
@pytest.mark.parametrize("rows_per_day", [15, 5000])
def test_does_not_fire_on_any_healthy_schedule(schedule, rows_per_day, random):
    assert run_rule_on_traffic(RULE, simulate_hourly_volume(schedule, 120, rows_per_day, random), random) == []


@pytest.mark.parametrize("onset_hour", [5, 3 * DAY, 40 * DAY])
@pytest.mark.parametrize("healthy_bins", [SMOOTH_BIN_WEIGHTS, TIED], ids=["smooth", "tied"])
@pytest.mark.parametrize("fault", ["null", "constant"])
def test_broken_scores_fire_within_hours_and_resolve_after_fix(fault, healthy_bins, onset_hour, random):
    bin_weights, null_fraction, fixed_hour = (
        np.tile(healthy_bins, (60 * DAY, 1)),
        make_constant_series(0),
        onset_hour + 15 * DAY,
    )
    if fault == "null":
        null_fraction[onset_hour:fixed_hour] = 1
    else:
        bin_weights[onset_hour:fixed_hour, 1:] = 0
    [(since, until)] = run_rule_on_traffic(
        RULE, make_constant_series(500), random, bin_weights=bin_weights, null_fraction=null_fraction
    )
    assert onset_hour < since <= onset_hour + 3
    assert fixed_hour < until <= fixed_hour + 6


@pytest.mark.parametrize("rows_per_hour", [10, 1000])
def test_partly_null_scores_fire_once(rows_per_hour, random):
    null_fraction = make_constant_series(0)
    null_fraction[40 * DAY : 50 * DAY] = 0.12
    [(since, until)] = run_rule_on_traffic(
        RULE, make_constant_series(rows_per_hour), random, null_fraction=null_fraction
    )
    assert 40 * DAY < since <= 41 * DAY
    assert 50 * DAY < until <= 51 * DAY


def test_nightly_ties_and_nulls_do_not_fire(random):
    is_night = np.arange(60 * DAY) % DAY > 18
    bin_weights = np.where(is_night[:, None], TIED, [0.6, 0.3, 0.1])
    assert (
        run_rule_on_traffic(
            RULE, make_constant_series(500), random, bin_weights=bin_weights, null_fraction=0.3 * is_night
        )
        == []
    )


def test_keeps_firing_when_rows_stop(random):
    rows, null_fraction = make_constant_series(100, days=120), make_constant_series(0, days=120)
    null_fraction[30 * DAY :], rows[31 * DAY :] = 1, 0
    assert run_rule_on_traffic(RULE, rows, random, null_fraction=null_fraction) == [(30 * DAY + 1, None)]
