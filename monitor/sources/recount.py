"""Compares stored counts with fresh counts from the source, and computes the changes to the stored ones.

`loss` decides which hours keep their stored counts when the source has fewer rows. `now` is in epoch seconds.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from monitor.config import Model
from monitor.counts import Counts, CountsChange, CountTables, Layout, Table
from monitor.counts.tables import (
    UNLABELLED,
    aggregate_table,
    filter_table,
    get_key_columns,
    get_sum_columns,
)
from monitor.errors import SourceError
from monitor.sources.cursor import SyncCursor
from monitor.sources.loss import CountComparison, Retention, classify_losses, find_unreadable_hours
from monitor.sources.sql.reader import AggregateReader
from monitor.stats.grid import NO_BIN
from monitor.time_utils import HOURS_PER_DAY, SECONDS_PER_DAY, Period

# Policy: a label counts as verified after this long even if no audit round has completed.
_MAX_UNVERIFIED_SECONDS = SECONDS_PER_DAY


@dataclass(frozen=True, kw_only=True)
class RecountResult:
    changes: list[CountsChange]
    retention: Retention
    comparison: CountComparison


def recount_period(
    reader: AggregateReader, cursor: SyncCursor, period: Period, now: float, *, stored: Counts, fresh: Counts | None
) -> RecountResult:
    """Compare `stored` with the source. `fresh` is the source's counts of `period`, if they have been read already.

    A loss can be classified only once its extent is known, so `period` is widened while a loss is near its boundary.
    """
    fresh = fresh or reader.read_counts(period)
    _check_not_emptied(reader, period, stored=stored, fresh=fresh)
    retention = cursor.retention
    while True:
        comparison = compare_counts(reader.model, cursor, period, now, stored=stored, fresh=fresh)
        retention = _clear_restored_purge(retention, comparison)
        widened = _widen_period(comparison, retention, stored.span)
        if widened == period:
            break
        for extension in (Period(widened.start, period.start), Period(period.end, widened.end)):
            for covered in cursor.select_covered_periods(extension):
                for tables in reader.read_counts(covered).days.values():
                    fresh = fresh.apply_change(CountsChange(tables))
        period = widened
    retention, retained_hours = classify_losses(retention, comparison, stored, reader.model, now)
    changes = _diff_counts(period, set(retained_hours.tolist()), stored=stored, fresh=fresh)
    return RecountResult(changes=changes, retention=retention, comparison=comparison)


def convert_counts(counts: Counts, layout: Layout) -> Counts:
    """Convert `counts` to the `layout` of a changed config, for the hours that cannot be read again.

    Classes and slice columns are matched by name. A retained column's values in `layout` must extend its old ones.
    Score histograms are dropped if the grid has changed; confusion counts do not depend on it. The result is empty
    if no minority class has a counterpart in `layout`.
    """
    old_layout = counts.layout
    has_same_classes = (old_layout.classes, old_layout.background) == (layout.classes, layout.background)
    if has_same_classes and old_layout.grid == layout.grid and list(old_layout.slices) == list(layout.slices):
        return replace(counts, layout=layout)
    # The last entry maps UNLABELLED, which is -1, to itself.
    class_map = np.array(
        [*(_map_class(index, old_layout, layout) for index in range(len(old_layout.classes))), UNLABELLED]
    )
    if (class_map[old_layout.minority_indexes] == layout.background).all():
        return Counts(layout)
    column_map = np.array(
        [list(layout.slices).index(name) if name in layout.slices else -1 for name in old_layout.slices], int
    )
    keeps_scores = old_layout.grid == layout.grid and set(old_layout.classes) == set(layout.classes)

    def convert_day(tables: CountTables) -> CountTables:
        labels, scores, slices = tables.labels.copy(), tables.scores.copy(), tables.slices.copy()
        for table in (labels, slices):
            table["label"], table["decision"] = class_map[table["label"]], class_map[table["decision"]]
        labels["bin"][(labels["label"] == layout.background) | (not keeps_scores)] = NO_BIN
        scores["of_class"], slices["column"] = class_map[scores["of_class"]], column_map[slices["column"]]
        return replace(
            tables,
            labels=aggregate_table(labels),
            scores=aggregate_table(scores if keeps_scores else scores[:0]),
            slices=aggregate_table(filter_table(slices, slices["column"] >= 0)),
        )

    return replace(counts, layout=layout, days={day: convert_day(tables) for day, tables in counts.days.items()})


def _map_class(index: int, old_layout: Layout, new_layout: Layout) -> int:
    """Match by name; otherwise a minority class maps to the only new minority class, or else to the background."""
    if old_layout.classes[index] in new_layout.classes:
        return new_layout.classes.index(old_layout.classes[index])
    if index != old_layout.background and len(new_layout.minority_indexes) == 1:
        return new_layout.minority_indexes[0]
    return new_layout.background


def merge_retained_hours(
    reader: AggregateReader, cursor: SyncCursor, now: float, *, stored: Counts, fresh: Counts, reads_same_rows: bool
) -> tuple[Counts, Retention]:
    """Return the rebuilt counts `fresh`, with the hours of `stored` that the source no longer has.

    Both must have the same layout. `reads_same_rows` is False if the config now selects other rows or classes.
    """
    covered_periods = cursor.select_covered_periods(stored.span) if stored.span else []
    covered_days = (day for covered in covered_periods for day in stored.days.keys() & covered.day_range)
    stored = replace(stored, days={day: stored.days[day] for day in covered_days})
    if not stored.days:
        return fresh, Retention()
    period = Period(covered_periods[-1].start, covered_periods[0].end)
    _check_not_emptied(reader, period, stored=stored, fresh=fresh)
    comparison = compare_counts(reader.model, cursor, period, now, stored=stored, fresh=fresh)
    retention = _clear_restored_purge(cursor.retention, comparison)
    if reads_same_rows:
        retention, hours = classify_losses(retention, comparison, stored, reader.model, now)
    else:
        hours = find_unreadable_hours(retention, comparison, stored, reader.model)
        retention = Retention(until_hour=int(hours[-1]) + 1 if len(hours) else None)
    retained_hours, days = set(hours.tolist()), dict(fresh.days)
    for day in {hour // HOURS_PER_DAY for hour in retained_hours}:
        days[day] = _merge_hours(
            Period.from_day(day), retained_hours, stored=stored.days[day], fresh=days.get(day, CountTables())
        )
    return replace(fresh, days=days), retention


def compare_counts(
    model: Model, cursor: SyncCursor, period: Period, now: float, *, stored: Counts, fresh: Counts
) -> CountComparison:
    verified_at = max(cursor.audited_at, now - _MAX_UNVERIFIED_SECONDS)
    if mass_loss := cursor.retention.mass_loss:
        verified_at = min(verified_at, mass_loss.detected_at)
    return CountComparison.from_counts(stored, fresh, model, period, verified_at)


def _clear_restored_purge(retention: Retention, comparison: CountComparison) -> Retention:
    """If the last purged hour has its rows again, the purge was a reload, and the earlier hours are reclassified."""
    index = (retention.until_hour or 0) - 1 - comparison.period.start
    is_restored = 0 <= index < comparison.period.hour_count and not comparison.lost[:, index].any()
    return replace(retention, until_hour=None) if is_restored else retention


def _widen_period(comparison: CountComparison, retention: Retention, span: Period | None) -> Period:
    """Extend the period by its own length, within `span`, at each end that has a loss in its outer quarter."""
    period = comparison.period
    if span is None or not comparison.has_unexplained_loss(retention):
        return period
    lost_hours, start, end = comparison.get_lost_hours(), period.start, period.end
    extension_hours, margin_hours = max(HOURS_PER_DAY, period.hour_count), max(HOURS_PER_DAY, period.hour_count // 4)
    if lost_hours[0] < start + margin_hours:
        start = min(start, max(start - extension_hours, span.start, retention.until_hour or 0))
    if lost_hours[-1] >= end - margin_hours:
        end = max(end, min(end + extension_hours, span.end))
    if mass_loss := retention.mass_loss:
        start, end = min(start, mass_loss.period.start), max(end, mass_loss.period.end)
    return Period(start, end)


def _diff_counts(
    period: Period, retained_hours: Collection[int], *, stored: Counts, fresh: Counts
) -> list[CountsChange]:
    """Return one change for each day of `period` on which `fresh` differs from `stored` outside `retained_hours`."""
    changes = []
    for day in sorted({*stored.days, *fresh.days}.intersection(period.day_range)):
        hours = Period(max(period.start, HOURS_PER_DAY * day), min(period.end, HOURS_PER_DAY * (day + 1)))
        stored_tables, fresh_tables = (
            counts.days.get(day, CountTables()).select_hours(hours.start, hours.end) for counts in (stored, fresh)
        )
        merged = _merge_hours(hours, retained_hours, stored=stored_tables, fresh=fresh_tables)
        if not all(map(_are_tables_equal, stored_tables.tables, merged.tables)):
            changes.append(CountsChange(merged, cleared_period=hours))
    return changes


def _merge_hours(
    period: Period, retained_hours: Collection[int], *, stored: CountTables, fresh: CountTables
) -> CountTables:
    """Take `retained_hours` from `stored`, and the other hours of `period` from `fresh`."""
    tables_by_hour = {hour: stored if hour in retained_hours else fresh for hour in range(period.start, period.end)}
    if len(set(tables_by_hour.values())) == 1:
        return tables_by_hour[period.start]
    return CountTables.from_sum([tables.select_hours(hour, hour + 1) for hour, tables in tables_by_hour.items()])


def _are_tables_equal(first: Table, second: Table) -> bool:
    """Floating-point sums are compared with a tolerance, since they depend on the database's summation order."""
    return first.tobytes() == second.tobytes() or (
        len(first) == len(second)
        and all(np.array_equal(first[name], second[name]) for name in (*get_key_columns(first), "row_count"))
        and all(np.allclose(first[name], second[name], rtol=1e-6, atol=1e-12) for name in get_sum_columns(first))
    )


def _check_not_emptied(reader: AggregateReader, period: Period, *, stored: Counts, fresh: Counts) -> None:
    """Raise SourceError if a source table from which rows were counted is now empty."""
    tables = reader.get_tables(0)
    for name, table_sql, labelled in (
        ("predictions", tables.predictions_sql, False),
        ("outcomes", tables.outcomes_sql, True),
    ):
        if (
            not fresh.count_rows_by_hour(period, labelled=labelled).any()
            and any(stored.count_rows_by_hour(Period.from_day(day), labelled=labelled).any() for day in stored.days)
            and not reader.database.fetch_rows(f"SELECT 1 FROM {table_sql} LIMIT 1")
        ):
            raise SourceError(f"The {name} table is empty, although rows were counted from it before.")
