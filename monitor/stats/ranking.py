"""The score histogram of one class against the rest, and the ranking metrics and curves that are computed from it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monitor.stats.intervals import (
    UNDEFINED,
    Estimate,
    Floats,
    WeightedCount,
    compute_proportion_bounds,
    estimate_proportion,
    make_estimate,
    make_estimates,
    safe_divide,
)
from monitor.stats.special import digamma

# The index of the first bin of each group of consecutive bins, as `np.add.reduceat` takes it.
GroupStarts = NDArray[np.intp]

# Policy: the resolution of the reliability curve and of the calibration error.
MIN_POSITIVES_PER_GROUP, MAX_RELIABILITY_GROUPS = 10, 10
# Policy: the default length of the precision-recall and ROC curves.
_MAX_CURVE_POINTS = 100


@dataclass(frozen=True, eq=False, kw_only=True)
class Histogram:
    """Arrays of shape (n_bins,) over the occupied bins, in ascending order. Scores are in the model's own unit."""

    bins: NDArray[np.int16]  # indexes on the `Grid`
    min_scores: Floats
    max_scores: Floats  # equal to `min_scores` where all of a bin's scores are tied
    mean_scores: Floats
    weights: Floats  # the weight of all rows, labelled or not
    row_counts: Floats  # the number of those rows
    # Each class's weight, corrected for label delay and sampling; None if it cannot be estimated.
    positives: Floats | None = None
    negatives: Floats | None = None
    # Each class's effective sample size over all bins. Intervals use these, never the weights.
    effective_positives: float = 0.0
    effective_negatives: float = 0.0


def get_class_weights(histogram: Histogram) -> tuple[Floats, Floats] | None:
    """Return `histogram.positives` and `histogram.negatives`, or None if either is None or sums to 0."""
    positives, negatives = histogram.positives, histogram.negatives
    if positives is None or negatives is None or not (positives.sum() > 0 and negatives.sum() > 0):
        return None
    return positives, negatives


def compute_reverse_cumsum(values: Floats) -> Floats:
    """Return `values[i:].sum()` for each i, shape (n_bins,)."""
    return np.cumsum(values[::-1])[::-1]


def group_bins_by_mass(mass: Floats, max_groups: int) -> GroupStarts:
    """Partition consecutive bins into at most `max_groups` quantile groups of `mass`, shape (n_bins,).

    A bin belongs to the quantile that contains its midpoint. Every group has positive mass, so heavy ties give fewer
    groups. The result has shape (n_groups,) and starts with 0.
    """
    occupied = np.flatnonzero(mass > 0)
    midpoints = (np.cumsum(mass) - mass / 2)[occupied] / mass.sum()
    group_indexes = np.minimum(np.floor(midpoints * max_groups), max_groups - 1)
    return np.append(0, occupied[1:][np.diff(group_indexes) > 0])


def estimate_roc_auc(histogram: Histogram) -> Estimate:
    """Estimate the area under the ROC curve as the Mann-Whitney statistic. A pair within one bin counts as a tie.

    The interval is Wilson's, with the number of trials that reproduces DeLong's variance. Undefined without both
    classes.

    References:
        DeLong, DeLong and Clarke-Pearson (1988), "Comparing the areas under two or more correlated receiver operating
        characteristic curves: a nonparametric approach", Biometrics 44.
    """
    if (class_weights := get_class_weights(histogram)) is None:
        return UNDEFINED
    positives, negatives = (weights / weights.sum() for weights in class_weights)
    negatives_below = np.cumsum(negatives) - negatives / 2
    positives_above = compute_reverse_cumsum(positives) - positives / 2
    auc = float(np.clip(positives @ negatives_below, 0, 1))
    label_counts = np.maximum([histogram.effective_positives, histogram.effective_negatives], 1)
    variances = np.array([positives @ (negatives_below - auc) ** 2, negatives @ (positives_above - auc) ** 2])
    # Each class gets one pseudo-label with the maximum variance, so that a small sample has a wide interval.
    max_variance = auc * (1 - auc)
    variance = ((variances * label_counts + max_variance) / (label_counts + 1) / label_counts).sum()
    return estimate_proportion(auc, 1, max_variance / variance if max_variance > 1e-12 else label_counts.min())


def estimate_average_precision(histogram: Histogram) -> Estimate:
    """Estimate the non-interpolated average precision, as its expected value over the orderings within each bin.

    Equal scores are one threshold, as in `sklearn.metrics.average_precision_score`. The interval is Wilson's on the
    effective positives. Undefined without both classes.

    References:
        McSherry and Najork (2008), "Computing information retrieval performance measures efficiently in the presence
        of tied scores", ECIR.
    """
    if (class_weights := get_class_weights(histogram)) is None:
        return UNDEFINED
    # Ranks are counted in units of one positive row's mean weight.
    row_weight = np.average(safe_divide(histogram.weights, histogram.row_counts, 0.0), weights=class_weights[0])
    positives, rows = class_weights[0] / row_weight, np.add(*class_weights) / row_weight
    positives_above, rows_above = compute_reverse_cumsum(positives) - positives, compute_reverse_cumsum(rows) - rows
    # Given one positive, the fraction of positives among the other rows of its bin.
    other_fraction = np.clip(safe_divide(positives - 1, rows - 1, 0.0), 0, 1)
    distinct_scores = np.clip(_estimate_distinct_score_counts(histogram), 1, np.maximum(rows, 1))
    rank_offset = safe_divide(rows_above * distinct_scores, rows, 0.0)
    reciprocal_rank_sum = digamma(rank_offset + distinct_scores + 1) - digamma(rank_offset + 1)
    expected_precision = other_fraction + safe_divide(
        (positives_above + 1 - other_fraction * (rows_above + 1)) * reciprocal_rank_sum, rows, 0.0
    )
    tied_precision = safe_divide(positives_above + positives, rows_above + rows, 0.0)
    value = np.average(np.where(positives < 1, tied_precision, expected_precision), weights=positives)
    return estimate_proportion(float(np.clip(value, 0, 1)), 1, histogram.effective_positives)


def estimate_best_f1(histogram: Histogram) -> Estimate:
    """Estimate the maximum F1 over thresholds at bin edges.

    The threshold is selected on the same rows, so the estimate is biased upward. The interval is Wilson's for the
    Jaccard index J, mapped to F1 = 2J / (1 + J). Undefined without both classes.
    """
    if (class_weights := get_class_weights(histogram)) is None:
        return UNDEFINED
    true_positives, false_positives = map(compute_reverse_cumsum, class_weights)
    positive_total = class_weights[0].sum()
    union = positive_total + false_positives
    best = int((true_positives / union).argmax())
    effective_count = histogram.effective_positives * union[best] / positive_total
    jaccard = estimate_proportion(min(true_positives[best], union[best]), union[best], effective_count)
    bounds = np.array([jaccard.value, jaccard.low, jaccard.high])
    return make_estimate(*(2 * bounds / (1 + bounds)))


def compute_curve_points(histogram: Histogram, max_points: int = _MAX_CURVE_POINTS) -> Floats:
    """Return points of the precision-recall and ROC curves, in descending order of threshold.

    Returns:
        Shape (n_points, 4), with columns threshold, recall, precision and false-positive rate; n_points is 0 without
        both classes. Over `max_points` points are subsampled at equal arc lengths, keeping both ends.
    """
    if (class_weights := get_class_weights(histogram)) is None:
        return np.zeros((0, 4))
    true_positives, false_positives = map(compute_reverse_cumsum, class_weights)
    flagged = true_positives + false_positives
    rates = (
        true_positives / true_positives[0],
        safe_divide(true_positives, flagged),
        false_positives / false_positives[0],
    )
    points = np.stack([histogram.min_scores, *rates], axis=1)[flagged > 0][::-1]
    if len(points) <= max_points:
        return points
    arc_lengths = np.append(0, np.cumsum(np.linalg.norm(np.diff(points[:, 1:], axis=0), axis=1)))
    indexes = np.append(arc_lengths.searchsorted(np.linspace(0, arc_lengths[-1], max_points)[:-1]), len(points) - 1)
    return np.asarray(points[np.unique(indexes)])


def compute_reliability_curve(histogram: Histogram) -> list[tuple[float, float, Estimate]]:
    """Return the reliability diagram over groups of bins with about equal numbers of positives.

    Returns:
        For each of at most `MAX_RELIABILITY_GROUPS` groups, in ascending order of score: its row weight, mean score
        and fraction of positives. There is one group without positives, and none without class weights.
    """
    positives, negatives = histogram.positives, histogram.negatives
    if positives is None or negatives is None:
        return []
    starts = _group_bins_by_positives(positives, histogram.effective_positives)
    weights, score_sums, *class_weights = np.add.reduceat(
        [histogram.weights, histogram.weights * histogram.mean_scores, positives, negatives], starts, axis=1
    )
    successes, failures = (
        WeightedCount(weight, np.full(len(starts), safe_divide(weight.sum(), label_count, 1.0) or 1.0))
        for weight, label_count in zip(
            class_weights, (histogram.effective_positives, histogram.effective_negatives), strict=True
        )
    )
    fractions = make_estimates(compute_proportion_bounds(successes, failures))
    return list(zip(weights.tolist(), safe_divide(score_sums, weights, 0.0).tolist(), fractions, strict=True))


def _group_bins_by_positives(positives: Floats, effective_count: float) -> GroupStarts:
    """Start a group after each bin in which the cumulative fraction of `positives` reaches a quantile."""
    if not positives.sum() > 0:
        return np.zeros(min(1, len(positives)), np.intp)
    group_count = int(np.clip(effective_count // MIN_POSITIVES_PER_GROUP, 2, MAX_RELIABILITY_GROUPS))
    cumulative = np.cumsum(positives) / positives.sum()
    starts = np.unique(np.append(0, cumulative.searchsorted(np.arange(1, group_count) / group_count - 1e-9) + 1))
    return starts[starts < len(positives)]


def _estimate_distinct_score_counts(histogram: Histogram) -> Floats:
    """Estimate the distinct scores in each bin, taking the smaller gap to an adjacent bin as the rounding step."""
    gaps = np.concatenate([[np.inf], histogram.min_scores[1:] - histogram.max_scores[:-1], [np.inf]])
    widths = histogram.max_scores - histogram.min_scores
    return np.where(widths > 0, 1 + np.maximum(safe_divide(widths, np.minimum(gaps[1:], gaps[:-1]), np.inf), 1), 1.0)
