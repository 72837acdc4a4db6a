"""Label-free estimation of the prior, and the correction factors and expected metrics after a prior shift."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.stats.calibration import get_finite_score_range, get_sufficient_class_weights, scale_odds
from monitor.stats.grid import Grid
from monitor.stats.intervals import UNDEFINED, VALUE, Z95, Estimate, Floats
from monitor.stats.ranking import GroupStarts, Histogram, group_bins_by_mass

# Policy: the minimum effective labels of each reference class, and the minimum current rows.
_MIN_REFERENCE_LABELS, _MIN_CURRENT_ROWS = 20, 100
# Policy: the score groups of the fit, and how many of them the two nuisance parameters need.
_MAX_GROUPS, _MIN_NEGATIVES_PER_GROUP, _MIN_GROUPS_FOR_NUISANCE = 25, 30, 6
# Policy: the reweighting iterations, and the standard deviations of chi-square that are not counted as misfit.
_ITERATION_COUNT, _MISFIT_Z = 3, 3
# Calibrated: `python -m tests.benchmarks.tuning` measures the error and coverage that these four give.
# The prior is undefined above this misfit, or if its maximum bias is over this multiple of the reference prior.
_MAX_MISFIT, _MAX_RELATIVE_BIAS = 0.5, 2.5
# This fraction of the maximum bias is added to the interval as a standard error.
_BIAS_STANDARD_ERROR_FRACTION = 0.25
# An estimate below this fraction of its margin of error is treated as indistinguishable from 0.
_MIN_PRIOR_TO_MARGIN_RATIO = 0.25
# Policy: the lower bound of an odds factor is at least its value divided by this, since 0 leaves recall undefined.
_MAX_ODDS_FACTOR_DIVISOR = 100


@dataclass(frozen=True)
class MixtureFit:
    prior: Estimate = UNDEFINED
    misfit: float | None = None  # chi-square distance to the nearest mixture, in excess of sampling error
    has_drifted: bool = False  # `prior` is undefined because of `misfit`


class _MixtureRegression(NamedTuple):
    prior: float
    variance: float
    misfit: float
    information: float  # the Fisher information about the prior in one row


def estimate_label_free_prior(current: Histogram, reference: Histogram, grid: Grid) -> MixtureFit:
    """Estimate the current prior p from scores alone, by fitting f = (1 - p) * f0 + p * f1.

    f is the current score distribution, and f0 and f1 are those of the reference's negatives and positives. The
    histograms must be aligned. The fit is iteratively reweighted least squares over at most 25 score groups. A shift
    and a scaling of all scores are nuisance parameters, and the remaining misfit widens the interval.

    Returns:
        A fit whose `prior` is undefined with fewer than 20 effective labels of either reference class or 100 current
        rows, if f0 equals f1, if the misfit is too large, or if neither 0 nor the reference prior can be excluded.

    References:
        Lipton, Wang and Smola (2018), "Detecting and correcting for label shift with black box predictors", ICML,
        for the moment equation.
    """
    class_weights = get_sufficient_class_weights(reference, _MIN_REFERENCE_LABELS)
    if not class_weights or current.row_counts.sum() < _MIN_CURRENT_ROWS:
        return MixtureFit()
    scores, positives, negatives = (weights / weights.sum() for weights in (current.weights, *class_weights))
    starts = _group_bins(negatives, positives, reference.effective_negatives)
    if np.abs(np.add.reduceat(positives - negatives, starts)).sum() < 1e-6:
        return MixtureFit()
    distributions = np.add.reduceat([scores, negatives, positives], starts, axis=1)
    effective_rows = current.weights.sum() ** 2 / (current.weights**2 / np.maximum(current.row_counts, 1)).sum()
    sample_sizes = np.array([effective_rows, reference.effective_negatives, reference.effective_positives])

    base_fit = _fit_mixture(distributions, sample_sizes, np.zeros((0, len(starts))))
    # The Cauchy-Schwarz bound on the bias that a misfit of this size can cause.
    max_bias = base_fit.misfit / math.sqrt(base_fit.information)
    reference_prior = class_weights[0].sum() / np.sum(class_weights)
    if base_fit.misfit > _MAX_MISFIT or max_bias > _MAX_RELATIVE_BIAS * reference_prior:
        return MixtureFit(misfit=base_fit.misfit, has_drifted=True)
    prior, variance, model_error = base_fit.prior, base_fit.variance, 0.0
    if len(starts) >= _MIN_GROUPS_FOR_NUISANCE:
        links = grid.apply_link(np.clip(reference.mean_scores, *get_finite_score_range(reference, grid)))
        midpoint = (
            scores + negatives + prior * (positives - negatives)
        ) / 2  # of the observed and fitted distributions
        nuisance_fit = _fit_mixture(distributions, sample_sizes, _compute_nuisance_directions(links, midpoint, starts))
        # Interpolate from the nuisance fit to the base fit as the fraction of unexplained misfit increases.
        unexplained = math.sqrt(min(1.0, nuisance_fit.misfit / base_fit.misfit)) if base_fit.misfit else 0.0
        model_error = unexplained * (base_fit.prior - nuisance_fit.prior)
        prior, variance = nuisance_fit.prior + model_error, nuisance_fit.variance
    sampling_margin = Z95 * math.sqrt(variance)
    margin = math.hypot(sampling_margin, model_error, Z95 * _BIAS_STANDARD_ERROR_FRACTION * max_bias)
    if prior <= max(sampling_margin, _MIN_PRIOR_TO_MARGIN_RATIO * margin) and prior + margin >= reference_prior:
        return MixtureFit(misfit=base_fit.misfit, has_drifted=prior > sampling_margin)
    return MixtureFit(Estimate(prior, max(0.0, prior - margin), min(1.0, prior + margin)), base_fit.misfit)


def estimate_ratio(numerator: Estimate, denominator: Estimate) -> Estimate:
    """Estimate the ratio of two independent, non-negative estimates, adding their margins in quadrature.

    A `denominator` without an interval is exact. Undefined if `numerator` has no interval, or if `denominator` is 0 or
    undefined.
    """
    value, low, high = numerator.value, numerator.low, numerator.high
    if value is None or low is None or high is None or not denominator.value:
        return UNDEFINED
    # The denominator's upper bound decreases the ratio, and its lower bound increases it.
    relative_decrease = 1 - denominator.value / denominator.high if denominator.high else 0.0
    relative_increase = denominator.value / denominator.low - 1 if denominator.low else 0.0
    low = value - math.hypot(value - low, value * relative_decrease)
    high = value + math.hypot(high - value, value * relative_increase)
    return Estimate(value / denominator.value, max(0.0, low) / denominator.value, high / denominator.value)


def estimate_odds_ratio(prior: Estimate, base_prior: Estimate) -> Estimate:
    """Apply `estimate_ratio` to the odds of two priors. A value or bound of 1 has undefined odds."""
    return estimate_ratio(_convert_to_odds(prior), _convert_to_odds(base_prior))


def are_intervals_disjoint(first: Estimate, second: Estimate) -> bool | None:
    """Return None if either estimate has no interval."""
    if first.low is None or first.high is None or second.low is None or second.high is None:
        return None
    return first.high < second.low or second.high < first.low


def estimate_expected_precision_recall(
    probabilities: Floats, weights: Floats, flagged_weights: Floats, odds_factor: Estimate, reference_positives: float
) -> tuple[Estimate, Estimate]:
    """Estimate precision and recall without labels, as expected values under calibrated probabilities.

    This is NannyML's confidence-based performance estimation (CBPE), with the probabilities corrected for a prior
    shift. Each interval adds the sampling error and the effect of `odds_factor`'s bounds in quadrature.

    Args:
        probabilities: The reference's calibrated probability for each current bin, shape (n_bins,).
        weights: The current row weights, shape (n_bins,).
        flagged_weights: The flagged part of `weights`, shape (n_bins,).
        odds_factor: The odds of the current prior divided by those of the reference prior.
        reference_positives: The effective positives on which `probabilities` were fitted.

    Returns:
        Precision and recall. Both are undefined if `odds_factor` has no interval or no positive is expected. Precision
        is also undefined if no row is flagged.
    """
    if odds_factor.value is None or odds_factor.low is None or odds_factor.high is None or not probabilities.any():
        return UNDEFINED, UNDEFINED
    factors = odds_factor.value, max(odds_factor.low, odds_factor.value / _MAX_ODDS_FACTOR_DIVISOR), odds_factor.high
    corrected = np.stack([scale_odds(probabilities, factor) for factor in factors])
    true_positives, positives = corrected @ flagged_weights, corrected @ weights
    if not positives.all():
        return UNDEFINED, UNDEFINED

    def estimate_rate(rates: Floats, current_count: float) -> Estimate:
        value, count = min(1.0, float(rates[VALUE])), 1 / (1 / reference_positives + 1 / current_count)
        sampling_margin = Z95 * math.sqrt((value * (1 - value) + 1 / count) / count)
        low = value - math.hypot(value - rates.min(), sampling_margin)
        return Estimate(value, max(0.0, low), min(1.0, value + math.hypot(rates.max() - value, sampling_margin)))

    flagged = flagged_weights.sum()
    precision = estimate_rate(true_positives / flagged, flagged) if flagged else UNDEFINED
    return precision, estimate_rate(true_positives / positives, positives[VALUE])


def _convert_to_odds(prior: Estimate) -> Estimate:
    values = prior.value, prior.low, prior.high
    return Estimate(*(None if value is None or value >= 1 else value / (1 - value) for value in values))


def _group_bins(negatives: Floats, positives: Floats, negative_count: float) -> GroupStarts:
    """Return quantile groups of two class distributions, merged until each has `_MIN_NEGATIVES_PER_GROUP` negatives."""
    starts = group_bins_by_mass(negatives + positives, _MAX_GROUPS)
    counts_below = ((np.cumsum(negatives) - negatives) * negative_count)[starts]
    merged_starts, remaining_count = [], negative_count
    for start, count_below in zip(starts[::-1].tolist(), counts_below[::-1].tolist(), strict=True):
        if min(count_below, remaining_count - count_below) >= _MIN_NEGATIVES_PER_GROUP:
            merged_starts.append(start)
            remaining_count = count_below
    return np.array([0, *merged_starts[::-1]])


def _compute_nuisance_directions(links: Floats, distribution: Floats, starts: GroupStarts) -> Floats:
    """Return the derivatives of the groups' fractions for a shift and for a scaling of `links`, shape (2, n_groups)."""
    edges = (links[starts[1:] - 1] + links[starts[1:]]) / 2
    cdf = np.cumsum(distribution) - distribution / 2
    # The central difference uses a step of a quarter of a standard deviation, estimated from normal quantiles.
    lower, median, upper = np.interp([0.16, 0.5, 0.84], cdf, links)
    step = (upper - lower) / 2 / 4
    density = np.interp(edges + step, links, cdf) - np.interp(edges - step, links, cdf)
    return np.diff([density, density * (edges - median) / (step or 1)], prepend=0, append=0)


def _fit_mixture(distributions: Floats, sample_sizes: Floats, nuisance_directions: Floats) -> _MixtureRegression:
    """Regress current - negatives on positives - negatives, by iteratively reweighted least squares.

    Args:
        distributions: The current, negative and positive fractions in each group, shape (3, n_groups).
        sample_sizes: Their effective sample sizes, shape (3,).
        nuisance_directions: Regressors that are projected out, shape (n_directions, n_groups).
    """
    (observed, negatives, positives), (row_count, negative_count, _) = distributions, sample_sizes
    difference = positives - negatives
    expected, prior, min_prior = (observed + negatives) / 2, 0.0, 0.5 / row_count
    for _ in range(_ITERATION_COUNT):
        # All three distributions are samples, so each contributes variance.
        variance_factors = np.array([1, (1 - prior) ** 2, prior**2]) / sample_sizes
        fractions = np.stack([expected, negatives, positives])
        weights = np.diag(1 / (variance_factors @ fractions))
        if len(nuisance_directions):
            weighted = nuisance_directions @ weights
            weights -= weighted.T @ np.linalg.pinv(weighted @ nuisance_directions.T, hermitian=True) @ weighted
        # Errors-in-variables correction: sampling error in the two reference classes inflates `sum_of_squares`, which
        # would attenuate the estimate. At most half of it is subtracted.
        sum_of_squares = max(float(difference @ weights @ difference), 1e-12)
        inflation = (fractions @ weights.diagonal() - ((fractions @ weights) * fractions).sum(axis=1)) / sample_sizes
        inflation = inflation[1:] * min(1.0, sum_of_squares / 2 / max(inflation[1:].sum(), 1e-12))
        influence = weights @ difference / (sum_of_squares - inflation.sum())
        slope = influence @ (observed - negatives) - inflation[0] / (sum_of_squares - inflation.sum())
        prior = float(np.clip(slope, min_prior, 1 - min_prior))
        expected = negatives + prior * difference
    variance = variance_factors @ (fractions @ influence**2 - (fractions @ influence) ** 2)
    chi_square = (observed - expected) @ weights @ (observed - expected)
    degrees_of_freedom = len(observed) - 2 - len(nuisance_directions)
    excess = (
        chi_square - degrees_of_freedom - _MISFIT_Z * math.sqrt(2 * degrees_of_freedom) if degrees_of_freedom else 0
    )
    return _MixtureRegression(
        prior=prior,
        variance=max(0.0, float(variance)),
        misfit=math.sqrt(max(0.0, excess) * (1 / row_count + 1 / negative_count)),
        information=float(difference**2 @ (1 / expected)),
    )
