"""Timelines with one result for each hour: F is FIRING, o is OK, ? is UNKNOWN and a space is no result."""

from dataclasses import replace
from datetime import timedelta

import pytest

from monitor.alerts.state import AlertState
from monitor.alerts.tracker import AlertDefinition, AlertTracker, HoldPolicy, RecoveryRequirement, RuleResult, Status
from monitor.results import AlertKey, Explanation
from monitor.time_utils import floor_to_hour, hour_to_datetime
from tests.support.rule_runner import round_trip_alert_state

START = 500_000
KEY = AlertKey("Example")
STATUSES = {"F": Status.FIRING, "o": Status.OK, "?": Status.UNKNOWN}
IMMEDIATE = HoldPolicy()
PENDING = HoldPolicy(pending_count=2, pending_duration=timedelta(hours=2))
BY_COUNT = HoldPolicy(
    recovery=RecoveryRequirement(result_count=2),
    relapse_recovery=RecoveryRequirement(result_count=4),
    relapse_hours=3,
    ok_expiry_hours=5,
)
BY_DURATION = HoldPolicy(recovery=RecoveryRequirement(hours=3, row_count=20))


def make_result(index, symbol):
    explanation = Explanation(f"Hour {index}.", "") if symbol == "F" else None
    return RuleResult(hour_to_datetime(START + index), KEY, STATUSES[symbol], explanation, START + index, row_count=10)


def record_results(state, policy, results, *, is_out_of_band=False):
    tracker = AlertTracker(state, {KEY.name: AlertDefinition(KEY.name, "warning", "", hold_policy=policy)})
    tracker.record_results(results)
    episodes = tracker.build_episodes(is_out_of_band=is_out_of_band)
    return round_trip_alert_state(replace(state, episodes=episodes, hold_states=tracker.hold_states))


def parse_timeline(timeline):
    return [make_result(index, symbol) for index, symbol in enumerate(timeline) if symbol != " "]


def get_bounds(state):
    return [
        (floor_to_hour(alert.since) - START, alert.until and floor_to_hour(alert.until) - START)
        for alert in state.episodes
    ]


@pytest.mark.parametrize(
    ("policy", "timeline", "expected"),
    [
        pytest.param(IMMEDIATE, "o?F?FoF?", [(2, 5), (6, None)], id="immediate"),
        pytest.param(PENDING, "FFoFFFo", [(5, 6)], id="ok-resets-pending"),
        pytest.param(PENDING, "F    ", [], id="pending-needs-count"),
        pytest.param(PENDING, "F?  F", [(4, None)], id="unknown-keeps-pending"),
        pytest.param(BY_COUNT, "Fo?o", [(0, 3)], id="unknown-keeps-ok-count"),
        pytest.param(BY_COUNT, "FoFoo", [(0, 4)], id="firing-resets-ok-count"),
        pytest.param(BY_COUNT, "Fo    oo", [(0, 7)], id="ok-expires"),
        pytest.param(BY_COUNT, "Foo  Foooo", [(0, 2), (5, 9)], id="relapse"),
        pytest.param(BY_COUNT, "Foo   Foooo", [(0, 2), (6, 8)], id="after-relapse-window"),
        pytest.param(BY_DURATION, "Foooo", [(0, 3)], id="duration"),
        pytest.param(BY_DURATION, "FooFooo", [(0, 6)], id="firing-resets-duration"),
        pytest.param(BY_DURATION, "F    o o", [(0, 7)], id="duration-needs-rows"),
    ],
)
def test_hold_policy_gives_same_episodes_with_and_without_restarts(policy, timeline, expected):
    results, restarted = parse_timeline(timeline), AlertState()
    for result in results:
        restarted = record_results(restarted, policy, [result])
    assert get_bounds(restarted) == expected
    assert record_results(AlertState(), policy, results) == restarted


def test_firing_result_revises_text_only_if_it_has_an_explanation():
    results = [*parse_timeline("FF"), make_result(2, "F")._replace(explanation=None)]
    [alert] = record_results(AlertState(), IMMEDIATE, results).episodes
    assert (alert.explanation.summary, alert.until, alert.severity) == ("Hour 1.", None, "warning")


@pytest.mark.parametrize("changes", [{"hour": None}, {"resolution": "retracted"}])
def test_ok_without_hour_or_with_other_resolution_skips_recovery_requirement(changes):
    state = record_results(AlertState(), BY_COUNT, [make_result(0, "F"), make_result(1, "o")._replace(**changes)])
    assert get_bounds(state) == [(0, 1)]
    assert state.episodes[0].resolution == changes.get("resolution", "recovered")


def test_hour_evaluated_twice_counts_once():
    state = record_results(AlertState(), BY_COUNT, [*parse_timeline("Fo"), make_result(1, "o")])
    assert get_bounds(state) == [(0, None)]


def test_transition_before_last_resolution_is_dropped_unless_out_of_band():
    state, earlier = record_results(AlertState(), IMMEDIATE, parse_timeline("F  o")), [make_result(1, "F")]
    assert record_results(state, IMMEDIATE, earlier).episodes == state.episodes
    resolved, reopened = record_results(state, IMMEDIATE, earlier, is_out_of_band=True).episodes
    assert reopened.since == resolved.until + timedelta(seconds=1)
