"""The input and output of a rule, and the state machine that turns its results into episodes."""

from collections.abc import Iterable, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from enum import Enum
from typing import NamedTuple

from monitor.alerts.state import AlertState, HoldState, RuleStates
from monitor.detection.baseline import EstimatorCache
from monitor.detection.detector import DetectorInput
from monitor.results import Alert, AlertKey, Explanation, Resolution, Severity
from monitor.time_utils import EPOCH, Period


class Status(Enum):
    """UNKNOWN leaves an alert as it is: data is insufficient, or lies between the firing and resolving limits."""

    FIRING = "firing"
    OK = "ok"
    UNKNOWN = "unknown"


class RuleResult(NamedTuple):
    """The status of one alert at the time `at`. A rule may omit its UNKNOWN results."""

    at: datetime
    key: AlertKey
    status: Status
    explanation: Explanation | None = None  # required to open an alert; None keeps the text of one that is firing
    # For the `HoldPolicy`: the first hour of the rows that show FIRING, or the last hour of those that show OK.
    # An OK result without it resolves at once, and does not start a relapse window.
    hour: int | None = None
    row_count: int = 0  # in `hour`
    resolution: Resolution = "recovered"  # any other value resolves at once


@dataclass(frozen=True, kw_only=True)
class RecoveryRequirement:
    """What the OK results since the last FIRING result must reach to resolve an alert."""

    result_count: int = 1
    hours: int = 0  # like Prometheus's `keep_firing_for`
    row_count: int = 0  # applies only together with `hours`


@dataclass(frozen=True, kw_only=True)
class HoldPolicy:
    """The hold times of an alert. By default, it opens at the first FIRING result and resolves at the first OK."""

    pending_count: int = 1  # consecutive FIRING results that open the alert
    pending_duration: timedelta = timedelta(0)  # that they must span, like Prometheus's `for`
    recovery: RecoveryRequirement = RecoveryRequirement()
    relapse_recovery: RecoveryRequirement = RecoveryRequirement()  # stricter, so that an alert cannot flap
    relapse_hours: int = 0  # an alert that opens within this time of its recovery is a relapse
    ok_expiry_hours: int = 0  # older OK results do not count towards `result_count`


class AlertDefinition(NamedTuple):
    name: str
    severity: Severity
    title: str
    uses_reference: bool = False  # if so, a rebaseline resolves the alert and resets its rule
    blocks_relearning: bool = False  # if so, a reference whose rows are gone is not replaced while the alert fires
    hold_policy: HoldPolicy = HoldPolicy()


class AlertTracker:
    """Turns rule results into episodes. It does not modify `state`."""

    def __init__(self, state: AlertState, definitions: Mapping[str, AlertDefinition]) -> None:
        self._definitions, self._episodes, self._firing_keys = definitions, state.episodes, set(state.firing_alerts)
        self._transitions: list[RuleResult] = []
        self.hold_states = deepcopy(state.hold_states)

    def is_firing(self, key: AlertKey) -> bool:
        """Return whether the alert is firing after the results that have been recorded so far."""
        return key in self._firing_keys

    def get_hold_state(self, key: AlertKey) -> HoldState:
        return self.hold_states.get(key.name, {}).get(key.class_name or "") or HoldState()

    def record_results(self, results: Iterable[RuleResult]) -> None:
        """Record each result before requesting the next, so a rule's generator can read the effect of its last."""
        for result in results:
            policy, hold = self._definitions[result.key.name].hold_policy, self.get_hold_state(result.key)
            if result.status is Status.FIRING and self._record_firing(result, policy, hold):
                self._firing_keys.add(result.key)
                self._transitions.append(result)
            elif result.status is Status.OK and self._record_ok(result, policy, hold):
                self._firing_keys.remove(result.key)
                self._transitions.append(result)
            if hold != HoldState():
                self.hold_states.setdefault(result.key.name, {})[result.key.class_name or ""] = hold

    def build_episodes(self, *, is_out_of_band: bool = False) -> tuple[Alert, ...]:
        """Return the episodes after the recorded results. A resolved episode is never changed.

        A transition that precedes its alert's last one is dropped: the clock was set back, and its hour has been
        evaluated before. If `is_out_of_band`, it comes from no hourly evaluation, and is moved after the last one.
        """
        episodes = list(self._episodes)
        latest_indexes = {alert.key: index for index, alert in enumerate(episodes)}
        resolved_at = {alert.key: alert.until for alert in episodes if alert.until}
        transitions = map(self._move_after_episodes, self._transitions) if is_out_of_band else self._transitions
        for result in sorted(transitions, key=lambda result: (result.at, str(result.key))):
            latest = episodes[index] if (index := latest_indexes.get(result.key, -1)) >= 0 else None
            if latest and (result.at < latest.since or result.at <= resolved_at.get(result.key, EPOCH)):
                continue
            if latest and latest.until is None:
                if result.explanation:
                    episodes[index] = replace(latest, explanation=result.explanation)
                else:
                    episodes[index] = replace(latest, until=result.at, resolution=result.resolution)
            elif result.explanation:
                latest_indexes[result.key], severity = len(episodes), self._definitions[result.key.name].severity
                episodes.append(Alert(result.key, result.explanation, result.at, severity=severity))
        return tuple(episodes)

    def _record_firing(self, result: RuleResult, policy: HoldPolicy, hold: HoldState) -> bool:
        """Return True if `result` opens the alert or revises its text."""
        if result.hour is not None:
            hold.last_firing_hour, hold.ok_hours, hold.ok_row_count = result.hour, [], 0
            if hold.recovered_hour is not None and not self.is_firing(result.key):
                hold.is_relapse = result.hour - hold.recovered_hour < policy.relapse_hours
        if policy.pending_count > 1 or policy.pending_duration:
            hold.pending_since = min(result.at, hold.pending_since or result.at)
            hold.pending_count = min(policy.pending_count, hold.pending_count + 1)
            if hold.pending_count < policy.pending_count or result.at - hold.pending_since < policy.pending_duration:
                return False
        return result.explanation is not None

    def _record_ok(self, result: RuleResult, policy: HoldPolicy, hold: HoldState) -> bool:
        """Return True if `result` resolves the alert."""
        hold.pending_since, hold.pending_count = None, 0
        if (hour := result.hour) is None or not self.is_firing(result.key):
            return self.is_firing(result.key)
        required = policy.relapse_recovery if hold.is_relapse else policy.recovery
        # Stored as hours, so that an hour that is evaluated twice after the clock was set back counts once.
        hold.ok_hours = [*(old for old in hold.ok_hours if hour - policy.ok_expiry_hours < old < hour), hour]
        is_resolved = len(hold.ok_hours) >= required.result_count
        if required.hours:
            hold.last_firing_hour = hold.last_firing_hour or hour
            hold.ok_row_count += result.row_count if hour > hold.last_firing_hour else 0
            is_resolved &= hour - hold.last_firing_hour >= required.hours and hold.ok_row_count >= required.row_count
        if is_resolved := is_resolved or result.resolution != "recovered":
            hold.ok_hours, hold.recovered_hour, hold.is_relapse = [], hour + 1, True
        return is_resolved

    def _move_after_episodes(self, result: RuleResult) -> RuleResult:
        own_episodes = (alert for alert in self._episodes if alert.key == result.key)
        min_times = (alert.until + timedelta(seconds=1) if alert.until else alert.since for alert in own_episodes)
        return result._replace(at=max([result.at, *min_times]))


@dataclass(frozen=True, kw_only=True)
class RuleContext(DetectorInput):
    """The closed hours that a rule evaluates, in order. `firing_alerts` has only the rule's own alerts.

    Evaluating the hour `h` may use only the counts with `hour + lag <= h`, and its results are dated at its end.
    One long evaluation (a backtest) and many short ones (the daemon) therefore give the same episodes.
    """

    reference: Period | None  # the same for all these hours; None while the model is learning
    tracker: AlertTracker  # reflects every result that this rule and earlier ones have yielded so far
    rule_states: RuleStates  # retained when the reference is first selected and when it is extended
    estimator_cache: EstimatorCache  # shared by the rules of one evaluation
