"""Reads the count tables as events by series, and sums those over blocks as they were known at each evaluated hour.

A series is one minority class in one population, which is either all rows or a slice. Its index is
`population * n_minority_classes + class`.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from monitor.counts import NO_BIN, UNLABELLED, Counts, Layout, Table
from monitor.counts.history import split_period
from monitor.counts.tables import group_by
from monitor.detection.parameters import SLICE_INTERVAL_HOURS
from monitor.labels.events import FALSE_NEGATIVE, WINDOW_HOURS, Blocks, BoolArray, Events, IntArray, sum_by_index
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period


class SeriesEvents(NamedTuple):
    positives: Events  # kind: 2 * series + outcome
    flagged: Events  # kind: the series whose class was predicted
    rows: Events  # kind: the population

    def get_false_negative_arrivals(self) -> tuple[IntArray, IntArray]:
        """Return the series and the arrival hour of each false-negative event."""
        false_negatives = self.positives.select_outcome(FALSE_NEGATIVE)
        return false_negatives.kind // 2, false_negatives.arrival_hour


def read_overall_events(counts: Counts, period: Period) -> tuple[SeriesEvents, Events]:
    """Return the events of all rows as one population, and their labels by `LabelKind`."""
    series_chunks, label_chunks = zip(*iter_overall_events(counts, period), strict=True)
    return SeriesEvents(*map(_concatenate_events, zip(*series_chunks, strict=True))), _concatenate_events(label_chunks)


def iter_overall_events(counts: Counts, period: Period) -> Iterator[tuple[SeriesEvents, Events]]:
    """Yield the result of `read_overall_events` in chunks of a few days."""
    for chunk in split_period(counts, period):
        table, background = counts.get_labels(chunk), counts.layout.background
        label, decision = table["label"].copy(), table["decision"].copy()
        is_flagged = decision != background
        is_negative = np.where(is_flagged, label != decision, label == background)
        labels = _build_label_events(table, 2 * is_flagged + is_negative, label != UNLABELLED)
        if 2 * np.count_nonzero(table["bin"] != NO_BIN) > len(table):  # many cells differ only in their bin or class
            labels = _build_events(**group_by(labels._asdict(), ("hour", "lag", "kind")))
        yield _build_series_events(table, np.zeros(len(table), np.int32), counts.layout, 1), labels


def read_slice_events(counts: Counts, period: Period) -> SeriesEvents:
    """Return the events with one population for each slice, in the order of `Layout.slice_keys`."""
    offsets = np.cumsum([0, *map(len, counts.layout.slices.values())], dtype=np.int32)
    chunks = [
        _build_series_events(table, offsets[table["column"]] + table["value"], counts.layout, SLICE_INTERVAL_HOURS)
        for table in map(counts.get_slices, split_period(counts, period))
    ]
    return SeriesEvents(*map(_concatenate_events, zip(*chunks, strict=True)))


def group_evaluation_hours_by_day(period: Period, interval_hours: int = 1) -> list[IntArray]:
    """Return the hours of `period` that end at a multiple of `interval_hours`, in one array for each UTC day."""
    hours = np.arange(period.start + (-1 - period.start) % interval_hours, period.end, interval_hours)
    return np.split(hours, np.flatnonzero(np.diff(hours // HOURS_PER_DAY)) + 1) if len(hours) else []


class EventAccumulator:
    """Point-in-time sums of several sets of events. Successive calls must not go back to an earlier day."""

    def __init__(self, event_sets: Sequence[tuple[Events, int]], scored: Period, evaluated: Period) -> None:
        """`event_sets` pairs events, which were scored within `scored`, with their number of kinds."""
        self._kind_offsets = np.cumsum([0, *(kind_count for _, kind_count in event_sets)]).tolist()
        # The windows of the first evaluated day extend into the preceding day, so its events are kept too.
        self._first_day = self._summed_until_day = evaluated.start // HOURS_PER_DAY - 1
        self._last_day, self._day_count = scored.day_range[-1], len(scored.day_range)
        self._totals = np.zeros(self._kind_offsets[-1] * self._day_count)
        recent_sets = []
        for (events, _), offset in zip(event_sets, self._kind_offsets, strict=False):
            # Only the daily totals of earlier arrivals are needed. In a tick, those are most of the events.
            is_earlier = events.arrival_hour < HOURS_PER_DAY * self._first_day
            self._add_to_totals(events.kind + offset, events.hour, events.weight * is_earlier)
            recent = events.select_where(~is_earlier)
            recent_sets.append(recent._replace(kind=recent.kind + offset, squared_weight=recent.weight))
        recent, day_count = _concatenate_events(recent_sets), self._last_day + 1 - self._first_day
        # Sort by day of arrival. The narrow type makes it a radix sort; events after the last day are dropped.
        days = np.minimum(recent.arrival_hour // HOURS_PER_DAY - self._first_day, day_count)
        self._day_offsets = np.append(0, np.bincount(days, minlength=day_count + 1).cumsum()[:-1])
        order = days.astype(np.min_scalar_type(day_count)).argsort(kind="stable")
        self._events = recent.take_indexes(order[: self._day_offsets[-1]])

    def sum_blocks(self, blocks: Blocks) -> list[Floats]:
        """Return the sums of each set of events, with axes [kind, hour, block]."""
        all_kinds = np.arange(self._kind_offsets[-1])
        sums = self._sum_days(blocks, all_kinds) if blocks.day_count else self._sum_windows(blocks)
        return [sums[start:end] for start, end in pairwise(self._kind_offsets)]

    def sum_selected_kinds(self, blocks: Blocks, kinds_by_set: Sequence[IntArray]) -> list[Floats]:
        """Return the result of `sum_blocks` for some kinds of each set. The blocks must be days."""
        kinds = [kinds + offset for kinds, offset in zip(kinds_by_set, self._kind_offsets, strict=False)]
        return np.split(self._sum_days(blocks, np.concatenate(kinds)), np.cumsum([*map(len, kinds[:-1])]))

    def get_day_start_sums(self, blocks: Blocks) -> list[tuple[Floats, Floats]]:
        """Return each set's sums at the start of the current day, [kind, block], and its arrivals on it, [kind]."""
        earlier = self._sum_before_current_day(blocks)
        arrived = self._select_arrivals(blocks.current_day, blocks.current_day).sum_by_kind(self._kind_offsets[-1])
        return [(earlier[start:end], arrived[start:end]) for start, end in pairwise(self._kind_offsets)]

    def _select_arrivals(self, first_day: int, last_day: int) -> Events:
        start, end = self._day_offsets[first_day - self._first_day], self._day_offsets[last_day + 1 - self._first_day]
        return self._events.take_indexes(slice(start, end))

    def _add_to_totals(self, kind: IntArray, hour: IntArray, weight: Floats) -> None:
        np.add.at(self._totals, kind * self._day_count + self._last_day - hour // HOURS_PER_DAY, weight)

    def _sum_before_current_day(self, blocks: Blocks) -> Floats:
        events = self._select_arrivals(self._summed_until_day, blocks.current_day - 1)
        self._add_to_totals(events.kind, events.hour, events.weight)
        self._summed_until_day, first_block = blocks.current_day, self._last_day - blocks.current_day
        return self._totals.reshape(-1, self._day_count)[:, first_block : first_block + blocks.day_count]

    def _sum_days(self, blocks: Blocks, kinds: IntArray) -> Floats:
        hour_count, events = len(blocks.hours), self._select_arrivals(blocks.current_day, blocks.current_day)
        indexes_by_kind = np.full(self._kind_offsets[-1], -1)
        indexes_by_kind[kinds] = np.arange(len(kinds))
        hour_indexes, kind_indexes = blocks.hours.searchsorted(events.arrival_hour), indexes_by_kind[events.kind]
        block_indexes = blocks.current_day - events.hour // HOURS_PER_DAY
        mask = (hour_indexes < hour_count) & (block_indexes < blocks.day_count) & (kind_indexes >= 0)
        indexes = (hour_indexes * len(kinds) + kind_indexes) * blocks.day_count + block_indexes
        sums = sum_by_index(indexes[mask], events.weight[mask], hour_count * len(kinds) * blocks.day_count)
        sums = sums.reshape(hour_count, len(kinds), blocks.day_count)
        sums[0] += self._sum_before_current_day(blocks)[kinds]
        for earlier, later in pairwise(sums):  # several times faster than cumsum along this axis
            later += earlier
        return np.ascontiguousarray(sums.swapaxes(0, 1))

    def _sum_windows(self, blocks: Blocks) -> Floats:
        max_hours, kind_count = int(WINDOW_HOURS[-1]), self._kind_offsets[-1]
        events = self._select_arrivals(blocks.current_day - 1, blocks.current_day)
        hours, hour_count = events.hour - (HOURS_PER_DAY * blocks.current_day - max_hours), HOURS_PER_DAY + max_hours
        mask = (hours >= 0) & (events.lag < max_hours)
        indexes = (events.kind * hour_count + hours) * max_hours + events.lag
        by_lag = sum_by_index(indexes[mask], events.weight[mask], kind_count * hour_count * max_hours)
        by_age, ages = by_lag.reshape(kind_count, hour_count, max_hours).cumsum(axis=2), np.arange(max_hours)
        arrived = by_age[:, blocks.hours[:, None] % HOURS_PER_DAY + max_hours - ages, ages]
        return np.asarray(arrived.cumsum(axis=2)[:, :, WINDOW_HOURS - 1])


def _build_series_events(table: Table, populations: IntArray, layout: Layout, interval_hours: int) -> SeriesEvents:
    background, first_series = layout.background, populations * len(layout.minority_indexes)
    label, decision = table["label"].astype(np.int32), table["decision"].astype(np.int32)
    intervals, weights = table["hour"] // interval_hours, table["weight"].copy()
    kinds = 2 * (first_series + label - (label > background)) + (label != decision)
    flagged = np.flatnonzero(decision != background)
    predicted_series = (first_series + decision - (decision > background))[flagged]
    return SeriesEvents(
        positives=_build_label_events(table, kinds, (label != background) & (label != UNLABELLED)),
        flagged=_build_volume_events(predicted_series, intervals[flagged], weights[flagged], interval_hours),
        rows=_build_volume_events(populations, intervals, weights, interval_hours),
    )


def _build_label_events(table: Table, kinds: IntArray, mask: BoolArray) -> Events:
    indexes = np.flatnonzero(mask)
    columns = (table[name][indexes] for name in ("hour", "lag", "ipw_sum", "ipw_squared_sum"))
    return _build_events(kinds[indexes], *columns)


def _build_volume_events(kinds: IntArray, intervals: IntArray, weights: Floats, interval_hours: int) -> Events:
    """Sum `weights` by kind and interval, with a lag of 0. `intervals` must be sorted."""
    first, count = (int(intervals[0]), int(intervals[-1] - intervals[0]) + 1) if len(intervals) else (0, 1)
    sums = sum_by_index(kinds.astype(np.int64) * count + (intervals - first), weights, 0)
    indexes = np.flatnonzero(sums)
    hours, lags = (first + indexes % count) * interval_hours, np.zeros(len(indexes), np.int32)
    return _build_events(indexes // count, hours, lags, sums[indexes], sums[indexes])


def _build_events(kind: IntArray, hour: IntArray, lag: IntArray, weight: Floats, squared_weight: Floats) -> Events:
    kind, hour = kind.astype(np.int32, copy=False), hour.astype(np.int32, copy=False)
    return Events(kind, hour, lag, weight, weight if np.array_equal(weight, squared_weight) else squared_weight)


def _concatenate_events(chunks: Sequence[Events]) -> Events:
    kind, hour, lag, weight = map(np.concatenate, zip(*(chunk[:-1] for chunk in chunks), strict=True))
    is_unweighted = all(chunk.squared_weight is chunk.weight for chunk in chunks)
    squared_weight = weight if is_unweighted else np.concatenate([chunk.squared_weight for chunk in chunks])
    return Events(kind, hour, lag, weight, squared_weight)
