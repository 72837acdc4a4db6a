"""Classifies the rows and labels that a recount no longer finds. No function here reads the source.

    purge           a loss that starts at the oldest stored hour and excludes the newest: its hours keep their counts
    mass loss       any other large loss in the last 28 days, such as a reload in progress: retained, and reported
    small deletion  the counts follow the source

Losses are measured by stratum, because a reload that lacks only the true positives loses 3% of the labels and all
of the recall. `Retention.peak_counts` records a day's counts before its small deletions, so that a loss in many small
batches is classified by its total.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from monitor.config import Model
from monitor.counts import UNLABELLED, Counts, Layout
from monitor.counts.tables import FAULT_REASONS, LABEL_FAULTS, SCORE_FAULTS, get_arrival_hours
from monitor.detection.parameters import REFERENCE_DAYS
from monitor.formatting import format_datetime, format_name, format_number
from monitor.stats.intervals import Floats
from monitor.time_utils import (
    HOURS_PER_DAY,
    HOURS_PER_WEEK,
    SECONDS_PER_DAY,
    SECONDS_PER_HOUR,
    Period,
    hour_to_datetime,
)

# Policy: the strata are all rows, flagged rows, then for each class its labels with a correct and with an incorrect
# decision. Cursors store these indexes.
ALL_ROWS, _FLAGGED_ROWS, _FIRST_LABEL_STRATUM = range(3)

# Policy: the hours after `Retention.until_hour`, which a rolling purge deletes next, also keep their counts.
PURGE_MARGIN_HOURS = HOURS_PER_DAY
# Policy: a mass loss pauses the alerts for at least the first duration, and becomes a purge after the second.
_MIN_PAUSE_SECONDS, _MAX_MASS_LOSS_SECONDS = SECONDS_PER_DAY, 7 * SECONDS_PER_DAY
# Policy: a purge leaves the newest hours intact, and its loss rate is this many times the rate after it.
_MIN_INTACT_HOURS, _PURGE_RATE_RATIO = 12, 4
# Policy: a partial purge must exceed a uniform loss by this many rows plus this many standard errors.
_MIN_PURGE_ROWS, _PURGE_Z = 3, 4.0
# Policy: a day is inflated if it exceeds this multiple of the median by this many Poisson standard errors.
_INFLATED_DAY_RATIO, _INFLATED_DAY_Z = 1.5, 3


@dataclass(frozen=True, kw_only=True)
class _LossLimit:
    """A loss is large if, in some interval of hours, it exceeds `fraction` of the stored count by a minimum count."""

    fraction: float
    min_count: int
    min_days: float  # the minimum count is also at least this many days of the stratum's median volume


# Policy: the limits before and within the last REFERENCE_DAYS. An old loss is more probably a purge.
_OLD_LIMIT = _LossLimit(fraction=0.02, min_count=5, min_days=0.25)
_RECENT_LIMIT = _LossLimit(fraction=0.2, min_count=10, min_days=0.75)


@dataclass(frozen=True, kw_only=True)
class MassLoss:
    period: Period  # the recent hours that keep their counts
    detected_at: float
    stratum: int  # the first stratum with a large loss
    description: str
    # Every tick recounts `probe_period`, and all of `period` once half of `probe_lost_count` is restored.
    probe_period: Period
    probe_lost_count: float
    is_paused: bool  # new rows may be incomplete too, so no alert is evaluated


@dataclass(frozen=True, kw_only=True)
class Retention:
    """The hours that keep their stored counts when the source has fewer rows."""

    until_hour: int | None = None  # every hour before this one; None until a purge has been detected
    mass_loss: MassLoss | None = None
    peak_counts: dict[int, list[float]] = field(default_factory=dict)  # by day, then stratum

    def get_end_hour(self) -> int:
        """Return the hour after the last retained one; 0 if none is retained."""
        return max(self.until_hour or 0, self.mass_loss.period.end if self.mass_loss else 0)

    def get_retained_mask(self, period: Period) -> NDArray[np.bool_]:
        hours = np.arange(period.start, period.end)
        mask = hours < (period.start if self.until_hour is None else self.until_hour)
        if self.mass_loss:
            mask |= (self.mass_loss.period.start <= hours) & (hours < self.mass_loss.period.end)
        return mask


@dataclass(frozen=True, kw_only=True)
class CountComparison:
    """Stored and fresh row counts. The arrays have shape (n_strata, period.hour_count)."""

    period: Period
    stored: Floats
    fresh: Floats
    lost: Floats  # excludes rows that only moved to another stratum, as after a corrected label

    @classmethod
    def from_counts(
        cls, stored: Counts, fresh: Counts, model: Model, period: Period, verified_at: float
    ) -> "CountComparison":
        """Labels that arrived after `verified_at` are never reported as lost.

        A tick counts an outcome twice if its time was updated in place, and only a recount corrects that.
        """
        before, after = (count_by_stratum(counts, model, period) for counts in (stored, fresh))
        verified_hour = verified_at // SECONDS_PER_HOUR
        verified = count_by_stratum(stored, model, period, verified_hour) if model.outcomes.time else before
        included_before, included_after = (counts.count_rows_by_hour(period) for counts in (stored, fresh))
        newly_excluded = np.maximum(0, (after[ALL_ROWS] - included_after) - (before[ALL_ROWS] - included_before))
        verified[:_FIRST_LABEL_STRATUM] = before[:_FIRST_LABEL_STRATUM]
        lost = _compute_net_loss(verified - after, before - after, newly_excluded)
        # A row whose time was corrected is lost in one hour and gained in another of the same day.
        day_indexes = np.arange(period.start, period.end) // HOURS_PER_DAY - period.day_range.start
        day_starts = np.flatnonzero(np.diff(day_indexes, prepend=-1))
        daily_lost, daily_gained = (
            np.add.reduceat(counts, day_starts, axis=1) for counts in (lost, np.maximum(0, after - before))
        )
        lost *= np.maximum(0, 1 - daily_gained / np.maximum(1, daily_lost))[:, day_indexes]
        return cls(period=period, stored=before, fresh=after, lost=lost)

    def get_lost_hours(self) -> NDArray[np.int64]:
        return self.period.start + np.flatnonzero(self.lost.any(axis=0))

    def add_purged_days(self, retained_hours: NDArray[np.int64], until_hour: int | None) -> NDArray[np.int64]:
        """Return `retained_hours`, with the other hours of their days that precede `until_hour`.

        A row that a purge has left would otherwise be counted twice if its time moved to an hour without a loss.
        """
        hours = np.arange(self.period.start, min(self.period.end, until_hour or self.period.start))
        return np.union1d(retained_hours, hours[np.isin(hours // HOURS_PER_DAY, retained_hours // HOURS_PER_DAY)])

    def has_unexplained_loss(self, retention: Retention) -> bool:
        """Return whether the loss outside the retained hours is large enough to need the adjacent hours' counts."""
        excess = self.lost * ~retention.get_retained_mask(self.period) - _OLD_LIMIT.fraction * self.stored
        return _find_first_interval(excess, _OLD_LIMIT.min_count, self.period.start) is not None


def count_by_stratum(counts: Counts, model: Model, period: Period, known_before: float = np.inf) -> Floats:
    """Return the row counts with shape (n_strata, period.hour_count). Rows excluded by a fault are only in ALL_ROWS.

    Predictions made, and labels that arrived, in or after the hour `known_before` are omitted.
    """
    stratum_count, days = _get_label_stratum(len(counts.layout.classes)), period.day_range
    result = np.zeros((stratum_count, len(days), HOURS_PER_DAY))
    included_faults = [*LABEL_FAULTS, *(SCORE_FAULTS if model.predictions.decision else ())]  # also in `labels`
    for day in counts.days.keys() & days:
        labels, faults, hourly = counts.days[day].labels, counts.days[day].faults, result[:, day - days.start]
        hours, row_counts = labels["hour"] % HOURS_PER_DAY, labels["row_count"] * (labels["hour"] < known_before)
        is_excluded = ~np.isin(faults["reason"], [FAULT_REASONS.index(reason) for reason in included_faults])
        is_flagged = labels["decision"] != counts.layout.background
        hourly[ALL_ROWS] = np.bincount(hours, row_counts, HOURS_PER_DAY)
        hourly[ALL_ROWS] += np.bincount(
            faults["hour"] % HOURS_PER_DAY, faults["row_count"] * is_excluded, HOURS_PER_DAY
        )
        hourly[_FLAGGED_ROWS] = np.bincount(hours, row_counts * is_flagged, HOURS_PER_DAY)
        is_known = (labels["label"] != UNLABELLED) & (get_arrival_hours(labels) < known_before)
        label_strata = 2 * labels["label"].astype(np.intp) + (labels["decision"] != labels["label"])
        flat_indexes = (HOURS_PER_DAY * label_strata + hours)[is_known]
        label_counts = np.bincount(flat_indexes, labels["row_count"][is_known], hourly[_FIRST_LABEL_STRATUM:].size)
        hourly[_FIRST_LABEL_STRATUM:] = label_counts.reshape(-1, HOURS_PER_DAY)
    return result.reshape(stratum_count, -1)[:, period.start % HOURS_PER_DAY :][:, : period.hour_count]


def classify_losses(
    retention: Retention, comparison: CountComparison, stored: Counts, model: Model, now: float
) -> tuple[Retention, NDArray[np.int64]]:
    """Return the updated retention and the hours that keep their stored counts.

    Hours outside `comparison.period` are assumed to have no loss.
    """
    period, lost_hours, previous = comparison.period, comparison.get_lost_hours(), retention.mass_loss
    if previous and period.start <= previous.period.start and previous.period.end <= period.end:
        retention = replace(retention, mass_loss=None)
    is_new_loss = comparison.lost.any(axis=0) & ~retention.get_retained_mask(period)
    if not is_new_loss.any() or stored.span is None:
        return retention, comparison.add_purged_days(lost_hours, retention.until_hour)

    history = _LossHistory.from_comparison(retention, comparison, stored, model)
    recent_start = int(now // SECONDS_PER_HOUR) - REFERENCE_DAYS * HOURS_PER_DAY
    until_hour = history.find_purge_end(retention.until_hour)
    old_lost_hours = lost_hours[lost_hours < recent_start]
    if len(old_lost_hours) and history.find_large_loss(Period(until_hour or 0, recent_start), _OLD_LIMIT):
        until_hour = int(old_lost_hours[-1]) + 1
    retention = replace(retention, until_hour=until_hour)

    recent = Period(max(until_hour or 0, recent_start), history.period.end)
    recent_lost_hours = lost_hours[lost_hours >= recent.start]
    if not retention.mass_loss and len(recent_lost_hours) and (loss := history.find_mass_loss(recent, stored.layout)):
        stratum, interval = loss
        probe = Period(max(interval.start, interval.end - HOURS_PER_DAY), interval.end)
        newest_hour = history.period.start + int(np.flatnonzero(history.stored[stratum])[-1])
        mass_loss = MassLoss(
            period=Period(int(recent_lost_hours[0]), int(recent_lost_hours[-1]) + 1),
            detected_at=previous.detected_at if previous else now,
            stratum=stratum,
            description=history.describe_loss(stratum, interval, stored.layout, model),
            probe_period=probe,
            probe_lost_count=float(comparison.lost[stratum, _get_slice(period, probe)].sum()),
            is_paused=previous.is_paused if previous else interval.end > newest_hour - HOURS_PER_DAY,
        )
        retention = replace(retention, mass_loss=mass_loss)

    # Where old rows are being purged, the purge's next batch is indistinguishable from a small deletion.
    if until_hour is None:
        margin_end = min(stored.span.start + 1, recent_start)
    else:
        margin_end = max(until_hour + PURGE_MARGIN_HOURS, recent_start)
    is_retained = retention.get_retained_mask(period) | (np.arange(period.start, period.end) < margin_end)
    retention = replace(retention, peak_counts=history.compute_peak_counts(comparison, is_retained))
    return retention, comparison.add_purged_days(lost_hours[is_retained[lost_hours - period.start]], until_hour)


def find_unreadable_hours(
    retention: Retention, comparison: CountComparison, stored: Counts, model: Model
) -> NDArray[np.int64]:
    """Return the hours that keep their stored counts after the config has changed which rows are read.

    A narrower `query` loses rows intentionally. So the only hours retained are the purged ones, those before the
    first fresh row, and the days that no longer have any rows or any labels.
    """
    hours = np.arange(comparison.period.start, comparison.period.end)
    until_hour = _LossHistory.from_comparison(retention, comparison, stored, model).find_purge_end(retention.until_hour)
    is_retained = hours < (until_hour or 0)
    for fresh in (comparison.fresh[ALL_ROWS], comparison.fresh[_FIRST_LABEL_STRATUM:].sum(axis=0)):
        is_retained |= (fresh.cumsum() == 0) | ~np.isin(hours // HOURS_PER_DAY, hours[fresh > 0] // HOURS_PER_DAY)
    return comparison.add_purged_days(hours[is_retained & comparison.lost.any(axis=0)], until_hour)


def advance_mass_loss_state(retention: Retention, counts: Counts, model: Model, now: float) -> Retention:
    """Convert an expired mass loss to a purge, or end its pause.

    The pause ends once the last day's arrivals reach half the daily mean of the week before the loss.
    """
    if (loss := retention.mass_loss) is None:
        return retention
    if now - loss.detected_at >= _MAX_MASS_LOSS_SECONDS:
        return replace(retention, until_hour=retention.get_end_hour(), mass_loss=None)
    if not loss.is_paused or now - loss.detected_at < _MIN_PAUSE_SECONDS or counts.span is None:
        return retention
    current_hour, detected_hour = now // SECONDS_PER_HOUR, loss.detected_at // SECONDS_PER_HOUR
    week_before_loss, at_loss, day_ago, current = (
        count_by_stratum(counts, model, counts.span, known_before)[loss.stratum].sum()
        for known_before in (detected_hour - HOURS_PER_WEEK, detected_hour, current_hour - HOURS_PER_DAY, current_hour)
    )
    baseline_daily_count = (at_loss - week_before_loss) / (HOURS_PER_WEEK / HOURS_PER_DAY)
    return replace(retention, mass_loss=replace(loss, is_paused=bool(current - day_ago < baseline_daily_count / 2)))


@dataclass(frozen=True, kw_only=True)
class _LossHistory:
    """A comparison extended to every stored day. The arrays have shape (n_strata, period.hour_count)."""

    period: Period
    stored: Floats
    lost: Floats  # in this recount, excluding the correction of an inflated day
    deleted: Floats  # in earlier small deletions
    median_daily_counts: Floats  # shape (n_strata,), over the last REFERENCE_DAYS days that have rows

    @classmethod
    def from_comparison(
        cls, retention: Retention, comparison: CountComparison, stored: Counts, model: Model
    ) -> "_LossHistory":
        days = [*stored.days, comparison.period.day_range[0], comparison.period.day_range[-1]]
        period = Period(HOURS_PER_DAY * min(days), HOURS_PER_DAY * (max(days) + 1))
        hourly = count_by_stratum(stored, model, period)
        lost = np.zeros(hourly.shape)
        lost[:, _get_slice(period, comparison.period)] = comparison.lost
        daily, daily_lost = _sum_by_day(hourly), _sum_by_day(lost)
        peaks = daily.copy()
        for day in retention.peak_counts.keys() & stored.days.keys():
            peaks[:, day - period.day_range.start] = retention.peak_counts[day]
        deleted = _compute_net_loss(peaks - daily, peaks - daily).repeat(HOURS_PER_DAY, axis=1) / HOURS_PER_DAY

        median = np.median(daily[:, daily[ALL_ROWS] > 0][:, -REFERENCE_DAYS:], axis=1, keepdims=True)
        # Deleting duplicates or wrong labels only returns an inflated day to the median, so only the shortfall below
        # the median is lost. False negatives have no baseline while they are still arriving, so none of them is lost.
        shortfall = np.clip(median - (daily - daily_lost), 0, daily_lost)
        shortfall[[_get_label_stratum(index) + 1 for index in stored.layout.minority_indexes]] = 0
        is_inflated = daily > _INFLATED_DAY_RATIO * median + _INFLATED_DAY_Z * np.sqrt(median)
        lost *= np.where(is_inflated, shortfall / np.maximum(1, daily_lost), 1).repeat(HOURS_PER_DAY, axis=1)
        return cls(period=period, stored=hourly, lost=lost, deleted=deleted, median_daily_counts=median[:, 0])

    def compute_peak_counts(
        self, comparison: CountComparison, is_retained: NDArray[np.bool_]
    ) -> dict[int, list[float]]:
        """Return `Retention.peak_counts` once the hours not in `is_retained` have the fresh counts."""
        current, deleted = self.stored.copy(), self.deleted.copy()
        hours = _get_slice(self.period, comparison.period)
        current[:, hours] = np.where(is_retained, comparison.stored, comparison.fresh)
        deleted[:, hours] += self.lost[:, hours] * ~is_retained
        current, deleted = _sum_by_day(current), _sum_by_day(deleted)
        indexes = np.flatnonzero(deleted.any(axis=0)).tolist()
        return {self.period.day_range[index]: (current + deleted)[:, index].round(2).tolist() for index in indexes}

    def find_purge_end(self, until_hour: int | None) -> int | None:
        """Advance `until_hour` while some stratum shows a purge of the hours that follow it."""
        while True:
            original, lost, start_hour = self._select_hours(Period(until_hour or 0, self.period.end))
            hour_count = max(map(_find_purged_prefix, original, lost))
            lost_indexes = np.flatnonzero(self.lost[:, start_hour - self.period.start :][:, :hour_count].any(axis=0))
            if not len(lost_indexes):
                return until_hour
            until_hour = start_hour + int(lost_indexes[-1]) + 1

    def find_large_loss(self, period: Period, limit: _LossLimit) -> tuple[int, Period] | None:
        """Return the first stratum whose loss in `period` exceeds `limit`, and the interval of that loss."""
        original, lost, start_hour = self._select_hours(period)
        min_counts = np.maximum(limit.min_count, limit.min_days * self.median_daily_counts)
        return _find_first_interval(lost - limit.fraction * original, min_counts, start_hour)

    def find_mass_loss(self, period: Period, layout: Layout) -> tuple[int, Period] | None:
        """Find a large loss, or else a disproportionate loss of true positives, which soon fires an alert."""
        original, lost, start_hour = self._select_hours(period)
        labels, lost_labels = original[_FIRST_LABEL_STRATUM:], lost[_FIRST_LABEL_STRATUM:]
        min_loss_rates = np.divide(lost_labels, labels, out=np.ones_like(labels), where=labels > 0).min(axis=0)
        min_counts = np.full(len(lost), np.inf)
        min_counts[[_get_label_stratum(index) for index in layout.minority_indexes]] = _RECENT_LIMIT.min_count
        excess = lost - (min_loss_rates + _RECENT_LIMIT.fraction) * original
        return self.find_large_loss(period, _RECENT_LIMIT) or _find_first_interval(excess, min_counts, start_hour)

    def describe_loss(self, stratum: int, interval: Period, layout: Layout, model: Model) -> str:
        original, lost, _ = self._select_hours(interval)
        class_index, is_incorrect = divmod(stratum - _FIRST_LABEL_STRATUM, 2)
        if stratum < _FIRST_LABEL_STRATUM:
            items = "predictions" if stratum == ALL_ROWS else "flagged predictions"
        elif model.is_binary:
            is_flagged = (class_index != layout.background) != bool(is_incorrect)
            items = f"{layout.classes[class_index]} labels of {'flagged' if is_flagged else 'unflagged'} rows"
        else:
            decision = "incorrect" if is_incorrect else "correct"
            items = f"labels {format_name(layout.classes[class_index])} with {decision} decisions"
        return (
            f"{format_number(lost[stratum].sum())} of the {format_number(original[stratum].sum())} {items} "
            f"from {format_datetime(hour_to_datetime(interval.start))} "
            f"to {format_datetime(hour_to_datetime(interval.end))} are no longer in the "
            "source, as happens during a reload. The last good counts are kept."
        )

    def _select_hours(self, period: Period) -> tuple[Floats, Floats, int]:
        """Return the counts before any deletion and the total loss within `period`, and their first hour."""
        hours = _get_slice(self.period, period)
        original, lost = self.stored + self.deleted, self.lost + self.deleted
        return original[:, hours], lost[:, hours], self.period.start + hours.start


def _compute_net_loss(candidates: Floats, decreases: Floats, newly_excluded: Floats | float = 0) -> Floats:
    """Clip `candidates` to the decrease in all rows, or for a label stratum to the decrease in all labels."""
    limits = np.empty_like(decreases)
    limits[:_FIRST_LABEL_STRATUM] = decreases[ALL_ROWS]
    limits[_FIRST_LABEL_STRATUM:] = decreases[_FIRST_LABEL_STRATUM:].sum(axis=0) - newly_excluded
    return np.asarray(np.maximum(0, np.minimum(candidates, limits)))


def _get_label_stratum(class_index: int) -> int:
    """Return the stratum of the class's correct decisions. The next stratum has its incorrect decisions."""
    return _FIRST_LABEL_STRATUM + 2 * class_index


def _get_slice(outer: Period, inner: Period) -> slice:
    """Return the indexes of the hours of `inner` in an array that covers `outer`."""
    start = min(max(0, inner.start - outer.start), outer.hour_count)
    return slice(start, max(start, inner.end - outer.start))


def _sum_by_day(hourly: Floats) -> Floats:
    return np.asarray(hourly.reshape(len(hourly), -1, HOURS_PER_DAY).sum(axis=2))


def _find_first_interval(excess: Floats, min_sums: Floats | int, start_hour: int) -> tuple[int, Period] | None:
    """Return the first stratum whose maximum-sum subarray of `excess` reaches `min_sums`, and that subarray's hours."""
    prefix_sums = np.hstack([np.zeros((len(excess), 1)), excess.cumsum(axis=1)])
    max_sums_by_end = prefix_sums - np.minimum.accumulate(prefix_sums, axis=1)
    for stratum in np.flatnonzero(max_sums_by_end.max(axis=1) >= min_sums).tolist():
        end = int(max_sums_by_end[stratum].argmax())
        return stratum, Period(start_hour + end - int(prefix_sums[stratum, end::-1].argmin()), start_hour + end)
    return None


def _find_purged_prefix(stored: Floats, lost: Floats) -> int:
    """Return the number of leading hours that were purged, or 0. Both arguments have shape (n_hours,).

    The prefix ends at the CUSUM change point of the loss rate.
    """
    if not lost.any():
        return 0
    stored_sums, lost_sums = stored.cumsum(), lost.cumsum()
    cusum = lost_sums - lost_sums[-1] * stored_sums / stored_sums[-1]
    last = int(cusum.argmax())
    if cusum[last] <= 0 or np.flatnonzero(stored)[-1] - last < _MIN_INTACT_HOURS:
        return 0
    later_count, prefix_fraction = stored_sums[-1] - stored_sums[last], stored_sums[last] / stored_sums[-1]
    rate, later_rate = lost_sums[last] / stored_sums[last], (lost_sums[-1] - lost_sums[last]) / later_count
    first_decile_end = min(last, int(stored_sums.searchsorted(max(10, stored_sums[last] / 10))))  # at least 10 rows
    starts_at_oldest = lost_sums[first_decile_end] / stored_sums[first_decile_end] >= rate / _PURGE_RATE_RATIO
    has_rate_drop = later_rate <= rate / _PURGE_RATE_RATIO
    has_survival_rise = 1 - rate <= (1 - later_rate) / _PURGE_RATE_RATIO
    excludes_newest = (has_rate_drop or has_survival_rise) and rate * later_count >= _MIN_PURGE_ROWS
    standard_error = np.sqrt(lost_sums[-1] * prefix_fraction * (1 - prefix_fraction))
    is_significant = cusum[last] >= _MIN_PURGE_ROWS + _PURGE_Z * standard_error
    is_large = (rate >= 0.5 and has_rate_drop) or (rate >= _OLD_LIMIT.fraction and is_significant)
    return last + 1 if starts_at_oldest and excludes_newest and is_large else 0
