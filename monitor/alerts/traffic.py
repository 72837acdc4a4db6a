"""Hourly counts of scored and flagged rows, which do not depend on labels, and rolling sums over such series."""

from typing import NamedTuple

import numpy as np

from monitor.counts import Counts, CountTables
from monitor.counts.tables import SCORE_FAULTS, cache_per_day
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period

# Derived: the variance of `sqrt(count + 3/8)` is about 1/4 for a Poisson count of any mean (Anscombe, 1948).
ANSCOMBE_OFFSET = 3 / 8


class HourlyTraffic(NamedTuple):
    """Each array has one entry for each hour of a period."""

    row_count: Floats  # rows with a decision
    weight: Floats
    flagged_count: Floats
    flagged_weight: Floats
    unusable_score_count: Floats  # not included in `row_count` unless the decision is logged


def get_hourly_traffic(counts: Counts, period: Period) -> HourlyTraffic:
    hourly = np.zeros((len(HourlyTraffic._fields), len(period.day_range), HOURS_PER_DAY))
    for index, day in enumerate(period.day_range):
        if (tables := counts.days.get(day)) is not None:
            hourly[:, index] = _aggregate_day(tables, counts.layout.background)
    offset = period.start % HOURS_PER_DAY
    return HourlyTraffic(*hourly.reshape(len(hourly), -1)[:, offset : offset + period.hour_count])


def compute_rolling_sum(values: Floats, length: int) -> Floats:
    """Return the sum of each entry and the `length - 1` entries before it."""
    total = np.cumsum(values)
    return total - shift_forward(total, length, fill_value=0)


def shift_forward(values: Floats, steps: int, fill_value: float = np.nan) -> Floats:
    """Return an array whose entry `i` is `values[i - steps]`, or `fill_value` if `i < steps`."""
    steps = min(steps, len(values))
    return np.concatenate([np.full(steps, fill_value), values[: len(values) - steps]])


@cache_per_day
def _aggregate_day(tables: CountTables, background: int) -> Floats:
    """Return the fields of `HourlyTraffic`, shape (field, hour of the day)."""
    labels, faults = tables.labels, tables.faults
    hour, is_flagged = labels["hour"] % HOURS_PER_DAY, labels["decision"] != background
    columns = [labels["row_count"], labels["weight"], labels["row_count"] * is_flagged, labels["weight"] * is_flagged]
    is_score_fault = faults["reason"] < len(SCORE_FAULTS)
    unusable = np.bincount(faults["hour"] % HOURS_PER_DAY, faults["row_count"] * is_score_fault, HOURS_PER_DAY)
    return np.array([*(np.bincount(hour, column, HOURS_PER_DAY) for column in columns), unusable])
