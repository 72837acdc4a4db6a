"""PredictionsStalled: far fewer rows arrive than at the same time on earlier days, or in earlier weeks."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from monitor.alerts.load_delay import FRIDAY_NOON, SATURDAY_MIDNIGHT, SNAPSHOT_HOURS, WEEKEND_HOURS
from monitor.alerts.tracker import HoldPolicy, RuleContext, RuleResult, Status
from monitor.alerts.traffic import compute_rolling_sum, get_hourly_traffic, shift_forward
from monitor.formatting import format_count, format_datetime, format_duration, format_number
from monitor.results import AlertKey, Explanation
from monitor.stats.intervals import Floats
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, HOURS_PER_WEEK, Period, hour_to_datetime

ALERT_KEY = AlertKey("PredictionsStalled")
HOLD_POLICY = HoldPolicy(relapse_hours=48)  # Policy: a relapse needs `_RELAPSE_RECOVERY` to resolve.
# Policy: the minimum window in hours and the fraction of its expected rows that resolve, and the minimum expected rows.
_RECOVERY, _RELAPSE_RECOVERY, _RECOVERY_MIN_EXPECTED_COUNT = (3, 0.4), (24, 0.75), 20
_WINDOW_HOURS = (3, 6, 12, 24, 48, 96, 192, 384)  # Policy: short for high volumes, long for low or irregular ones.
# Policy: the hours by which a schedule may move, as it does for daylight saving, and the weeks that are compared.
_JITTER_HOURS, _COMPARED_WEEKS = 2, 4
# Derived: the longest window, the window before it and the compared weeks, with a margin of two days.
_LOOKBACK_HOURS = _COMPARED_WEEKS * HOURS_PER_WEEK + 2 * max(_WINDOW_HOURS) + _JITTER_HOURS + 2 * HOURS_PER_DAY
# Calibrated: the fraction of the expected rows under which a window fires, if it is at least a day long or shorter.
_LONG_WINDOW_FRACTION, _SHORT_WINDOW_FRACTION = 0.2, 0.05
# Calibrated: the minimum shortfall, absolute and as a multiple of the seasonal deviation. It is measured in square
# roots of counts, where Poisson noise is the same at every volume.
_MIN_SHORTFALL, _MIN_SHORTFALL_DEVIATIONS = 4.0, 5.0
# Calibrated: a window this long expects at most this multiple of the rows in its middle third, since a batch near
# either end may fall outside it.
_BATCH_WINDOW_HOURS, _MAX_MIDDLE_MULTIPLE = 12, 5


def evaluate_predictions_stalled(context: RuleContext) -> Iterator[RuleResult]:
    if context.counts.span is None:
        return
    state, hours, tracker = context.rule_states.predictions_stalled, context.hours, context.tracker
    oldest_hour = (context.reference or context.counts.span).start
    start = min(hours.start, max(oldest_hour, hours.start - _LOOKBACK_HOURS - state.load_delay.get_delay_hours()))
    # The snapshot ignores `oldest_hour`, which moves with the reference.
    snapshot_start = min(start, hours.end - SNAPSHOT_HOURS)
    traffic = get_hourly_traffic(context.counts, Period(snapshot_start, hours.end))
    row_counts = traffic.row_count + (0 if context.model.predictions.decision else traffic.unusable_score_count)
    load_start = state.load_delay.observe_counts(row_counts, hours.end)
    row_counts, delay = row_counts[start - snapshot_start :], state.load_delay.get_delay_hours()
    last_active_indexes = np.maximum.accumulate(np.where(row_counts > 0, np.arange(len(row_counts)), -1))

    stalled_hour = state.stalled_hour or start
    if tracker.is_firing(ALERT_KEY) and max(start, load_start) <= stalled_hour < hours.end:  # a load backfilled it
        indexes = [stalled_hour - start, max(0, len(row_counts) - 1 - delay)]
        if not _find_stalled_windows(row_counts, start)[:, indexes].any():
            yield RuleResult(hour_to_datetime(hours.end), ALERT_KEY, Status.OK)
            return

    expected_counts = None
    for hour in range(hours.start, hours.end):
        if tracker.is_firing(ALERT_KEY):
            is_relapse = tracker.get_hold_state(ALERT_KEY).is_relapse
            # With a live writer beside a batch load, only the rows before the watermark are complete.
            for index in last_active_indexes[sorted({hour - start, max(0, hour - start - delay)})].tolist():
                is_after_stall = start + index >= (state.stalled_hour or start)
                if is_after_stall and _has_resumed(row_counts[: index + 1], start, state.weekly_profile, is_relapse):
                    yield RuleResult(hour_to_datetime(hour + 1), ALERT_KEY, Status.OK, hour=start + index)
                    break
            continue
        if expected_counts is None:
            expected_counts = _find_stalled_windows(row_counts, start)
            is_stalled = expected_counts.max(axis=0) > 0
        if (end := hour + 1 - delay) > start and is_stalled[end - 1 - start]:
            window_index = (expected_counts[:, end - 1 - start] > 0).argmax()
            window = Period(end - _WINDOW_HOURS[window_index], end)
            # A window that overlaps a resolved stall is no evidence of a new one.
            if window.start >= (tracker.get_hold_state(ALERT_KEY).recovered_hour or 0):
                state.stalled_hour = end - 1
                state.weekly_profile = _compute_weekly_profile(row_counts[: window.start - start], start)
                observed = row_counts[window.start - start : end - start].sum()
                explanation = _explain_stall(observed, expected_counts[window_index, end - 1 - start], window)
                yield RuleResult(hour_to_datetime(hour + 1), ALERT_KEY, Status.FIRING, explanation, hour=window.start)


def _find_stalled_windows(row_counts: Floats, start: int) -> Floats:
    """Return the expected rows of each stalled window and 0 for the others, shape (window length, last hour).

    `row_counts` is hourly from the hour `start`.
    """
    result = np.zeros((len(_WINDOW_HOURS), len(row_counts)))
    for index, length in enumerate(_WINDOW_HOURS):
        observed = compute_rolling_sum(row_counts, length)
        observed[: length - 1] = np.nan
        minimum = np.minimum.reduce([shift_forward(observed, steps * _JITTER_HOURS) for steps in range(3)])
        if length >= _BATCH_WINDOW_HOURS:
            middle = shift_forward(compute_rolling_sum(row_counts, length // 3), length // 3 + _JITTER_HOURS)
            minimum = np.minimum(minimum, _MAX_MIDDLE_MULTIPLE * middle)

        days, weeks = (
            np.array([shift_forward(minimum, cycle * ago - _JITTER_HOURS) for ago in range(1, count + 1)])
            for cycle, count in ((HOURS_PER_DAY, DAYS_PER_WEEK), (HOURS_PER_WEEK, _COMPARED_WEEKS))
        )
        is_unknown = np.isnan(days[1]) | _may_be_first_weekend(len(row_counts), start, length)
        by_day, weeks = np.where(is_unknown, 0, np.fmin.reduce(days)), np.sort(weeks, axis=0)
        by_week = np.where(np.isnan(weeks[2]), weeks[0], weeks[1])  # the second lowest ignores one past outage

        for cycle, expected in ((HOURS_PER_DAY, by_day), (HOURS_PER_WEEK, by_week)):
            is_low = (
                observed < (_LONG_WINDOW_FRACTION if length >= HOURS_PER_DAY else _SHORT_WINDOW_FRACTION) * expected
            )
            if is_low.any():
                deviation = _compute_seasonal_deviation(observed, cycle, length)
                min_shortfall = np.maximum(_MIN_SHORTFALL, _MIN_SHORTFALL_DEVIATIONS * deviation)
                is_low &= np.sqrt(expected) - np.sqrt(observed) > min_shortfall
                result[index] = np.maximum(result[index], np.where(is_low, expected, 0))
    return result


def _compute_seasonal_deviation(window_counts: Floats, cycle: int, length: int) -> Floats:
    """Return the mean absolute difference in square roots between windows `cycle` hours apart.

    The mean is over the three weeks before each window of `length` hours, and is infinite if they have no rows.
    """
    previous = shift_forward(window_counts, cycle)
    is_active = window_counts + previous > 0
    differences = np.where(is_active, np.abs(np.sqrt(window_counts) - np.sqrt(previous)), 0)
    total, active_count = (
        shift_forward(compute_rolling_sum(values, 3 * HOURS_PER_WEEK), length)
        for values in np.array([differences, is_active])
    )
    return np.where(active_count > 0, total / np.fmax(active_count, 1), np.inf)


def _may_be_first_weekend(hour_count: int, start: int, length: int) -> NDArray[np.bool_]:
    """Return which windows may overlap a weekend, in any time zone, before a whole weekend has been observed."""
    first_weekend_end = start + (SATURDAY_MIDNIGHT - start) % HOURS_PER_WEEK + WEEKEND_HOURS + HOURS_PER_DAY // 2
    hours = np.arange(start, start + hour_count)
    overlaps_weekend = (hours - FRIDAY_NOON) % HOURS_PER_WEEK < WEEKEND_HOURS + HOURS_PER_DAY + length
    return (hours < first_weekend_end) & overlaps_weekend


def _compute_weekly_profile(row_counts: Floats, start: int) -> list[float]:
    """Return the mean rows in each hour of the week, over up to two weeks. Under one week, repeat the daily means."""
    cycle = HOURS_PER_WEEK if len(row_counts) >= HOURS_PER_WEEK else HOURS_PER_DAY
    size = min(len(row_counts) // cycle * cycle, 2 * HOURS_PER_WEEK)
    offsets = np.arange(start + len(row_counts) - size, start + len(row_counts)) % cycle
    means = np.bincount(offsets, row_counts[len(row_counts) - size :], cycle) / (size / cycle)
    return [round(mean, 2) for mean in np.resize(means, HOURS_PER_WEEK).tolist()]


def _has_resumed(row_counts: Floats, start: int, weekly_profile: list[float], is_relapse: bool) -> bool:
    """Return whether the shortest trailing window with enough expected rows has the required fraction of them."""
    profile = np.resize(weekly_profile, HOURS_PER_WEEK)
    min_length, min_fraction = _RELAPSE_RECOVERY if is_relapse else _RECOVERY
    expected = np.cumsum(profile[(start + len(row_counts) - 1 - np.arange(HOURS_PER_WEEK)) % HOURS_PER_WEEK])
    min_expected = min(max(_RECOVERY_MIN_EXPECTED_COUNT, min(_WINDOW_HOURS) * profile.mean()), expected[-1])
    length = max(min_length, int(np.searchsorted(expected, min_expected)) + 1)
    return bool(row_counts[-length:].sum() > min_fraction * expected[length - 1])


def _explain_stall(observed: float, expected: float, window: Period) -> Explanation:
    amount = f"Only {format_count(observed, 'prediction')}" if observed else "No predictions"
    return Explanation(
        f"{amount} arrived in the {format_duration(window.hour_count)} to "
        f"{format_datetime(hour_to_datetime(window.end))}; "
        f"{format_number(expected)} or more is usual. Recall cannot be watched without them.",
        "Check that the model is still scoring, and that its log still reaches the table. "
        "If the lower volume is here to stay, accept it with `recall-monitor rebaseline`.",
    )
