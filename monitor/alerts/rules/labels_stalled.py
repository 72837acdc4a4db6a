"""LabelsStalled: far fewer labels arrive than expected, for flagged rows, unflagged rows or false negatives.

Each window is compared with the lowest window of the reference, so the pauses that the reference had (nights,
weekends, the wait for a batch load) are not stalls. Labels that reach the table back-dated are tested only up to
the watermark of their series: see `monitor.alerts.load_delay`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from monitor.alerts.load_delay import SNAPSHOT_HOURS, LoadDelay
from monitor.alerts.tracker import RuleContext, RuleResult, Status
from monitor.alerts.traffic import ANSCOMBE_OFFSET
from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection.baseline import Baseline
from monitor.detection.detector import get_lookback_days
from monitor.detection.series import group_evaluation_hours_by_day, iter_overall_events
from monitor.formatting import format_datetime, format_duration, format_percent
from monitor.labels.events import (
    FALSE_NEGATIVE,
    NEGATIVE_LABEL_KINDS,
    POSITIVE_LABEL_KINDS,
    TRUE_POSITIVE,
    BoolArray,
    DecisionGroup,
    IntArray,
    LabelKind,
    sum_by_group,
)
from monitor.labels.reference_delay import LabelArrivalModel
from monitor.results import AlertKey, Explanation
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period, hour_to_datetime

ALERT_KEY = AlertKey("LabelsStalled")
# The series axis. False negatives are a series of their own, since a broken feed may write every label as negative.
_UNFLAGGED, _FLAGGED, _FALSE_NEGATIVES = DecisionGroup.UNFLAGGED, DecisionGroup.FLAGGED, len(DecisionGroup)
# The names are stored. If several series stall in one hour, the last of them supplies the text.
_SERIES_NAMES = {_FLAGGED: "flagged", _UNFLAGGED: "unflagged", _FALSE_NEGATIVES: "misses"}
_INTERVAL_HOURS, _MAX_LAG_DAYS = 6, 90  # Policy: the time between evaluations, and the longest label delay counted.
_WINDOW_HOURS = np.array([12, 24, 48, 96, 192, 384])  # Policy: short for high volumes, long for low ones.
# Calibrated: the fraction of the expected labels under which a series is stalled, and the z-score of the shortfall;
# the fraction and the count from which it has resumed.
_STALLED_FRACTION, _FIRING_Z, _RESUMED_FRACTION, _RESUMED_MIN_COUNT = 0.5, 4.0, 0.7, 3
_POSITIVE_ONLY_LABEL_RATIO = 0.05  # Policy: a series is positive-only under this ratio of negative to positive labels.
# Calibrated: for a positive-only series, whose count also varies with the prior and with recall: its stalled fraction,
# a factor on its expected count, and the pseudo-count in its recent level.
_POSITIVE_ONLY_STALLED_FRACTION, _POSITIVE_ONLY_FACTOR, _LEVEL_PSEUDO_COUNT = 0.05, 0.7, 5


class _LabelArrivals:
    """The rows by hour of scoring and the cumulative labels by hour of arrival, shape (series, hour)."""

    def __init__(self, counts: Counts, period: Period, max_lag: int) -> None:
        self.period, self._max_lag, size = period, max_lag, period.hour_count
        arrived, total, flagged = np.zeros(len(LabelKind) * size), np.zeros(size), np.zeros(size)
        for series, labels in iter_overall_events(counts, period):
            labels = labels.select_where(labels.lag < max_lag).select_arrived_before(period.end)
            np.add.at(arrived, labels.kind * size + labels.arrival_hour - period.start, labels.weight)
            for sums, events in (total, series.rows), (flagged, series.flagged):
                np.add.at(sums, events.hour - period.start, events.weight)
        self._row_weights = np.array([total - flagged, flagged, total - flagged])
        self.cumulative_labels = _sum_by_series(arrived.reshape(-1, size)).cumsum(axis=1)

    def compute_cumulative_counts(self, arrival: LabelArrivalModel, units: Floats) -> tuple[Floats, Floats]:
        """Return the observed and expected labels. `units` is the weight of one effective label of each series."""
        pmf = np.diff(arrival.delay_curves.cdf[:, : self._max_lag], prepend=0)
        kernel = _sum_by_series(pmf * arrival.label_rate[:, None])
        size = 1 << (self.period.hour_count + self._max_lag).bit_length()
        expected = np.fft.irfft(np.fft.rfft(self._row_weights, size) * np.fft.rfft(kernel, size), size)
        expected = expected[:, : self.period.hour_count].cumsum(axis=1)
        return self.cumulative_labels / units[:, None], expected / units[:, None]


class _WindowTests(NamedTuple):
    """Each array has shape (series, last hour, window length)."""

    observed: Floats
    expected: Floats
    is_stalled: BoolArray
    is_resumed: BoolArray


class _StallTester:
    """Tests windows of `current` under one baseline."""

    def __init__(
        self, model: ModelSpec, current: _LabelArrivals, reference: _LabelArrivals, baseline: Baseline
    ) -> None:
        self.baseline, self._start, arrival = baseline, current.period.start, baseline.label_arrival
        is_declared = [model.outcomes.missing.is_assumed_negative(flagged) for flagged in (False, True)]
        negative_rates, positive_rates = arrival.label_rate[[NEGATIVE_LABEL_KINDS, POSITIVE_LABEL_KINDS]]
        is_positive_only = np.append((negative_rates < _POSITIVE_ONLY_LABEL_RATIO * positive_rates) | is_declared, True)
        positive_units = baseline.effective_unit.max(axis=0)[[FALSE_NEGATIVE, TRUE_POSITIVE, FALSE_NEGATIVE]]
        units = np.where(is_positive_only, positive_units, arrival.kish_weight[[_UNFLAGGED, _FLAGGED, _UNFLAGGED]])
        self._is_positive_only = is_positive_only[:, None, None]
        self._cumulative_counts = current.compute_cumulative_counts(arrival, units)

        # The reference's windows are a third shorter, which allows for a late load or a long weekend.
        indexes = np.arange(_INTERVAL_HOURS - 1, reference.period.hour_count, _INTERVAL_HOURS)
        observed, expected = (
            _sum_windows(cumulative, indexes, _WINDOW_HOURS * 2 // 3)
            for cumulative in reference.compute_cumulative_counts(arrival, units)
        )
        min_ratios = np.minimum(1, ((observed + np.sqrt(observed) + 1) / (expected + 1)).min(axis=1, keepdims=True))
        # A window of over two thirds of the reference has too few precedents, and never fires.
        self._min_ratios = min_ratios * (2 * reference.period.hour_count >= 3 * _WINDOW_HOURS)

    def test_windows(self, hours: IntArray) -> _WindowTests:
        """Test the windows that end with each of `hours`."""
        observed, expected = (_sum_windows(cumulative, hours - self._start) for cumulative in self._cumulative_counts)
        # The ratio of observed to expected labels in the part of the longest window that precedes each window.
        level = (observed[..., -1:] - observed + _LEVEL_PSEUDO_COUNT) / (
            expected[..., -1:] - expected + _LEVEL_PSEUDO_COUNT
        )
        factor = np.where(self._is_positive_only, _POSITIVE_ONLY_FACTOR * np.minimum(1, level), 1)
        min_expected = expected * self._min_ratios * factor
        fraction = np.where(self._is_positive_only, _POSITIVE_ONLY_STALLED_FRACTION, _STALLED_FRACTION)
        z_scores = 2 * (np.sqrt(min_expected) - np.sqrt(observed + ANSCOMBE_OFFSET))
        is_stalled = (observed < fraction * min_expected) & (z_scores > _FIRING_Z)
        is_resumed = (observed > fraction * _RESUMED_FRACTION / _STALLED_FRACTION * expected) & (
            observed >= _RESUMED_MIN_COUNT
        )
        # If false negatives have doubled, missing true positives are a drop in recall and not a stall.
        has_doubled = (observed > 2 * expected + 2 * np.sqrt(expected) + 1)[_FALSE_NEGATIVES].any(axis=1, keepdims=True)
        is_stalled[_FLAGGED] &= ~(self._is_positive_only[_FLAGGED] & has_doubled)
        is_stalled[_FALSE_NEGATIVES] &= is_resumed[_UNFLAGGED] & ~self._is_positive_only[_UNFLAGGED]
        return _WindowTests(observed=observed, expected=expected, is_stalled=is_stalled, is_resumed=is_resumed)

    def test_delayed_windows(self, hours: IntArray, delays: list[int]) -> list[_WindowTests]:
        """Return, for each series, the tests of the windows that end `delays[series]` hours before `hours`."""
        by_delay = {delay: self.test_windows(np.maximum(hours - delay, self._start)) for delay in set(delays)}
        return [by_delay[delay] for delay in delays]


def evaluate_labels_stalled(context: RuleContext) -> Iterator[RuleResult]:
    """The alert fires while any series is stalled."""
    state, is_firing = context.rule_states.labels_stalled, context.tracker.is_firing(ALERT_KEY)
    hours_by_day = group_evaluation_hours_by_day(context.hours, _INTERVAL_HOURS)
    load_delays = [state.load_delays.setdefault(_SERIES_NAMES[series], LoadDelay()) for series in sorted(_SERIES_NAMES)]
    if not ((previous_delay := get_label_load_delay(context)) or hours_by_day or is_firing):
        return
    max_lag, end = HOURS_PER_DAY * get_lookback_days(context.model, _MAX_LAG_DAYS), context.hours.end
    start = context.hours.start - max(int(_WINDOW_HOURS[-1]), SNAPSHOT_HOURS) - max_lag - previous_delay
    current = _LabelArrivals(context.counts, Period(start, end), max_lag)
    load_starts = [
        load_delay.observe_counts(hourly_counts, end)
        for load_delay, hourly_counts in zip(load_delays, np.diff(current.cumulative_labels), strict=True)
    ]
    if context.reference is None:
        return
    delays = [load_delay.get_delay_hours() for load_delay in load_delays]
    delays[_FALSE_NEGATIVES] = max(delays[_FALSE_NEGATIVES], delays[_UNFLAGGED])
    # The episodes take precedence, since the lifecycle may have resolved the alert or reset this state.
    default_hours = {_SERIES_NAMES[series]: context.hours.start for series in DecisionGroup}
    stalled_hours = state.stalled_hours = (state.stalled_hours or default_hours) if is_firing else {}

    backfilled = {
        series: name for series, name in _SERIES_NAMES.items() if load_starts[series] <= stalled_hours.get(name, -1)
    }
    if not (hours_by_day or backfilled):
        return
    estimator = context.estimator_cache.get_estimator(context.counts, context.model, context.reference)
    reference, tester = _LabelArrivals(context.counts, context.reference, max_lag), None
    if backfilled and (baseline := estimator.get_baseline((end - 1) // HOURS_PER_DAY)):
        tester = _StallTester(context.model, current, reference, baseline)
        for series, name in backfilled.items():
            hours = np.array([stalled_hours[name], end - 1 - delays[series]]).clip(start, end - 1)
            if not tester.test_windows(hours).is_stalled[series].any():
                del stalled_hours[name]
        if not stalled_hours:
            yield RuleResult(hour_to_datetime(end), ALERT_KEY, Status.OK)
            return

    for hours in hours_by_day:
        if baseline := estimator.get_baseline(int(hours[0]) // HOURS_PER_DAY):
            if tester is None or tester.baseline is not baseline:
                tester = _StallTester(context.model, current, reference, baseline)
            tests = tester.test_delayed_windows(hours, delays)
            if stalled_hours or any(tests[series].is_stalled[series].any() for series in _SERIES_NAMES):
                yield from _evaluate_hours(context, hours, tests, delays)


def get_label_load_delay(context: RuleContext) -> int:
    """Return the number of most recent hours whose labels may still be waiting for a regular load."""
    return max(
        (delay.get_delay_hours() for delay in context.rule_states.labels_stalled.load_delays.values()), default=0
    )


def _evaluate_hours(
    context: RuleContext, hours: IntArray, tests: list[_WindowTests], delays: list[int]
) -> Iterator[RuleResult]:
    state = context.rule_states.labels_stalled
    for hour_index, hour in enumerate(hours.tolist()):
        for series, name in _SERIES_NAMES.items():
            observed, expected, is_stalled, is_resumed = (values[series, hour_index] for values in tests[series])
            watermark = hour - delays[series]
            window_starts = watermark + 1 - _WINDOW_HOURS
            if (stalled_hour := state.stalled_hours.get(name)) is not None:
                is_after_stall = window_starts > min(stalled_hour, watermark - _WINDOW_HOURS[1])
                if (is_resumed & is_after_stall)[1:].any() and not (is_stalled[0] or watermark < stalled_hour <= hour):
                    del state.stalled_hours[name]
                    state.resumed_hours[name] = watermark
                continue
            # A window that overlaps a resolved stall is no evidence of a new one, unless the clock was set back.
            resumed_hour = state.resumed_hours.get(name, np.inf)
            if (is_new := is_stalled & ((window_starts > resumed_hour) | (resumed_hour > hour))).any():
                state.stalled_hours[name], index = watermark, int(is_new.argmax())
                window = Period(int(window_starts[index]), watermark + 1)
                explanation = _explain_stall(series, observed[index] / expected[index], window, delays[series])
                yield RuleResult(hour_to_datetime(hour + 1), ALERT_KEY, Status.FIRING, explanation)
        if not state.stalled_hours:
            yield RuleResult(hour_to_datetime(hour + 1), ALERT_KEY, Status.OK)


def _sum_by_series(by_label_kind: Floats) -> Floats:
    return np.array([*sum_by_group(by_label_kind), by_label_kind[LabelKind.FALSE_NEGATIVE]])


def _sum_windows(cumulative: Floats, last_indexes: IntArray, lengths: IntArray = _WINDOW_HOURS) -> Floats:
    """Return the window sums, shape (series, last index, length), from cumulative sums of shape (series, hour)."""
    before = last_indexes[:, None] - lengths
    sums = cumulative[:, last_indexes, None] - cumulative[:, np.maximum(before, 0)] * (before >= 0)
    return np.asarray(np.maximum(0, sums))


def _explain_stall(series: int, fraction: float, window: Period, delay: int) -> Explanation:
    duration, name = format_duration(window.hour_count), _SERIES_NAMES[series]
    period = f"{duration} to {format_datetime(hour_to_datetime(window.end))}" if delay else f"last {duration}"
    amount = "None" if fraction == 0 else f"Only {format_percent(fraction)}"
    if series == _FALSE_NEGATIVES:
        return Explanation(
            f"{amount} of the usual misses were reported in the {period}, though unflagged "
            "rows still get labels. If they are all being written as negative, a fall in recall goes unseen.",
            "Check that the job that records outcomes can still mark an unflagged row as positive. If the "
            "model really has stopped missing, accept it with `recall-monitor rebaseline`.",
        )
    return Explanation(
        f"{amount} of the labels due for {name} rows came in the {period}. "
        "Until they come, a fall in recall may go unseen.",
        f"Check the job or the team that records outcomes for {name} rows. If labelling has changed for good, "
        "accept it with `recall-monitor rebaseline`.",
    )
