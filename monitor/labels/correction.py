"""Correction of a confusion matrix for delayed and sampled labels.

A row has a label with probability `label rate * arrived fraction`. The label rate is the fraction of the rows with its
decision that ever get a label. The arrived fraction is the delay curve of its label type at its age. Each label is
weighted by the inverse of that probability (Horvitz and Thompson 1952, JASA 47). Intervals use Kish's effective sample
size (Kish 1965, Survey Sampling): the Kish weight of a cell is its count divided by its effective number of labels.
Constants marked as calibrated were chosen by hand on simulated streams; no script reproduces them.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from monitor.labels.events import BoolArray
from monitor.stats.classification import Confusion
from monitor.stats.intervals import Floats, safe_divide

# Calibrated: a decision is estimable from this arrived fraction, or else from this number of minority labels.
_MIN_ARRIVED_FRACTION, _MIN_EARLY_LABEL_COUNT = 0.02, 10
# Calibrated: from this arrived fraction of background labels, a window's label rate is estimated from its own rows.
_MIN_BACKGROUND_ARRIVED_FRACTION = 0.05
# Policy: a window's own label rate replaces the historical one if they differ by this many standard errors.
_LABEL_RATE_Z = 3
# Calibrated: if labels are scaled up by more than the factor, a class must weigh the ratio times one corrected label.
_MAX_SMALL_CORRECTION_FACTOR, _MIN_CLASS_TO_LABEL_WEIGHT_RATIO = 2, 8
# Policy: a decision that is not estimable is ignored if its rows weigh at most this fraction of the positives.
_MAX_UNKNOWN_TO_POSITIVE_RATIO = 0.1


class ConfusionSums(NamedTuple):
    """Additive sufficient statistics of a confusion matrix. Leading axes, such as days or slices, hold several."""

    # Sums over the labeled rows, with axes [..., label, decision].
    label_count: Floats
    label_weight: Floats
    ipw_sum: Floats
    ipw_squared_sum: Floats
    # The other fields have axes [..., decision].
    row_count: Floats  # labeled or not
    row_weight: Floats
    minority_exposure: Floats  # the sum of each row's weight times the arrived fraction at its age
    background_exposure: Floats
    background_ipw_sum: Floats  # of the background labels whose rounded-up lag has elapsed
    presumed_row_count: Floats  # unlabeled rows that are old enough to be presumed background
    presumed_weight: Floats

    def get_observed_sums(self, background: int) -> tuple[Floats, Floats]:
        """Return the weight and the number of the labeled or presumed rows, with axes [..., label, decision]."""
        is_background = (np.arange(self.row_count.shape[-1]) == background)[:, None]
        return (
            self.label_weight + is_background * self.presumed_weight[..., None, :],
            self.label_count + is_background * self.presumed_row_count[..., None, :],
        )

    def sum_all(self) -> "ConfusionSums":
        """Sum over the first axis."""
        return ConfusionSums(*(sums.sum(axis=0) for sums in self))

    def sum_groups(self, start_indexes: list[int]) -> "ConfusionSums":
        """Sum the consecutive ranges of the first axis that begin at `start_indexes`."""
        return ConfusionSums(*(np.add.reduceat(sums, start_indexes) for sums in self))


@dataclass(frozen=True, kw_only=True)
class LabelingParameters:
    """What the correction needs from the delay model. Each array has shape (n_decisions,)."""

    background: int
    label_rate: Floats  # estimated from older rows; NaN if unknown
    missing_means_negative: BoolArray
    is_stalled: BoolArray
    has_delay_curve: BoolArray
    curve_label_count: Floats  # the number of minority labels behind the delay curve
    tail_relative_variance: Floats  # of the extrapolated part of the curve, beyond the age of the oldest rows
    has_label_probabilities: bool


def estimate_confusion(sums: ConfusionSums, parameters: LabelingParameters, overdispersion: Floats) -> Confusion:
    """Return the Horvitz-Thompson estimate of the confusion matrix, with the leading axes of `sums`.

    Each decision is corrected separately. A fully labeled decision is unchanged. A decision whose labels do not
    determine its rows has `is_estimable` False, and its unlabeled rows are counted as background.
    `overdispersion` is passed through to the result.
    """
    correction = _DecisionCorrection(sums, parameters)
    counts, is_estimable = sums.label_weight + correction.pending_weight, correction.is_estimable
    positives = (counts * correction.is_minority * is_estimable[..., None, :]).sum((-2, -1))[..., None]
    is_negligible = (parameters.label_rate > 0) & (sums.row_weight <= _MAX_UNKNOWN_TO_POSITIVE_RATIO * positives)
    is_complete = (is_estimable | is_negligible).all(-1)
    min_class_weight = _MIN_CLASS_TO_LABEL_WEIGHT_RATIO * correction.compute_max_label_weight()
    observed_weights, observed_row_counts = sums.get_observed_sums(parameters.background)
    return Confusion(
        counts=counts,
        kish_weights=correction.compute_kish_weights(),
        observed_weights=observed_weights,
        observed_row_counts=observed_row_counts,
        decision_weights=sums.row_weight,
        decision_row_counts=sums.row_count,
        is_estimable=is_estimable,
        is_background_residual=correction.is_residual,
        is_complete=is_complete,
        has_sufficient_labels=is_complete[..., None] & (counts.sum(-1) >= min_class_weight),
        overdispersion=overdispersion,
    )


def extrapolate_confusion(mature: Confusion, all_sums: ConfusionSums, background: int) -> Confusion:
    """Scale the matrix of a period's mature rows to all of its rows. Without mature rows, nothing is estimable."""
    scale = safe_divide(all_sums.row_weight.sum(-1), mature.decision_weights.sum(-1), 0.0)
    has_rows = scale > 0
    observed_weights, observed_row_counts = all_sums.get_observed_sums(background)
    scale = np.where(has_rows, scale, 1)[..., None, None]
    return replace(
        mature,
        counts=mature.counts * scale,
        kish_weights=mature.kish_weights * scale,
        observed_weights=observed_weights,
        observed_row_counts=observed_row_counts,
        decision_weights=all_sums.row_weight,
        decision_row_counts=all_sums.row_count,
        is_estimable=mature.is_estimable & has_rows[..., None],
        is_complete=mature.is_complete & has_rows,
        has_sufficient_labels=mature.has_sufficient_labels & has_rows[..., None],
    )


def redistribute_overflow(estimated: Floats, observed: Floats, row_weights: Floats) -> Floats:
    """Cap `estimated` at `row_weights`, and move the overflow to the nearest bins that have unlabeled rows.

    All arrays have shape (n_bins,). No bin ends below `observed`. Overflow that fits into no bin is dropped.
    """
    observed = np.minimum(observed, row_weights)
    pending, capacity = np.maximum(estimated - observed, 0), row_weights - observed
    if (pending <= capacity).all():
        return observed + pending
    upwards = _carry_overflow_forward(_carry_overflow_forward(pending, capacity)[::-1], capacity[::-1])[::-1]
    downwards = _carry_overflow_forward(_carry_overflow_forward(pending[::-1], capacity[::-1])[::-1], capacity)
    return observed + np.clip((upwards + downwards) / 2, 0, capacity)


def _carry_overflow_forward(weights: Floats, capacity: Floats) -> Floats:
    """Move each bin's weight above `capacity` to the next bin. The last bin is not capped."""
    cumulative_capacity = np.cumsum(capacity)
    cumulative = cumulative_capacity + np.minimum.accumulate(np.minimum(np.cumsum(weights) - cumulative_capacity, 0))
    cumulative[-1] = weights.sum()
    return np.diff(cumulative, prepend=0)


class _DecisionCorrection:
    """Intermediate results of `estimate_confusion`, with axes [..., decision] or [..., label, decision]."""

    def __init__(self, sums: ConfusionSums, parameters: LabelingParameters) -> None:
        self._sums, self._parameters, background = sums, parameters, parameters.background
        self.is_minority = (np.arange(sums.row_weight.shape[-1]) != background)[:, None]
        self._is_fully_labeled = is_fully_labeled = sums.label_count.sum(-2) >= sums.row_count
        unlabeled_weight = np.where(is_fully_labeled, 0, np.maximum(sums.row_weight - sums.label_weight.sum(-2), 0))
        self._minority_fraction = minority_fraction = safe_divide(sums.minority_exposure, sums.row_weight, 1.0)
        self._background_fraction = background_fraction = safe_divide(sums.background_exposure, sums.row_weight, 1.0)
        mean_row_weight = safe_divide(sums.row_weight.sum(-1), sums.row_count.sum(-1), 1.0)[..., None]
        kish_weight = safe_divide(sums.ipw_squared_sum.sum(-2), sums.ipw_sum.sum(-2))
        self._kish_weight = np.where(kish_weight > 0, kish_weight, mean_row_weight)

        # Once background labels are expected too, the rows determine their own label rate, which follows any change.
        has_own_rate = ~parameters.missing_means_negative & ~parameters.is_stalled & (background_fraction > 0)
        has_own_rate &= background_fraction >= np.minimum(_MIN_BACKGROUND_ARRIVED_FRACTION, minority_fraction / 2)
        eventual = safe_divide(sums.ipw_sum, minority_fraction[..., None, :], 0.0)
        eventual[..., background, :] = safe_divide(sums.background_ipw_sum, background_fraction, 0.0) * has_own_rate
        rate = np.where(has_own_rate, self._estimate_label_rate(eventual), parameters.label_rate)

        minority_count = (sums.label_count * self.is_minority).sum(-2)
        is_old_enough = (minority_fraction >= _MIN_ARRIVED_FRACTION) | (minority_count >= _MIN_EARLY_LABEL_COUNT)
        is_correctable = parameters.has_delay_curve & is_old_enough & (rate * minority_fraction > 0)
        self.is_estimable = is_fully_labeled | is_correctable
        self.is_residual = ~(has_own_rate & self.is_estimable) & ~is_fully_labeled
        pending = np.maximum(safe_divide(eventual, rate[..., None, :], 0.0) - sums.label_weight, 0)
        pending *= self.is_estimable[..., None, :]
        # The pending weight is normalized to the unlabeled weight, unless `label_probability` determines it.
        scale = safe_divide(unlabeled_weight, pending.sum(-2), 1.0)
        scale = np.where(self.is_residual, np.minimum(scale, 1), 1 if parameters.has_label_probabilities else scale)
        scale = scale * ~is_fully_labeled
        self.pending_weight = pending = pending * scale[..., None, :]
        pending[..., background, :] += self.is_residual * np.maximum(unlabeled_weight - pending.sum(-2), 0)

        # The correction factors: the number of rows that one more label would represent.
        minority_factor = np.minimum(
            1 + scale * (safe_divide(1, rate * minority_fraction, 1.0) - 1),
            1 + safe_divide(unlabeled_weight, self._kish_weight, 0.0),
        )
        self._minority_factor = np.maximum(np.where(self.is_estimable, minority_factor, sums.row_count / 2), 1)
        self._background_factor = np.maximum(1 + scale * (safe_divide(1, rate * background_fraction, 1.0) - 1), 1)

    def compute_kish_weights(self) -> Floats:
        """Return each cell's Kish weight, increased by the sampling error of the delay curve."""
        sums, parameters, background = self._sums, self._parameters, self._parameters.background
        counts = sums.label_weight + self.pending_weight
        factors = np.where(self.is_minority, self._minority_factor[..., None, :], self._background_factor[..., None, :])
        weights = np.where(
            sums.ipw_sum > 0,
            safe_divide(sums.ipw_squared_sum * counts, sums.ipw_sum**2, 0.0),
            self._kish_weight[..., None, :] * factors,
        )
        # A background that is computed as the rows minus the minorities has the error of the minorities' count.
        extra_rows = self._minority_factor - 1
        prevalence = safe_divide(counts[..., background, :], sums.row_weight, 1.0)
        prevalence = np.maximum(prevalence, np.sqrt(extra_rows / np.maximum(sums.row_count, 1)))
        residual_weights = 1 + safe_divide(extra_rows * (1 + prevalence), prevalence, 0.0)
        residual_weights *= safe_divide(sums.row_weight, sums.row_count, 1.0)
        weights[..., background, :] = np.where(self.is_residual, residual_weights, weights[..., background, :])

        fraction = self._minority_fraction
        curve_variance = safe_divide(1 - np.minimum(fraction, 1), fraction * (parameters.curve_label_count + 1), 0.0)
        curve_variance += parameters.tail_relative_variance
        weights += self.is_minority * safe_divide(self.pending_weight**2, counts, 0.0) * curve_variance[..., None, :]
        return np.where(weights > 0, weights, 1)

    def compute_max_label_weight(self) -> Floats:
        """Return the largest weight of one minority label among the decisions with a large correction factor, or 0."""
        mean_ipw = safe_divide(self._sums.ipw_sum.sum(-2), self._sums.label_weight.sum(-2), 1.0)
        is_large = self._minority_factor * mean_ipw > _MAX_SMALL_CORRECTION_FACTOR
        is_large &= self.is_estimable & ~self._is_fully_labeled
        return np.asarray(np.where(is_large, self._minority_factor * self._kish_weight, 0).max(-1, keepdims=True))

    def _estimate_label_rate(self, eventual_labels: Floats) -> Floats:
        """Return the historical rate, which has less variance, unless the rows' own rate differs significantly."""
        row_weight, historical_rate = self._sums.row_weight, self._parameters.label_rate
        own_rate = safe_divide(eventual_labels.sum(-2), row_weight, 1.0)
        if self._parameters.has_label_probabilities:
            standard_error = np.sqrt(safe_divide(self._kish_weight, row_weight * self._background_fraction, np.inf))
            return np.where((1 - own_rate > _LABEL_RATE_Z * standard_error) | (own_rate == 0), own_rate, 1)
        minority_labels = (eventual_labels * self.is_minority).sum(-2)
        pending_odds = safe_divide(1 - np.minimum(self._minority_fraction, 1), self._minority_fraction, 0.0)
        standard_error = safe_divide(np.sqrt(minority_labels * pending_odds * self._kish_weight), row_weight, 0.0)
        is_consistent = np.abs(own_rate - historical_rate) < _LABEL_RATE_Z * standard_error
        return np.where(is_consistent, historical_rate, np.minimum(own_rate, 1))
