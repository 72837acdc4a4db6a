"""Run one alert rule or the diagnosis on simulated counts, with a fixed reference and no state store."""

import json
from dataclasses import replace

from monitor.alerts.definitions import RULES
from monitor.alerts.lifecycle import build_context, evaluate_rules
from monitor.alerts.rules import daily
from monitor.alerts.state import AlertState
from monitor.diagnosis.messages import explain_collapse
from monitor.results import AlertKey
from monitor.state.serialization import dump_alert_documents, load_alert_documents
from monitor.state.store import NotifiedReceivers
from monitor.time_utils import Period, floor_to_hour
from tests.support.rows import aggregate_rows, make_model
from tests.support.simulation import FAULT_REFERENCE, MONDAY, ONSET, censor_counts, simulate_counts


def run_rule(rule, simulation, reference_days=28, step_ends=(), counts=None, **settings):
    """Return the episodes of `rule` in the hours after the reference.

    A step ends at each of `step_ends`, in hours from the start, and has no access to later rows or labels.
    """
    counts = counts or simulation.generate_counts()
    start = simulation.start + 24 * reference_days
    reference = Period(simulation.start, start) if reference_days else None
    edges = [start, *(simulation.start + cut for cut in step_ends), simulation.period.end]
    steps = (
        (censor_counts(counts, hours.end) if len(step_ends) else counts, reference, hours)
        for hours in map(Period, edges, edges[1:])
    )
    return _run_steps(rule, simulation.make_model(**settings), steps)


def run_rule_with_reference(rule, counts, model, hours, reference_days=28, step=None):
    """Return the episodes of `rule` in `hours`, evaluated `step` hours at a time.

    The first `reference_days` are evaluated without a reference, and then become the reference.
    """
    reference = Period(hours.start, hours.start + 24 * reference_days)
    edges = sorted({*range(hours.start, hours.end, step or hours.end), min(reference.end, hours.end), hours.end})
    steps = (
        (counts, reference if period.start >= reference.end else None, period)
        for period in map(Period, edges, edges[1:])
    )
    return _run_steps(rule, model, steps)


def run_rule_on_traffic(rule, mean_rows, random, flag_rate=0.01, start=MONDAY, **scores):
    """Return (since, until) of each episode, in hours from `start`, on unlabelled counts from `simulate_counts`."""
    counts = simulate_counts(mean_rows, flag_rate, random, start=start, **scores)
    episodes = run_rule_with_reference(rule, counts, make_model(), Period(start, start + len(mean_rows)))
    return [
        (floor_to_hour(alert.since) - start, alert.until and floor_to_hour(alert.until) - start) for alert in episodes
    ]


def run_daily_rules(counts, model, until=None, step=None):
    """Return the episodes of the daily checks, from the first day of `counts` to `until` or the end of its last day."""
    end = floor_to_hour(until) if until else -(-counts.span.end // 24) * 24
    hours = Period(counts.span.start // 24 * 24, end)
    return run_rule_with_reference(daily.evaluate_daily_checks, counts, model, hours, step=step)


def run_rule_step(rule, state, counts, model, reference, hours):
    """Return `state` after the evaluation function `rule` has run on `hours`, and after a restart."""
    [definition] = [definition for definition in RULES if definition.evaluate is rule]
    state = replace(state, evaluated_until_hour=hours.start, reference=reference)
    return round_trip_alert_state(evaluate_rules(state, counts, model, hours.end, [definition]))


def _run_steps(rule, model, steps):
    """Evaluate `rule` for each (counts, reference, hours) in `steps`."""
    state = AlertState()
    for counts, reference, hours in steps:
        state = run_rule_step(rule, state, counts, model, reference, hours)
    return state.episodes


def get_episode_days(episodes, simulation):
    """Return each episode's start and end, in days from the start of `simulation`."""

    def convert_to_day(time):
        return time and (floor_to_hour(time) - simulation.start) / 24

    return [(convert_to_day(alert.since), convert_to_day(alert.until)) for alert in episodes]


def round_trip_alert_state(state):
    """Return `state` after serialization and deserialization, as after a restart."""
    documents = dump_alert_documents(state, NotifiedReceivers())
    json.dumps(json.loads(documents["alerts"]), allow_nan=False)
    return load_alert_documents(documents, "model")[0]


def make_rule_context(rows, model):
    """Return the context of the hours after the reference, for `rows` from `simulate_fault`."""
    counts = aggregate_rows(rows, model)
    hours = Period(FAULT_REFERENCE.end, counts.span.end)
    return build_context(AlertState(reference=FAULT_REFERENCE), counts, model, hours)


def explain_fault(context, slice_key=None, onset=ONSET):
    key = AlertKey("RecallCollapse", context.model.class_names[-1], slice_key)
    return explain_collapse(
        context.counts, context.model, key, reference=context.reference, onset_hour=onset, hour=context.hours.end - 1
    )
