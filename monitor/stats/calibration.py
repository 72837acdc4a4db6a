"""Calibrators, which map a score to the probability of the positive class, and measures of miscalibration."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from monitor.stats.grid import Grid
from monitor.stats.intervals import UNDEFINED, Z95, Estimate, Floats
from monitor.stats.ranking import (
    MAX_RELIABILITY_GROUPS,
    MIN_POSITIVES_PER_GROUP,
    Histogram,
    get_class_weights,
    group_bins_by_mass,
)
from monitor.stats.special import expit
from monitor.stats.thresholds import get_candidate_thresholds

# Policy: the effective labels of each class that any calibrator needs, and that isotonic regression needs.
MIN_CALIBRATION_LABELS, MIN_ISOTONIC_LABELS = 10, 100
# Policy: L2 penalties on Platt's slope and intercept, which keep the fit finite when the classes are separable.
_PLATT_PENALTIES = np.array([1e-3, 1e-12])
# Policy: Newton's method stops after this many steps, or when the squared Newton decrement is below the tolerance.
_MAX_NEWTON_STEPS, _NEWTON_TOLERANCE = 60, 1e-8
# Derived: limits near 0 and 1 at which the log-odds are still finite in float64.
_MIN_PROBABILITY, _MAX_PROBABILITY = 1e-300, 1 - 1e-15
# Policy: the groups of a calibration shift, and its critical value: p = 0.017 for 4 degrees of freedom, and less once
# the tolerance is subtracted.
_MAX_SHIFT_GROUPS, _SIGNIFICANT_CHI_SQUARE = 4, 12.0


@dataclass(frozen=True)
class PlattCalibrator:
    """probability = expit(slope * x + intercept), with x the `input` of the score clipped to `[lowest, highest]`."""

    input: str  # "log_odds", or "score" for a margin
    slope: float
    intercept: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class IsotonicCalibrator:
    """probability = numpy.interp(score, scores, probabilities)."""

    scores: tuple[float, ...]
    probabilities: tuple[float, ...]


Calibrator = PlattCalibrator | IsotonicCalibrator


@dataclass(frozen=True, kw_only=True)
class CalibrationShift:
    """The change from the reference in the odds of a positive at each score, after adjusting for the prior."""

    odds_factor: float  # the typical odds ratio or its reciprocal, so at least 1; 1 means no change
    is_significant: bool  # the odds ratios exceed the tolerance significantly
    # The score range with the most significant change, and its fraction of positives.
    min_score: float | None  # None for the lowest range
    max_score: float | None  # None for the highest range
    observed_rate: float
    expected_rate: float  # from the reference's likelihood ratio and the current prior


def get_sufficient_class_weights(
    histogram: Histogram, min_labels: float = MIN_CALIBRATION_LABELS
) -> tuple[Floats, Floats] | None:
    """Return `get_class_weights(histogram)`, or None if either class has fewer than `min_labels` effective labels."""
    is_sufficient = min(histogram.effective_positives, histogram.effective_negatives) >= min_labels
    return get_class_weights(histogram) if is_sufficient else None


def get_finite_score_range(histogram: Histogram, grid: Grid) -> tuple[float, float]:
    """Return the minimum and maximum score of a non-empty histogram, adjusted to have finite log-odds.

    A probability of exactly 0 or 1 is moved halfway to the nearest other score.
    """
    low, high, max_score = float(histogram.min_scores[0]), float(histogram.max_scores[-1]), grid.max_score
    if max_score is None:
        return low, high
    if low == 0:
        low = max(float(histogram.min_scores[1:].min(initial=max_score / 2)) / 2, _MIN_PROBABILITY)
    if high == max_score:
        second_highest = float(histogram.max_scores[:-1].max(initial=max_score / 2))
        high = min((second_highest + max_score) / 2, max_score * _MAX_PROBABILITY)
    low = min(low, max_score * _MAX_PROBABILITY)
    return low, max(low, high)


def fit_platt(histogram: Histogram, grid: Grid) -> PlattCalibrator | None:
    """Fit Platt scaling: logistic regression on the link of each bin's mean score, by a damped Newton method.

    A small L2 penalty replaces Platt's smoothed targets. Returns None if either class has fewer than
    `MIN_CALIBRATION_LABELS` effective labels.

    References:
        Platt (1999), "Probabilistic outputs for support vector machines and comparisons to regularized likelihood
        methods", Advances in Large Margin Classifiers.
    """
    if not (class_weights := get_sufficient_class_weights(histogram)):
        return None
    # Weights are rescaled to effective labels and links are standardized, so the penalty depends on neither's unit.
    positives, negatives = (
        weights * histogram.effective_positives / class_weights[0].sum() for weights in class_weights
    )
    totals = positives + negatives
    min_score, max_score = get_finite_score_range(histogram, grid)
    links = grid.apply_link(np.clip(histogram.mean_scores, min_score, max_score))
    balanced_weights = (positives / positives.sum() + negatives / negatives.sum()) / 2
    centre = balanced_weights @ links
    scale = (balanced_weights @ np.abs(links - centre) if np.ptp(links) else 0) or 1.0
    design = np.stack([(links - centre) / scale, np.ones(len(links))])

    def compute_loss(coefficients: Floats) -> float:
        log_odds = coefficients @ design
        return float(totals @ np.logaddexp(0, log_odds) - positives @ log_odds + _PLATT_PENALTIES @ coefficients**2 / 2)

    coefficients = np.array([0.0, np.log(positives.sum() / negatives.sum())])
    loss = compute_loss(coefficients)
    for _ in range(_MAX_NEWTON_STEPS):
        predicted = expit(coefficients @ design)
        gradient = design @ (totals * predicted - positives) + _PLATT_PENALTIES * coefficients
        hessian = (design * (totals * predicted * (1 - predicted))) @ design.T + np.diag(_PLATT_PENALTIES)
        step = np.linalg.solve(hessian, gradient)
        if gradient @ step < _NEWTON_TOLERANCE:
            break
        while (next_loss := compute_loss(coefficients - step)) > loss:
            step /= 2
        coefficients, loss = coefficients - step, next_loss
    slope = float(coefficients[0] / scale)
    return PlattCalibrator(
        input="score" if grid.max_score is None else "log_odds",
        slope=slope,
        intercept=float(coefficients[1] - slope * centre),
        lowest=min_score,
        highest=max_score,
    )


def fit_isotonic(histogram: Histogram) -> IsotonicCalibrator | None:
    """Fit weighted isotonic regression to the bins' fractions of positives, by pooling adjacent violators.

    The knots are the mean scores of the first and last bin of each pooled block. Returns None if either class has fewer
    than `MIN_ISOTONIC_LABELS` effective labels.

    References:
        Zadrozny and Elkan (2002), "Transforming classifier scores into accurate multiclass probability estimates", KDD.
    """
    if not (class_weights := get_sufficient_class_weights(histogram, MIN_ISOTONIC_LABELS)):
        return None
    # scipy.optimize.isotonic_regression is not used: its import adds 23 MB, a fifth of a report's peak memory.
    bins = np.array([*class_weights, histogram.mean_scores])[:, np.add(*class_weights) > 0]
    blocks: list[tuple[float, float, float, float]] = []  # positives, total weight, first score, last score
    for positives, negatives, score in bins.T.tolist():
        total, first_score = positives + negatives, score
        while blocks and blocks[-1][0] * total >= positives * blocks[-1][1]:
            previous_positives, previous_total, first_score, _ = blocks.pop()
            positives, total = positives + previous_positives, total + previous_total
        blocks.append((positives, total, first_score, score))
    knots = {score: positives / total for positives, total, *scores in blocks for score in scores}
    return IsotonicCalibrator(tuple(knots), tuple(knots.values()))


def calibrate_scores(calibrator: Calibrator, scores: ArrayLike, grid: Grid) -> Floats:
    """Return the probability for each of `scores`, in their shape. It is constant outside the fitted score range."""
    values = np.asarray(scores, dtype=np.float64)
    if isinstance(calibrator, IsotonicCalibrator):
        return np.asarray(np.interp(values, calibrator.scores, calibrator.probabilities))
    links = grid.apply_link(np.clip(values, calibrator.lowest, calibrator.highest))
    return np.asarray(expit(calibrator.slope * links + calibrator.intercept))


def invert_calibrator(calibrator: Calibrator, probability: float, histogram: Histogram, grid: Grid) -> float:
    """Return the score that `calibrator` maps to `probability`.

    If `probability` is above the calibrator's range, the result is a threshold that flags no row of `histogram`. If it
    is below, the result flags every row.
    """
    min_threshold, max_threshold = get_candidate_thresholds(histogram)[[0, -1]].tolist()
    if isinstance(calibrator, IsotonicCalibrator):
        return float(
            np.interp(probability, calibrator.probabilities, calibrator.scores, left=min_threshold, right=max_threshold)
        )
    min_probability, max_probability = calibrate_scores(calibrator, [calibrator.lowest, calibrator.highest], grid)
    if max_probability <= probability:
        return float(max_threshold)
    if min_probability >= probability:
        return float(min_threshold)
    return float(grid.invert_link((np.log(probability / (1 - probability)) - calibrator.intercept) / calibrator.slope))


def has_lower_log_loss(first: Calibrator, second: Calibrator, holdout: Histogram, grid: Grid) -> bool:
    """Return whether `first` has a lower log loss than `second` on `holdout`; False if it has too few labels.

    Predictions are clipped to half an effective label from 0 and 1, so the loss is finite.
    """
    if not (class_weights := get_sufficient_class_weights(holdout)):
        return False
    positives, negatives = class_weights
    epsilon = 0.5 / (holdout.effective_positives + holdout.effective_negatives)

    def compute_log_loss(calibrator: Calibrator) -> float:
        predicted = np.clip(calibrate_scores(calibrator, holdout.mean_scores, grid), epsilon, 1 - epsilon)
        return -float(positives @ np.log(predicted) + negatives @ np.log1p(-predicted))

    return compute_log_loss(first) < compute_log_loss(second)


def scale_odds(probability: ArrayLike, factor: float) -> Floats:
    """Multiply the odds of `probability` by `factor`, elementwise. 0 and 1 are unchanged by a positive `factor`.

    This is the exact correction for a prior whose odds have changed by `factor`.

    References:
        Elkan (2001), "The foundations of cost-sensitive learning", IJCAI.
    """
    values = np.asarray(probability, dtype=np.float64)
    return factor * values / (factor * values + 1 - values)


def estimate_calibration_error(histogram: Histogram, grid: Grid) -> Estimate:
    """Estimate the expected calibration error: the row-weighted mean of |fraction of positives - mean score|.

    The groups have about equal sums of observed and predicted positives. The interval is a normal approximation.
    Undefined for a margin, or if either class has less than one effective label.

    References:
        Naeini, Cooper and Hauskrecht (2015), "Obtaining well calibrated probabilities using Bayesian binning", AAAI.
    """
    if grid.max_score is None or not (class_weights := get_sufficient_class_weights(histogram, min_labels=1)):
        return UNDEFINED
    positives, totals = class_weights[0], np.add(*class_weights)
    predicted = totals * histogram.mean_scores / grid.max_score
    group_count = int(np.clip(histogram.effective_positives // MIN_POSITIVES_PER_GROUP, 1, MAX_RELIABILITY_GROUPS))
    starts = group_bins_by_mass(positives + predicted, group_count)
    observed, predicted, totals = (np.add.reduceat(values, starts) for values in (positives, predicted, totals))
    errors = np.abs(observed - predicted) / totals.sum()
    kish_weight = positives.sum() / histogram.effective_positives
    standard_errors = np.sqrt(kish_weight * (observed * (1 - observed / totals) + kish_weight)) / totals.sum()
    value, margin = float(errors.sum()), Z95 * math.hypot(*standard_errors)
    # Sampling error biases absolute values upward, so the lower bound also subtracts up to one standard error a group.
    low = value - float(np.minimum(errors, standard_errors).sum()) - margin
    return Estimate(value, max(0.0, low), min(1.0, value + margin))


def compute_calibration_shift(current: Histogram, reference: Histogram, tolerance: float) -> CalibrationShift | None:
    """Test whether the scores' likelihood ratios, which a change of prior does not affect, differ from the reference's.

    The statistic is a Wald chi-square over at most four score groups, on the part of each absolute log ratio of
    likelihood ratios that exceeds log(`tolerance`). Half a label is added to each count.

    Args:
        current: Aligned with `reference`.
        reference: Aligned with `current`.
        tolerance: The odds ratio, at least 1, up to which a change is ignored.

    Returns:
        None if a class has fewer than `MIN_CALIBRATION_LABELS` effective labels in either histogram, or if the classes'
        scores do not overlap.
    """
    current_weights, reference_weights = map(get_sufficient_class_weights, (current, reference))
    if not (current_weights and reference_weights):
        return None
    weights = np.array([current_weights, reference_weights])  # [histogram, class, bin]
    positives, negatives = weights.sum(axis=0)
    # The precision of a log-odds depends on the rarer class, so the groups are quantiles of that class at each score.
    crossover_bin = np.argmin(np.cumsum(positives - negatives))
    rarer_class = np.where(np.arange(len(positives)) <= crossover_bin, positives, negatives)
    if not rarer_class.any():
        return None
    starts = group_bins_by_mass(rarer_class, _MAX_SHIFT_GROUPS)
    label_totals = [[[each.effective_positives], [each.effective_negatives]] for each in (current, reference)]
    group_weights = np.add.reduceat(weights, starts, axis=-1)
    label_counts = group_weights / group_weights.sum(axis=-1, keepdims=True) * label_totals + 0.5
    positive_fractions, negative_fractions = (label_counts / label_counts.sum(axis=-1, keepdims=True)).swapaxes(0, 1)
    likelihood_ratios = positive_fractions / negative_fractions  # [histogram, group]
    log_ratios, variances = np.subtract(*np.log(likelihood_ratios)), (1 / label_counts).sum(axis=(0, 1))
    chi_squares = np.maximum(0, np.abs(log_ratios) - math.log(tolerance)) ** 2 / variances
    excess_variance = np.average(log_ratios**2 - variances, weights=1 / variances)

    group = int(np.argmax(chi_squares))
    prior_odds = current_weights[0].sum() / current_weights[1].sum()
    observed_rate, expected_rate = (float(scale_odds(0.5, prior_odds * ratio)) for ratio in likelihood_ratios[:, group])
    edges = [None, *current.min_scores[starts[1:]].tolist(), None]
    return CalibrationShift(
        odds_factor=math.exp(math.sqrt(max(0.0, excess_variance))),
        is_significant=bool(chi_squares.sum() > _SIGNIFICANT_CHI_SQUARE),
        min_score=edges[group],
        max_score=edges[group + 1],
        observed_rate=observed_rate,
        expected_rate=expected_rate,
    )
