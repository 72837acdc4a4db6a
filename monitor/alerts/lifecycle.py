"""The lifecycle of a model's alerts and reference, as pure steps from one `AlertState` to the next."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from datetime import datetime

from monitor.alerts.definitions import ALERT_DEFINITIONS, RULE_BY_ALERT_NAME, RULES, RuleDefinition
from monitor.alerts.rules import scores_broken, source_failing
from monitor.alerts.state import AlertState
from monitor.alerts.tracker import AlertTracker, RuleContext, RuleResult, Status
from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection import reference
from monitor.detection.baseline import EstimatorCache
from monitor.results import AlertKey, Resolution
from monitor.time_utils import HOURS_PER_DAY, Period, floor_to_hour, hour_to_datetime

_MAX_CLOCK_SKEW_HOURS = 1  # Policy: if the clock goes back further, the hours after it are evaluated again.
_MAX_IDLE_DAYS = 200  # Policy: hours this long after the last prediction are not evaluated.
_REFERENCE_RULES = [rule for rule in RULES if any(alert.uses_reference for alert in rule.alerts)]


def evaluate_alerts(
    state: AlertState,
    counts: Counts,
    model: ModelSpec,
    now: datetime,
    *,
    past_has_changed: bool,
    missing_rows: str | None = None,
) -> tuple[AlertState, AlertState]:
    """Return the state after the closed hours and the state after the open hour, following a successful sync.

    `past_has_changed` is True if the counts of evaluated hours have changed. `missing_rows` describes a mass loss
    in the source that does not affect the new rows.
    """
    config_hash = _hash_config(model)
    is_reconfigured = state.config_hash not in (None, config_hash)
    closed = evaluate_closed_hours(state, counts, model, floor_to_hour(now))
    if state.evaluated_until_hour is not None and (past_has_changed or is_reconfigured):
        closed = _retract_alerts(closed, counts, model, now, "config_changed" if is_reconfigured else "retracted")
        if is_reconfigured:
            closed = _replay_after_config_change(closed, counts, model, now)
        if closed.evaluated_until_hour == state.evaluated_until_hour:
            closed = reevaluate_last_hour(closed, counts, model)
    closed = replace(closed, config_hash=config_hash)
    return closed, evaluate_open_hour(closed, counts, model, now, missing_rows)


def evaluate_closed_hours(state: AlertState, counts: Counts, model: ModelSpec, until: int) -> AlertState:
    """Evaluate the hours from `state.evaluated_until_hour` to `until`, and select or extend the reference."""
    if state.evaluated_until_hour is not None and until < state.evaluated_until_hour - _MAX_CLOCK_SKEW_HOURS:
        state = _rewind_to_hour(state, until)
    state = apply_configured_reference(state, model, until)
    if counts.span is None or (state.evaluated_until_hour is None and until <= counts.span.start):
        return state
    if state.evaluated_until_hour is None:
        state = replace(state, evaluated_until_hour=counts.span.start)
    state = _replay_after_rebaseline(_reconcile_with_counts(state, counts, model, until), counts, model)

    is_learning = state.reference is None and not state.is_reference_final
    if is_learning and (selection := reference.select_initial_reference(counts, until)):
        state = _adopt_reference(evaluate_rules(state, counts, model, selection.selection_hour), selection)
    while state.reference and not state.is_reference_final:
        if (extension_hour := reference.get_extension_hour(state.reference)) > until:
            break
        provisional, state = state.reference, evaluate_rules(state, counts, model, extension_hour)
        firing_names = {key.name for key in state.firing_alerts}
        state = _adopt_reference(state, reference.extend_reference(counts, provisional, firing_names))
    state = evaluate_rules(state, counts, model, until)
    if (
        state.reference
        and state.reference == model.reference_period
        and not reference.has_positives(counts, state.reference)
    ):
        return replace(state, reference=None)  # no drop is detectable, so the model must not be reported as healthy
    return state


def evaluate_rules(
    state: AlertState, counts: Counts, model: ModelSpec, until: int, rules: Sequence[RuleDefinition] = RULES
) -> AlertState:
    """Run `rules` up to the hour `until`. Hours before the end of `state.reference` are evaluated without one."""
    if state.evaluated_until_hour is None or until <= state.evaluated_until_hour:
        return state
    if state.reference and state.evaluated_until_hour < state.reference.end < until:
        learned = evaluate_rules(state, counts, model, state.reference.end, rules)
        return evaluate_rules(learned, counts, model, until, rules)
    for hours in _iter_active_periods(counts, Period(state.evaluated_until_hour, until)):
        context = build_context(state, counts, model, hours)
        for rule in rules:
            context.tracker.record_results(rule.evaluate(_restrict_context(context, state, rule)))
        state = _apply_context(state, context)
    return replace(state, evaluated_until_hour=until)


def reevaluate_last_hour(state: AlertState, counts: Counts, model: ModelSpec) -> AlertState:
    """Run the repeatable rules on the last closed hour again, so that back-dated rows fire an alert at once."""
    if state.evaluated_until_hour is None or counts.span is None:
        return state
    context = build_context(state, counts, model, Period(state.evaluated_until_hour - 1, state.evaluated_until_hour))
    context.tracker.record_results(
        result
        for rule in RULES
        if rule.is_repeatable
        for result in rule.evaluate(_restrict_context(context, state, rule))
        if (result.status is Status.OK) == (result.key in context.firing_alerts)  # no text is revised
    )
    return _apply_context(state, context, is_out_of_band=True)


def evaluate_open_hour(
    state: AlertState, counts: Counts, model: ModelSpec, now: datetime, missing_rows: str | None = None
) -> AlertState:
    """Evaluate SourceFailing and ScoresBroken, which do not wait for the hour to close."""
    if missing_rows:
        state = record_source_failure(state, missing_rows, now, is_evaluated=True)
    else:
        state = _record_results(state, [RuleResult(now, source_failing.ALERT_KEY, Status.OK)])
    context = build_context(state, counts, model, Period(floor_to_hour(now), floor_to_hour(now) + 1))
    rule_context = _restrict_context(context, state, RULE_BY_ALERT_NAME[scores_broken.ALERT_KEY.name])
    context.tracker.record_results(scores_broken.evaluate_open_hour_scores(rule_context, now))
    return _apply_context(state, context)


def record_source_failure(state: AlertState, error: str, now: datetime, *, is_evaluated: bool = False) -> AlertState:
    """Record a failed tick. Every other alert stays as it is: missing data is never a recovery."""
    hold = AlertTracker(state, ALERT_DEFINITIONS).get_hold_state(source_failing.ALERT_KEY)
    explanation = source_failing.explain_failure(error, min(now, hold.pending_since or now), is_evaluated=is_evaluated)
    return _record_results(state, [RuleResult(now, source_failing.ALERT_KEY, Status.FIRING, explanation)])


def apply_rebaseline(state: AlertState, period: Period, now: datetime) -> AlertState:
    """Make `period` the reference. The next `evaluate_closed_hours` replays the hours that follow it."""
    state = _resolve_alerts(state, now, lambda key: ALERT_DEFINITIONS[key.name].uses_reference, "rebaselined")
    state = replace(
        _copy_rule_states(state, AlertState(), _REFERENCE_RULES),
        explicit_reference=period,
        pinned_references={},
        rebaselined_at=None if state.evaluated_until_hour is None else now,
    )
    return _activate_explicit_reference(state, floor_to_hour(now))


def apply_configured_reference(state: AlertState, model: ModelSpec, until: int) -> AlertState:
    """Treat a changed `model.reference` as a rebaseline. An unchanged one never overrides a later rebaseline."""
    period = model.reference_period
    if period and period != state.configured_reference:
        if period == state.reference:  # configuring the period that is in use resolves nothing
            state = replace(state, explicit_reference=period)
        elif state.evaluated_until_hour is not None or not state.explicit_reference or state.configured_reference:
            # Otherwise a rebaseline preceded the first evaluation, and takes precedence.
            state = apply_rebaseline(state, period, hour_to_datetime(until))
    return _activate_explicit_reference(replace(state, configured_reference=period), until)


def resolve_all_alerts(state: AlertState, now: datetime) -> AlertState:
    """For a model that was removed from the config. If it is configured again, its history is replayed."""
    state = _resolve_alerts(state, now, lambda key: True, "config_changed")
    return replace(_copy_rule_states(state, AlertState(), RULES), config_hash="removed")


def prune_episodes(state: AlertState, time: datetime) -> AlertState:
    """Drop the episodes that resolved before `time`."""
    return replace(state, episodes=tuple(alert for alert in state.episodes if (alert.until or time) >= time))


def get_evidence_start(state: AlertState) -> int | None:
    """Return the first hour of the rows that the firing, retractable alerts are based on; None if there are none."""
    return min(
        (
            retraction.get_evidence_start(alert, state.rule_states)
            for key, alert in state.firing_alerts.items()
            if (retraction := RULE_BY_ALERT_NAME[key.name].retraction)
        ),
        default=None,
    )


def _hash_config(model: ModelSpec) -> str:
    settings = model.model_dump_json(exclude={"source", "every", "labels", "windows"}, exclude_defaults=True)
    return hashlib.sha256(settings.encode()).hexdigest()[:16]


# Changes of the reference


def _adopt_reference(state: AlertState, selection: reference.ReferenceSelection) -> AlertState:
    """Apply an automatic selection. Unlike a rebaseline, it retains the alerts and the rules' state."""
    if state.reference and state.reference != selection.period:
        # The added days contain the firing incidents. Against them, an incident would resolve and its end would fire.
        pinned = {
            RULE_BY_ALERT_NAME[key.name].name: state.reference
            for key in state.firing_alerts
            if ALERT_DEFINITIONS[key.name].uses_reference
        }
        state = replace(state, pinned_references=pinned | state.pinned_references)
    return replace(state, reference=selection.period, is_reference_final=selection.is_final)


def _activate_explicit_reference(state: AlertState, hour: int) -> AlertState:
    """An explicit reference in the future leaves the model learning until its last day."""
    if (period := state.explicit_reference) is None:
        return state
    return replace(state, reference=period if period.end - HOURS_PER_DAY <= hour else None, is_reference_final=True)


def _reset_reference(state: AlertState) -> AlertState:
    return replace(state, reference=None, is_reference_final=False, explicit_reference=None, pinned_references={})


def _rewind_to_hour(state: AlertState, hour: int) -> AlertState:
    """After the clock was set back. Waiting for `evaluated_until_hour` would leave the model unmonitored."""
    # A reference that starts after `hour` is retained: it had rows, so it is the current clock that is wrong.
    if state.reference and state.reference.start < hour < state.reference.end and not state.explicit_reference:
        state = _reset_reference(state)
    return replace(state, evaluated_until_hour=hour)


def _reconcile_with_counts(state: AlertState, counts: Counts, model: ModelSpec, until: int) -> AlertState:
    """Handle rebuilt counts that lack a class, a slice column, or the rows of the reference."""

    def is_unmonitored(key: AlertKey) -> bool:
        lacks_class = key.class_name is not None and key.class_name not in model.class_names
        return lacks_class or (key.slice is not None and key.slice[0] not in model.slices)

    state = _resolve_alerts(state, hour_to_datetime(until), is_unmonitored, "config_changed")
    is_reference_lost = state.reference and counts.span and state.reference.end <= counts.span.start
    # A reference that is selected during a collapse would contain it. Only the user changes a configured reference.
    is_blocked = model.reference or any(ALERT_DEFINITIONS[key.name].blocks_relearning for key in state.firing_alerts)
    return _reset_reference(state) if is_reference_lost and not is_blocked else state


# Retraction and replay


def _retract_alerts(
    state: AlertState, counts: Counts, model: ModelSpec, now: datetime, resolution: Resolution
) -> AlertState:
    """Resolve the retractable alerts that `counts` no longer support."""
    for key, alert in state.firing_alerts.items():
        if retraction := (rule := RULE_BY_ALERT_NAME[key.name]).retraction:
            evidence_day = retraction.get_evidence_start(alert, state.rule_states) // HOURS_PER_DAY
            fired_hour = floor_to_hour(alert.since)
            hours = Period(fired_hour - 1, max(state.evaluated_until_hour or 0, fired_hour))
            context = _restrict_context(build_context(state, counts, model, hours), state, rule)
            # Evidence that has only left the history has not been withdrawn.
            is_in_history = evidence_day in counts.days or evidence_day + 1 in counts.days
            if is_in_history and retraction.is_evidence_withdrawn(alert, context):
                result = RuleResult(now, key, Status.OK, hour=hours.end - 1, resolution=resolution)
                state = _record_results(replace(state, rule_states=context.rule_states), [result])
    return state


def _replay_after_config_change(state: AlertState, counts: Counts, model: ModelSpec, now: datetime) -> AlertState:
    """Fire what a cold start with the same reference would fire, and nothing else.

    A rule with a firing critical alert is not replayed, since only a retraction or a recovery may resolve one.
    """
    if counts.span is None or state.evaluated_until_hour is None:
        return state
    initial = AlertState(counts.span.start, state.reference, pinned_references=state.pinned_references)
    replay = evaluate_rules(initial, counts, model, state.evaluated_until_hour)
    critical_rules = [
        RULE_BY_ALERT_NAME[key.name] for key, alert in state.firing_alerts.items() if alert.severity == "critical"
    ]
    rules = [rule for rule in RULES if rule.is_replayable and rule not in critical_rules]
    state = _resolve_alerts(
        state,
        now,
        lambda key: RULE_BY_ALERT_NAME[key.name] in rules and key not in replay.firing_alerts,
        "config_changed",
    )
    return _record_results(
        _copy_rule_states(state, replay, rules),
        (
            RuleResult(now, key, Status.FIRING, alert.explanation)
            for key, alert in replay.firing_alerts.items()
            if RULE_BY_ALERT_NAME[key.name] in rules
        ),
    )


def _replay_after_rebaseline(state: AlertState, counts: Counts, model: ModelSpec) -> AlertState:
    """Evaluate the hours after a new reference again. Only what still fires at the end becomes an episode."""
    at, state = state.rebaselined_at, replace(state, rebaselined_at=None)
    if at is None or state.reference is None or state.evaluated_until_hour is None:
        return state
    replay = evaluate_rules(AlertState(state.reference.end, state.reference), counts, model, state.evaluated_until_hour)
    return _record_results(
        _copy_rule_states(state, replay, _REFERENCE_RULES),
        (
            RuleResult(at, key, Status.FIRING, alert.explanation)
            for key, alert in replay.firing_alerts.items()
            if ALERT_DEFINITIONS[key.name].uses_reference
        ),
    )


def _copy_rule_states(target: AlertState, source: AlertState, rules: Sequence[RuleDefinition]) -> AlertState:
    """Return `target` with the state of `rules`, and the hold states of their alerts, taken from `source`."""
    rule_names = {rule.name for rule in rules}
    copied = {name: rule_state for name, rule_state in vars(source.rule_states).items() if name in rule_names}
    hold_states = {
        name: origin.hold_states[name]
        for name, rule in RULE_BY_ALERT_NAME.items()
        if name in (origin := source if rule.name in rule_names else target).hold_states
    }
    return replace(target, rule_states=replace(target.rule_states, **copied), hold_states=hold_states)


# Running rules and recording their results


def _iter_active_periods(counts: Counts, hours: Period) -> Iterator[Period]:
    """Yield the parts of `hours` that are within `_MAX_IDLE_DAYS` after a day with rows."""
    days, first_index = sorted(counts.days), 0
    for index, day in enumerate(days):
        if index + 1 == len(days) or days[index + 1] > day + _MAX_IDLE_DAYS:
            start = max(hours.start, HOURS_PER_DAY * days[first_index])
            end, first_index = min(hours.end, HOURS_PER_DAY * (day + _MAX_IDLE_DAYS)), index + 1
            if start < end:
                yield Period(start, end)


def build_context(state: AlertState, counts: Counts, model: ModelSpec, hours: Period) -> RuleContext:
    """Return the context that all rules share for `hours`, with its own copy of their state."""
    return RuleContext(
        counts=counts,
        model=model,
        hours=hours,
        firing_alerts=state.firing_alerts,
        reference=state.reference,
        tracker=AlertTracker(state, ALERT_DEFINITIONS),
        rule_states=deepcopy(state.rule_states),
        estimator_cache=EstimatorCache(),
    )


def _restrict_context(context: RuleContext, state: AlertState, rule: RuleDefinition) -> RuleContext:
    """Return `context` with only the alerts of `rule`, and with the reference that applies to it."""
    period = state.pinned_references.get(rule.name, state.reference)
    own_alerts = {key: alert for key, alert in context.firing_alerts.items() if RULE_BY_ALERT_NAME[key.name] is rule}
    is_complete = period and period.end <= context.hours.start
    return replace(context, reference=period if is_complete else None, firing_alerts=own_alerts)


def _apply_context(state: AlertState, context: RuleContext, *, is_out_of_band: bool = False) -> AlertState:
    episodes = context.tracker.build_episodes(is_out_of_band=is_out_of_band)
    return replace(state, episodes=episodes, rule_states=context.rule_states, hold_states=context.tracker.hold_states)


def _record_results(state: AlertState, results: Iterable[RuleResult]) -> AlertState:
    """Record results that come from no hourly evaluation."""
    tracker = AlertTracker(state, ALERT_DEFINITIONS)
    tracker.record_results(results)
    return replace(state, episodes=tracker.build_episodes(is_out_of_band=True), hold_states=tracker.hold_states)


def _resolve_alerts(
    state: AlertState, now: datetime, predicate: Callable[[AlertKey], bool], resolution: Resolution
) -> AlertState:
    keys = filter(predicate, state.firing_alerts)
    return _record_results(state, (RuleResult(now, key, Status.OK, resolution=resolution) for key in keys))
