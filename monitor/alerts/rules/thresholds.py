"""The daily checks of the decision threshold.

RecallLow and ThresholdCostly: another threshold would be much better. ModelUnfit: no threshold is acceptable.
CapacityExceeded: the decisions exceed the review capacity.
"""

import math
from typing import NamedTuple

import numpy as np

from monitor.alerts.rules.daily_context import CheckResult, DailyContext
from monitor.alerts.tracker import Status
from monitor.evaluation.period_analysis import POSITIVE_CLASS_INDEX, PeriodAnalysis
from monitor.evaluation.thresholds import (
    compute_observed_point,
    compute_threshold_point,
    estimate_holdout_saving,
    recommend_threshold,
)
from monitor.formatting import format_number, format_percent, format_period, format_threshold
from monitor.results import Explanation
from monitor.stats import thresholds
from monitor.stats.calibration import get_sufficient_class_weights
from monitor.stats.intervals import Floats, estimate_proportion
from monitor.stats.thresholds import OperatingPoint
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY

# Policy: the data that a check needs; ModelUnfit needs more to conclude that no threshold has a gain.
_MIN_HOURS, _MIN_POSITIVES, _MODEL_UNFIT_MIN_POSITIVES = 4 * HOURS_PER_DAY, 20, 50
# Policy: RecallLow fires under this recall if another threshold multiplies F1 by the first ratio, and resolves under
# the second.
_LOW_RECALL, _FIRING_F1_RATIO, _RECOVERY_F1_RATIO = 0.2, 2, 1.5
_KS_CRITICAL_VALUE = 1.5  # Derived: of the one-sided Kolmogorov-Smirnov test, at a level of about 1%.
_MIN_SAVING_FRACTION = 0.1  # Policy: of the current cost, for ThresholdCostly to fire. Half of it resolves.
# Policy: a gain prevents ModelUnfit from this fraction of the cost of flagging nothing or from the first z-score, and
# resolves it from the second.
_MIN_GAIN_FRACTION, _MIN_GAIN_Z, _RECOVERY_GAIN_Z = 0.05, 2, 3
# Policy: the ratio of load to capacity that fires within one week, the ratio that fires in each of several weeks, their
# number, and the z-score that either needs.
_ONE_WEEK_LOAD_RATIO, _SUSTAINED_LOAD_RATIO, _SUSTAINED_WEEKS, _OVERLOAD_Z = 1.25, 1.1, 2, 3.0
_SCHEDULE_WEEKS = 13  # Policy: the weeks that show on how many days a week rows are expected.
_FLAGGED_LOAD, _FALSE_POSITIVE_LOAD = "alerts", "false alarms"  # as they appear in the text
_RETRAIN_ACTION = "Retrain the model or give it better features; `recall-monitor remedies` compares the options."


class _Gains(NamedTuple):
    """The saving of each candidate threshold relative to flagging nothing; -inf where it exceeds the capacity."""

    values: Floats
    standard_errors: Floats
    baseline_cost: float  # of flagging nothing


def check_recall_low(day: DailyContext, is_firing: bool) -> CheckResult:
    analysis = day.get_recent_labeled_period()
    recall = analysis.confusion.estimate_recall(POSITIVE_CLASS_INDEX)
    if recall.low is None or recall.high is None or analysis.covered_period.hour_count < _MIN_HOURS:
        return Status.UNKNOWN
    if recall.low > _LOW_RECALL or (recall.high >= _LOW_RECALL and not is_firing):
        return day.confirm_recovery(is_firing)
    if not ((histogram := analysis.histogram) and get_sufficient_class_weights(histogram, _MIN_POSITIVES)):
        return Status.UNKNOWN
    lower_bounds = thresholds.find_best_f1_threshold(histogram), _find_capacity_threshold(analysis)
    live = compute_threshold_point(analysis, day.live_threshold)
    best = compute_threshold_point(analysis, max(bound for bound in lower_bounds if bound is not None))
    if not (live and best):
        return Status.UNKNOWN
    live_f1, best_f1 = _compute_f1(live), _compute_f1(best)
    if recall.high >= _LOW_RECALL or best_f1 < _FIRING_F1_RATIO * live_f1 or not _is_better_than_random(analysis, best):
        return day.confirm_recovery(best_f1 < _RECOVERY_F1_RATIO * live_f1)
    if is_firing and not day.should_revise_text:
        return Status.UNKNOWN
    recommended = recommend_threshold(analysis).recommended_point if day.objective.bayes_threshold else None
    return Explanation(
        f"Recall is only {format_percent(recall.value)} over {format_period(analysis.covered_period)}, at "
        f"{_describe_live_threshold(day)} and {format_number(live.alerts_per_day)} alerts a day. The scores can do "
        f"much better: another threshold would take F1 from {live_f1:.2f} to {best_f1:.2f}.",
        _format_recommendation(
            recommended if recommended and (recommended.recall or 0) > 2 * (live.recall or 0) else best
        ),
    )


def check_threshold_costly(day: DailyContext, is_firing: bool) -> CheckResult:
    analysis = day.get_recent_labeled_period()
    if analysis.covered_period.hour_count < _MIN_HOURS or not (gains := _compute_gains(analysis)):
        return Status.UNKNOWN
    live, histogram = compute_threshold_point(analysis, day.live_threshold), analysis.histogram
    if not (histogram and live and live.cost_per_day is not None):
        return Status.UNKNOWN
    # The best threshold in sample overestimates the saving, which makes it a cheap first test.
    best_threshold = float(thresholds.get_candidate_thresholds(histogram)[np.argmax(gains.values)])
    max_saving = thresholds.estimate_cost_saving(histogram, live, best_threshold, analysis.duration_days, day.objective)
    min_saving = _MIN_SAVING_FRACTION * live.cost_per_day
    may_be_costly = (max_saving.low or 0) > min_saving
    if (is_firing and not day.should_revise_text) if may_be_costly else not is_firing:
        return Status.UNKNOWN
    recommended = recommend_threshold(analysis).recommended_point
    if not recommended or recommended.cost_per_day is None:
        return Status.UNKNOWN
    if not may_be_costly:
        return day.confirm_recovery(live.cost_per_day - recommended.cost_per_day <= min_saving / 2)
    saving = estimate_holdout_saving(analysis, day.live_threshold)
    violates_floor = (recommended.recall or 0) < min(day.objective.min_recall or 0, live.recall or 0)
    if saving.low is None or saving.low <= min_saving or violates_floor or not recommended.alerts_per_day:
        return Status.UNKNOWN
    return Explanation(
        f"Over {format_period(analysis.covered_period)}, errors at {_describe_live_threshold(day)} cost "
        f"{format_number(live.cost_per_day)} a day, with recall {format_percent(live.recall)}. A better "
        f"threshold saves about {format_number(saving.value)} a day (at least {format_number(saving.low)}), "
        "measured on rows that did not choose it.",
        _format_recommendation(recommended),
    )


def check_model_unfit(day: DailyContext, is_firing: bool) -> CheckResult:
    analysis, objective = day.get_recent_labeled_period(), day.objective
    histogram, period = analysis.histogram, analysis.covered_period
    if period.hour_count < _MIN_HOURS or not (histogram and get_sufficient_class_weights(histogram, _MIN_POSITIVES)):
        return Status.UNKNOWN
    min_threshold, is_fit = _find_capacity_threshold(analysis), True
    if (
        objective.min_recall
        and min_threshold is not None
        and (point := compute_threshold_point(analysis, min_threshold))
    ):
        max_recall = estimate_proportion(point.recall or 0, 1, histogram.effective_positives)
        if max_recall.high is not None and max_recall.high < objective.min_recall:
            return Explanation(
                f"No threshold within capacity reaches the floor of {format_percent(objective.min_recall)} recall. "
                f"Over {format_period(period)} the most was {format_percent(point.recall)}, at a "
                f"threshold of {format_threshold(min_threshold)}.",
                f"Moving the threshold cannot fix this. {_RETRAIN_ACTION} Or raise `capacity`, or lower `min_recall`.",
            )
        is_fit = (point.recall or 0) >= objective.min_recall
    if gains := _compute_gains(analysis):
        is_significant = (gains.values > _MIN_GAIN_Z * gains.standard_errors).any()
        has_gain = is_significant or gains.values.max() > _MIN_GAIN_FRACTION * gains.baseline_cost
        if not has_gain and histogram.effective_positives >= _MODEL_UNFIT_MIN_POSITIVES:
            scope, setting = (" within capacity", " and `capacity`") if objective.has_capacity else ("", "")
            return Explanation(
                f"Over {format_period(period)}, no threshold{scope} clearly beats flagging nothing, "
                f"which costs {format_number(gains.baseline_cost / analysis.duration_days)} a day. A flag pays only if "
                f"over {format_percent(objective.bayes_threshold)} of flagged rows are positive.",
                f"Moving the threshold cannot fix this. Check `costs`{setting}. {_RETRAIN_ACTION}",
            )
        is_fit &= bool((gains.values > _RECOVERY_GAIN_Z * gains.standard_errors).any())
    return day.confirm_recovery(is_firing and is_fit)


def check_capacity_exceeded(day: DailyContext, is_firing: bool) -> CheckResult:
    is_within = True
    for kind, limit in (
        (_FLAGGED_LOAD, day.objective.max_flagged_per_day),
        (_FALSE_POSITIVE_LOAD, day.objective.max_false_positives_per_day),
    ):
        if limit is not None:
            # False positives need labels. If the last week has too few, use the latest week that has them.
            lacks_labels = kind == _FALSE_POSITIVE_LOAD and _get_daily_load(day, kind, 0) is None
            load = _get_daily_load(day, kind, days_ago := day.label_delay_days if lacks_labels else 0)
            if load is not None and _is_significant_overload(day, kind, limit, load, days_ago):
                return _explain_overload(day.analyze_last_days(DAYS_PER_WEEK, days_ago), kind, limit, load)
            is_within &= load is not None and load <= limit and is_firing and _is_full_week(day, days_ago)
    return Status.OK if is_within and day.has_rows() else Status.UNKNOWN


# Capacity


def _get_daily_load(day: DailyContext, kind: str, days_ago: int) -> float | None:
    """Return the mean over the week that ended `days_ago` days ago; None if it cannot be estimated."""
    point = compute_observed_point(day.analyze_last_days(DAYS_PER_WEEK, days_ago))
    if point is None:
        return None
    return point.alerts_per_day if kind == _FLAGGED_LOAD else point.false_alarms_per_day


def _is_significant_overload(day: DailyContext, kind: str, limit: float, load: float, days_ago: int) -> bool:
    if not load > _SUSTAINED_LOAD_RATIO * limit:
        return False
    week = day.analyze_last_days(DAYS_PER_WEEK, days_ago)
    labels = day.counts.get_labels(week.period)
    is_flagged = labels["decision"] != week.layout.background
    flagged = np.bincount((labels["hour"] - week.period.start) // HOURS_PER_DAY, labels["weight"] * is_flagged)
    load_fraction = load * week.duration_days / flagged.sum()
    # One burst is no overload, so the highest day is winsorized to the second highest.
    winsorized_load = load_fraction * np.minimum(flagged, np.sort(np.append(flagged, 0))[-2]).sum() / week.duration_days
    row_count = load_fraction * (labels["row_count"] @ is_flagged)
    if kind == _FALSE_POSITIVE_LOAD and not day.model.outcomes.missing.is_assumed_negative(flagged=True):
        row_count = week.confusion.observed_row_counts[week.layout.background, week.layout.minority_indexes].sum()
    if (
        winsorized_load > _ONE_WEEK_LOAD_RATIO * limit
        and (1 - limit / winsorized_load) * math.sqrt(row_count) > _OVERLOAD_Z
    ):
        return True
    loads = [_get_daily_load(day, kind, days_ago + DAYS_PER_WEEK * index) or 0 for index in range(_SUSTAINED_WEEKS)]
    return (
        min(loads) > _SUSTAINED_LOAD_RATIO * limit
        and (1 - limit * len(loads) / sum(loads)) * math.sqrt(row_count * len(loads)) > _OVERLOAD_Z
    )


def _is_full_week(day: DailyContext, days_ago: int) -> bool:
    """Return whether the week had rows on as many days as any recent one. An outage lowers the load, too."""
    has_rows = [day.has_rows(days_ago + offset) for offset in range(_SCHEDULE_WEEKS * DAYS_PER_WEEK)]
    return bool(np.reshape(has_rows, (-1, DAYS_PER_WEEK)).sum(axis=1).argmax() == 0)


def _explain_overload(week: PeriodAnalysis, kind: str, limit: float, load: float) -> Explanation:
    summary = (
        f"The model raised {format_number(load)} {kind} a day over {format_period(week.covered_period)}, "
        f"and the capacity is {format_number(limit)}."
    )
    threshold = _find_capacity_threshold(week)
    if threshold is None or not (point := compute_threshold_point(week, threshold)) or not point.alerts_per_day:
        return Explanation(summary, "Make the model flag fewer rows, or add reviewers and raise `capacity`.")
    return Explanation(
        summary,
        f"Set the threshold to {format_threshold(threshold)} or higher to fit: {_describe_operating_point(point)} "
        "Or add reviewers and raise `capacity`.",
    )


def _find_capacity_threshold(analysis: PeriodAnalysis) -> float | None:
    if not analysis.histogram:
        return None
    return thresholds.find_capacity_threshold(analysis.histogram, analysis.duration_days, analysis.objective)


# Operating points


def _compute_f1(point: OperatingPoint) -> float:
    recall, precision = point.recall, point.precision
    return 2 * recall * precision / (recall + precision) if recall and precision else 0.0


def _is_better_than_random(analysis: PeriodAnalysis, point: OperatingPoint) -> bool:
    """Test recall against the flag rate, since even random scores improve on an F1 of 0."""
    if not (histogram := analysis.histogram) or point.recall is None:
        return False
    flag_rate = point.alerts_per_day * analysis.duration_days / histogram.weights.sum()
    return bool((point.recall - flag_rate) * math.sqrt(histogram.effective_positives) > _KS_CRITICAL_VALUE)


def _compute_gains(analysis: PeriodAnalysis) -> _Gains | None:
    """Return None without costs or without enough labels."""
    histogram, objective = analysis.histogram, analysis.objective
    false_negative_cost, false_positive_cost = objective.false_negative_cost, objective.false_positive_cost
    if not (
        histogram
        and false_negative_cost
        and false_positive_cost
        and (class_weights := get_sufficient_class_weights(histogram, _MIN_POSITIVES))
    ):
        return None
    true_positives, false_positives = map(thresholds.compute_tail_sums, class_weights)
    gains = false_negative_cost * true_positives - false_positive_cost * false_positives
    variances = false_negative_cost**2 * true_positives * true_positives[0] / histogram.effective_positives
    variances += false_positive_cost**2 * false_positives * false_positives[0] / histogram.effective_negatives
    if (min_threshold := _find_capacity_threshold(analysis)) is not None:
        gains[thresholds.get_candidate_thresholds(histogram) < min_threshold] = -np.inf
    return _Gains(gains, np.sqrt(variances), baseline_cost=float(false_negative_cost * true_positives[0]))


def _format_recommendation(point: OperatingPoint) -> str:
    threshold = format_threshold(point.threshold)
    return f"Set the threshold to {threshold}: {_describe_operating_point(point)} No retraining is needed."


def _describe_operating_point(point: OperatingPoint) -> str:
    """Return the end of a sentence."""
    volume = f"{format_number(point.alerts_per_day)} alerts a day"
    if point.recall is None:
        return f"expect {volume}."
    false_positives = format_number(point.false_alarms_per_day)
    return f"expect recall of {format_percent(point.recall)} and {volume}, {false_positives} of them false."


def _describe_live_threshold(day: DailyContext) -> str:
    threshold = day.live_threshold
    return "the logged decisions" if threshold is None else f"the live threshold of {format_threshold(threshold)}"
