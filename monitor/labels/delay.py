"""Chain-ladder estimator of label delay: delay curves, label rates, maturity and stalls, from the recent history.

A delay curve is the cumulative distribution of the lag, on DELAY_GRID_HOURS. There is one for each label type
(background or minority) and decision group. The age of a row is the longest lag that could have been observed for it.
Constants marked as calibrated were chosen by hand on simulated streams; no script reproduces them.
"""

from datetime import datetime
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from monitor.config import ModelSpec
from monitor.config.model import DEFAULT_HISTORY
from monitor.counts import Counts
from monitor.counts.tables import LAG_STEPS
from monitor.labels.correction import LabelingParameters
from monitor.labels.daily_aggregates import (
    BACKGROUND,
    DELAY_GRID_HOURS,
    LABEL_TYPES,
    MINORITY,
    DailyLabelAggregates,
    get_daily_aggregates,
)
from monitor.labels.events import DecisionGroup
from monitor.stats.intervals import Floats, safe_divide
from monitor.time_utils import HOUR, HOURS_PER_DAY, Period, count_hours, floor_to_hour, hour_to_datetime

# Derived: the sizes of the axes [label_type, group].
_CURVES_SHAPE = (len(LABEL_TYPES), len(DecisionGroup))
# Policy: rows are mature at the age by which this fraction of their labels has arrived.
MATURE_ARRIVED_FRACTION = 0.99
# Policy: the curves are fitted to the latest cohorts that reach both limits, so that they follow a changed process.
_MIN_FIT_WINDOW_HOURS, _MIN_FIT_WINDOW_LABELS = 56 * HOURS_PER_DAY, 1000
# Policy: without `outcomes.maturity`, the age of the history at which no further labels are expected.
_DEFAULT_SETTLING_HOURS = 28 * HOURS_PER_DAY
# Policy: cohorts are hours while the history has at most this many days, and days afterwards.
_MAX_HOURLY_COHORT_DAYS = 4
# Policy: the age of a history ignores this fraction of its oldest rows.
_IGNORED_OLDEST_FRACTION = 0.01
# Calibrated: a group is stalled if no minority label arrived for this many hours, in which this many were expected.
_STALL_MIN_HOURS, _STALL_MIN_OVERDUE_LABELS = 6, 15
# Calibrated: tail growth is the fraction of a curve's labels that arrived after _TAIL_START times the oldest age.
# Below the minimum the unobserved tail is ignored, and above the maximum the curve is unusable.
_TAIL_START, _MIN_TAIL_GROWTH, _MAX_TAIL_GROWTH = 0.7, 0.03, 0.25
# Calibrated: unobserved tail / tail growth ** 2, approximately, for log-normal and exponential lags.
_TAIL_PER_SQUARED_GROWTH = 7
# Calibrated: an unsettled history must be older than a multiple of a quantile of the lag: (quantile, multiple).
# The second pair applies below _MIN_LABEL_COUNT labels.
_MIN_HISTORY_AGE, _MIN_HISTORY_AGE_IF_SPARSE, _MIN_LABEL_COUNT = (0.5, 2.5), (1, 10), 10
# Policy: the label rates up to which a group is an audit, from which it is reviewed, and above which it is complete.
_AUDIT_LABEL_RATE, _REVIEW_LABEL_RATE, _COMPLETE_LABEL_RATE = 0.5, 0.8, 0.95


class ChainLadderDelayModel:
    """How the labels of `counts` arrive, as of the time `at`. With `is_replay`, the open hour is ignored.

    Attributes:
        maturity_hours: the configured maturity, or else the estimated one; None if neither exists.
        watermark_hours: by group, the hour up to which minority labels have arrived; the current hour unless stalled.
        unavailable_reasons: by group, why its curves cannot be used; None if they can.
        label_rates: by group, the fraction of rows that ever get a label; NaN if no row is old enough.
        label_counts: the number of labels, with axes [label_type, group].
        has_unobserved_tail: whether a curve still grows at the age of the oldest rows.
    """

    def __init__(self, counts: Counts, model: ModelSpec, at: datetime, is_replay: bool) -> None:
        self._model, self._layout, self._current_hour = model, counts.layout, floor_to_hour(at)
        self._open_hour_fraction = 0.0 if is_replay else (at - hour_to_datetime(self._current_hour)) / HOUR
        self._missing_means_negative = np.array(
            [model.outcomes.missing.is_assumed_negative(bool(group)) for group in DecisionGroup]
        )
        self.maturity_hours, self.has_unobserved_tail, self._final_age = model.maturity_hours, False, 0
        self.watermark_hours = [self._current_hour for _ in DecisionGroup]
        self.unavailable_reasons: list[Literal["short_history", "positive_only"] | None] = [None for _ in DecisionGroup]
        self._curves, self._tails = np.ones((*_CURVES_SHAPE, len(DELAY_GRID_HOURS))), np.zeros(_CURVES_SHAPE)

        history_hours = count_hours(model.history or DEFAULT_HISTORY)
        if not model.history:
            history_hours = max(history_hours, (self.maturity_hours or 0) + _DEFAULT_SETTLING_HOURS)
        first_day = -((history_hours - self._current_hour) // HOURS_PER_DAY)
        days = list(get_daily_aggregates(counts, Period(first_day * HOURS_PER_DAY, self._current_hour)).values())
        self._cohorts = _Cohorts(days, self._current_hour)
        self.label_counts = self._cohorts.count_labels(self._current_hour).sum(axis=0)
        if model.outcomes.time:
            self._fit_curves(days)
        self.label_rates = np.array([self._estimate_label_rate(group) for group in DecisionGroup])
        for group in DecisionGroup:
            if model.outcomes.time:
                self._extrapolate_tail(group)
            elif self._is_positive_only(group):
                self.unavailable_reasons[group] = "positive_only"

    def is_stalled(self, group: DecisionGroup) -> bool:
        return self.watermark_hours[group] < self._current_hour

    @property
    def late_false_negative_fraction(self) -> float:
        """The fraction of false negatives whose label arrives after their row has been presumed negative."""
        curve = self._curves[MINORITY, DecisionGroup.UNFLAGGED]
        late_fraction = 1 - float(np.interp(self.maturity_hours or 0, DELAY_GRID_HOURS, curve))
        return late_fraction if self._missing_means_negative[DecisionGroup.UNFLAGGED] else 0.0

    @property
    def labeling_parameters(self) -> LabelingParameters:
        groups = (np.arange(len(self._layout.classes)) != self._layout.background).astype(int)
        has_probabilities = bool(self._model.predictions.label_probability)
        has_unit_rate = self._missing_means_negative | (has_probabilities & (self.label_rates > 0))
        return LabelingParameters(
            background=self._layout.background,
            label_rate=np.where(has_unit_rate, 1, self.label_rates)[groups],
            missing_means_negative=self._missing_means_negative[groups],
            is_stalled=np.array([self.is_stalled(group) for group in DecisionGroup])[groups],
            has_delay_curve=np.array([reason is None for reason in self.unavailable_reasons])[groups],
            curve_label_count=self.label_counts[MINORITY, groups],
            tail_relative_variance=self._tails.sum(axis=0)[groups] ** 2,
            has_label_probabilities=has_probabilities,
        )

    def compute_arrived_fraction(self, is_minority: bool, group: DecisionGroup, ages: ArrayLike) -> Floats:
        """Return the fraction of the eventual labels that has arrived by `ages`, in hours; 0 at an age of -1."""
        label_type, lags = (MINORITY, DELAY_GRID_HOURS) if is_minority else (BACKGROUND, LAG_STEPS)
        curve = self._curves[label_type, group, DELAY_GRID_HOURS.searchsorted(lags)]
        fractions, final_age = np.interp(np.asarray(ages), np.append(-1, lags), np.append(0, curve)), self._final_age
        if self._missing_means_negative[group] and self.maturity_hours is not None:
            final_age = self.maturity_hours
            fractions = safe_divide(fractions, np.interp(final_age, lags, curve), 0.0)
        return np.asarray(np.where(np.asarray(ages) >= final_age, 1, fractions) / (1 + self._tails[label_type, group]))

    def compute_minority_arrived_fraction(self, group: DecisionGroup, hours: NDArray[np.int64]) -> Floats:
        """Return the arrived fraction of the minority labels of the rows scored in each of `hours`."""
        if not self._model.outcomes.time:
            return np.ones(len(hours))
        open_fraction = 0.0 if self.is_stalled(group) else self._open_hour_fraction
        fractions = self.compute_arrived_fraction(True, group, self.watermark_hours[group] - 1 - hours + open_fraction)
        if open_fraction:
            # The counts hold only the rows of the open hour that have been scored so far.
            immediate = self.compute_arrived_fraction(True, group, 0)
            fractions[hours == self._current_hour] = immediate * (open_fraction + (1 - open_fraction) * immediate)
        return fractions

    def compute_background_arrived_fraction(self, group: DecisionGroup, hours: NDArray[np.int64]) -> Floats:
        """Return the same for background labels, which count as arrived once their rounded-up lag has elapsed."""
        if not self._model.outcomes.time:
            return np.ones(len(hours))
        lag_indexes = DELAY_GRID_HOURS.searchsorted(self._current_hour - 1 - hours, side="right")
        fractions = np.append(0, self._curves[BACKGROUND, group])[lag_indexes]
        return np.asarray(fractions / (1 + self._tails[BACKGROUND, group]))

    def _fit_curves(self, days: list[DailyLabelAggregates]) -> None:
        """Fit the curves and the maturity. The curves of a stalled group are fitted as of the start of its stall."""
        self._curves, self._support = self._cohorts.fit_curves(self._current_hour)
        end_hour = self._current_hour + bool(self._open_hour_fraction)
        last_arrivals = [_find_last_arrival_hour(days, group, end_hour) for group in DecisionGroup]
        # No minority labels on flagged rows can also be a collapse, so that is a stall only if neither group has any.
        tested_groups = {DecisionGroup.UNFLAGGED: [DecisionGroup.UNFLAGGED], DecisionGroup.FLAGGED: [*DecisionGroup]}
        for group, idle_groups in tested_groups.items():
            stall_hour = max(last_arrivals[idle_group] for idle_group in idle_groups) + 1
            can_stall = group is DecisionGroup.UNFLAGGED or self._missing_means_negative[group]
            if can_stall and 0 < stall_hour <= self._current_hour - _STALL_MIN_HOURS:
                curves, support = self._cohorts.fit_curves(stall_hour)
                overdue = sum(self._cohorts.estimate_overdue_labels(curves, idle, stall_hour) for idle in idle_groups)
                if overdue >= _STALL_MIN_OVERDUE_LABELS:
                    self.watermark_hours[group] = stall_hour
                    self._curves[:, group], self._support[:, group] = curves[:, group], support[:, group]

        for group in DecisionGroup:
            # A label type that has not been observed is assumed to have the other type's delay.
            if not self.label_counts[BACKGROUND, group]:
                self._curves[BACKGROUND, group] = self._curves[MINORITY, group]
            elif not self.label_counts[MINORITY, group] and not self._missing_means_negative[group]:
                self._curves[MINORITY, group] = self._curves[BACKGROUND, group]
        is_required = self.label_counts > 0
        is_required[BACKGROUND] &= ~self._missing_means_negative
        mature_age = int(DELAY_GRID_HOURS[(self._curves[is_required] >= MATURE_ARRIVED_FRACTION).all(axis=0).argmax()])
        if self.maturity_hours is None and is_required.any():
            self.maturity_hours = mature_age
        self._final_age = max(mature_age, self.maturity_hours or 0)

    def _estimate_label_rate(self, group: DecisionGroup) -> float:
        """Estimate from the latest _DEFAULT_SETTLING_HOURS of the cohorts that have passed both median lags."""
        ages, row_counts = self.watermark_hours[group] - self._cohorts.end_hours, self._cohorts.row_counts[:, group]
        fractions = self._curves[:, group, np.maximum(DELAY_GRID_HOURS.searchsorted(ages, side="right") - 1, 0)]
        min_age = 0 if self._model.outcomes.time else self.maturity_hours or 0
        is_usable = (ages >= min_age) & (fractions.min(axis=0) >= 0.5) & (row_counts > 0)
        is_usable &= ages < ages[is_usable].min(initial=2**31) + _DEFAULT_SETTLING_HOURS
        labels = self._cohorts.count_labels(self.watermark_hours[group])[is_usable, :, group] / fractions.T[is_usable]
        return float(np.minimum(safe_divide(labels.sum(), row_counts[is_usable].sum()), 1))

    def _extrapolate_tail(self, group: DecisionGroup) -> None:
        """Estimate the labels whose lag exceeds the age of the history, or mark the group's curves as unavailable."""
        curve, label_counts = self._curves[MINORITY, group], self.label_counts[MINORITY]
        oldest_age = self._cohorts.get_oldest_age(group, self.watermark_hours[group])
        configured_maturity = self._model.maturity_hours
        is_settled = oldest_age >= (_DEFAULT_SETTLING_HOURS if configured_maturity is None else configured_maturity)
        if self._missing_means_negative[group]:
            growth = excess_growth = 1 - float(np.interp(_TAIL_START * oldest_age, DELAY_GRID_HOURS, curve))
            # A short history has few old rows, whose labels alone can fail to show that the curve still grows.
            is_sparse = label_counts[group] < _MIN_LABEL_COUNT
            quantile, multiple = _MIN_HISTORY_AGE_IF_SPARSE if is_sparse else _MIN_HISTORY_AGE
            is_slow = DELAY_GRID_HOURS[(curve >= quantile).argmax()] > max(1, oldest_age / multiple)
            if not is_settled and (is_slow or not (label_counts[group] or label_counts[DecisionGroup.UNFLAGGED])):
                self.unavailable_reasons[group] = "short_history"
        else:
            growth, excess_growth = self._compare_tail_growth(group, oldest_age)
            if self._is_positive_only(group):
                self.unavailable_reasons[group] = "positive_only" if is_settled else "short_history"
        self.has_unobserved_tail |= growth > _MIN_TAIL_GROWTH
        if configured_maturity is not None and is_settled:
            return
        if abs(excess_growth) > _MAX_TAIL_GROWTH:
            self.unavailable_reasons[group] = self.unavailable_reasons[group] or "short_history"
        elif abs(excess_growth) > _MIN_TAIL_GROWTH:
            label_type = MINORITY if excess_growth > 0 else BACKGROUND
            self._tails[label_type, group] = _TAIL_PER_SQUARED_GROWTH * excess_growth**2

    def _is_positive_only(self, group: DecisionGroup) -> bool:
        """Return True if the group's outcomes are reports of positives, and therefore not a sample of its rows."""
        background_count, minority_count = self.label_counts[:, group]
        if self._missing_means_negative[group] or not minority_count:
            return False
        if not background_count:
            return bool(group is DecisionGroup.UNFLAGGED or self.label_rates[group] < _REVIEW_LABEL_RATE)
        # A random audit of unflagged rows does not consist mostly of minority labels.
        is_audit = group is DecisionGroup.UNFLAGGED and self.label_rates[group] < _AUDIT_LABEL_RATE
        is_mostly_minority = minority_count > background_count + _MIN_LABEL_COUNT
        return bool(is_audit and is_mostly_minority and not self._model.predictions.label_probability)

    def _compare_tail_growth(self, group: DecisionGroup, oldest_age: int) -> tuple[float, float]:
        """Return the larger tail growth of the two label types, and the minority's excess over the background's.

        The excess is reduced by two standard errors. An unobserved tail that both types have is indistinguishable
        from a lower label rate, and is corrected as one.
        """
        last_step = max(int(LAG_STEPS.searchsorted(oldest_age, side="right")) - 1, 1)
        previous_index, last_index = DELAY_GRID_HOURS.searchsorted(LAG_STEPS[last_step - 1 : last_step + 1])
        previous, last = self._curves[:, group, previous_index], self._curves[:, group, last_index]
        background, minority = 1 - safe_divide(previous, last, 0.0)
        if background >= minority / 2 and last[MINORITY] > 0:
            self._curves[BACKGROUND, group] *= last[MINORITY]  # its coarser lags end before the minority's
        standard_error = np.sqrt(background * (1 - background) / (self._support[MINORITY, group, last_index] + 1))
        excess = np.sign(minority - background) * max(abs(minority - background) - 2 * standard_error, 0)
        if self.label_rates[group] > _COMPLETE_LABEL_RATE and excess < 0:
            excess = 0  # nearly all old rows are labeled, so few background labels can be pending
        return float(max(background, minority)), float(excess)


def fit_chain_ladder(
    triangle: NDArray[np.int32], ages: NDArray[np.int64], lags: NDArray[np.int64]
) -> tuple[Floats, Floats]:
    """Estimate delay curves from right-truncated counts by the chain-ladder method (Mack 1993, ASTIN Bulletin 23).

    Each development factor is measured only in the cohorts that are old enough for it, so a change in the number of
    labels, as in a collapse, does not bias a curve.

    Args:
        triangle: shape (n_cohorts, n_curves, n_lags), the number of labels that arrived within each of `lags`.
        ages: shape (n_cohorts,), descending. Entries of `triangle` beyond a cohort's age are not read.
        lags: shape (n_lags,), ascending, in hours.

    Returns:
        The curves, and the number of labels behind each of their points, both of shape (n_curves, n_lags).
        A curve is relative to the labels that arrive within the oldest age. It is 1 throughout if there are no labels.
    """
    cohort_count, curve_count, lag_count = triangle.shape
    cumulative = np.zeros((cohort_count + 1, curve_count, lag_count), np.int64)
    np.cumsum(triangle, axis=0, out=cumulative[1:])
    newer_labels = np.cumsum(get_latest_diagonal(triangle, ages, lags)[::-1], axis=0)[::-1]
    window_hours = np.where(newer_labels >= _MIN_FIT_WINDOW_LABELS, ages[:, None], ages.max(initial=0))
    window_hours = np.maximum(window_hours.min(axis=0, initial=2**31), _MIN_FIT_WINDOW_HOURS) + 1

    curve, lag = np.arange(curve_count)[:, None], np.arange(lag_count)
    end = np.searchsorted(-ages, -lags, side="right")
    start = np.searchsorted(-ages, -(lags + window_hours[:, None]), side="right")
    within_lag = cumulative[end, curve, lag] - cumulative[start, curve, lag]
    within_previous_lag = cumulative[end[1:], curve, lag[:-1]] - cumulative[start[:, 1:], curve, lag[:-1]]
    curves = np.ones((curve_count, lag_count))
    curves[:, :-1] = np.cumprod(((within_previous_lag + 1) / (within_lag[:, 1:] + 1))[:, ::-1], axis=1)[:, ::-1]
    has_labels = np.logical_or.accumulate(cumulative[end, curve, lag] > 0, axis=1)
    return np.where(has_labels | ~has_labels[:, -1:], curves, 0), within_lag.astype(np.float64)


def get_latest_diagonal(triangle: NDArray[np.int32], ages: NDArray[np.int64], lags: NDArray[np.int64]) -> Floats:
    """Return each cohort's counts at the longest of `lags` that it has reached: `triangle` without its last axis."""
    return triangle[np.arange(len(ages)), ..., np.searchsorted(lags, ages, side="right") - 1].astype(np.float64)


class _Cohorts:
    """The development triangle of the closed days, or of the closed hours while the history is short."""

    def __init__(self, days: list[DailyLabelAggregates], current_hour: int) -> None:
        self._current_hour = current_hour
        start_hours = np.array([day.start_hour for day in days], np.int64)
        hours = (start_hours[:, None] + np.arange(HOURS_PER_DAY)).ravel()
        row_counts = np.array([day.hourly_group_row_counts for day in days]).reshape(-1, len(DecisionGroup))
        self._hours, self._hourly_row_counts = hours[hours < current_hour], row_counts[hours < current_hour]
        if len(days) <= _MAX_HOURLY_COHORT_DAYS:
            end_hours, triangle = hours + 1, np.array([day.build_development_triangle(1) for day in days], np.int32)
        else:
            end_hours, triangle = start_hours + HOURS_PER_DAY, np.array([day.cumulative_label_counts for day in days])
            row_counts = row_counts.reshape(len(days), HOURS_PER_DAY, -1).sum(axis=1)
        closed = slice(end_hours.searchsorted(current_hour, side="right"))
        self.end_hours, self.row_counts = end_hours[closed], row_counts[closed]  # [cohort] and [cohort, group]
        self._triangle = triangle.reshape(-1, np.prod(_CURVES_SHAPE), len(DELAY_GRID_HOURS))[closed]

    def fit_curves(self, hour: int) -> tuple[Floats, Floats]:
        """Return the result of `fit_chain_ladder` as of `hour`, with axes [label_type, group, lag]."""
        closed = slice(self.end_hours.searchsorted(hour, side="right"))
        curves, support = fit_chain_ladder(self._triangle[closed], hour - self.end_hours[closed], DELAY_GRID_HOURS)
        return curves.reshape(*_CURVES_SHAPE, -1), support.reshape(*_CURVES_SHAPE, -1)

    def count_labels(self, hour: int) -> Floats:
        """Return the number of labels as of `hour`, with axes [cohort, label_type, group]."""
        ages = hour - self.end_hours
        counts = get_latest_diagonal(self._triangle, np.maximum(ages, 0), DELAY_GRID_HOURS) * (ages >= 0)[:, None]
        return counts.reshape(-1, *_CURVES_SHAPE)

    def get_oldest_age(self, group: DecisionGroup, hour: int) -> int:
        cumulative_rows = np.cumsum(self.row_counts[:, group])
        if not len(cumulative_rows):
            return 0
        oldest_cohort = cumulative_rows.searchsorted(_IGNORED_OLDEST_FRACTION * cumulative_rows[-1])
        return max(hour - int(self.end_hours[oldest_cohort]), 0)

    def estimate_overdue_labels(self, curves: Floats, group: DecisionGroup, stall_hour: int) -> float:
        """Return the number of minority labels expected since `stall_hour` for the rows scored before it."""
        is_older = self._hours < stall_hour
        stall_exposure, current_exposure = (
            self._hourly_row_counts[is_older, group]
            @ np.interp(hour - 1 - self._hours[is_older], DELAY_GRID_HOURS, curves[MINORITY, group])
            for hour in (stall_hour, self._current_hour)
        )
        label_count = self.count_labels(stall_hour)[:, MINORITY, group].sum()
        return float(label_count * (safe_divide(current_exposure, stall_exposure, 1.0) - 1))


def _find_last_arrival_hour(days: list[DailyLabelAggregates], group: DecisionGroup, before_hour: int) -> int:
    """Return the hour of the last minority label, or -1. The search stops at any label that rules out a stall."""
    last_hour = -1
    for day in reversed(days):
        last_hour = max(last_hour, day.find_last_arrival_hour(group, before_hour))
        if last_hour >= before_hour - _STALL_MIN_HOURS:
            break
    return last_hour
