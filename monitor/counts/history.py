"""A model's counts over its whole history, partitioned by day so that a change copies only the affected days."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monitor.counts.slice_names import POOLED_SLICE
from monitor.counts.tables import (
    TABLE_DTYPES,
    UNLABELLED,
    CountTables,
    Table,
    aggregate_table,
    cache_aggregate,
    concatenate_tables,
    filter_table,
    select_arrived_before,
    select_hours,
)
from monitor.stats.grid import Grid
from monitor.time_utils import HOURS_PER_DAY, Period

# Policy: `split_period` ends a chunk at either limit, which bounds the size of a copy of the chunk's tables.
_MAX_CHUNK_DAYS = 16
_TARGET_CHUNK_ROWS = 50_000

_EMPTY_TABLES = CountTables()


@dataclass(frozen=True)
class Layout:
    """The meaning of the class, bin and slice indexes in the count tables."""

    classes: tuple[str, ...] = ("negative", "positive")
    background: int = 0  # index into `classes`
    grid: Grid | None = None  # None for a model that logs only decisions
    slices: dict[str, tuple[str, ...]] = field(default_factory=dict)  # encoded slice names by column; append-only

    @property
    def minority_indexes(self) -> list[int]:
        return [index for index in range(len(self.classes)) if index != self.background]

    @property
    def slice_keys(self) -> list[tuple[str, str]]:
        """The (column, value) of each slice."""
        return [(column, value) for column, values in self.slices.items() for value in values]

    @property
    def pooled_columns(self) -> list[str]:
        """The slice columns with more than MAX_SLICE_VALUES values."""
        return [column for column, values in self.slices.items() if POOLED_SLICE in values]


@dataclass(frozen=True)
class CountsChange:
    """Delete the cells of `cleared_period`, then add `delta`, which is sorted by hour and can have negative sums."""

    delta: CountTables = _EMPTY_TABLES
    cleared_period: Period | None = None

    @cached_property
    def affected_days(self) -> list[int]:
        hours = np.concatenate([table["hour"] for table in self.delta.tables])
        cleared_days = self.cleared_period.day_range if self.cleared_period else ()
        return sorted({*np.unique(hours // HOURS_PER_DAY).tolist(), *cleared_days})


@dataclass(frozen=True, eq=False)
class Counts:
    """An immutable history of counts. `get_*` return a period's cells by hour; `sum_*` aggregate over its hours."""

    layout: Layout
    days: Mapping[int, CountTables] = field(default_factory=dict)  # by day since the epoch; no entry is empty
    # Rows that have no valid hour, by reason: future, time_unreadable, repeated_id or orphan_outcome.
    unassigned_row_counts: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def span(self) -> Period | None:
        """The period from the first to the last hour that has a row, or None if there are no rows."""
        if not self.days:
            return None
        end_days = (self.days[min(self.days)], self.days[max(self.days)])
        hours = np.concatenate([table["hour"] for tables in end_days for table in (tables.labels, tables.faults)])
        return Period(int(hours.min()), int(hours.max()) + 1)

    @property
    def row_count(self) -> int:
        return sum(tables.row_count for tables in self.days.values())

    def get_labels(self, period: Period) -> Table:
        return concatenate_tables([*self._select_by_day("labels", period)])

    def get_scores(self, period: Period) -> Table:
        return concatenate_tables([*self._select_by_day("scores", period)])

    def get_slices(self, period: Period) -> Table:
        return concatenate_tables([*self._select_by_day("slices", period)])

    def get_faults(self, period: Period) -> Table:
        return concatenate_tables([*self._select_by_day("faults", period)])

    def sum_scores(self, period: Period) -> Table:
        return self._sum_days("scores", period, ("hour",))

    def sum_slices(self, period: Period) -> Table:
        return self._sum_days("slices", period, ("hour", "lag"))

    def count_rows_by_hour(self, period: Period, *, labelled: bool = False) -> NDArray[np.float64]:
        """Return the number of rows, or of labelled rows, with shape (period.hour_count,)."""
        row_counts = np.zeros(period.hour_count)
        for labels in self._select_by_day("labels", period):
            weights = labels["row_count"] * (labels["label"] != UNLABELLED if labelled else True)
            row_counts += np.bincount(labels["hour"] - period.start, weights, period.hour_count)
        return row_counts

    def count_rows_by_label(self) -> NDArray[np.float64]:
        """Return the row counts of the whole history, indexed by [label, decision]. The last label is UNLABELLED."""
        class_count = len(self.layout.classes)
        row_counts = np.zeros((class_count + 1, class_count))
        for labels in (tables.labels for tables in self.days.values()):
            np.add.at(row_counts, (labels["label"], labels["decision"]), labels["row_count"])
        return row_counts

    def apply_change(self, change: CountsChange) -> "Counts":
        """Return the changed counts, which share the `CountTables` of each unaffected day with these."""
        days, cleared = dict(self.days), change.cleared_period
        deltas = dict(zip(TABLE_DTYPES, change.delta.tables, strict=True))  # loaded once; can exceed the cache
        for day in change.affected_days:
            start, end = day * HOURS_PER_DAY, (day + 1) * HOURS_PER_DAY
            kept_ranges = [(start, cleared.start), (cleared.end, end)] if cleared else [(start, end)]
            new_tables = {}
            for name, old_table in zip(TABLE_DTYPES, days.pop(day, _EMPTY_TABLES).tables, strict=True):
                kept = [select_hours(old_table, *hours) for hours in kept_ranges]
                new_tables[name] = aggregate_table(concatenate_tables([*kept, select_hours(deltas[name], start, end)]))
            if tables := CountTables(**new_tables):
                days[day] = tables
        return replace(self, days=days)

    def update_unassigned_row_counts(self, row_counts: Mapping[str, int]) -> "Counts":
        """Return counts in which `row_counts` replaces the entries for its reasons; `self` if nothing changes."""
        merged = {reason: count for reason, count in {**self.unassigned_row_counts, **row_counts}.items() if count}
        return self if merged == self.unassigned_row_counts else replace(self, unassigned_row_counts=merged)

    def _iterate_days(self, period: Period) -> Iterator[tuple[CountTables, bool]]:
        """Yield empty tables, then each day of `period`, with whether `period` covers all of it."""
        yield _EMPTY_TABLES, True
        day_range = period.day_range
        for day in day_range if len(day_range) < len(self.days) else sorted(self.days):
            if day in self.days and day in day_range:
                yield self.days[day], period.start <= day * HOURS_PER_DAY <= period.end - HOURS_PER_DAY

    def _select_by_day(self, table_name: str, period: Period) -> Iterator[Table]:
        for tables, is_covered in self._iterate_days(period):
            table = getattr(tables, table_name)
            yield table if is_covered else select_hours(table, period.start, period.end)

    def _sum_days(self, table_name: str, period: Period, over: tuple[str, ...]) -> Table:
        daily_sums = [
            cache_aggregate(tables, table_name, over).load_table()
            if is_covered
            else aggregate_table(select_hours(getattr(tables, table_name), period.start, period.end), over)
            for tables, is_covered in self._iterate_days(period)
        ]
        return aggregate_table(concatenate_tables(daily_sums))


def split_period(counts: Counts, period: Period) -> Iterator[Period]:
    """Split `period` at midnights into consecutive chunks of bounded size. An empty period yields itself."""
    start, row_count = period.start, 0
    for day in period.day_range[:-1]:
        row_count += counts.days.get(day, _EMPTY_TABLES).row_count
        if row_count >= _TARGET_CHUNK_ROWS or day + 1 - start // HOURS_PER_DAY == _MAX_CHUNK_DAYS:
            yield Period(start, (day + 1) * HOURS_PER_DAY)
            start, row_count = (day + 1) * HOURS_PER_DAY, 0
    yield Period(start, period.end)


def select_labels_known_before(counts: Counts, period: Period, label: int, before: int) -> Table:
    """Return the `labels` cells of `period` that have the class `label` and arrived before the hour `before`."""
    chunks = (counts.get_labels(chunk) for chunk in split_period(counts, period))
    class_chunks = (filter_table(chunk, chunk["label"] == label) for chunk in chunks)
    return concatenate_tables([select_arrived_before(chunk, before) for chunk in class_chunks])
