"""Selects the cause of a drop, and formats the summary and the action of a RecallCollapse alert."""

from typing import NamedTuple

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts, Table
from monitor.diagnosis.context import DiagnosisContext
from monitor.diagnosis.scores import (
    BROKEN_SCORES_ACTION,
    MatchedFprThreshold,
    describe_broken_scores,
    detect_threshold_increase,
    find_matched_fpr_threshold,
)
from monitor.diagnosis.slices import SliceDrop, find_affected_slice
from monitor.formatting import (
    format_count,
    format_date,
    format_datetime,
    format_duration,
    format_name,
    format_number,
    format_percent,
    format_slice_name,
    format_threshold,
)
from monitor.results import AlertKey, Explanation
from monitor.stats.intervals import Estimate
from monitor.time_utils import Period, hour_to_datetime

# Calibrated: the numbers of positives below which the scores, or a slice, give the cause `unclear`.
_SCORE_DIAGNOSIS_MIN_POSITIVES, _SLICE_DIAGNOSIS_MIN_POSITIVES = 30, 12
# Calibrated: the fraction of the drop that a threshold recovers. Above the first limit the scores have shifted, and
# above the second if the remainder is not significant. Below the third, the ranking has degraded.
_SHIFT_MIN_RECOVERED_FRACTION, _UNCERTAIN_SHIFT_MIN_RECOVERED_FRACTION = 0.75, 0.6
_DEGRADATION_MAX_RECOVERED_FRACTION = 0.25
# Policy: accuracy is said to hide a drop if it decreases by less than this fraction of the decrease in recall.
_MAX_MASKED_ACCURACY_RATIO = 0.25
# Policy: a corrected recall that differs from the uncorrected one by more than the tolerance is called an estimate.
# The difference is attributed to sampling if a label rate is below the limit.
_RECALL_TOLERANCE, _SAMPLED_LABEL_RATE = 0.02, 0.5

_INVESTIGATE_ACTION = "Look for a change to the model, its inputs or the traffic at about that time."
_REPAIR_ACTION = "Check for a broken feature or a new kind of case; if nothing is broken, retrain on recent rows."


class Diagnosis(NamedTuple):
    cause: str  # one of `results.CAUSES`
    finding: str
    action: str


def explain_collapse(
    counts: Counts, model: ModelSpec, key: AlertKey, *, reference: Period, onset_hour: int, hour: int
) -> Explanation:
    """Explain a drop that began near `onset_hour`, from the labels that arrived in or before `hour`."""
    context = DiagnosisContext.from_onset(counts, model, key, reference=reference, onset_hour=onset_hour, hour=hour)
    slice_drop = find_affected_slice(context)
    if key.slice and slice_drop:
        reference_recall, current_recall = slice_drop.reference_recall, slice_drop.current_recall
    else:
        reference_recall, current_recall = (context.estimate_recall(period).value for period in context.periods)
    diagnosis, new_slice = diagnose_drop(context, slice_drop), None
    if slice_drop and slice_drop.is_new and diagnosis.cause != "one_slice":
        new_slice = format_slice_name(slice_drop.column, slice_drop.value)
    sentences = [
        _format_recall_change(context, reference_recall, current_recall),
        _format_accuracy_change(context, reference_recall, current_recall),
        diagnosis.finding,
        _format_confused_class(context),
        _format_recovery(context),
        new_slice and f"{new_slice} is new since the reference.",
    ]
    action = _format_action(context, diagnosis.action, new_slice)
    return Explanation(summary=" ".join(filter(None, sentences)), action=action, cause=diagnosis.cause)


def diagnose_drop(context: DiagnosisContext, slice_drop: SliceDrop | None) -> Diagnosis:
    """Return the first cause that applies: broken scores, a raised threshold, one slice, or changed scores."""
    has_scores = context.counts.layout.grid is not None
    if has_scores and (fault := describe_broken_scores(context)):
        return Diagnosis("scores_broken", f"The scores are broken: {fault}.", BROKEN_SCORES_ACTION)
    if has_scores and (increase := detect_threshold_increase(context)):
        reference, threshold = format_threshold(increase.reference_threshold), increase.current_threshold
        current = "above every score" if threshold is None else format_threshold(threshold)
        return Diagnosis(
            "threshold_changed",
            f"The threshold has been raised: it was {reference} and is now {current}.",
            f"Set it back to {reference}. If the change was meant, accept it with `recall-monitor rebaseline`.",
        )
    if slice_drop and slice_drop.is_confined:
        return _diagnose_slice(context, slice_drop)
    if not has_scores:
        return Diagnosis(
            "unclear",
            "Only decisions are logged, so the cause cannot be told.",
            f"{_INVESTIGATE_ACTION} Logging the scores would let the monitor name the cause.",
        )
    has_positives = context.get_positives(context.incident)["row_count"].sum() >= _SCORE_DIAGNOSIS_MIN_POSITIVES
    matched = find_matched_fpr_threshold(context) if has_positives else None
    return (matched and _diagnose_score_change(context, matched)) or Diagnosis(
        "unclear",
        "The labels do not show the cause yet.",
        f"{_INVESTIGATE_ACTION} This alert is updated as labels come in.",
    )


def _diagnose_slice(context: DiagnosisContext, drop: SliceDrop) -> Diagnosis:
    name, complement_recall = format_slice_name(drop.column, drop.value), format_percent(drop.complement_recall)
    if drop.positive_count < _SLICE_DIAGNOSIS_MIN_POSITIVES:
        finding = f"The fall may be confined to {name}, but it has too few cases to be sure."
        return Diagnosis("unclear", finding, f"Look first at what changed for {name}.")
    return Diagnosis(
        "one_slice",
        f"Only this slice has fallen: elsewhere recall is {complement_recall}."
        if context.key.slice
        else f"The fall is in {name}: recall is {format_percent(drop.current_recall)} there "
        f"and {complement_recall} elsewhere.",
        f"{name} is new. If it is a release, roll it back; or review its rows by hand until it is fixed."
        if drop.is_new
        else f"Look at what changed for {name}: its inputs, its traffic or its own rules.",
    )


def _diagnose_score_change(context: DiagnosisContext, matched: MatchedFprThreshold) -> Diagnosis | None:
    """Classify by the fraction of the drop that `matched` recovers. Return None if the drop is not significant."""
    reference, current = map(context.estimate_recall, context.periods)
    if reference.value is None or current.value is None:
        return None
    drop, remaining_drop = reference.value - current.value, matched.reference_recall - matched.recall
    margin = (_get_interval_half_width(reference) ** 2 + _get_interval_half_width(current) ** 2) ** 0.5
    if drop < (margin if context.key.slice else margin / 2):
        return None
    score_drop = matched.reference_recall - matched.recall_at_reference_threshold
    if context.model.is_binary and score_drop < _DEGRADATION_MAX_RECOVERED_FRACTION * drop:
        return Diagnosis(
            "unclear",
            "The scores are as good as before, but the decisions follow them less.",
            "Look for a change to the rules or thresholds that turn scores into decisions.",
        )

    recovered_fraction, action = 1 - remaining_drop / drop, _format_threshold_action(context, matched)
    min_fraction = _UNCERTAIN_SHIFT_MIN_RECOVERED_FRACTION if remaining_drop < margin else _SHIFT_MIN_RECOVERED_FRACTION
    if recovered_fraction > min_fraction:
        finding = "The scores have shifted down, but real cases still stand out."
        return Diagnosis("scores_shifted", finding, f"{action} Then find out what moved the scores.")
    if recovered_fraction < _DEGRADATION_MAX_RECOVERED_FRACTION:
        finding = "Real cases now score more like other rows, so a lower threshold would mostly add false alarms."
        return Diagnosis("ranking_degraded", finding, _REPAIR_ACTION)
    finding = "The scores have shifted down, and real cases also stand out less."
    return Diagnosis("shifted_and_degraded", finding, f"{action} That wins back only part. {_REPAIR_ACTION}")


def _get_interval_half_width(estimate: Estimate) -> float:
    return 0.0 if estimate.low is None or estimate.high is None else (estimate.high - estimate.low) / 2


def _format_threshold_action(context: DiagnosisContext, matched: MatchedFprThreshold) -> str:
    threshold = format_threshold(matched.threshold)
    if context.model.is_binary:
        _, live = context.stable_threshold
        action = f"Set the threshold to {threshold}" + ("" if live is None else f" (now {format_threshold(live)})")
    else:
        action = f"Decide {_format_class_name(context, context.class_index)} whenever its score is above {threshold}"
    return f"{action}: recall would be about {format_percent(matched.recall)}, with false alarms as rare as before."


def _format_action(context: DiagnosisContext, action: str, new_slice: str | None) -> str:
    if context.key.slice and context.inactive_since_hour is not None:
        return (
            f"{format_slice_name(*context.key.slice)} has had no rows since "
            f"{format_date(hour_to_datetime(context.inactive_since_hour))}, "
            "so nothing can show a recovery. If it was withdrawn, close this alert by running "
            "`recall-monitor rebaseline` on days after that. Otherwise find out why its rows have stopped."
        )
    if new_slice:
        action = f"If {new_slice} is a release, roll it back. Otherwise: {action}"
    if context.recovery_period:  # a lower threshold would flag too many rows if the scores have recovered
        action = f"Act only if the status page shows that recall is still low. If so: {action}"
    return action


def _format_recall_change(context: DiagnosisContext, reference: float | None, current: float | None) -> str:
    class_phrase = "" if context.model.is_binary else f" of {_format_class_name(context, context.class_index)}"
    slice_phrase = f" in {format_slice_name(*context.key.slice)}" if context.key.slice else ""
    onset, end = format_datetime(hour_to_datetime(context.onset_hour)), hour_to_datetime(context.incident.end)
    verb, time_phrase = (
        ("fell", f"between {onset} and {format_date(end)}")
        if context.recovery_period
        else ("has fallen", f"since {onset}")
    )
    text = f"Recall{class_phrase}{slice_phrase} {verb}" + (
        "" if reference is None else f" from {format_percent(reference)}"
    )
    true_positives, positives = count_true_positives(context.get_alert_positives(context.incident), context.class_index)
    if reference is None or current is None or current >= reference:
        # The estimate can lag behind the detector while few false negatives have arrived.
        text += f" {time_phrase}. "
        text += (
            "It is too early to say how far." if current is None else f"The estimate is now {format_percent(current)}."
        )
    else:
        is_estimate = not positives or abs(true_positives / positives - current) > _RECALL_TOLERANCE
        text += f" to {'about ' if is_estimate else ''}{format_percent(current)} {time_phrase}."

    cells = context.get_alert_positives(context.reference)
    reference_counts = count_true_positives(
        cells if len(cells) else context.get_positives(context.reference), context.class_index
    )
    is_truncated = context.onset_hour != context.incident.start
    window_phrase = f" in the last {format_duration(context.incident.hour_count)} of it" if is_truncated else ""
    text += (
        f" The model caught {format_number(true_positives)} of {format_count(positives, 'known case')}{window_phrase}, "
        f"against {' of '.join(map(format_number, reference_counts))} in the reference."
    )
    if positives and (current is None or true_positives / positives - current > _RECALL_TOLERANCE):
        predictions, label_rates = context.model.predictions, context.corrected_counts.labeling_parameters.label_rate
        is_sampled = predictions.weight or predictions.label_probability or label_rates.min() < _SAMPLED_LABEL_RATE
        text += " Only a sample of the misses is known." if is_sampled else " More misses are not labelled yet."
    return text


def count_true_positives(cells: Table, class_index: int) -> tuple[int, int]:
    """Return the numbers of true positives and of all positives of the class in `cells`."""
    row_counts = cells["row_count"] * (cells["label"] == class_index)
    return int(row_counts[cells["decision"] == class_index].sum()), int(row_counts.sum())


def _format_accuracy_change(
    context: DiagnosisContext, reference_recall: float | None, current_recall: float | None
) -> str | None:
    reference, current = (
        context.corrected_counts.get_confusion(period).estimate_accuracy().value for period in context.periods
    )
    if reference is None or current is None:
        return None
    name = "Overall accuracy" if context.key.slice else "Accuracy"
    before, after = format_percent(reference), format_percent(current)
    change = f"stayed at {after}" if before == after else f"went from {before} to {after}"
    recall_drop = 0.0 if reference_recall is None or current_recall is None else reference_recall - current_recall
    is_masked = recall_drop > 0 and reference - current < _MAX_MASKED_ACCURACY_RATIO * recall_drop
    return f"{name} hides the fall: it {change}." if is_masked else f"{name} {change}."


def _format_confused_class(context: DiagnosisContext) -> str | None:
    """Name the decision that most false negatives got, if the model has more than two classes."""
    positives = context.get_alert_positives(context.incident)
    weights = np.bincount(
        positives["decision"], positives["weight"] * (positives["decision"] != context.class_index), 1
    )
    if len(context.counts.layout.classes) == 2 or not 2 * weights.max() > weights.sum():
        return None
    return f"Most misses were taken for {_format_class_name(context, int(weights.argmax()))}."


def _format_recovery(context: DiagnosisContext) -> str | None:
    if context.recovery_period is None:
        return None
    recall = None if context.key.slice else context.estimate_recall(context.recovery_period).value
    return "Recall has been better since" + ("." if recall is None else f", at about {format_percent(recall)}.")


def _format_class_name(context: DiagnosisContext, class_index: int) -> str:
    return format_name(context.counts.layout.classes[class_index])
