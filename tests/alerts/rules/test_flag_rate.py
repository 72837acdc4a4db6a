"""FlagRateShift, as timelines in hours from a Monday."""

import numpy as np
import pytest

from monitor.alerts.rules import flag_rate
from tests.support.rule_runner import run_rule_on_traffic
from tests.support.simulation import SCHEDULES, simulate_hourly_volume

RULE = flag_rate.evaluate_flag_rate
DAY = 24
pytestmark = pytest.mark.filterwarnings("error")


def make_constant_series(value, days=60):
    return np.full(days * DAY, float(value))


@pytest.mark.parametrize("schedule", SCHEDULES[:-1])
@pytest.mark.parametrize("rows_per_day", [15, 5000])
def test_does_not_fire_on_any_healthy_schedule(schedule, rows_per_day, random):
    assert run_rule_on_traffic(RULE, simulate_hourly_volume(schedule, 120, rows_per_day, random), random) == []


@pytest.mark.parametrize(("factor", "max_delay_days"), [(0, 1), (0.35, 7), (3, 7), (30, 1)])
def test_shift_fires_once_and_resolves_after_recovery(factor, max_delay_days, random):
    rate = make_constant_series(0.01, days=90)
    rate[40 * DAY : 60 * DAY] *= factor
    [(since, until)] = run_rule_on_traffic(RULE, make_constant_series(400, days=90), random, flag_rate=rate)
    assert 40 * DAY < since <= (40 + max_delay_days) * DAY
    assert 60 * DAY < until <= 68 * DAY


def test_day_without_flags_does_not_fire_at_five_flags_a_day(random):
    rate = 0.01 * random.lognormal(0, 0.25, 730).repeat(DAY)
    assert run_rule_on_traffic(RULE, make_constant_series(21, days=730), random, flag_rate=rate) == []


def test_one_day_burst_does_not_fire(random):
    rate = make_constant_series(0.01)
    rate[40 * DAY + 12 : 41 * DAY + 12] *= 12
    assert run_rule_on_traffic(RULE, make_constant_series(400), random, flag_rate=rate) == []


def test_keeps_firing_when_rows_stop(random):
    rows, rate = make_constant_series(400, days=120), make_constant_series(0.01, days=120)
    rate[40 * DAY :], rows[45 * DAY :] = 0, 0
    assert [until for _, until in run_rule_on_traffic(RULE, rows, random, flag_rate=rate)] == [None]
