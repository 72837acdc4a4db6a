"""ScoresBroken: scores have become unusable (NULL, NaN, infinite or out of range) or constant.

The rule needs neither labels nor a reference. Constant scores show as a large fraction of rows in the modal bin.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from monitor.alerts.state import RuleStates
from monitor.alerts.tracker import HoldPolicy, RecoveryRequirement, RuleContext, RuleResult, Status
from monitor.alerts.traffic import get_hourly_traffic
from monitor.counts import Counts
from monitor.counts.history import split_period
from monitor.counts.tables import filter_table
from monitor.detection.parameters import REFERENCE_DAYS
from monitor.diagnosis.scores import (
    BROKEN_SCORES_ACTION,
    CONSTANT_SCORE_REMAINDER_RATIO,
    MODAL_BIN_FRACTION_INCREASE,
    UNUSABLE_FRACTION_INCREASE,
    measure_modal_bin,
    measure_unusable_scores,
)
from monitor.formatting import format_count, format_date, format_name, format_percent
from monitor.results import Alert, AlertKey, Explanation
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, HOURS_PER_WEEK, Period, floor_to_hour, hour_to_datetime

ALERT_KEY = AlertKey("ScoresBroken")
HOLD_POLICY = HoldPolicy(  # Policy.
    recovery=RecoveryRequirement(hours=3, row_count=50),
    relapse_recovery=RecoveryRequirement(hours=HOURS_PER_DAY, row_count=50),
    relapse_hours=48,
)
# Policy: a window is the latest hours that contain this many rows, so low volumes and batches need no special case.
_UNUSABLE_WINDOW_ROWS, _MODAL_WINDOW_ROWS = (20, 200), (100, 1000, 3000, 10_000)
# Policy: the longest window, which is also the baseline while the model is learning; and how late a row may be loaded.
_MAX_WINDOW_HOURS, _MAX_LOAD_DELAY_HOURS = REFERENCE_DAYS * HOURS_PER_DAY, HOURS_PER_WEEK
# Policy: only bins with this fraction of an hour's rows are tracked, and in chunks, since at a low volume all are.
_MIN_BIN_FRACTION, _BINS_PER_CHUNK = 0.1, 8
_BASELINE_QUANTILE = (
    0.9  # Policy: of the daily maxima. It includes a weekly event, but not the top two days of a month.
)
_MIN_EXCESS_UNUSABLE_COUNT, _FIRING_Z = 10, 4.0  # Calibrated: the significance of an increase in unusable scores.
# Policy: the increase in the unusable fraction that fires without a baseline, and with one of under a day.
_NO_BASELINE_INCREASE, _SHORT_BASELINE_INCREASE = 0.95, 0.5
# Calibrated: the rows that a window must expect outside the modal bin, and the fraction of those that is healthy.
_MIN_EXPECTED_REMAINDER, _HEALTHY_REMAINDER_RATIO = 15, 0.5


@dataclass(frozen=True, eq=False, kw_only=True)
class _ScoreHealth:
    """The last axis is the hours that have rows. A fraction is NaN where its window cannot be filled."""

    hours: NDArray[np.int64]
    row_counts: Floats
    unusable_fractions: Floats  # (window, hour)
    window_row_counts: Floats  # (window, hour): the denominators of `unusable_fractions`
    modal_fractions: Floats  # (class, window, hour): of the usable scores

    def find_window(self, hour: int, row_count: int) -> Period:
        """Return the shortest period that ends with `hour` and contains `row_count` rows."""
        mask = self.hours <= hour
        steps = np.searchsorted(np.cumsum(self.row_counts[mask][::-1]), row_count)
        return Period(int(self.hours[mask][::-1][min(steps, mask.sum() - 1)]), hour + 1)


@dataclass(frozen=True, eq=False, kw_only=True)
class _ClassifiedHours:
    """Hours that share one baseline. An hour that is neither broken nor healthy opens and resolves nothing."""

    health: _ScoreHealth
    indexes: slice  # on the hour axis of `health`
    baseline_end: int
    is_unusable: NDArray[np.bool_]
    is_constant: NDArray[np.bool_]  # (class, hour)
    is_healthy: NDArray[np.bool_]


def evaluate_scores_broken(context: RuleContext) -> Iterator[RuleResult]:
    state, tracker, first_hour = context.rule_states.scores_broken, context.tracker, context.hours.start
    if context.counts.layout.grid is None:
        yield RuleResult(hour_to_datetime(first_hour + 1), ALERT_KEY, Status.OK, resolution="config_changed")
        return
    # Rows that reach the table after their hour has closed are evaluated when they arrive.
    start = min(first_hour, max(state.next_hour or first_hour, first_hour - _MAX_LOAD_DELAY_HOURS))
    for group in _classify_hours(replace(context, hours=Period(start, context.hours.end))):
        hours, row_counts = group.health.hours[group.indexes].tolist(), group.health.row_counts[group.indexes]
        is_broken, state.next_hour = (group.is_unusable | group.is_constant.any(axis=0)).tolist(), hours[-1] + 1
        for index, hour in enumerate(hours):
            if tracker.is_firing(ALERT_KEY):
                at, status = (
                    hour_to_datetime(max(hour, first_hour) + 1),
                    Status.OK if group.is_healthy[index] else Status.FIRING,
                )
                yield RuleResult(at, ALERT_KEY, status, hour=hour, row_count=int(row_counts[index]))
                if not tracker.is_firing(ALERT_KEY):
                    state.close_interval(hour + 1)
            elif is_broken[index]:
                yield _open_incident(context, group, index, hour_to_datetime(max(hour, first_hour) + 1))


def evaluate_open_hour_scores(context: RuleContext, now: datetime) -> Iterator[RuleResult]:
    """Fire without waiting for `context.hours`, the current hour, to close. Only closed hours resolve."""
    if not (context.firing_alerts or context.counts.layout.grid is None):
        for group in _classify_hours(context):
            if group.is_unusable.any() or group.is_constant.any():
                yield _open_incident(context, group, 0, now)


def get_evidence_start(alert: Alert, states: RuleStates) -> int:
    """Return an hour at or before the first one with broken scores."""
    open_starts = (start for start, end in states.scores_broken.intervals if end is None)
    return min([floor_to_hour(alert.since) - 1, *open_starts])


def is_evidence_withdrawn(alert: Alert, context: RuleContext) -> bool:
    """Return True, and close the incident's interval, if all its hours are healthy, including the open one."""
    hours = Period(get_evidence_start(alert, context.rule_states), context.hours.end + 1)
    if is_withdrawn := all(group.is_healthy.all() for group in _classify_hours(replace(context, hours=hours))):
        context.rule_states.scores_broken.close_interval(context.hours.end)
    return is_withdrawn


def _open_incident(context: RuleContext, group: _ClassifiedHours, index: int, at: datetime) -> RuleResult:
    counts, hour = context.counts, int(group.health.hours[group.indexes][index])
    context.rule_states.scores_broken.open_interval(max(hour - HOURS_PER_DAY, group.baseline_end))

    is_unusable = group.is_unusable[index]
    window = group.health.find_window(hour, min(_UNUSABLE_WINDOW_ROWS if is_unusable else _MODAL_WINDOW_ROWS))
    class_index, scores = 1 if is_unusable else int(group.is_constant[:, index].argmax()), counts.sum_scores(window)
    scores = filter_table(scores, scores["of_class"] == class_index)
    fault = measure_unusable_scores(counts.get_faults(window), scores) if is_unusable else measure_modal_bin(scores)
    scope = "" if is_unusable or context.model.is_binary else f" for {format_name(counts.layout.classes[class_index])}"
    explanation = Explanation(
        f"Scores are broken: on {format_date(hour_to_datetime(hour))}, {format_percent(fault.fraction)} of the latest "
        f"{format_count(fault.row_count, 'score')}{scope} were {fault.description}. "
        "Decisions made on them cannot be trusted.",
        f"{BROKEN_SCORES_ACTION} If this is intended, accept it with `recall-monitor rebaseline`.",
    )
    return RuleResult(at, ALERT_KEY, Status.FIRING, explanation, hour=hour)


# Comparison with the baseline


def _classify_hours(context: RuleContext) -> Iterator[_ClassifiedHours]:
    """Yield groups lazily, so that an incident in one group is excluded from the baseline of the next."""
    counts, hours, reference = context.counts, context.hours, context.reference
    health = _compute_score_health(counts, hours)
    first = int(np.searchsorted(health.hours, hours.start))
    if first == len(health.hours) or counts.span is None:
        return
    indexes, evaluated_hours = slice(first, None), health.hours[first:]
    if not (
        context.firing_alerts
        or (health.unusable_fractions[:, indexes] > UNUSABLE_FRACTION_INCREASE).any()
        or (health.modal_fractions[:, 0, indexes] > MODAL_BIN_FRACTION_INCREASE).any()
    ):  # the common case: no baseline could make an hour broken, so none is read
        is_broken = np.zeros(len(evaluated_hours), bool)
        yield _ClassifiedHours(
            health=health,
            indexes=indexes,
            baseline_end=hours.start,
            is_unusable=is_broken,
            is_constant=is_broken[None],
            is_healthy=~is_broken,
        )
    elif reference:
        yield _compare_with_baseline(context, health, indexes, _compute_score_health(counts, reference), reference)
    else:
        # While learning, the baseline is the past. It advances hourly for two days, and then at each midnight.
        history_start = hours.start // HOURS_PER_DAY * HOURS_PER_DAY - _MAX_WINDOW_HOURS
        history = _compute_score_health(counts, Period(history_start, hours.end))
        is_early = evaluated_hours < counts.span.start + 2 * HOURS_PER_DAY
        ends = np.where(is_early, evaluated_hours, evaluated_hours // HOURS_PER_DAY * HOURS_PER_DAY)
        for end, offset, size in zip(*np.unique(ends, return_index=True, return_counts=True), strict=True):
            period = Period(int(end) - _MAX_WINDOW_HOURS, int(end))
            yield _compare_with_baseline(context, health, slice(first + offset, first + offset + size), history, period)


def _compare_with_baseline(
    context: RuleContext, health: _ScoreHealth, indexes: slice, history: _ScoreHealth, period: Period
) -> _ClassifiedHours:
    """The baseline is the hours of `history` that are in `period` and in no incident."""
    mask = (period.start <= history.hours) & (history.hours < period.end)
    mask &= context.rule_states.scores_broken.is_outside(history.hours)
    baseline_unusable, baseline_modal = (
        _compute_typical_daily_max(fractions[..., mask], history.hours[mask])
        for fractions in (history.unusable_fractions, history.modal_fractions)
    )
    # With under a day of baseline, only a gross fault is distinguishable from the daily cycle.
    is_short = not mask.any() or period.end - history.hours[mask][0] < HOURS_PER_DAY

    expected, row_counts = np.nan_to_num(baseline_unusable, nan=0.0)[:, None], health.window_row_counts[:, indexes]
    increase = health.unusable_fractions[:, indexes] - expected
    min_increase = _SHORT_BASELINE_INCREASE if is_short else UNUSABLE_FRACTION_INCREASE
    is_increased = increase > np.where(np.isnan(baseline_unusable), _NO_BASELINE_INCREASE, min_increase)[:, None]
    is_increased &= increase * row_counts >= _MIN_EXCESS_UNUSABLE_COUNT
    is_increased &= increase > _FIRING_Z * np.sqrt(expected * (1 - expected) / row_counts)
    is_usable = increase[0] < UNUSABLE_FRACTION_INCREASE / 2

    # Scores with many ties are constant only if almost no row remains outside the modal bin, in a large enough window.
    modal, remainder = health.modal_fractions[..., indexes], 1 - baseline_modal
    is_large_enough = remainder * _MODAL_WINDOW_ROWS >= _MIN_EXPECTED_REMAINDER
    windows, has_window = (np.arange(len(modal)), is_large_enough.argmax(axis=1)), is_large_enough.max(axis=1)[:, None]
    remainder_ratio = (1 - modal[windows]) / np.where(has_window, remainder[windows][:, None], np.nan)
    is_constant = remainder_ratio < CONSTANT_SCORE_REMAINDER_RATIO ** (2 if is_short else 1)
    # Scores with few ties are also broken if a part of the rows falls back to one value.
    has_few_ties = (baseline_modal[:, 1:2] < MODAL_BIN_FRACTION_INCREASE) & (not is_short)
    modal_increase = modal[:, :2] - baseline_modal[:, :2, None]
    has_new_mode = has_few_ties & (modal_increase[:, 0] > MODAL_BIN_FRACTION_INCREASE / 2)
    is_suspect = (remainder_ratio < _HEALTHY_REMAINDER_RATIO) | has_new_mode | (has_window & np.isnan(remainder_ratio))
    return _ClassifiedHours(
        health=health,
        indexes=indexes,
        baseline_end=period.end,
        is_unusable=is_increased.any(axis=0) & ~is_usable,
        is_constant=is_constant | (has_new_mode & (modal_increase[:, 1] > MODAL_BIN_FRACTION_INCREASE)),
        is_healthy=is_usable & ~is_suspect.any(axis=0),
    )


def _compute_typical_daily_max(fractions: Floats, hours: NDArray[np.int64]) -> Floats:
    """Reduce the last axis, which is `hours`, to the `_BASELINE_QUANTILE` of its daily maxima; NaN if it is empty."""
    if not len(hours):
        return np.full(fractions.shape[:-1], np.nan)
    maxima = np.sort(np.fmax.reduceat(fractions, np.unique(hours // HOURS_PER_DAY, return_index=True)[1], axis=-1))
    ranks = np.ceil(_BASELINE_QUANTILE * (np.isfinite(maxima).sum(axis=-1, keepdims=True) - 1)).astype(int)
    return np.take_along_axis(maxima, ranks, axis=-1)[..., 0]


# Windows of rows


def _compute_score_health(counts: Counts, period: Period) -> _ScoreHealth:
    """The result covers `period` and as many earlier hours as its windows need."""
    period = Period(_find_lookback_start(counts, period.start), period.end)
    usable, heavy_bins = _find_heavy_bins(counts, period)
    unusable = get_hourly_traffic(counts, period).unusable_score_count
    active = np.flatnonzero(usable + unusable)
    usable, unusable, hours = usable[active], unusable[active], active + period.start

    starts = _find_window_starts(usable + unusable, hours, _UNUSABLE_WINDOW_ROWS)
    window_row_counts, unusable_counts = _compute_window_sums(np.array([usable + unusable, unusable]), starts)
    starts = _find_window_starts(usable, hours, _MODAL_WINDOW_ROWS)
    modal_counts = np.zeros((len(counts.layout.classes), len(_MODAL_WINDOW_ROWS), len(hours)))
    for class_index, class_counts in enumerate(modal_counts):
        bin_hours, _, bins, row_counts = heavy_bins[:, heavy_bins[1] == class_index]
        distinct_bins, bin_indexes = np.unique(bins, return_inverse=True)
        for first in range(0, len(distinct_bins), _BINS_PER_CHUNK):
            mask = bin_indexes // _BINS_PER_CHUNK == first // _BINS_PER_CHUNK
            chunk = np.zeros((min(_BINS_PER_CHUNK, len(distinct_bins) - first), len(hours)))
            chunk[bin_indexes[mask] - first, hours.searchsorted(bin_hours[mask])] = row_counts[mask]
            np.maximum(class_counts, _compute_window_sums(chunk, starts).max(axis=0), out=class_counts)
    return _ScoreHealth(
        hours=hours,
        row_counts=usable + unusable,
        unusable_fractions=unusable_counts / window_row_counts,
        window_row_counts=window_row_counts,
        modal_fractions=modal_counts / _compute_window_sums(usable[None], starts),
    )


def _find_lookback_start(counts: Counts, hour: int) -> int:
    """Return a midnight early enough to fill every window that ends with `hour` or later."""
    day, row_count = hour // HOURS_PER_DAY, 0
    while row_count < max(_MODAL_WINDOW_ROWS) and HOURS_PER_DAY * day > hour - _MAX_WINDOW_HOURS:
        if (day := day - 1) in counts.days:
            scores = counts.days[day].summed_scores  # it counts each row once for each scored class
            row_count += int(scores["row_count"][scores["of_class"] == scores["of_class"].max(initial=0)].sum())
    return HOURS_PER_DAY * day


def _find_heavy_bins(counts: Counts, period: Period) -> tuple[Floats, NDArray[np.int64]]:
    """Return each hour's count of usable scores, and the bins that have at least `_MIN_BIN_FRACTION` of it.

    The four rows of the second array are the hour, the class index, the bin and its row count.
    """
    usable, heavy_bins = np.zeros(period.hour_count), [np.zeros((4, 0), np.int64)]
    for scores in filter(len, map(counts.get_scores, split_period(counts, period))):
        hours, classes, bins = (np.ascontiguousarray(scores[name]) for name in ("hour", "of_class", "bin"))
        is_new_group = (hours[1:] != hours[:-1]) | (bins[1:] != bins[:-1]) | (classes[1:] != classes[:-1])
        group_starts = np.flatnonzero(np.concatenate([[True], is_new_group]))
        row_counts = np.add.reduceat(scores["row_count"], group_starts, dtype=np.int64)
        hours, classes, bins = hours[group_starts], classes[group_starts], bins[group_starts]
        usable += np.bincount(hours - period.start, row_counts * (classes == classes[0]), period.hour_count)
        is_heavy = row_counts >= _MIN_BIN_FRACTION * usable[hours - period.start]
        heavy_bins.append(np.array([values[is_heavy] for values in (hours, classes, bins, row_counts)], np.int64))
    return usable, np.concatenate(heavy_bins, axis=1)


def _find_window_starts(row_counts: Floats, hours: NDArray[np.int64], sizes: tuple[int, ...]) -> NDArray[np.intp]:
    """Return the first index of the shortest window with each of `sizes` rows, shape (size, hour); -1 if none."""
    cumulative = np.concatenate([[0], np.cumsum(row_counts)])
    starts = cumulative.searchsorted(cumulative[1:] - np.array(sizes)[:, None], side="right") - 1
    return np.where(hours - hours[starts] < _MAX_WINDOW_HOURS, starts, -1)


def _compute_window_sums(values: Floats, starts: NDArray[np.intp]) -> Floats:
    """Sum `values`, shape (series, hour), to shape (series, size, hour); NaN where `starts` is -1."""
    cumulative = values.cumsum(axis=1)
    sums = np.concatenate([cumulative - values, np.full((len(values), 1), np.nan)], axis=1).take(starts, axis=1)
    return np.asarray(np.subtract(cumulative[:, None], sums, out=sums))
