"""How late a series of hourly counts reaches the source tables, estimated from back-dated rows.

Each evaluation compares the counts with a snapshot from the previous one. Counts that have appeared in hours that
were already closed are a *load*, and its *wait* is how long its oldest hour was observed to be missing. A stall rule
tests the hours up to the watermark, `current hour - delay`. Final counts contain no load, so a replay has no delay.
"""

from dataclasses import dataclass, field, replace
from statistics import median_low

import numpy as np

from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, HOURS_PER_WEEK

# Policy: the longest wait that can be measured, and how long waits are retained.
SNAPSHOT_HOURS, _RETENTION_HOURS = 16 * HOURS_PER_DAY, 5 * HOURS_PER_WEEK
_MIN_WAIT = 2  # Derived: a shorter wait cannot satisfy a stall test.
_MAX_UNCONFIRMED_WAIT = 48  # Policy: a longer wait is an outage unless it repeats.
# Calibrated: hours of jitter beyond the maximum regular wait; the initial margin applies to the first load days.
_MARGIN, _INITIAL_MARGIN, _INITIAL_LOAD_DAYS = 3, 8, 5
_MAX_WAIT_RATIO, _MAX_WAIT_EXCESS = 1.5, 4  # Calibrated: a wait is regular up to `ratio * typical wait + excess`.
_MIN_BATCH_INTERVAL = 4  # Policy: more frequent loads are continuous replication.
# Calibrated: the window, its expected count and the observed fraction of that count which show a series to be live.
_LIVE_MIN_HOURS, _LIVE_MIN_COUNT, _LIVE_MIN_FRACTION = 12, 10, 0.6
# Derived: hours of the week, which starts on Thursday at 00:00 UTC like the epoch.
FRIDAY_NOON, SATURDAY_MIDNIGHT, _SATURDAY_NOON, _SUNDAY_NOON, WEEKEND_HOURS = 36, 48, 60, 84, 48


@dataclass(kw_only=True)
class LoadDelay:
    """The load history of one series. Waits are in hours."""

    # (hour, wait): the maximum wait of each UTC day, oldest first. It is 0 on a day when the series was live.
    daily_waits: list[tuple[int, int]] = field(default_factory=list)
    latest_wait: int = 0
    snapshot: list[float] = field(default_factory=list)  # the hourly counts at the previous evaluation
    snapshot_end_hour: int = 0
    observed_since_hour: int = 0  # the start of the current sequence of frequent evaluations
    last_load_hour: int = 0  # 0 if there was none
    is_batch: bool = False
    last_weekday_load_offset: int = 0  # hour of the week of the last load before a skipped weekend
    weekend_load_hour: int = 0

    def __deepcopy__(self, memo: object) -> "LoadDelay":
        """Share `snapshot`, which is replaced but never modified. The lifecycle copies the state at every tick."""
        return replace(self, daily_waits=list(self.daily_waits))

    def observe_counts(self, hourly_counts: Floats, end_hour: int) -> float:
        """Record the load since the previous call. Return the first hour that it filled, or infinity if none.

        `hourly_counts` ends just before `end_hour`.
        """
        current = np.concatenate([np.zeros(SNAPSHOT_HOURS), hourly_counts[-SNAPSHOT_HOURS:]])[-SNAPSHOT_HOURS:].round(2)
        self.daily_waits = [entry for entry in self.daily_waits if end_hour - _RETENTION_HOURS < entry[0] <= end_hour]
        elapsed, load_start = end_hour - self.snapshot_end_hour, np.inf
        if not (self.snapshot and 0 <= elapsed <= _LIVE_MIN_HOURS):
            self.observed_since_hour = end_hour  # replayed history does not show when its rows were written
        if self.snapshot and 0 <= elapsed < SNAPSHOT_HOURS:
            wait = _measure_wait(np.array(self.snapshot)[elapsed:], current[: SNAPSHOT_HOURS - elapsed])
            if wait >= _MIN_WAIT:
                load_start = self.snapshot_end_hour - wait
                self.record_load(end_hour, wait)
        if _is_live(current, end_hour - (self.last_load_hour or self.observed_since_hour)):
            self._record_wait(end_hour, 0)
        self.snapshot, self.snapshot_end_hour = current.tolist(), end_hour
        return load_start

    def record_load(self, hour: int, wait: int) -> None:
        """Record a load that was first observed at `hour`. A skipped weekend is not part of its `wait`."""
        interval = hour - self.last_load_hour
        if interval > WEEKEND_HOURS and self._may_skip_weekend(wait - WEEKEND_HOURS):
            self.last_weekday_load_offset = self.last_load_hour % HOURS_PER_WEEK
            wait = max(wait - WEEKEND_HOURS, _MIN_WAIT)
        self.last_load_hour, self.is_batch = hour, interval >= _MIN_BATCH_INTERVAL
        if _SATURDAY_NOON <= hour % HOURS_PER_WEEK < _SUNDAY_NOON:
            self.weekend_load_hour = hour
        self._record_wait(hour, wait)

    def get_delay_hours(self) -> int:
        """Return the number of most recent hours that may be incomplete although no load is overdue."""
        # If the series is live, a long wait was an outage.
        waits = [wait for _, wait in self.daily_waits if self.latest_wait or wait <= _MAX_UNCONFIRMED_WAIT]
        if not any(waits):
            return 0
        # The medians exclude a backfilled outage. That of the last three days follows a change of schedule.
        typical_wait = max(median_low(waits), median_low(waits[-3:]))
        wait = max(wait for wait in waits if wait <= _MAX_WAIT_RATIO * typical_wait + _MAX_WAIT_EXCESS)
        wait = max(wait if typical_wait else 0, self.latest_wait if self.latest_wait <= _MAX_UNCONFIRMED_WAIT else 0)
        margin = _INITIAL_MARGIN if np.count_nonzero(waits) < _INITIAL_LOAD_DAYS else _MARGIN
        return wait + min(wait, margin) + (WEEKEND_HOURS if self.latest_wait and self._may_skip_weekend(wait) else 0)

    def _may_skip_weekend(self, wait: int) -> bool:
        """Return whether the next batch is expected at a weekend, in any time zone, and none was observed at one."""
        interval = min(wait, HOURS_PER_DAY)
        min_offset = max(FRIDAY_NOON - interval, self.last_weekday_load_offset - interval // 2)
        return (
            self.is_batch
            and wait <= _MAX_UNCONFIRMED_WAIT
            and min_offset <= self.last_load_hour % HOURS_PER_WEEK < _SATURDAY_NOON
            and self.last_load_hour - self.weekend_load_hour > 2 * HOURS_PER_WEEK
        )

    def _record_wait(self, hour: int, wait: int) -> None:
        self.latest_wait = wait
        if self.daily_waits and self.daily_waits[-1][0] // HOURS_PER_DAY == hour // HOURS_PER_DAY:
            wait = max(wait, self.daily_waits.pop()[1])
        self.daily_waits.append((hour, wait))


def _measure_wait(previous: Floats, current: Floats) -> int:
    """Return the length of the suffix in which over a third of `current` is new; 0 if there is none.

    The suffix maximizes a cumulative sum, so neither a small live writer nor a few back-dated rows change it.
    """
    return int(np.append(0, (current - 3 / 2 * previous)[::-1].cumsum()).argmax())


def _is_live(hourly_counts: Floats, hours_since_load: int) -> bool:
    """Return whether the latest hours have most of the upper-quartile daily volume, and no load has supplied it."""
    hourly_rate = np.quantile(hourly_counts.reshape(-1, HOURS_PER_DAY).mean(axis=1), 3 / 4)
    if not hourly_rate > 0:
        return False
    length = max(_LIVE_MIN_HOURS, int(_LIVE_MIN_COUNT / hourly_rate))
    return length <= hours_since_load and hourly_counts[-length:].mean() >= _LIVE_MIN_FRACTION * hourly_rate
