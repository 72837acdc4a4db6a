"""Diagnosis from the slices: whether a drop is confined to one. A slice's complement is all rows outside it."""

from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from monitor.diagnosis.context import DiagnosisContext
from monitor.labels.events import FALSE_NEGATIVE, OUTCOMES, TRUE_POSITIVE, sum_by_index
from monitor.stats.intervals import Floats, safe_divide
from monitor.stats.special import expit, xlogy
from monitor.time_utils import Period

# Calibrated: the interaction z-score of a confined drop, with a Bonferroni correction above this number of slices.
_INTERACTION_Z, _UNCORRECTED_SLICE_COUNT = 3.0, 5
# Calibrated: a complement is healthy if its drop is below this z-score, or below the slice's drop over the ratio.
_COMPLEMENT_DROP_Z, _MIN_DROP_RATIO = 2.5, 5
# Calibrated: the lower limits that suffice for the slice of the alert, whose drop the detector has established.
_ALERT_SLICE_INTERACTION_Z, _ALERT_SLICE_MIN_DROP_RATIO = 2, 3
# Policy: a slice or a complement with fewer positives in the reference is compared with the overall reference.
_MIN_REFERENCE_POSITIVES = 10
# Policy: a new slice had at most this fraction of the reference's positives, and now has more than its complement's
# positives over the ratio.
_NEW_SLICE_MAX_FRACTION, _NEW_SLICE_MAX_COMPLEMENT_RATIO = 0.01, 10


@dataclass(frozen=True, kw_only=True)
class SliceDrop:
    column: str
    value: str
    reference_recall: float | None
    current_recall: float | None
    complement_recall: float | None
    positive_count: float  # corrected for label delay
    is_new: bool  # see _NEW_SLICE_MAX_FRACTION; also True if the reference has no rows of the slice
    is_confined: bool


class _PositiveSums(NamedTuple):
    """Sums over the arrived positives, with axes [outcome, slice]."""

    label_count: Floats
    corrected_weight: Floats
    corrected_variance: Floats
    corrected_count: Floats

    @property
    def total_label_count(self) -> Floats:
        return np.asarray(self.label_count.sum(axis=0))

    def estimate_recall(self) -> tuple[Floats, Floats]:
        """Return each slice's recall and its variance, by the delta method; NaN without positives."""
        weights, variances = self.corrected_weight, self.corrected_variance
        total = np.where(weights.sum(axis=0) > 0, weights.sum(axis=0), np.nan)
        recall, effective_count = weights[TRUE_POSITIVE] / total, total**2 / variances.sum(axis=0)
        smoothed = (recall * effective_count + 1) / (effective_count + 2)  # a recall of 0 has a variance too
        variance = ((1 - smoothed) ** 2 * variances[TRUE_POSITIVE] + smoothed**2 * variances[FALSE_NEGATIVE]) / total**2
        return recall, np.maximum(variance, smoothed * (1 - smoothed) / self.total_label_count.clip(1))


def find_affected_slice(context: DiagnosisContext) -> SliceDrop | None:
    """Return the alert's own slice; or else the one with the most significant confined drop; or else a new one."""
    if not (slice_keys := context.counts.layout.slice_keys):
        return None
    (reference, reference_complement), (current, complement) = (
        _sum_slice_positives(context, period) for period in context.periods
    )
    overall = _PositiveSums(*np.add(reference, reference_complement))
    is_new = reference.total_label_count <= _NEW_SLICE_MAX_FRACTION * overall.total_label_count
    is_new &= _NEW_SLICE_MAX_COMPLEMENT_RATIO * current.total_label_count > complement.total_label_count
    reference, reference_complement = (
        _PositiveSums(*np.where(sums.total_label_count < _MIN_REFERENCE_POSITIVES, overall, sums))
        for sums in (reference, reference_complement)
    )
    (reference_recall, _), (current_recall, _) = reference.estimate_recall(), current.estimate_recall()
    reference_complement_recall, reference_complement_variance = reference_complement.estimate_recall()
    complement_recall, complement_variance = complement.estimate_recall()

    drop, complement_drop = reference_recall - current_recall, reference_complement_recall - complement_recall
    standard_error = np.sqrt(reference_complement_variance + complement_variance)
    is_confined = complement_drop < np.maximum(_COMPLEMENT_DROP_Z * standard_error, drop / _MIN_DROP_RATIO)
    z_scores = _compute_interaction_z(reference, reference_complement, current, complement)
    alpha = NormalDist().cdf(-_INTERACTION_Z) * min(1, _UNCORRECTED_SLICE_COUNT / len(slice_keys))
    is_confined &= z_scores > -NormalDist().inv_cdf(alpha)
    if context.key.slice in slice_keys:
        index = slice_keys.index(context.key.slice)
        is_confined |= (complement_drop < drop / _ALERT_SLICE_MIN_DROP_RATIO) & (z_scores > _ALERT_SLICE_INTERACTION_Z)
    elif is_confined.any():
        index = int(np.where(is_confined, z_scores, -np.inf).argmax())
    elif is_new.any():
        index = int((is_new * current.total_label_count).argmax())
    else:
        return None

    def get_defined_value(recalls: Floats) -> float | None:
        return float(recalls[index]) if np.isfinite(recalls[index]) else None

    column, value = slice_keys[index]
    return SliceDrop(
        column=column,
        value=value,
        reference_recall=get_defined_value(reference_recall),
        current_recall=get_defined_value(current_recall),
        complement_recall=get_defined_value(complement_recall),
        positive_count=float(current.corrected_count[:, index].sum()),
        is_new=bool(is_new[index])
        or not len(context.select_slice(context.counts.get_slices(context.reference), (column, value))),
        is_confined=bool(is_confined[index]),
    )


def _compute_interaction_z(
    reference: _PositiveSums, reference_complement: _PositiveSums, current: _PositiveSums, complement: _PositiveSums
) -> Floats:
    """Return the signed root deviance of each slice's false negatives, against odds that changed as its complement's.

    The counts are not corrected, since label delay and sampling scale the odds of all slices equally.
    """
    counts = np.array([sums.label_count for sums in (reference, reference_complement, complement)]) + 0.5
    reference_logit, reference_complement_logit, complement_logit = np.log(
        counts[:, FALSE_NEGATIVE] / counts[:, TRUE_POSITIVE]
    )
    false_negative_rate = expit(reference_logit - reference_complement_logit + complement_logit)
    observed = current.label_count
    expected = current.total_label_count * np.array([1 - false_negative_rate, false_negative_rate])  # by OUTCOMES
    deviance = 2 * xlogy(observed, observed / expected.clip(1e-9)).sum(axis=0)
    # The expected rate has a sampling error too.
    inflation = 1 + expected[FALSE_NEGATIVE] * (1 - false_negative_rate) * (1 / counts).sum(axis=(0, 1))
    return np.asarray(np.sign((observed - expected)[FALSE_NEGATIVE]) * np.sqrt(deviance.clip(0) / inflation))


def _sum_slice_positives(context: DiagnosisContext, period: Period) -> tuple[_PositiveSums, _PositiveSums]:
    """Return the sums of the slices and of their complements. All slices get the overall correction factors."""
    confusion, positives = context.corrected_counts.get_confusion(period), context.get_positives(period)
    arrived = sum_by_index(positives["decision"], positives["ipw_sum"], len(confusion.is_estimable))
    factors = np.where(confusion.is_estimable, safe_divide(confusion.counts[context.class_index], arrived, 1.0), np.nan)

    cells = context.get_sliced_positives(period)
    offsets, factors = np.cumsum([0, *map(len, context.counts.layout.slices.values())]), factors[cells["decision"]]
    outcomes = np.where(cells["decision"] == context.class_index, TRUE_POSITIVE, FALSE_NEGATIVE)
    indexes = outcomes * offsets[-1] + offsets[cells["column"]] + cells["value"]
    by_cell = _PositiveSums(
        label_count=cells["row_count"],
        corrected_weight=factors * cells["ipw_sum"],
        corrected_variance=factors**2 * cells["ipw_squared_sum"],
        corrected_count=factors * cells["row_count"],
    )
    sums = np.array([sum_by_index(indexes, values, len(OUTCOMES) * offsets[-1]) for values in by_cell])
    sums = sums.reshape(len(by_cell), len(OUTCOMES), -1)
    complements = sums[..., : offsets[1]].sum(axis=-1, keepdims=True) - sums  # one column's slices partition the rows
    return _PositiveSums(*sums), _PositiveSums(*np.where(_PositiveSums(*complements).label_count > 0, complements, 0))
