"""The rule for the six alerts about the threshold, the prior and calibration. It runs their checks at UTC midnight."""

from collections.abc import Callable, Iterator
from functools import partial

from monitor.alerts.rules import labels_stalled, prior, thresholds
from monitor.alerts.rules.daily_context import CheckResult, DailyContext, find_changed_midnights
from monitor.alerts.tracker import HoldPolicy, RecoveryRequirement, RuleContext, RuleResult, Status
from monitor.evaluation.period_analysis import PeriodAnalysis, build_threshold_objective
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.results import AlertKey, Explanation
from monitor.time_utils import HOURS_PER_DAY, HOURS_PER_WEEK, Period, hour_to_datetime

HOLD_POLICY = HoldPolicy(  # Policy. One result is one day.
    recovery=RecoveryRequirement(result_count=3),
    relapse_recovery=RecoveryRequirement(result_count=21),
    relapse_hours=8 * HOURS_PER_WEEK,
    ok_expiry_hours=8 * HOURS_PER_WEEK,
)

# The second argument is whether the alert is firing, so that a check can skip work that would change nothing.
DailyCheck = Callable[[DailyContext, bool], CheckResult]


def evaluate_daily_checks(context: RuleContext) -> Iterator[RuleResult]:
    """Run the checks weekly, and daily while the counts or the settings change or an alert is recovering."""
    checks, state, tracker = _get_enabled_checks(context), context.rule_states.daily, context.tracker
    for key in context.firing_alerts.keys() - checks.keys():
        yield RuleResult(hour_to_datetime(context.hours.start + 1), key, Status.OK, resolution="config_changed")
    midnights = range((context.hours.start // HOURS_PER_DAY + 1) * HOURS_PER_DAY, context.hours.end + 1, HOURS_PER_DAY)
    if not midnights:
        return
    changed_midnights, settings = find_changed_midnights(context.counts, midnights), _describe_settings(context)
    stalls = [alert for alert in tracker.build_episodes() if alert.key == labels_stalled.ALERT_KEY]
    reference: PeriodAnalysis | None = None
    for end in midnights:
        should_revise_text = end % HOURS_PER_WEEK == 0 or state.settings != settings
        is_recovering = any(
            end - HOURS_PER_WEEK <= hour + 1 for key in checks for hour in tracker.get_hold_state(key).ok_hours
        )
        if not (should_revise_text or is_recovering or end in changed_midnights):
            continue
        state.settings, at = settings, hour_to_datetime(end)
        corrected = CorrectedCounts(context.counts, context.model, at, replay=True)
        if (delay := labels_stalled.get_label_load_delay(context)) and _assumes_negatives(corrected):
            # Labels that are not loaded yet would count as negatives, so use the last midnight before the watermark.
            watermark = hour_to_datetime((end - delay) // HOURS_PER_DAY * HOURS_PER_DAY)
            corrected = CorrectedCounts(context.counts, context.model, watermark, replay=True)
        reference = _analyze_reference(context.reference, corrected, reference) if context.reference else None
        day = DailyContext(corrected, reference, should_revise_text=should_revise_text)
        # Stalled labels would count as negatives too.
        is_stalled = any(stall.since <= at and (stall.until is None or at < stall.until) for stall in stalls)
        for key, check in checks.items():
            if key.name == "CapacityExceeded" or not (is_stalled and _assumes_negatives(corrected)):
                result = check(day, tracker.is_firing(key))
                status, explanation = (Status.FIRING, result) if isinstance(result, Explanation) else (result, None)
                yield RuleResult(at, key, status, explanation, hour=end - 1)


def _get_enabled_checks(context: RuleContext) -> dict[AlertKey, DailyCheck]:
    """Return the checks that the model's config allows."""
    layout, objective = context.counts.layout, build_threshold_objective(context.model)
    checks: dict[AlertKey, DailyCheck] = {
        AlertKey("PriorShift", layout.classes[index]): partial(prior.check_prior_shift, index)
        for index in layout.minority_indexes
    }
    if objective.has_capacity:
        checks[AlertKey("CapacityExceeded")] = thresholds.check_capacity_exceeded
    if context.model.is_binary and context.model.predictions.score:
        checks[AlertKey("RecallLow", "positive")] = thresholds.check_recall_low
        checks[AlertKey("CalibrationDrift")] = prior.check_calibration_drift
        if objective.bayes_threshold is not None:
            checks[AlertKey("ThresholdCostly")] = thresholds.check_threshold_costly
        if objective.bayes_threshold is not None or (objective.has_capacity and objective.min_recall):
            checks[AlertKey("ModelUnfit")] = thresholds.check_model_unfit
    return checks


def _describe_settings(context: RuleContext) -> str:
    """The text is stored and compared across releases, so its names are literals and must not change."""
    model, objective, period = context.model, build_threshold_objective(context.model), context.reference
    reference = f"Period(start={period.start}, end={period.end})" if period else None
    return (
        f"(Goals(miss_cost={objective.false_negative_cost}, false_alarm_cost={objective.false_positive_cost}, "
        f"false_alarms_per_day={objective.max_false_positives_per_day}, "
        f"alerts_per_day={objective.max_flagged_per_day}, "
        f"min_recall={objective.min_recall}, flags_ties={objective.is_threshold_inclusive}), "
        f"{model.threshold}, {model.training.prior}, {reference})"
    )


def _assumes_negatives(corrected: CorrectedCounts) -> bool:
    return bool(corrected.labeling_parameters.missing_means_negative.any())


def _analyze_reference(period: Period, current: CorrectedCounts, previous: PeriodAnalysis | None) -> PeriodAnalysis:
    """Once its labels are mature, the reference is analyzed as of a fixed midnight, so `previous` can be reused."""
    if (maturity := current.delay_model.maturity_hours) is not None:
        mature_at = hour_to_datetime(period.end + HOURS_PER_DAY * (maturity // HOURS_PER_DAY + 1))
        if mature_at < current.at:
            if previous and previous.corrected_counts.at == mature_at:
                return previous
            current = CorrectedCounts(current.counts, current.model, mature_at, replay=True)
    return PeriodAnalysis(current, period)
