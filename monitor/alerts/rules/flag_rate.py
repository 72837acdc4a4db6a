"""FlagRateShift: the fraction of rows that are flagged differs significantly from that of the reference."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from monitor.alerts.state import FlagRateState
from monitor.alerts.tracker import RuleContext, RuleResult, Status
from monitor.alerts.traffic import compute_rolling_sum, get_hourly_traffic, shift_forward
from monitor.counts import Counts
from monitor.formatting import format_datetime, format_duration, format_percent
from monitor.results import AlertKey, Explanation
from monitor.stats.intervals import Floats
from monitor.stats.special import kl_div
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, Period, hour_to_datetime


class _ShiftTest(NamedTuple):
    days: int
    ratio: float  # of the observed to the expected flagged count; under 1 for a drop
    trimmed_days: int = 0  # the days with the largest excess are excluded, since a burst needs no action
    min_flagged_count: int = 0


ALERT_KEY = AlertKey("FlagRateShift")
# Calibrated: the windows and ratios that fire, shortest first.
_TESTS = (
    _ShiftTest(days=1, ratio=1 / 4),
    _ShiftTest(days=1, ratio=20, min_flagged_count=300),
    _ShiftTest(days=3, ratio=3, trimmed_days=2),
    _ShiftTest(days=7, ratio=1 / 2),
    _ShiftTest(days=7, ratio=2, trimmed_days=2),
    _ShiftTest(days=28, ratio=1 / 2),
    _ShiftTest(days=28, ratio=2, trimmed_days=4),
)
# Calibrated: the significance of a shift. A one-day test counts only a fraction of the overdispersion, since its
# ratio must also lie far outside the range of the reference's days.
_FIRING_Z, _ONE_DAY_OVERDISPERSION_WEIGHT = 4.5, 2 / 3
# Policy: the ratio that resolves, by window in days, and the expected count that a window needs. The ratios are well
# inside those that fire, so that the alert does not flap.
_RECOVERY_RATIOS, _RECOVERY_MIN_EXPECTED_COUNT = {2: 1.25, 7: 1.4, 28: 1.4}, 20
_DAILY_RANGE_QUANTILES = (0.07, 0.93)  # Policy: they include a weekly pattern, and exclude one outlier in 14 days.
_CHI_SQUARE_MEDIAN = 0.455  # Derived: for one degree of freedom.


@dataclass(frozen=True, kw_only=True)
class _FlagRateBaseline:
    rate: float
    rows_per_weight: float  # converts the weight of flagged rows to a count of logged rows
    flagged_count: float
    dispersion: float = 1.0  # the variance of a day's flagged count, divided by its mean
    low_ratio: float = 0.0  # the `_DAILY_RANGE_QUANTILES` of a day's rate, divided by `rate`
    high_ratio: float = 1.0
    trimmed_ratio: float = 1.0  # the same for the rate without the top tenth of days, which may contain a burst


def evaluate_flag_rate(context: RuleContext) -> Iterator[RuleResult]:
    state, reference = context.rule_states.flag_rate, context.reference
    if reference is None or (baseline := _fit_baseline(context.counts, reference, state)) is None:
        return
    start = max(reference.start, context.hours.start - HOURS_PER_DAY * _TESTS[-1].days)
    traffic = get_hourly_traffic(context.counts, Period(start, context.hours.end))
    observed = traffic.flagged_weight * baseline.rows_per_weight
    expected = traffic.weight * baseline.rate * baseline.rows_per_weight
    is_shifted = np.array([_is_shifted(test, observed, expected, baseline) for test in _TESTS])
    is_any_shifted = is_shifted.max(axis=0).tolist()

    for end in range(context.hours.start + 1, context.hours.end + 1):
        size, is_firing = end - start, context.tracker.is_firing(ALERT_KEY)
        if is_firing and (days := _get_recovery_days(state, baseline, observed[:size], expected[:size], end)):
            state.close_interval(end - HOURS_PER_DAY * days)
            yield RuleResult(hour_to_datetime(end), ALERT_KEY, Status.OK)
        elif is_any_shifted[size - 1] and not (is_firing and end % HOURS_PER_DAY):  # the text is revised daily
            # A window that overlaps a resolved incident is no evidence of a new one.
            max_hours = end - max((interval_end or 0 for _, interval_end in state.intervals), default=0)
            hours = HOURS_PER_DAY * _TESTS[is_shifted[:, size - 1].argmax()].days
            if hours <= max_hours:
                if not is_firing:
                    state.open_interval(max(end - hours, reference.end))
                    state.fired_hour, state.is_sudden = end, hours == HOURS_PER_DAY
                window = slice(max(0, size - hours), size)
                rate = traffic.flagged_weight[window].sum() / traffic.weight[window].sum()
                explanation = _explain_shift(rate, baseline.rate, hours, end)
                yield RuleResult(hour_to_datetime(end), ALERT_KEY, Status.FIRING, explanation)


def _fit_baseline(counts: Counts, reference: Period, state: FlagRateState) -> _FlagRateBaseline | None:
    """Use the hours of `reference` that are in no incident. Return None if they have no rows."""
    is_included = state.is_outside(np.arange(reference.start, reference.end))
    traffic = get_hourly_traffic(counts, reference)
    row_count, weight, flagged_count, flagged_weight = (
        np.add.reduceat(values * is_included, np.arange(0, reference.hour_count, HOURS_PER_DAY))
        for values in (traffic.row_count, traffic.weight, traffic.flagged_count, traffic.flagged_weight)
    )
    if not weight.sum() > 0:
        return None
    if not flagged_weight.sum() > 0:  # a pseudo-count of 0.5 replaces zero
        return _FlagRateBaseline(
            rate=0.5 / row_count.sum(), rows_per_weight=row_count.sum() / weight.sum(), flagged_count=0.5
        )
    rate, scale = flagged_weight.sum() / weight.sum(), flagged_count.sum() / flagged_weight.sum()
    observed, expected = scale * flagged_weight[weight > 0], scale * rate * weight[weight > 0]
    dispersion = np.median(4 * (np.sqrt(observed) - np.sqrt(expected)) ** 2) / _CHI_SQUARE_MEDIAN
    low_ratio, high_ratio = np.quantile(observed / expected, _DAILY_RANGE_QUANTILES)
    retained_days = np.argsort(observed - expected, kind="stable")[: len(observed) - len(observed) // 10]
    return _FlagRateBaseline(
        rate=rate,
        rows_per_weight=scale,
        flagged_count=flagged_count.sum(),
        dispersion=max(1.0, float(dispersion)),
        low_ratio=low_ratio,
        high_ratio=high_ratio,
        trimmed_ratio=observed[retained_days].sum() / expected[retained_days].sum(),
    )


def _is_shifted(
    test: _ShiftTest, hourly_observed: Floats, hourly_expected: Floats, baseline: _FlagRateBaseline
) -> NDArray[np.bool_]:
    """Return, for each hour, whether the window that ends with it is significantly beyond `test.ratio`.

    The statistic is the Poisson deviance, which remains valid for counts near zero.
    """
    is_rise, hourly = test.ratio > 1, (hourly_observed, hourly_expected)
    ratio = test.ratio if is_rise else test.ratio * baseline.trimmed_ratio
    if test.days < DAYS_PER_WEEK:
        ratio = max(ratio, 2 * baseline.high_ratio) if is_rise else min(ratio, baseline.low_ratio / 2)
    observed, expected = (compute_rolling_sum(values, HOURS_PER_DAY * test.days) for values in hourly)
    is_beyond = observed > ratio * expected if is_rise else observed < ratio * expected
    if test.trimmed_days and is_beyond.any():
        daily = [compute_rolling_sum(values, HOURS_PER_DAY) for values in hourly]
        by_day = np.array([[shift_forward(sums, HOURS_PER_DAY * ago, 0) for ago in range(test.days)] for sums in daily])
        retained_days = np.argsort(by_day[0] - by_day[1], axis=0, kind="stable")[: -test.trimmed_days]
        observed, expected = np.take_along_axis(by_day, retained_days[None], axis=1).sum(axis=1)
        is_beyond &= observed > ratio * expected
    dispersion = 1 + (baseline.dispersion - 1) * (_ONE_DAY_OVERDISPERSION_WEIGHT if test.days == 1 else 1)
    min_deviance = _FIRING_Z**2 * dispersion * (1 + expected / baseline.flagged_count)
    is_significant = 2 * kl_div(observed, expected) > min_deviance
    return np.asarray(is_beyond & is_significant & (observed >= test.min_flagged_count))


def _get_recovery_days(
    state: FlagRateState, baseline: _FlagRateBaseline, hourly_observed: Floats, hourly_expected: Floats, end: int
) -> int:
    """Return the shortest window in days, after the alert fired, whose rate matches the baseline; 0 if none does."""
    for days, ratio in _RECOVERY_RATIOS.items():
        hours = HOURS_PER_DAY * days
        if end - hours >= state.fired_hour and (days >= DAYS_PER_WEEK or state.is_sudden):
            observed, expected = hourly_observed[-hours:].sum(), hourly_expected[-hours:].sum()
            # If the model flags too few rows for any window, the longest one suffices while rows still arrive.
            is_fallback = days == max(_RECOVERY_RATIOS) and hourly_expected[-1] > 0
            is_within = (expected * baseline.trimmed_ratio + 1) / ratio < observed + 1 < (expected + 1) * ratio
            if is_within and (expected >= _RECOVERY_MIN_EXPECTED_COUNT or is_fallback):
                return days
    return 0


def _explain_shift(rate: float, baseline_rate: float, hours: int, end: int) -> Explanation:
    direction, risk = (
        ("fell", "Cases may be going uncaught, and labels will show that only later.")
        if rate < baseline_rate
        else ("rose", "Reviewers get more to do, and more of it may be false alarms.")
    )
    return Explanation(
        f"The share of rows flagged {direction} from {format_percent(baseline_rate)} to {format_percent(rate)} "
        f"in the {format_duration(hours).removeprefix('1 ')} to {format_datetime(hour_to_datetime(end))}. {risk}",
        "Look for a change to the model, its threshold or its inputs. If there was none, the traffic itself "
        "has changed; if that is here to stay, accept it with `recall-monitor rebaseline`.",
    )
