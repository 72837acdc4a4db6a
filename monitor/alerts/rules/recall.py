"""The two rules that run the recall drop detector.

RecallCollapse: a minority class's recall has dropped from its reference, overall or in a slice.
RecallBelowFloor: it is significantly under `min_recall`. The floor replaces the reference recall, and the label
delay is fitted to the recent past.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np

from monitor.alerts.state import RuleStates
from monitor.alerts.tracker import RuleContext, RuleResult, Status
from monitor.counts.history import select_labels_known_before
from monitor.detection.baseline import Baseline, BaselineEstimator
from monitor.detection.detector import (
    DetectorState,
    Incident,
    IncidentUpdate,
    RecallDropDetector,
    get_lookback_days,
)
from monitor.detection.parameters import LOOKBACK_DAYS
from monitor.diagnosis.messages import count_true_positives, explain_collapse
from monitor.formatting import format_count, format_date, format_name, format_percent
from monitor.results import Alert, Explanation
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, Period, hour_to_datetime

_COLLAPSE, _BELOW_FLOOR = "RecallCollapse", "RecallBelowFloor"
# Calibrated: the floor's drop and recovery hypotheses, as ratios to the odds of the floor.
_DROP_ODDS_RATIOS, _RECOVERY_ODDS_RATIOS = (0.85, 0.5, 0.15, 0.03), (1.3, 2.5)
# Policy: the days that the floor's baseline is fitted to, and the positives that it needs.
_FLOOR_LOOKBACK_DAYS, _FLOOR_MIN_POSITIVES = 56, 5
_MAX_FLOOR = 0.9999  # Policy: keeps the odds finite.
_MAX_INTRADAY_CORRELATION = 0.1  # Calibrated: the recent past may contain the drop, which would inflate the estimate.
# Policy: a retraction multiplies `false_pages_per_year` by this, so a small correction retracts no borderline alert.
_RETRACTION_BUDGET_FACTOR = 10


def evaluate_recall_collapse(context: RuleContext) -> Iterator[RuleResult]:
    if (reference := context.reference) is not None:
        explain = partial(explain_collapse, context.counts, context.model, reference=reference)
        yield from _build_results(
            detect_collapses(context, context.rule_states.collapse),
            lambda update: explain(update.incident.key, onset_hour=update.incident.onset_hour, hour=update.hour),
        )


def evaluate_recall_floor(context: RuleContext) -> Iterator[RuleResult]:
    if (floor := context.model.alerts.min_recall) is None:
        at = hour_to_datetime(context.hours.start + 1)
        return (RuleResult(at, key, Status.OK, resolution="config_changed") for key in context.firing_alerts)
    updates = _detect_floor_violations(context, context.rule_states.floor)
    return _build_results(updates, partial(_explain_floor_violation, context, floor))


def get_evidence_start(alert: Alert, states: RuleStates) -> int:
    return (states.collapse if alert.key.name == _COLLAPSE else states.floor).get_onset_hour(alert)


def is_evidence_withdrawn(alert: Alert, context: RuleContext) -> bool:
    """Return True if a more sensitive detector opens no incident for the alert's class in `context.hours`."""
    is_collapse, states, settings = alert.key.name == _COLLAPSE, context.rule_states, context.model.alerts
    if is_collapse and context.reference is None:
        return False
    detect, state = (detect_collapses, states.collapse) if is_collapse else (_detect_floor_violations, states.floor)
    budget = settings.false_pages_per_year * _RETRACTION_BUDGET_FACTOR
    model = context.model.model_copy(update={"alerts": settings.model_copy(update={"false_pages_per_year": budget})})
    other_alerts = {key: other for key, other in context.firing_alerts.items() if key != alert.key}
    onset_day = state.get_onset_hour(alert) // HOURS_PER_DAY
    recovery_days = {name: min(day, onset_day) for name, day in state.recovery_days.items()}
    replay_state = DetectorState(onset_hours=dict(state.onset_hours), recovery_days=recovery_days)
    # The first hour nearly always suffices, and costs much less than all of them.
    return not any(
        update.incident.key.class_name == alert.key.class_name and update.incident.key not in other_alerts
        for hours in (Period(context.hours.start, context.hours.start + 1), context.hours)
        for update in detect(replace(context, model=model, firing_alerts=other_alerts, hours=hours), replay_state)
    )


def _build_results(
    updates: Iterable[IncidentUpdate], explain: Callable[[IncidentUpdate], Explanation | None]
) -> Iterator[RuleResult]:
    """Report each incident with its latest text only, since no user receives the earlier ones of an evaluation.

    `explain` may return None to keep the previous text, except for the hour that opens the incident.
    """
    by_incident: dict[Incident, list[IncidentUpdate]] = {}
    for update in updates:
        by_incident.setdefault(update.incident, []).append(update)
    for incident, own_updates in by_incident.items():
        explanation = next(filter(None, map(explain, reversed(own_updates))), None)
        yield RuleResult(hour_to_datetime(own_updates[0].hour + 1), incident.key, Status.FIRING, explanation)
        if own_updates[-1].has_ended:
            yield RuleResult(hour_to_datetime(own_updates[-1].hour + 1), incident.key, Status.OK)


def detect_collapses(context: RuleContext, state: DetectorState) -> Iterator[IncidentUpdate]:
    """Yield the detector's updates, without the diagnosis."""
    if context.reference is not None:
        estimator = context.estimator_cache.get_estimator(context.counts, context.model, context.reference)
        yield from RecallDropDetector(_COLLAPSE, context, state, with_slices=True).iter_updates(
            estimator.get_baseline,
            context.reference.end // HOURS_PER_DAY,
            get_lookback_days(context.model, LOOKBACK_DAYS),
        )


def _detect_floor_violations(context: RuleContext, state: DetectorState) -> Iterator[IncidentUpdate]:
    floor, span = context.model.alerts.min_recall, context.counts.span
    if floor is None or span is None:
        return
    detector = RecallDropDetector(_BELOW_FLOOR, context, state, with_slices=False)
    first_day, lookback_days = span.start // HOURS_PER_DAY, get_lookback_days(context.model, _FLOOR_LOOKBACK_DAYS)
    get_estimator = lru_cache(maxsize=1)(partial(BaselineEstimator, context.counts, context.model, with_slices=False))

    def get_baseline(day: int) -> Baseline | None:
        # While an alert fires, the baseline ends before it, so that a broken label feed is not fitted.
        fired_days = (incident.fired_hour // HOURS_PER_DAY for incident in detector.open_incidents.values())
        end_day = max(min([day, *fired_days]), day - _FLOOR_LOOKBACK_DAYS)
        if end_day - first_day >= 2 * DAYS_PER_WEEK:  # from then on, it is refitted weekly
            end_day -= end_day % DAYS_PER_WEEK
        period = Period(HOURS_PER_DAY * max(first_day, end_day - lookback_days), HOURS_PER_DAY * end_day)
        if period.hour_count <= 0:
            return None
        estimator, fit_day = get_estimator(period), day - (day - end_day) % DAYS_PER_WEEK
        baseline, max_age_hours = estimator.get_baseline(fit_day), HOURS_PER_DAY * fit_day - period.start
        return baseline and _build_floor_baseline(floor, baseline, estimator.total_row_weight, max_age_hours)

    yield from detector.iter_updates(get_baseline, first_day, lookback_days)


def _build_floor_baseline(floor: float, baseline: Baseline, row_weight: float, max_age_hours: int) -> Baseline:
    """Replace the hypotheses of `baseline`, which was fitted to rows of total weight `row_weight`, with the floor's."""
    fitted = baseline.overall
    floors = np.full(len(fitted.recall), min(floor, _MAX_FLOOR))
    odds = (floors / (1 - floors))[:, None]
    drops, recoveries = (1 / (1 + 1 / (odds * ratios)) for ratios in (_DROP_ODDS_RATIOS, _RECOVERY_ODDS_RATIOS))
    positives_per_row = fitted.true_positives_per_row + fitted.false_negatives_per_row / baseline.observation_ratio
    has_positives = (
        fitted.true_positives_per_row + fitted.false_negatives_per_row
    ) * row_weight >= _FLOOR_MIN_POSITIVES
    overall = replace(
        fitted,
        is_ready=has_positives & baseline.label_arrival.has_true_positive_labels(max_age_hours),
        min_healthy_recall=floors,
        drop_recalls=drops,
        recovery_recalls=recoveries,
        incident_recall_bounds=floors[:, None].repeat(2, axis=1),
        true_positives_per_row=positives_per_row * recoveries[:, 0],
        false_negatives_per_row=positives_per_row * (1 - recoveries[:, 0]) * baseline.observation_ratio,
    )
    correlation = np.minimum(baseline.intraday_correlation, _MAX_INTRADAY_CORRELATION)
    return replace(baseline, overall=overall, intraday_correlation=correlation)


def _explain_floor_violation(context: RuleContext, floor: float, update: IncidentUpdate) -> Explanation | None:
    incident, end = update.incident, update.hour + 1
    if update.recall >= floor and update.hour > incident.fired_hour:
        return None
    class_name, start = str(incident.key.class_name), incident.onset_hour // HOURS_PER_DAY * HOURS_PER_DAY
    class_index = context.counts.layout.classes.index(class_name)
    labels = select_labels_known_before(context.counts, Period(start, end), class_index, end)
    true_positives, positives = count_true_positives(labels, class_index)
    metric = "Recall" if context.model.is_binary else f"Recall of {format_name(class_name)}"
    return Explanation(
        f"{metric} is under the floor of {format_percent(floor)}. Since {format_date(hour_to_datetime(start))} it is "
        f"about {format_percent(update.recall)}: the model caught {true_positives:,} of "
        f"{format_count(positives, 'known case')}.",
        "If RecallCollapse fires too, follow its advice. Otherwise see in the report whether another "
        "threshold reaches the floor within capacity; if none does, retrain the model or lower `min_recall`.",
    )
