"""Diagnosis from the scores: broken scores, a raised threshold, and the threshold that compensates for a shift."""

import math
from dataclasses import dataclass

import numpy as np

from monitor.counts import Grid, Table, aggregate_table
from monitor.counts.tables import SCORE_FAULTS, filter_table
from monitor.diagnosis.context import DiagnosisContext
from monitor.evaluation.thresholds import infer_live_threshold
from monitor.formatting import format_number, format_percent, format_threshold
from monitor.stats.ranking import Histogram
from monitor.stats.thresholds import compute_flagged_fractions, compute_tail_sums, get_candidate_thresholds

# Policy: scores are broken once the fraction that is unusable, or that is in the modal bin, has increased by this much.
UNUSABLE_FRACTION_INCREASE, MODAL_BIN_FRACTION_INCREASE = 0.05, 0.2
# Calibrated: the fraction outside the modal bin, relative to the reference's, below which scores are constant; and
# below which it must also be for scores with few distinct values, whose modal bin grows whenever they shift.
CONSTANT_SCORE_REMAINDER_RATIO, _DISCRETE_SCORE_REMAINDER_RATIO = 0.1, 0.25
# Calibrated: an increase is significant if it exceeds this many standard deviations by _MIN_ROW_COUNT rows.
_FAULT_INCREASE_Z, _MIN_ROW_COUNT = 4.0, 3
# Policy: a raised threshold must suppress this fraction of the flags, and a fault is named above this fraction of all.
_MIN_SUPPRESSED_FRACTION, _MIN_NAMED_FAULT_FRACTION = 0.1, 0.1
# Calibrated: a shift is measured at a false-positive rate of this many standard errors, up to the maximum.
# The extrapolated threshold is used if its false positives are within _EXTRAPOLATION_Z standard errors of the target.
_ANCHOR_STANDARD_ERRORS, _MAX_ANCHOR_RATE, _EXTRAPOLATION_Z = 10, 0.2, 3

BROKEN_SCORES_ACTION = (
    "Check the latest change to the model, its features or the code that logs its scores, and roll it back."
)
_FAULT_DESCRIPTIONS = ("NULL", "not a number", "infinite", "out of range")  # in the order of SCORE_FAULTS


@dataclass(frozen=True)
class ScoreFault:
    fraction: float
    row_count: int  # the denominator of `fraction`
    description: str  # completes "40% of the scores are ..."


@dataclass(frozen=True, kw_only=True)
class ThresholdIncrease:
    reference_threshold: float
    current_threshold: float | None  # None if no row is flagged, so that it cannot be inferred


@dataclass(frozen=True, kw_only=True)
class MatchedFprThreshold:
    """The threshold that has the reference's false-positive rate during the incident."""

    threshold: float
    recall: float
    reference_recall: float  # of the scores alone, at that rate
    recall_at_reference_threshold: float  # during the incident


def measure_unusable_scores(faults: Table, scores: Table) -> ScoreFault:
    """Return the fraction of the rows with a score fault. `scores` has the cells of one class."""
    counts = np.bincount(faults["reason"], faults["row_count"], len(SCORE_FAULTS))[: len(SCORE_FAULTS)]
    row_count, min_count = int(scores["row_count"].sum() + counts.sum()), _MIN_NAMED_FAULT_FRACTION * counts.sum()
    descriptions = [text for text, count in zip(_FAULT_DESCRIPTIONS, counts, strict=True) if count > min_count]
    return ScoreFault(counts.sum() / max(1, row_count), row_count, " or ".join(descriptions))


def measure_modal_bin(scores: Table) -> ScoreFault:
    """Return the fraction of the rows in the bin that has the most. `scores` has the cells of one class."""
    if not len(bins := aggregate_table(scores, over=["truth", "flagged"])):
        return ScoreFault(0.0, 0, "")
    mode, row_count = bins[bins["row_count"].argmax()], int(bins["row_count"].sum())
    low, high = mode["low"], mode["high"]
    description = f"exactly {format_threshold(low)}" if low == high else f"stuck near {format_number((low + high) / 2)}"
    return ScoreFault(mode["row_count"] / row_count, row_count, description)


def describe_broken_scores(context: DiagnosisContext) -> str | None:
    """Return a description of the unusable or constant scores, if the incident has significantly more of them."""
    reference, current = (
        measure_unusable_scores(context.counts.get_faults(period), context.get_scores(period))
        for period in context.periods
    )
    is_broken = current.fraction - reference.fraction >= UNUSABLE_FRACTION_INCREASE
    if not (is_broken and _is_significant_increase(reference, current)):
        reference, current = (measure_modal_bin(context.get_scores(period)) for period in context.periods)
        max_remainder_ratio = CONSTANT_SCORE_REMAINDER_RATIO
        if current.fraction - reference.fraction >= MODAL_BIN_FRACTION_INCREASE:
            is_discrete = reference.fraction >= MODAL_BIN_FRACTION_INCREASE
            max_remainder_ratio = _DISCRETE_SCORE_REMAINDER_RATIO if is_discrete else 1.0
        is_broken = 1 - current.fraction < max_remainder_ratio * (1 - reference.fraction)
        if not (is_broken and _is_significant_increase(reference, current)):
            return None
    return f"{format_percent(current.fraction)} of them are {current.description}"


def detect_threshold_increase(context: DiagnosisContext) -> ThresholdIncrease | None:
    """Return both thresholds, if one explains each period's decisions and the current one suppresses many flags."""
    if (reference_threshold := infer_live_threshold(context.counts, context.model, context.reference)) is None:
        return None
    stable_period, current_threshold = context.stable_threshold
    reference, current = (
        aggregate_table(context.get_scores(period), over=["truth"]) for period in (context.reference, stable_period)
    )
    # Only a score as high as a flagged one is known to be above the reference's threshold.
    is_flagged = (reference["flagged"] == 1) & (reference["high"] >= reference_threshold)
    min_flagged_score = max(reference_threshold, reference["low"][is_flagged].min(initial=np.inf))
    above = filter_table(current, current["low"] >= min_flagged_score)
    suppressed_count = above["row_count"][above["flagged"] == 0].sum()
    if suppressed_count < max(_MIN_ROW_COUNT, _MIN_SUPPRESSED_FRACTION * above["row_count"].sum()):
        return None
    if not current["flagged"].any() and context.model.predictions.decision:
        return ThresholdIncrease(reference_threshold=reference_threshold, current_threshold=None)
    increase = ThresholdIncrease(reference_threshold=reference_threshold, current_threshold=current_threshold)
    return increase if current_threshold is not None and current_threshold > reference_threshold else None


def find_matched_fpr_threshold(context: DiagnosisContext) -> MatchedFprThreshold | None:
    """Return None if the model has no scores, or if either period lacks positives or negatives."""
    grid, corrected, class_index = context.counts.layout.grid, context.corrected_counts, context.class_index
    reference, current = (corrected.get_histogram(period, class_index) for period in context.periods)
    weights = (reference.positives, reference.negatives, current.positives, current.negatives)
    if grid is None or current.negatives is None or not all(each is not None and each.any() for each in weights):
        return None
    other_classes = np.delete(corrected.get_confusion(context.reference).counts, class_index, axis=0)
    if not np.isfinite(rate := other_classes[:, class_index].sum() / other_classes.sum()):
        return None
    reference_threshold, threshold = _find_threshold_at_fpr(reference, rate), _find_threshold_at_fpr(current, rate)

    # False positives are few, and the unlabeled positives are only estimated. The shift of the negatives is therefore
    # measured at a higher false-positive rate and extrapolated, unless the false positives contradict the result.
    confusion = corrected.get_confusion(context.incident)
    positive_weight, negative_weight = confusion.counts[class_index].sum(), current.negatives.sum()
    pending_weight = max(0, positive_weight - confusion.observed_weights[class_index].sum())
    pending_variance = pending_weight * positive_weight / max(1, current.effective_positives)
    standard_error = math.sqrt(pending_variance + rate * negative_weight + 1)
    anchor_rate = min(_MAX_ANCHOR_RATE, _ANCHOR_STANDARD_ERRORS * standard_error / negative_weight)
    if anchor_rate > rate:
        extrapolated = _extrapolate_threshold(grid, reference, current, anchor_rate, reference_threshold)
        if extrapolated is not None:
            false_positives = compute_flagged_fractions(current, extrapolated, False) @ current.negatives
            if abs(false_positives - rate * negative_weight) < _EXTRAPOLATION_Z * standard_error:
                threshold = extrapolated
    return MatchedFprThreshold(
        threshold=threshold,
        recall=_compute_recall(current, threshold),
        reference_recall=_compute_recall(reference, reference_threshold),
        recall_at_reference_threshold=_compute_recall(current, reference_threshold),
    )


def _is_significant_increase(reference: ScoreFault, current: ScoreFault) -> bool:
    standard_deviation = math.sqrt(reference.fraction * (1 - reference.fraction) * current.row_count)
    excess_count = (current.fraction - reference.fraction) * current.row_count
    return excess_count > _MIN_ROW_COUNT + _FAULT_INCREASE_Z * standard_deviation


def _compute_recall(histogram: Histogram, threshold: float) -> float:
    return float(np.average(compute_flagged_fractions(histogram, threshold, False), weights=histogram.positives))


def _find_threshold_at_fpr(histogram: Histogram, false_positive_rate: float) -> float:
    """Return the lowest of the thresholds whose false-positive rate is nearest to the given one."""
    assert histogram.negatives is not None
    false_positives = compute_tail_sums(histogram.negatives)
    errors = np.abs(false_positives - false_positive_rate * false_positives[0]).round(6)
    return float(get_candidate_thresholds(histogram)[errors.argmin()])


def _extrapolate_threshold(
    grid: Grid, reference: Histogram, current: Histogram, anchor_rate: float, threshold: float
) -> float | None:
    """Map `threshold` by the affine change, on the link scale, of the negatives' median and `anchor_rate` quantile."""
    quantiles = grid.apply_link(
        [[_find_threshold_at_fpr(histogram, rate) for rate in (0.5, anchor_rate)] for histogram in (reference, current)]
    )
    if not np.isfinite([*quantiles.flat, grid.apply_link(threshold)]).all():
        return None
    (reference_median, reference_anchor), (median, anchor) = quantiles
    spread, reference_spread = anchor - median, reference_anchor - reference_median
    slope = spread / reference_spread if spread > 0 and reference_spread > 0 else 1
    return float(grid.invert_link(anchor + slope * (grid.apply_link(threshold) - reference_anchor)))
