"""PredictionsStalled, as timelines in hours from a Monday."""

import numpy as np
import pytest

from monitor.alerts.rules import predictions_stalled
from monitor.alerts.state import AlertState
from monitor.time_utils import Period
from tests.support.rows import make_model
from tests.support.rule_runner import run_rule_on_traffic, run_rule_step
from tests.support.simulation import MONDAY, SCHEDULES, simulate_counts, simulate_hourly_volume

RULE = predictions_stalled.evaluate_predictions_stalled
MODEL = make_model()
DAY = 24
pytestmark = pytest.mark.filterwarnings("error")


def make_constant_series(value, days=60):
    return np.full(days * DAY, float(value))


@pytest.mark.parametrize("schedule", SCHEDULES[:-1])
@pytest.mark.parametrize("rows_per_day", [15, 5000])
def test_does_not_fire_on_any_healthy_schedule(schedule, rows_per_day, random):
    assert run_rule_on_traffic(RULE, simulate_hourly_volume(schedule, 120, rows_per_day, random), random) == []


@pytest.mark.parametrize("first_day", range(7))
def test_first_weekend_does_not_fire(first_day, random):
    start = MONDAY + DAY * first_day
    rows = simulate_hourly_volume("office hours", 21, 5000, random, start)
    assert run_rule_on_traffic(RULE, rows, random, start=start) == []


@pytest.mark.parametrize(
    ("schedule", "stop_hour", "max_delay_hours"),
    [
        ("continuous", 3 * DAY + 5, 4),
        ("continuous", 40 * DAY, 4),
        ("office hours", 36 * DAY + 9, 6),
        ("office hours", 16 * DAY + 9, 6),
        ("nightly batch", 10 * DAY, 8),
        ("jittered batch", 40 * DAY, 48),
        ("weekly batch", 42 * DAY, 24),
    ],
)
def test_outage_fires_and_never_resolves_without_rows(schedule, stop_hour, max_delay_hours, random):
    rows = simulate_hourly_volume(schedule, 150, 5000, random)
    rows[stop_hour:] = 0
    [(since, until)] = run_rule_on_traffic(RULE, rows, random)
    assert stop_hour < since <= stop_hour + max_delay_hours
    assert until is None


def test_low_volume_fires_until_volume_recovers(random):
    rows = simulate_hourly_volume("continuous", 120, 5000, random)
    rows[40 * DAY : 100 * DAY] *= 0.03
    [(since, until)] = run_rule_on_traffic(RULE, rows, random)
    assert 40 * DAY < since <= 41 * DAY
    assert 100 * DAY < until <= 100 * DAY + 4


def test_intermittent_feed_does_not_flap(random):
    rows = make_constant_series(200)
    rows[40 * DAY : 50 * DAY] *= np.arange(10 * DAY) // 5 % 2
    episodes = run_rule_on_traffic(RULE, rows, random)
    assert 1 <= len(episodes) <= 2
    assert episodes[-1][1] < 51 * DAY


def test_nightly_load_fires_only_once():
    rows, state = make_constant_series(100, days=30), AlertState()
    for day in range(20, 30):
        loaded = simulate_counts(rows[: day * DAY], 0.01, np.random.default_rng(0))
        for hour in range(MONDAY + day * DAY + 2, MONDAY + day * DAY + 26):
            state = run_rule_step(RULE, state, loaded, MODEL, None, Period(hour, hour + 1))
    assert [alert.until is not None for alert in state.episodes] == [True]
