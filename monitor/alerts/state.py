"""The state that a model's alerts keep between evaluations. `monitor.state.serialization` maps it to stored names.

Hours are whole UTC hours since the epoch.
"""

from dataclasses import dataclass, field
from datetime import datetime

import numpy as np
from numpy.typing import NDArray

from monitor.alerts.load_delay import LoadDelay
from monitor.detection.detector import DetectorState
from monitor.results import Alert, AlertKey
from monitor.time_utils import Period

_MAX_INTERVAL_COUNT = 50  # Policy: bounds the size of the stored state.


@dataclass(kw_only=True)
class HoldState:
    """The progress of one alert through its `HoldPolicy`. Only `AlertTracker` changes it."""

    pending_since: datetime | None = None  # the first of the consecutive FIRING results
    pending_count: int = 0
    last_firing_hour: int | None = None
    ok_hours: list[int] = field(default_factory=list)  # of the unexpired OK results since the last FIRING result
    ok_row_count: int = 0
    recovered_hour: int | None = None  # the end of the rows that last resolved the alert
    is_relapse: bool = False  # True from a recovery until the alert opens after its relapse window


@dataclass(kw_only=True)
class FiringIntervals:
    """The hours of an alert's incidents, which its rule excludes from the baseline."""

    intervals: list[tuple[int, int | None]] = field(default_factory=list)  # [start, end); no end while it fires

    def open_interval(self, hour: int) -> None:
        self.intervals = [*self.intervals[-_MAX_INTERVAL_COUNT:], (hour, None)]

    def close_interval(self, hour: int) -> None:
        self.intervals = [(start, hour if end is None else end) for start, end in self.intervals]

    def is_outside(self, hours: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Return, for each of `hours`, whether it is in no interval."""
        is_outside = np.ones(len(hours), bool)
        for start, end in self.intervals:
            is_outside &= (hours < start) | (hours >= (np.inf if end is None else end))
        return is_outside


@dataclass(kw_only=True)
class ScoresBrokenState(FiringIntervals):
    next_hour: int | None = None  # follows the last evaluated hour that had rows


@dataclass(kw_only=True)
class FlagRateState(FiringIntervals):
    fired_hour: int = 0
    is_sudden: bool = False  # whether a one-day test opened the alert


@dataclass(kw_only=True)
class PredictionsStalledState:
    load_delay: LoadDelay = field(default_factory=LoadDelay)
    stalled_hour: int | None = None  # the last hour of the window that opened the alert
    weekly_profile: list[float] = field(default_factory=list)  # mean rows by hour of the week, before that window


@dataclass(kw_only=True)
class LabelsStalledState:
    """Each dictionary is keyed by the name of a label series."""

    load_delays: dict[str, LoadDelay] = field(default_factory=dict)
    stalled_hours: dict[str, int] = field(default_factory=dict)  # only the series that are stalled now
    resumed_hours: dict[str, int] = field(default_factory=dict)


@dataclass(kw_only=True)
class DailyState:
    settings: str | None = None  # a description of those that the checks last ran with


@dataclass(kw_only=True)
class RuleStates:
    """The state of each rule that has one, under its `RuleDefinition.name`. A rule updates its own in place."""

    collapse: DetectorState = field(default_factory=DetectorState)
    floor: DetectorState = field(default_factory=DetectorState)
    labels_stalled: LabelsStalledState = field(default_factory=LabelsStalledState)
    scores_broken: ScoresBrokenState = field(default_factory=ScoresBrokenState)
    flag_rate: FlagRateState = field(default_factory=FlagRateState)
    predictions_stalled: PredictionsStalledState = field(default_factory=PredictionsStalledState)
    daily: DailyState = field(default_factory=DailyState)


@dataclass(frozen=True)
class AlertState:
    """The lifecycle never modifies an instance: it copies `rule_states` and `hold_states` before a rule runs."""

    evaluated_until_hour: int | None = None  # the first hour that has not been evaluated
    reference: Period | None = None  # None while the model is learning
    is_reference_final: bool = False
    episodes: tuple[Alert, ...] = ()  # oldest first
    rule_states: RuleStates = field(default_factory=RuleStates)
    hold_states: dict[str, dict[str, HoldState]] = field(default_factory=dict)  # by alert name, then class or ""
    config_hash: str | None = None  # of the settings that the firing alerts were evaluated under
    configured_reference: Period | None = None  # the config's `reference` at the last evaluation
    explicit_reference: Period | None = None  # set by the config or by a rebaseline, whichever was later
    # By rule name: the reference before its extension, for the rules that had a firing alert at that time.
    pinned_references: dict[str, Period] = field(default_factory=dict)
    rebaselined_at: datetime | None = None  # set until the hours after the new reference have been replayed
    rebaseline_request_id: str | None = None  # the last request that was applied, so that none is applied twice

    @property
    def firing_alerts(self) -> dict[AlertKey, Alert]:
        return {alert.key: alert for alert in self.episodes if alert.until is None}
