"""Estimates with 95% confidence intervals, for proportions of weighted counts.

An undefined value is None in an `Estimate` and NaN in an array, never 0 or 1. A *bounds* array holds many estimates:
its last axis is indexed by `VALUE`, `LOW` and `HIGH`.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]

VALUE, LOW, HIGH = range(3)

# Derived: the 0.975 quantile of the standard normal distribution.
Z95 = 1.959964
# Policy: outlier removal needs two day-to-day differences. The largest squared difference is an outlier if it is over
# this multiple of the second largest.
_MIN_OVERDISPERSION_DAYS, _OUTLIER_RATIO = 3, 4
# Policy: a variance from n days is scaled by 1 + 5 / n, about (t / z)**2 for Student's t on n / 2 degrees of freedom.
_SMALL_SAMPLE_COEFFICIENT = 5


@dataclass(frozen=True)
class Estimate:
    """A point estimate and its 95% confidence interval. An exact `value` has no `low` and `high`."""

    value: float | None = None
    low: float | None = None
    high: float | None = None


UNDEFINED = Estimate()


class WeightedCount(NamedTuple):
    """A sum of label weights, whose variance is `weight * kish_weight`. Both arrays have the same shape.

    References:
        Kish (1965), Survey Sampling.
    """

    weight: Floats  # sum(w)
    kish_weight: Floats  # sum(w**2) / sum(w): the weight of one independent label; always positive

    @property
    def effective_count(self) -> Floats:
        """Kish's effective sample size, sum(w)**2 / sum(w**2)."""
        return self.weight / self.kish_weight

    def pool_cells(self, mask: ArrayLike, axis: int | tuple[int, ...]) -> "WeightedCount":
        """Sum the cells where `mask` is true along `axis`. The Kish weight is 1 if `mask` selects none."""
        # Half a label is added to each cell, so that an empty cell with a large Kish weight still adds variance.
        smoothed = (self.weight + self.kish_weight / 2) * np.asarray(mask)
        kish_weight = safe_divide((smoothed * self.kish_weight).sum(axis), smoothed.sum(axis), 1.0)
        return WeightedCount((self.weight * np.asarray(mask)).sum(axis), kish_weight)


def safe_divide(numerator: ArrayLike, denominator: ArrayLike, default: float = np.nan) -> Floats:
    """Return `numerator / denominator`, broadcast, with `default` where `denominator` is not positive or is NaN."""
    is_defined = np.greater(denominator, 0)
    if np.count_nonzero(is_defined) == is_defined.size:  # several times faster; an evaluation makes 1,300 calls
        return np.asarray(np.divide(numerator, denominator), np.float64)
    quotient = np.full(np.broadcast(numerator, denominator).shape, default, np.float64)
    return np.divide(numerator, denominator, out=quotient, where=is_defined)


def make_estimate(value: float, low: float = math.nan, high: float = math.nan) -> Estimate:
    """Return an estimate whose interval is extended to contain `value`.

    It is `UNDEFINED` if `value` is not finite, and has no interval if either bound is not finite.
    """
    if not math.isfinite(value):
        return UNDEFINED
    if not (math.isfinite(low) and math.isfinite(high)):
        return Estimate(float(value))
    return Estimate(float(value), float(min(low, value)), float(max(high, value)))


def make_estimates(bounds: Floats) -> list[Estimate]:
    """Convert `bounds`, shape (n, 3), to n estimates. A NaN value gives `UNDEFINED`; a NaN bound becomes the value."""
    value, low, high = bounds.T
    rows = zip(value.tolist(), np.fmin(low, value).tolist(), np.fmax(high, value).tolist(), strict=True)
    return [UNDEFINED if math.isnan(row[VALUE]) else Estimate(*row) for row in rows]


def compute_wilson_interval(proportion: ArrayLike, trial_count: ArrayLike, z: float = Z95) -> tuple[Floats, Floats]:
    """Return Wilson's score interval for a binomial proportion.

    Args:
        proportion: The observed proportion, any shape. It is clipped to [0, 1].
        trial_count: The number of independent trials, broadcastable with `proportion`. It need not be an integer.
        z: The standard normal quantile of the confidence level.

    Returns:
        The lower and upper bounds, in the broadcast shape. They are 0 and 1 where `trial_count` is 0.

    References:
        Wilson (1927), "Probable inference, the law of succession, and statistical inference", JASA 22.
    """
    proportion, trial_count = np.clip(proportion, 0, 1), np.asarray(trial_count, dtype=np.float64)
    successes, denominator = trial_count * proportion, trial_count + z**2
    centre, margin = successes + z**2 / 2, z * np.sqrt(successes * (1 - proportion) + z**2 / 4)
    low, high = (centre - margin) / denominator, (centre + margin) / denominator
    return np.where(proportion == 0, 0, np.maximum(low, 0)), np.where(proportion == 1, 1, np.minimum(high, 1))


def estimate_proportion(successes: float, total: float, effective_count: float | None = None) -> Estimate:
    """Return `successes / total` with Wilson's interval; `UNDEFINED` unless `total` is positive.

    `effective_count` is the number of independent trials, and defaults to `total`.
    """
    if not total > 0:
        return UNDEFINED
    low, high = compute_wilson_interval(successes / total, total if effective_count is None else effective_count)
    return make_estimate(successes / total, float(low), float(high))


def compute_proportion_bounds(
    successes: WeightedCount, failures: WeightedCount, overdispersion: ArrayLike = 0.0
) -> Floats:
    """Return `successes / (successes + failures)` with its 95% interval, where the two have different label weights.

    Wilson's interval is computed on the effective counts divided by the design effect. The odds of each bound are then
    multiplied by the ratio of the two Kish weights.

    Args:
        successes: Shape (...).
        failures: Shape (...).
        overdispersion: The variance of the log-odds that does not decrease with the number of labels.

    Returns:
        Bounds of shape (..., 3). Where both weights are 0, the value is NaN and the interval is [0, 1].
    """
    label_count = successes.effective_count + failures.effective_count
    label_bounds = compute_wilson_interval(
        safe_divide(successes.effective_count, label_count, 0.0),
        label_count / compute_design_effect(successes, failures, overdispersion),
    )
    low, high = (
        bound * successes.kish_weight / (bound * successes.kish_weight + (1 - bound) * failures.kish_weight)
        for bound in label_bounds
    )
    return np.stack([safe_divide(successes.weight, successes.weight + failures.weight), low, high], axis=-1)


def compute_design_effect(successes: WeightedCount, failures: WeightedCount, overdispersion: ArrayLike) -> Floats:
    """Return the variance of a proportion's log-odds relative to that of independent labels: at least 1, shape (...).

    The sampling variance is 1 / (a + 1/2) + 1 / (b + 1/2) for effective counts a and b. The halves (the
    Haldane-Anscombe correction) keep it finite when a count is 0.
    """
    sampling_variance = 1 / (successes.effective_count + 0.5) + 1 / (failures.effective_count + 0.5)
    return np.asarray(1 + np.asarray(overdispersion) / sampling_variance)


def estimate_overdispersion(successes: WeightedCount, failures: WeightedCount) -> Floats:
    """Estimate the between-day variance of a proportion's log-odds, in excess of the sampling variance.

    This is a method-of-moments estimator on squared successive differences, so a trend contributes little. One
    outlying difference is replaced by the mean of the others, so a level shift does not contribute either.

    Args:
        successes: Shape (n_days, ...), with the days in order.
        failures: Shape (n_days, ...).

    Returns:
        Non-negative variances of shape (...). They are 0 with fewer than 3 days, or with no labels.

    References:
        von Neumann, Kent, Bellinson and Hart (1941), "The mean square successive difference", Ann. Math. Statist. 12.
    """
    total = successes.weight + failures.weight
    if len(total) < _MIN_OVERDISPERSION_DAYS:
        return np.zeros(total.shape[1:])
    proportion = safe_divide(successes.weight, total, 0.0)
    pooled = safe_divide(successes.weight[1:] + successes.weight[:-1], total[1:] + total[:-1], 0.0)
    # 1/n + 1/m for the effective counts n and m of each pair of consecutive days.
    inverse_counts = sum(
        safe_divide(
            (1 - pooled) * successes.kish_weight[days] + pooled * failures.kish_weight[days], total[days], np.inf
        )
        for days in (slice(1, None), slice(-1))
    )
    information = pooled * (1 - pooled) / inverse_counts
    squares = np.sort(np.diff(proportion, axis=0) ** 2 / inverse_counts**2, axis=0)
    squares[-1] = np.where(squares[-1] > _OUTLIER_RATIO * squares[-2], squares[:-1].mean(axis=0), squares[-1])
    excess = np.maximum(squares.sum(axis=0) - information.sum(axis=0), 0)
    effective_days = safe_divide((information**2).sum(axis=0) ** 2, (information**4).sum(axis=0), 1.0)
    inflation = 1 + _SMALL_SAMPLE_COEFFICIENT / np.maximum(effective_days, 2)
    return safe_divide(excess * inflation, 2 * (information**2).sum(axis=0), 0.0)
