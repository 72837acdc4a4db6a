"""Stored counts: one blob per day, and a journal of the changes since the blobs were written.

The late labels of one tick affect dozens of days. Appending them writes kilobytes; rewriting those days, megabytes.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from sqlalchemy import Connection, delete, insert, select

from monitor.counts import Counts, CountsChange, CountTables, Table
from monitor.counts.tables import concatenate_tables, filter_table
from monitor.state.schema import days_table, journal_table
from monitor.state.serialization import dump_count_tables, load_count_tables
from monitor.time_utils import Period

# Policy: a journal is compacted when it exceeds either limit, which bounds the time to replay it at a restart.
MAX_JOURNAL_ENTRIES = 200
MAX_JOURNAL_BYTES = 4_000_000
# Policy: the page size for reading blobs, because a driver buffers a whole result set in memory.
_DAYS_PER_READ = 5


@dataclass(frozen=True, eq=False, kw_only=True)
class StoredCounts:
    """One model's counts in the store. `CountTables` are immutable, so a changed day is detected by identity."""

    days: Mapping[int, CountTables] = field(default_factory=dict)  # with the journal applied
    stale_days: frozenset[int] = frozenset()  # the days whose blobs do not include all journal entries
    entry_count: int = 0
    journal_bytes: int = 0


def read_counts(connection: Connection, model: str, counts: Counts) -> tuple[Counts, StoredCounts]:
    """Return `counts` with the stored days of `model`, after replaying its journal."""
    blob_days: dict[int, CountTables] = {}
    first_page = query = select(days_table).filter_by(model=model).order_by("day").limit(_DAYS_PER_READ)
    while rows := connection.execute(query).all():
        blob_days |= {row.day: load_count_tables(row.cells) for row in rows}
        query = first_page.where(days_table.c.day > rows[-1].day)
    entries = connection.execute(select(journal_table).filter_by(model=model).order_by("position")).all()
    changes = [
        CountsChange(
            load_count_tables(entry.cells),
            None if entry.cleared_start is None else Period(entry.cleared_start, entry.cleared_end),
        )
        for entry in entries
    ]
    counts = replace(counts, days=blob_days)
    for change in _coalesce_changes(changes):
        counts = counts.apply_change(change)
    return counts, StoredCounts(
        days=counts.days,
        stale_days=_find_changed_days(blob_days, counts.days),
        entry_count=len(entries),
        journal_bytes=sum(len(entry.cells) for entry in entries),
    )


def write_counts(
    connection: Connection,
    model: str,
    stored: StoredCounts | None,
    counts: Counts,
    changes: Sequence[CountsChange] | None,
) -> StoredCounts:
    """Append `changes`, which transform `stored` into `counts`, or compact the journal. None means unknown."""
    if stored is None:
        connection.execute(delete(days_table).filter_by(model=model))
        return _compact_journal(connection, model, counts, frozenset(counts.days))
    changed_days = _find_changed_days(stored.days, counts.days)
    if not changed_days:
        return stored
    stale_days = stored.stale_days | changed_days
    if changes is None or not changed_days <= {day for change in changes for day in change.affected_days}:
        return _compact_journal(connection, model, counts, stale_days)
    blobs = [dump_count_tables(change.delta) for change in changes]
    appended = StoredCounts(
        days=counts.days,
        stale_days=stale_days,
        entry_count=stored.entry_count + len(blobs),
        journal_bytes=stored.journal_bytes + sum(map(len, blobs)),
    )
    if appended.entry_count > MAX_JOURNAL_ENTRIES or appended.journal_bytes > MAX_JOURNAL_BYTES:
        return _compact_journal(connection, model, counts, stale_days)
    rows = [
        {
            "model": model,
            "position": position,
            "cleared_start": change.cleared_period and int(change.cleared_period.start),
            "cleared_end": change.cleared_period and int(change.cleared_period.end),
            "cells": blob,
        }
        for position, (change, blob) in enumerate(zip(changes, blobs, strict=True), stored.entry_count)
    ]
    connection.execute(insert(journal_table), rows)
    return appended


def merge_ranges(ranges: Iterable[range]) -> list[range]:
    """Return the union of `ranges` as sorted ranges that neither overlap nor touch."""
    merged: list[range] = []
    for current in sorted(ranges, key=lambda item: item.start):
        if merged and current.start <= merged[-1].stop:
            merged[-1] = range(merged[-1].start, max(merged[-1].stop, current.stop))
        else:
            merged.append(current)
    return merged


def _compact_journal(connection: Connection, model: str, counts: Counts, stale_days: frozenset[int]) -> StoredCounts:
    """Rewrite the blobs of `stale_days` from `counts`, and delete the journal."""
    connection.execute(delete(journal_table).filter_by(model=model))
    connection.execute(delete(days_table).filter_by(model=model).where(days_table.c.day.in_(map(int, stale_days))))
    for day in sorted(stale_days & counts.days.keys()):
        connection.execute(
            insert(days_table), {"model": model, "day": int(day), "cells": dump_count_tables(counts.days[day])}
        )
    return StoredCounts(days=counts.days)


def _find_changed_days(old: Mapping[int, CountTables], new: Mapping[int, CountTables]) -> frozenset[int]:
    return frozenset(day for day in {*old, *new} if old.get(day) is not new.get(day))


def _coalesce_changes(changes: Sequence[CountsChange]) -> list[CountsChange]:
    """Return equivalent changes that add to each day only once: first all deletions, then one delta."""
    if not changes:
        return []
    cleared_ranges: list[range] = []
    deltas: list[tuple[CountTables, list[range]]] = []  # each with the hours that later changes clear
    for change in reversed(changes):
        deltas.insert(0, (change.delta, cleared_ranges))
        if period := change.cleared_period:
            cleared_ranges = merge_ranges([*cleared_ranges, range(period.start, period.end)])

    def concatenate_deltas(name: str) -> Table:
        # Not aggregated: that would remove a cell whose `row_count` sums to 0 although its other sums do not.
        table = concatenate_tables([_exclude_hours(getattr(delta, name), hours) for delta, hours in deltas])
        return table.take(np.argsort(table["hour"], kind="stable"))

    deletions = [CountsChange(cleared_period=Period(hours.start, hours.stop)) for hours in cleared_ranges]
    return [*deletions, CountsChange(CountTables.from_function(concatenate_deltas))]


def _exclude_hours(table: Table, hour_ranges: Sequence[range]) -> Table:
    """`hour_ranges` must be sorted and disjoint."""
    boundaries = [hour for hours in hour_ranges for hour in (hours.start, hours.stop)]
    return filter_table(table, np.searchsorted(boundaries, table["hour"], side="right") % 2 == 0)
