"""Empirical estimator of label delay: the arrived fraction of a block's labels, as observed in a reference period.

It is the empirical distribution of the lag, reweighted for right truncation and bounded by weekday and hour.
Constants marked as calibrated were chosen by hand on simulated streams; no script reproduces them.
"""

from dataclasses import dataclass

import numpy as np

from monitor.config import ModelSpec
from monitor.labels.events import (
    FALSE_NEGATIVE,
    NEGATIVE_LABEL_KINDS,
    POSITIVE_LABEL_KINDS,
    TRUE_POSITIVE,
    WINDOW_HOURS,
    Blocks,
    DecisionGroup,
    Events,
    IntArray,
    LabelKind,
    select_outcome,
    sum_by_group,
    sum_by_index,
)
from monitor.stats.intervals import Floats, compute_wilson_interval, safe_divide
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, HOURS_PER_WEEK

# Calibrated: labels may arrive faster or slower than in the reference by this factor.
DELAY_TOLERANCE_FACTOR = 1.2
# Policy: a scheduled batch may arrive this many hours early.
_MAX_BATCH_ADVANCE_HOURS = 3
# Policy: up to this age, the arrived fraction is bounded by weekday and hour, with Wilson intervals of this z.
_CALENDAR_AGE_HOURS, _CALENDAR_Z = 2 * HOURS_PER_WEEK, 2
# Policy: flagged rows that are this old and unlabeled are negative, if `outcomes.missing` allows it.
_MAX_REVIEW_DELAY_HOURS = 2 * HOURS_PER_WEEK
# Policy: numerical limits on the length of a curve, on its values, and on the weight of a truncated lag.
_MAX_LAG_HOURS, _MIN_ARRIVED_FRACTION, _MIN_OBSERVABLE_FRACTION = 400 * HOURS_PER_DAY, 1e-4, 0.25
# Calibrated: labels are a single batch if they are at least this many events, and one day brought this fraction.
_BATCH_MIN_EVENTS, _BATCH_MIN_FRACTION = 5, 0.45
# Calibrated: another batch is pending if more of the true positives were scored after the last false negative.
_MAX_FRACTION_AFTER_BATCH = 0.25


@dataclass(frozen=True, kw_only=True)
class EmpiricalDelayCurves:
    """Delay curves for each kind of event.

    `typical`, `early` and `late` are means over a block's ages. Read them with `get_arrived_fractions`.
    """

    cdf: Floats  # [kind, lag in hours]; the last value also applies to longer lags
    typical: Floats  # [kind, curve index]
    early: Floats  # an upper bound on `typical`
    late: Floats  # a lower bound on `typical`

    @classmethod
    def from_events(cls, labels: Events, kind_count: int) -> "EmpiricalDelayCurves":
        """`labels` must be effective counts, corrected for truncation. A kind with no labels has a `cdf` of 1."""
        labels = labels._replace(lag=np.minimum(labels.lag, _MAX_LAG_HOURS))
        # The curves extend until the slowest labels of a whole day's block have arrived.
        lag_count = int(DELAY_TOLERANCE_FACTOR * labels.lag.max(initial=0)) + HOURS_PER_DAY + 2
        lags = np.arange(max(lag_count, _CALENDAR_AGE_HOURS))
        arrived = sum_by_index(labels.kind * len(lags) + labels.lag, labels.weight, kind_count * len(lags))
        arrived = arrived.reshape(kind_count, -1).cumsum(axis=1)
        total = arrived[:, -1:]
        cdf = (arrived + 0.5) / (total + 0.5)
        early_cdf = (arrived.take((DELAY_TOLERANCE_FACTOR * lags).astype(int), axis=1, mode="clip") + 1) / (total + 1)
        early_cdf = np.minimum(1, early_cdf + np.sqrt(early_cdf * np.maximum(0, 1 - early_cdf) / (total + 1)))

        lower, upper = _compute_calendar_bounds(labels, kind_count)
        calendar = slice(len(WINDOW_HOURS), len(WINDOW_HOURS) + DAYS_PER_WEEK * _CALENDAR_AGE_HOURS)
        typical, early = _average_over_blocks(cdf), _average_over_blocks(early_cdf)
        typical[:, calendar] = typical[:, calendar].clip(lower.reshape(kind_count, -1), upper.reshape(kind_count, -1))
        advanced = lower.take(np.arange(_CALENDAR_AGE_HOURS) + _MAX_BATCH_ADVANCE_HOURS, axis=2, mode="clip")
        early[:, calendar] = np.maximum(early[:, calendar], advanced.reshape(kind_count, -1))
        late = _average_over_blocks(cdf[:, (lags / DELAY_TOLERANCE_FACTOR).astype(int)])
        return cls(cdf=cdf, typical=typical, early=np.maximum(early, typical), late=np.minimum(late, typical))


@dataclass(frozen=True, kw_only=True)
class LabelArrivalModel:
    """The delay and the rate of the labels in a reference period, pooled over the classes."""

    delay_curves: EmpiricalDelayCurves  # by LabelKind
    label_rate: Floats  # by LabelKind: eventual labels per row of the kind's group
    kish_weight: Floats  # by DecisionGroup: the weight of one independent label (Kish 1965, Survey Sampling)
    sampling_rate: Floats  # by DecisionGroup: the fraction of the positives that ever get a label
    has_flags: bool
    flags_need_labels: bool  # False if a flagged row with no outcome is negative

    @classmethod
    def from_events(cls, labels: Events, group_weights: Floats, model: ModelSpec, max_age: int) -> "LabelArrivalModel":
        """Fit truncation-corrected `labels` of rows that weigh `group_weights` and are up to `max_age` hours old."""
        weights, groups = labels.sum_by_kind(len(LabelKind)), np.array([kind.group for kind in LabelKind])
        squared_weights = sum_by_index(groups[labels.kind], labels.squared_weight, len(DecisionGroup))
        kish_weight = np.where(squared_weights > 0, safe_divide(squared_weights, sum_by_group(weights), 0.0), 1)
        curves = EmpiricalDelayCurves.from_events(labels.divide_by_kind(kish_weight[groups]), len(LabelKind))
        label_rate = safe_divide(weights, group_weights[groups], 0.0)

        needs_labels = np.array([not model.outcomes.missing.is_assumed_negative(bool(each)) for each in DecisionGroup])
        is_sampled = needs_labels & (weights[NEGATIVE_LABEL_KINDS] > 0) & (not model.predictions.label_probability)
        # Negative labels that are only slower than positive ones do not indicate sampling.
        arrived = curves.cdf[:, np.clip(max_age // 2, 0, curves.cdf.shape[1] - 1)]
        is_sampled &= arrived[NEGATIVE_LABEL_KINDS] > arrived[POSITIVE_LABEL_KINDS] / 2
        return cls(
            delay_curves=curves,
            label_rate=label_rate,
            kish_weight=kish_weight,
            sampling_rate=np.where(is_sampled, np.minimum(1, sum_by_group(label_rate)), 1),
            has_flags=bool(group_weights[DecisionGroup.FLAGGED]),
            flags_need_labels=bool(needs_labels[DecisionGroup.FLAGGED]),
        )

    def has_true_positive_labels(self, max_age: int) -> bool:
        """Return True if rows up to `max_age` hours old determine the true positives; False if labels are pending."""
        if not sum_by_group(self.label_rate)[DecisionGroup.FLAGGED]:
            return not self.has_flags or (not self.flags_need_labels and max_age > _MAX_REVIEW_DELAY_HOURS)
        return bool(self.delay_curves.cdf[LabelKind.TRUE_POSITIVE].take(max_age // 3, mode="clip") > 0.5)


def correct_truncation(events: Events, hourly_row_weights: Floats, max_age: int) -> Events:
    """Divide each event by the fraction of the rows that are old enough for its lag (Horvitz and Thompson 1952).

    `hourly_row_weights` has the rows' weight by hour of scoring. Its first hour began `max_age` hours ago.
    """
    lags = np.arange(events.lag.max(initial=0) + 1)
    observable_fractions = hourly_row_weights.cumsum().take(max_age - 1 - lags, mode="clip") / hourly_row_weights.sum()
    return events.scale_by((1 / np.maximum(observable_fractions, _MIN_OBSERVABLE_FRACTION))[events.lag])


def fit_positive_delay_curves(positives: Events, kind_count: int) -> tuple[EmpiricalDelayCurves, bool]:
    """Return the curves of true positives and false negatives, and whether a batch of false negatives is pending.

    A monthly file or a backfill delivers labels of all ages at once, so its lags do not predict those of later labels.
    """
    true_positives, false_negatives = positives.select_outcome(TRUE_POSITIVE), positives.select_outcome(FALSE_NEGATIVE)
    if not _is_single_batch(false_negatives):
        return EmpiricalDelayCurves.from_events(positives, kind_count), False
    if _is_single_batch(true_positives):
        return EmpiricalDelayCurves.from_events(positives._replace(lag=np.zeros_like(positives.lag)), kind_count), False
    curves = EmpiricalDelayCurves.from_events(positives, kind_count)
    select_outcome(curves.early, FALSE_NEGATIVE)[:] = 1
    weight_after_batch = true_positives.weight[true_positives.hour > false_negatives.hour.max()].sum()
    is_partial = weight_after_batch > _MAX_FRACTION_AFTER_BATCH * true_positives.weight.sum()
    return curves, bool(is_partial and false_negatives.lag.max() > HOURS_PER_DAY)


def get_curve_indexes(blocks: Blocks) -> IntArray:
    """Return each block's index in the result of `_average_over_blocks`; it broadcasts to [hour, block]."""
    if not blocks.day_count:
        return np.arange(len(WINDOW_HOURS))[None, :]
    start_hours = blocks.start_hours[0]
    ages = blocks.hours[:, None] - start_hours
    sections = np.where(ages < _CALENDAR_AGE_HOURS, start_hours // HOURS_PER_DAY % DAYS_PER_WEEK, DAYS_PER_WEEK)
    return np.asarray(len(WINDOW_HOURS) + ages + _CALENDAR_AGE_HOURS * sections)


def get_arrived_fractions(curves: Floats, curve_indexes: IntArray) -> Floats:
    """Return the values of `curves` at the result of `get_curve_indexes`, with axes [kind, hour, block]."""
    return curves.take(curve_indexes, axis=1, mode="clip")


def _is_single_batch(labels: Events) -> bool:
    """Return True if over _BATCH_MIN_FRACTION of `labels` arrived on one day, for rows that span more than a day."""
    if len(labels.hour) < _BATCH_MIN_EVENTS:
        return False
    arrival_days = labels.arrival_hour // HOURS_PER_DAY - labels.hour.min() // HOURS_PER_DAY
    daily_weights = sum_by_index(arrival_days, labels.weight, 0)
    return bool(
        daily_weights.max() > _BATCH_MIN_FRACTION * daily_weights.sum()
        and np.ptp(labels.hour[arrival_days == daily_weights.argmax()]) > HOURS_PER_DAY
    )


def _average_over_blocks(cdf: Floats) -> Floats:
    """Average `cdf` over the ages in a block: each window, then a recent day of each weekday, then a day of any age."""
    sums = cdf.cumsum(axis=1)
    days = sums.copy()
    days[:, HOURS_PER_DAY:] -= sums[:, :-HOURS_PER_DAY]
    days /= np.minimum(np.arange(1, sums.shape[1] + 1), HOURS_PER_DAY)
    windows = sums[:, WINDOW_HOURS - 1] / WINDOW_HOURS
    return np.hstack([windows, np.tile(days[:, :_CALENDAR_AGE_HOURS], DAYS_PER_WEEK), days])


def _compute_calendar_bounds(labels: Events, kind_count: int) -> tuple[Floats, Floats]:
    """Return lower and upper bounds on the arrived fraction, with axes [kind, weekday, hours since the day began].

    Nightly batches and weekends depend on the calendar, which a distribution over lags does not represent.
    """
    weekday, hour_of_day = np.divmod(labels.hour % HOURS_PER_WEEK, HOURS_PER_DAY)
    age_count = _CALENDAR_AGE_HOURS + 1
    offsets, size = (labels.kind * DAYS_PER_WEEK + weekday) * age_count, kind_count * DAYS_PER_WEEK * age_count
    arrived, scored = (
        sum_by_index(offsets + np.minimum(ages, _CALENDAR_AGE_HOURS), labels.weight, size)
        .reshape(kind_count, DAYS_PER_WEEK, age_count)
        .cumsum(axis=2)[:, :, :-1]
        for ages in (hour_of_day + labels.lag, hour_of_day)
    )
    lower, upper = _compute_wilson_bounds(arrived, scored)
    pooled_lower, pooled_upper = _compute_wilson_bounds(arrived.sum(1, keepdims=True), scored.sum(1, keepdims=True))
    # The pooled bounds apply unless a weekday differs significantly.
    return pooled_lower.clip(lower, upper), np.maximum(pooled_upper.clip(lower, upper), _MIN_ARRIVED_FRACTION)


def _compute_wilson_bounds(arrived: Floats, total: Floats) -> tuple[Floats, Floats]:
    return compute_wilson_interval(arrived / np.maximum(total, 1e-9), total, z=_CALENDAR_Z)
