"""CatchRateDrop: confirmed true positives have halved, and the false negatives that would show why arrive later."""

from collections.abc import Iterator

import numpy as np

from monitor.alerts.tracker import RuleContext, RuleResult, Status
from monitor.alerts.traffic import ANSCOMBE_OFFSET
from monitor.detection.baseline import Baseline
from monitor.detection.detector import get_lookback_days
from monitor.detection.expected_counts import BlockCounts, OverallAccumulator, expand_series_axis
from monitor.detection.series import group_evaluation_hours_by_day
from monitor.formatting import format_date, format_name, format_percent
from monitor.labels.events import FALSE_NEGATIVE, TRUE_POSITIVE, Blocks, BoolArray, select_outcome
from monitor.results import AlertKey, Explanation
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period, hour_to_datetime

# Policy: the hours between evaluations, the days that are tested, and the days before them that adjust the expectation.
_INTERVAL_HOURS, _RECENT_DAYS, _EARLIER_DAYS = 6, 7, 21
# Policy: false negatives are late if under half have arrived this many hours after half of the true positives.
_LATE_HOURS = 24
# Calibrated: the ratio of observed to expected true positives and the z-score of the shortfall, to fire and to resolve.
_FIRING_RATIO, _FIRING_Z, _RECOVERY_RATIO, _RECOVERY_Z, _RECOVERY_MIN_COUNT = 0.55, 3.2, 0.8, 2, 3


def evaluate_catch_rate(context: RuleContext) -> Iterator[RuleResult]:
    counts, model, tracker = context.counts, context.model, context.tracker
    hours_by_day = group_evaluation_hours_by_day(context.hours, _INTERVAL_HOURS)
    if context.reference is None or not hours_by_day:
        return
    estimator, accumulator = context.estimator_cache.get_estimator(counts, model, context.reference), None
    keys = [AlertKey("CatchRateDrop", counts.layout.classes[index]) for index in counts.layout.minority_indexes]
    first_day, max_days = context.reference.end // HOURS_PER_DAY, _RECENT_DAYS + _EARLIER_DAYS
    max_days = min(max_days, get_lookback_days(model, max_days))
    for hours in hours_by_day:
        day = int(hours[0]) // HOURS_PER_DAY
        if (baseline := estimator.get_baseline(day)) is None:
            continue
        is_applicable, day_count = _has_late_false_negatives(baseline), min(max_days, day + 1 - first_day)
        if not (is_applicable.any() or any(map(tracker.is_firing, keys))):
            continue
        if accumulator is None:
            scored = Period(HOURS_PER_DAY * (day + 1 - day_count), context.hours.end)
            accumulator = OverallAccumulator(counts, model, scored, Period(int(hours[0]), context.hours.end))
        block_counts, _ = accumulator.compute_counts(Blocks(hours, day_count), baseline)
        observed, expected, z_scores = _compute_window_counts(block_counts, baseline.prior_cv)
        is_low = (observed < _FIRING_RATIO * expected) & (z_scores > _FIRING_Z) & is_applicable[:, None, None]
        is_ok = ((observed > _RECOVERY_RATIO * expected) & (observed >= _RECOVERY_MIN_COUNT))[..., -1]
        is_ok = is_ok & (z_scores < _RECOVERY_Z).all(axis=2) | (baseline.overall.is_ready & ~is_applicable)[:, None]
        for index in zip(*np.nonzero(is_low.any(axis=2) | is_ok), strict=True):
            key, at = keys[index[0]], hour_to_datetime(hours[index[1]] + 1)
            if is_ok[index]:
                yield RuleResult(at, key, Status.OK)
            elif not tracker.is_firing(key):
                days_ago = int(np.argmax(z_scores[index] * is_low[index]))
                ratio = observed[index][days_ago] / expected[index][days_ago]
                yield RuleResult(at, key, Status.FIRING, _explain_drop(context, key, ratio, day - days_ago))


def _has_late_false_negatives(baseline: Baseline) -> BoolArray:
    """Return, for each class, whether it has a baseline whose false negatives are sampled or arrive late."""
    true_positive_cdf, false_negative_cdf = (
        select_outcome(baseline.delay_curves.cdf, outcome) for outcome in (TRUE_POSITIVE, FALSE_NEGATIVE)
    )
    ages = np.minimum((true_positive_cdf >= 0.5).argmax(axis=1) + _LATE_HOURS, false_negative_cdf.shape[1] - 1)
    arrived_fractions = false_negative_cdf[np.arange(len(ages)), ages] * np.minimum(1, baseline.observation_ratio)
    return np.asarray(baseline.overall.is_ready & (arrived_fractions < 0.5))


def _compute_window_counts(counts: BlockCounts, prior_cv: Floats) -> tuple[Floats, Floats, Floats]:
    """Return the observed and expected true positives and the z-score of the shortfall, shape (class, hour, window).

    Window `k` is the current day and the `k` days before it. The expectation is lowered to the rate of the earlier
    days: their false negatives have arrived, so RecallCollapse covers them.
    """
    observed, expected = counts.max_imputed_true_positives, counts.expected_true_positives
    earlier_observed, earlier_expected = (
        values[..., _RECENT_DAYS:].sum(axis=2, keepdims=True) for values in (observed, expected)
    )
    has_earlier_days = expected.shape[2] == _RECENT_DAYS + _EARLIER_DAYS
    scale = np.minimum(1, (earlier_observed + 1) / (earlier_expected + 1)) if has_earlier_days else 1
    expected = expected[..., :_RECENT_DAYS] * scale
    variance = expected * counts.weight_inflation[..., :_RECENT_DAYS] + (expand_series_axis(prior_cv) * expected) ** 2
    observed, expected, variance = (
        values.cumsum(axis=2) for values in (observed[..., :_RECENT_DAYS], expected, variance)
    )
    z_scores = 2 * (np.sqrt(expected) - np.sqrt(observed + ANSCOMBE_OFFSET)) * np.sqrt(expected / (variance + 1e-12))
    return observed, expected, z_scores


def _explain_drop(context: RuleContext, key: AlertKey, ratio: float, first_day: int) -> Explanation:
    noun = "catches" if context.model.is_binary else f"catches of {format_name(str(key.class_name))}"
    return Explanation(
        f"Confirmed {noun} since {format_date(hour_to_datetime(HOURS_PER_DAY * first_day))} are "
        f"{format_percent(ratio)} of the usual number for this traffic. Either recall has fallen or there are fewer "
        "cases to catch; only the misses can tell which.",
        "RecallCollapse pages once they confirm a fall: if it fires, follow its advice. Until then, look for a "
        "change to the model, its threshold or its inputs. To know sooner, have a random sample of recent "
        "unflagged rows labelled.",
    )
