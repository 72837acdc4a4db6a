"""The daily checks for PriorShift and CalibrationDrift: the probability that a score implies has changed."""

from monitor.alerts.rules.daily_context import SHORT_WINDOW_DAYS, SUFFICIENT_POSITIVES, CheckResult, DailyContext
from monitor.alerts.tracker import Status
from monitor.evaluation.period_analysis import POSITIVE_CLASS_INDEX, PeriodAnalysis
from monitor.formatting import (
    format_factor,
    format_name,
    format_number,
    format_percent,
    format_period,
    format_threshold,
)
from monitor.results import Explanation
from monitor.stats.calibration import CalibrationShift, compute_calibration_shift
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.stats.prior import estimate_odds_ratio, estimate_ratio
from monitor.time_utils import HOURS_PER_WEEK

# Policy: the ratio of priors, or of the odds at a score, that fires in either direction, and the ratios that resolve.
_FIRING_RATIO, _PRIOR_RECOVERY_RATIO, _CALIBRATION_RECOVERY_RATIO = 1.5, 1.25, 1.35
_RECOVERY_MIN_POSITIVES = 10  # Policy: effective positives that PriorShift needs to resolve.
# Policy: the label delay from which the prior is also estimated from the scores alone, and the ratio that then fires.
_LABEL_FREE_MIN_DELAY_DAYS, _LABEL_FREE_FIRING_RATIO = 7, 2.0


def check_prior_shift(class_index: int, day: DailyContext, is_firing: bool) -> CheckResult:
    """Compare the class's prior with `training.prior` if that is set, and otherwise with the reference's."""
    if _has_training_prior(day):
        baseline = Estimate(day.model.training.prior)
    else:
        baseline = day.reference.confusion.estimate_prior(class_index) if day.reference else UNDEFINED
    if not baseline.value:
        return Status.UNKNOWN
    analysis = day.get_recent_labeled_period(class_index)
    prior = analysis.confusion.estimate_prior(class_index)
    ratio = estimate_ratio(prior, baseline)
    if analysis.covered_period.hour_count >= HOURS_PER_WEEK and _is_significant_shift(ratio):
        return _explain_prior_shift(day, analysis, class_index, prior, baseline)
    if ratio.value is None or day.label_delay_days >= _LABEL_FREE_MIN_DELAY_DAYS:
        # Only a rise fires: in the scores alone, a recall collapse is indistinguishable from a lower prior.
        recent = day.analyze_last_days(SHORT_WINDOW_DAYS)
        label_free_ratio = estimate_ratio(recent.mixture_fit.prior, baseline)
        if (label_free_ratio.low or 0) > _LABEL_FREE_FIRING_RATIO:
            note = " This is estimated from the scores, as the labels have not come yet."
            return _explain_prior_shift(day, recent, class_index, recent.mixture_fit.prior, baseline, note)
        if (label_free_ratio.value or 0) > _FIRING_RATIO:
            return Status.UNKNOWN
    is_within = ratio.value is not None and 1 / _PRIOR_RECOVERY_RATIO < ratio.value < _PRIOR_RECOVERY_RATIO
    return day.confirm_recovery(
        is_firing and is_within and analysis.confusion.get_effective_count(class_index) >= _RECOVERY_MIN_POSITIVES
    )


def check_calibration_drift(day: DailyContext, is_firing: bool) -> CheckResult:
    """Compare the positive rate in each score band with the reference's, after adjusting for the prior."""
    if not (day.reference and (shift := _compute_shift(analysis := day.get_recent_labeled_period()))):
        return Status.UNKNOWN
    if is_firing and (_is_recovered(shift) or _has_second_half_recovered(analysis)):
        return day.confirm_recovery(True)
    if not (shift.is_significant and shift.odds_factor > _FIRING_RATIO) or (is_firing and not day.should_revise_text):
        return Status.UNKNOWN
    # A burst of positives shifts the curve for a day or two. Drift shows in three quarters, including the last.
    quarter_shifts = [_compute_shift(quarter) for half in analysis.halves for quarter in half.halves]
    is_unshifted = [quarter is not None and quarter.odds_factor < _FIRING_RATIO for quarter in quarter_shifts]
    if sum(is_unshifted) > 1 or is_unshifted[-1]:
        return Status.UNKNOWN
    bounds = ("at least", shift.min_score), ("under", shift.max_score)
    band = " and ".join(f"{relation} {format_threshold(score)}" for relation, score in bounds if score is not None)
    return Explanation(
        f"Scores no longer mean what they did in the reference. Over {format_period(analysis.covered_period)}, "
        f"{format_percent(shift.observed_rate)} of the rows that scored {band} were positive. By the reference, and "
        f"allowing for today's share of positives, it should be {format_percent(shift.expected_rate)}.",
        "If RecallCollapse fires too, follow its advice. Otherwise look for a change in the model or its inputs; "
        "pass the scores through the report's calibration map and check the threshold. If the change was meant, "
        "run `recall-monitor rebaseline`.",
    )


def _has_training_prior(day: DailyContext) -> bool:
    return day.model.is_binary and day.model.training.prior is not None


def _is_significant_shift(ratio: Estimate) -> bool:
    low, high = ratio.low, ratio.high
    return low is not None and high is not None and (low > _FIRING_RATIO or high < 1 / _FIRING_RATIO)


def _explain_prior_shift(
    day: DailyContext, analysis: PeriodAnalysis, class_index: int, prior: Estimate, baseline: Estimate, note: str = ""
) -> Explanation:
    ratio, advice = estimate_ratio(prior, baseline).value or 0, ""
    if day.model.is_binary and day.model.predictions.score and ratio:
        effective_prior = day.model.training.effective_prior
        odds_ratio = estimate_odds_ratio(prior, Estimate(effective_prior) if effective_prior else baseline).value
        odds = "the scores' odds" if analysis.grid.max_score else "the odds of any probability made from the scores"
        alternative = (
            "move the threshold to the report's recommended one"
            if day.objective.bayes_threshold
            else f"{'lower' if ratio > 1 else 'raise'} the threshold"
        )
        advice = f"If so, multiply {odds} by {format_number(odds_ratio)}, or {alternative}. "
    rows = "Positives" if day.model.is_binary else f"Rows of {format_name(analysis.layout.classes[class_index])}"
    origin, acceptance = (
        ("in training", "set `training.prior` after retraining")
        if _has_training_prior(day)
        else ("of the reference", "run `recall-monitor rebaseline`")
    )
    return Explanation(
        f"{rows} are {format_percent(prior.value)} of all rows over {format_period(analysis.covered_period)}: "
        f"{format_factor(ratio)} the {format_percent(baseline.value)} {origin}.{note} "
        "That moves precision and the best threshold, but by itself not recall.",
        f"Check that this is real, and no change in traffic or labelling. {advice}"
        f"To accept it as the new normal, {acceptance}.",
    )


def _compute_shift(analysis: PeriodAnalysis) -> CalibrationShift | None:
    histograms = analysis.aligned_histograms
    return compute_calibration_shift(*histograms, tolerance=_FIRING_RATIO) if histograms else None


def _is_recovered(shift: CalibrationShift | None) -> bool:
    return shift is not None and not shift.is_significant and shift.odds_factor < _CALIBRATION_RECOVERY_RATIO


def _has_second_half_recovered(analysis: PeriodAnalysis) -> bool:
    _, half = analysis.halves
    has_positives = half.confusion.observed_row_counts[POSITIVE_CLASS_INDEX].sum() >= SUFFICIENT_POSITIVES
    return has_positives and _is_recovered(_compute_shift(half))
