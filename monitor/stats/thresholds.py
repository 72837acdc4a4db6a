"""Operating points of a score histogram, and threshold selection under costs and capacity limits.

Every `histogram` must be non-empty, and `days` is the positive length of the period that it covers.
"""

import math
from dataclasses import dataclass

import numpy as np

from monitor.stats.intervals import UNDEFINED, Z95, Estimate, Floats
from monitor.stats.ranking import Histogram, compute_reverse_cumsum


@dataclass(frozen=True, kw_only=True)
class ThresholdObjective:
    """The costs and constraints of threshold selection. Each is optional, but the two costs are set together."""

    false_negative_cost: float | None = None
    false_positive_cost: float | None = None
    max_false_positives_per_day: float | None = None
    max_flagged_per_day: float | None = None
    min_recall: float | None = None
    is_threshold_inclusive: bool = False  # a score equal to the threshold is flagged

    @property
    def bayes_threshold(self) -> float | None:
        """τ*: the probability above which flagging a row has the lower expected cost; None without costs.

        References:
            Elkan (2001), "The foundations of cost-sensitive learning", IJCAI.
        """
        if self.false_negative_cost is None or self.false_positive_cost is None:
            return None
        return self.false_positive_cost / (self.false_positive_cost + self.false_negative_cost)

    @property
    def has_capacity(self) -> bool:
        return self.max_false_positives_per_day is not None or self.max_flagged_per_day is not None

    def compute_cost(self, false_negatives: float | None, false_positives: float | None) -> float | None:
        """Return the total cost of the errors, or None if a cost or a count is None."""
        if (
            self.false_negative_cost is None
            or self.false_positive_cost is None
            or false_negatives is None
            or false_positives is None
        ):
            return None
        return self.false_negative_cost * false_negatives + self.false_positive_cost * false_positives


@dataclass(frozen=True)
class OperatingPoint:
    """The metrics at one threshold. None means undefined."""

    threshold: float | None  # None for logged decisions
    recall: float | None
    precision: float | None
    alerts_per_day: float  # flagged rows
    false_alarms_per_day: float | None  # false positives
    cost_per_day: float | None


@dataclass(frozen=True, kw_only=True)
class ThresholdSelection:
    """The result of `select_threshold`. A field is None if the objective does not define it or labels are missing."""

    capacity_threshold: float | None = None
    recommended_threshold: float | None = None
    min_recall_threshold: float | None = None  # also None if it would exceed the capacity
    is_feasible: bool | None = None
    recommended_point: OperatingPoint | None = None


def get_candidate_thresholds(histogram: Histogram) -> Floats:
    """Return a threshold just below each bin and one above the last, in ascending order, shape (n_bins + 1,).

    They lie between observed scores, so `is_threshold_inclusive` does not matter. The exception is a minimum score of
    exactly 0, for which the first threshold is 0.
    """
    min_scores, max_scores = histogram.min_scores, histogram.max_scores
    first = np.nextafter(min_scores[0], -np.inf) if min_scores[0] else 0.0
    return np.concatenate([[first], max_scores[:-1] / 2 + min_scores[1:] / 2, [np.nextafter(max_scores[-1], np.inf)]])


def compute_tail_sums(values: Floats) -> Floats:
    """Sum `values`, shape (n_bins,), above each of `get_candidate_thresholds`. The result has shape (n_bins + 1,)."""
    return np.append(compute_reverse_cumsum(values), 0.0)


def compute_flagged_fractions(histogram: Histogram, threshold: float, is_inclusive: bool) -> Floats:
    """Return the fraction of each bin that `threshold` flags, shape (n_bins,).

    It is exact, except that scores are assumed to be uniform within a bin that contains `threshold`.
    """
    min_scores, max_scores = histogram.min_scores, histogram.max_scores
    fractions = (min_scores >= threshold if is_inclusive else min_scores > threshold).astype(float)
    is_split = (fractions == 0) & (max_scores > threshold)
    fractions[is_split] = (max_scores[is_split] - threshold) / (max_scores[is_split] - min_scores[is_split])
    return fractions


def make_operating_point(
    threshold: float | None,
    days: float,
    objective: ThresholdObjective,
    *,
    flagged: float,
    true_positives: float | None = None,
    false_positives: float | None = None,
    false_negatives: float | None = None,
) -> OperatingPoint:
    """Compute an operating point from totals over `days`. A metric is None if a total is, or its denominator is 0."""
    recall = precision = None
    if true_positives is not None and false_negatives is not None and true_positives + false_negatives > 0:
        recall = true_positives / (true_positives + false_negatives)
    if true_positives is not None and false_positives is not None and true_positives + false_positives > 0:
        precision = true_positives / (true_positives + false_positives)
    cost = objective.compute_cost(false_negatives, false_positives)
    return OperatingPoint(
        threshold=threshold,
        recall=recall,
        precision=precision,
        alerts_per_day=flagged / days,
        false_alarms_per_day=None if false_positives is None else false_positives / days,
        cost_per_day=None if cost is None else cost / days,
    )


def compute_operating_point(
    histogram: Histogram, threshold: float, days: float, objective: ThresholdObjective
) -> OperatingPoint:
    """Return the operating point of any `threshold`. Without class weights, only `alerts_per_day` is defined."""
    fractions = compute_flagged_fractions(histogram, threshold, objective.is_threshold_inclusive)
    flagged = float(fractions @ histogram.weights)
    if histogram.positives is None or histogram.negatives is None:
        return make_operating_point(threshold, days, objective, flagged=flagged)
    return make_operating_point(
        threshold,
        days,
        objective,
        flagged=flagged,
        true_positives=float(fractions @ histogram.positives),
        false_positives=float(fractions @ histogram.negatives),
        false_negatives=float((1 - fractions) @ histogram.positives),
    )


def sweep_thresholds(histogram: Histogram, days: float, objective: ThresholdObjective) -> tuple[OperatingPoint, ...]:
    """Return the operating points of all n_bins + 1 candidate thresholds, in descending order of threshold."""
    candidates, flagged_totals = get_candidate_thresholds(histogram).tolist(), compute_tail_sums(histogram.weights)
    outcomes = [(None, None, None)] * len(candidates)
    if histogram.positives is not None and histogram.negatives is not None:
        positives, negatives = compute_tail_sums(histogram.positives), compute_tail_sums(histogram.negatives)
        outcomes = np.column_stack([positives, negatives, positives[0] - positives]).tolist()
    return tuple(
        make_operating_point(
            threshold, days, objective, flagged=flagged, true_positives=tp, false_positives=fp, false_negatives=fn
        )
        for threshold, flagged, (tp, fp, fn) in zip(candidates, flagged_totals.tolist(), outcomes, strict=True)
    )[::-1]


def find_capacity_threshold(histogram: Histogram, days: float, objective: ThresholdObjective) -> float | None:
    """Return the lowest candidate threshold that satisfies every capacity limit.

    Returns None if there is no limit, or if false positives are limited and `histogram.negatives` is None.
    """
    indexes = []
    for weights, limit in (
        (histogram.weights, objective.max_flagged_per_day),
        (histogram.negatives, objective.max_false_positives_per_day),
    ):
        if limit is not None:
            if weights is None:
                return None
            indexes.append(np.argmax(compute_tail_sums(weights) / days <= limit))
    return float(get_candidate_thresholds(histogram)[max(indexes)]) if indexes else None


def find_recall_threshold(histogram: Histogram, min_recall: float) -> float | None:
    """Return the highest candidate threshold whose recall is at least `min_recall`, or None without positives."""
    if histogram.positives is None or not histogram.positives.any():
        return None
    true_positives = compute_tail_sums(histogram.positives)
    return float(get_candidate_thresholds(histogram)[true_positives / true_positives[0] >= min_recall][-1])


def find_best_f1_threshold(histogram: Histogram) -> float | None:
    """Return the lowest candidate threshold with the maximum F1, or None without positives or class weights."""
    if histogram.positives is None or histogram.negatives is None or not histogram.positives.any():
        return None
    true_positives, false_positives = compute_tail_sums(histogram.positives), compute_tail_sums(histogram.negatives)
    half_f1 = true_positives / (true_positives + false_positives + true_positives[0])
    return float(get_candidate_thresholds(histogram)[half_f1.argmax()])


def select_threshold(
    histogram: Histogram, days: float, objective: ThresholdObjective, bayes_score: float | None
) -> ThresholdSelection:
    """Recommend the larger of the Bayes threshold and the capacity threshold, or the only one that `objective` defines.

    `bayes_score` is `objective.bayes_threshold` on the score scale, from `calibration.invert_calibrator`. There is no
    recommendation if `objective` has costs and `bayes_score` is None, or a capacity that cannot be evaluated.
    """
    capacity_threshold = find_capacity_threshold(histogram, days, objective)
    if objective.has_capacity and capacity_threshold is None:
        return ThresholdSelection()
    recall_threshold = None if objective.min_recall is None else find_recall_threshold(histogram, objective.min_recall)
    if recall_threshold is not None and capacity_threshold is not None and recall_threshold < capacity_threshold:
        recall_threshold = None
    lower_bounds = [bound for bound in (bayes_score, capacity_threshold) if bound is not None]
    if not lower_bounds or (objective.bayes_threshold is not None and bayes_score is None):
        return ThresholdSelection(capacity_threshold=capacity_threshold, min_recall_threshold=recall_threshold)
    point = compute_operating_point(histogram, max(lower_bounds), days, objective)
    return ThresholdSelection(
        capacity_threshold=capacity_threshold,
        recommended_threshold=point.threshold,
        min_recall_threshold=recall_threshold,
        is_feasible=is_feasible(point, objective),
        recommended_point=point,
    )


def is_feasible(point: OperatingPoint, objective: ThresholdObjective) -> bool | None:
    """Return whether `point` costs less than flagging nothing and reaches `objective.min_recall`.

    Returns None if recall is undefined, or if `objective` has neither costs nor `min_recall`.
    """
    if point.recall is None or (objective.bayes_threshold is None and objective.min_recall is None):
        return None
    # The cost is below that of flagging nothing if and only if precision exceeds τ*.
    reduces_cost = objective.bayes_threshold is None or (point.precision or 0) > objective.bayes_threshold
    return reduces_cost and point.recall >= (objective.min_recall or 0)


def estimate_cost_saving(
    histogram: Histogram, live: OperatingPoint, proposed_threshold: float, days: float, objective: ThresholdObjective
) -> Estimate:
    """Estimate the decrease in daily cost from replacing the `live` operating point with `proposed_threshold`.

    To avoid selection bias, `histogram` must not be the data on which `proposed_threshold` was selected. The interval
    is a normal approximation with Poisson variances. It is paired if `live` has a threshold, and unpaired for logged
    decisions. Undefined without costs, class weights or `live`'s error counts.
    """
    positives, negatives = histogram.positives, histogram.negatives
    false_negative_cost, false_positive_cost = objective.false_negative_cost, objective.false_positive_cost
    if positives is None or negatives is None or false_negative_cost is None or false_positive_cost is None:
        return UNDEFINED
    fractions = compute_flagged_fractions(histogram, proposed_threshold, objective.is_threshold_inclusive)
    if live.threshold is not None:
        # Only the rows between the two thresholds change decision, so only they contribute variance.
        change = fractions - compute_flagged_fractions(histogram, live.threshold, objective.is_threshold_inclusive)
        added_true_positives, added_false_positives = change @ positives, change @ negatives
        variable_weights = abs(added_true_positives), abs(added_false_positives)
    elif live.recall is not None and live.false_alarms_per_day is not None:
        false_negatives, live_false_negatives = (1 - fractions) @ positives, (1 - live.recall) * positives.sum()
        false_positives, live_false_positives = fractions @ negatives, live.false_alarms_per_day * days
        added_true_positives = live_false_negatives - false_negatives
        added_false_positives = false_positives - live_false_positives
        variable_weights = false_negatives + live_false_negatives, false_positives + live_false_positives
    else:
        return UNDEFINED
    kish_weights = np.divide(
        [positives.sum(), negatives.sum()],
        np.maximum([histogram.effective_positives, histogram.effective_negatives], 1),
    )
    # One label is added to each class, so the variance is positive even if none lies between the thresholds.
    variances = kish_weights * (variable_weights + kish_weights)
    margin = Z95 * math.sqrt(np.square([false_negative_cost, false_positive_cost]) @ variances) / days
    value = float(false_negative_cost * added_true_positives - false_positive_cost * added_false_positives) / days
    return Estimate(value, value - margin, value + margin)
