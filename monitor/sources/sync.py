"""Synchronizes the stored counts with the source. They converge to a rebuild's, except in the hours `loss` retains.

    rebuild  counts the whole history: at the first start, and after a change to the config or to a column's type
    tick     recounts the newest hours, adds the new outcomes of older hours, and detects predictions written late
    audit    recounts older hours, to detect the back-dated, updated and deleted rows that a tick cannot

An audit round proceeds in steps from the newest hour to the oldest, and periodically revisits the newest hours.
It recounts because a checksum would need the same join, take nearly as long, and could miss an update.

No function here modifies its arguments, so a failed call loses nothing.
"""

import math
import time
from dataclasses import replace
from datetime import datetime

import numpy as np

from monitor.config import Model, Source
from monitor.config.values import MAX_DURATION
from monitor.counts import UNLABELLED, Counts, CountsChange, CountTables
from monitor.counts.tables import filter_table
from monitor.errors import SourceError
from monitor.formatting import format_datetime
from monitor.sources.backfill import (
    backfill_counts,
    count_data_quality_issues,
    count_future_rows,
    get_history_hours,
    introspect_source,
)
from monitor.sources.cursor import SyncCursor, SyncResult, compute_config_hashes
from monitor.sources.loss import ALL_ROWS, PURGE_MARGIN_HOURS, Retention, advance_mass_loss_state, count_by_stratum
from monitor.sources.recount import compare_counts, convert_counts, merge_retained_hours, recount_period
from monitor.sources.sql.database import Database
from monitor.sources.sql.introspection import detect_schema
from monitor.sources.sql.reader import AggregateReader, ProgressCallback, get_prediction_cutoff
from monitor.time_utils import HOURS_PER_DAY, SECONDS_PER_HOUR, Period, count_hours, floor_to_hour, hour_to_datetime

# Policy: a tick detects predictions written up to this late, which covers a weekly batch. If these hours have more
# than the row limit, it checks them only once an hour.
_LATE_ROW_HOURS, _MAX_ROWS_CHECKED_EVERY_TICK = 8 * HOURS_PER_DAY, 100_000
# Policy: a tick that fails sooner than this is followed by a check for changed column types.
_FAST_FAILURE_SECONDS = 5
# Policy: after a smaller clock rollback, ticks use the time of the last tick until the clock passes it.
_MAX_IGNORED_ROLLBACK_SECONDS = 60
# Derived: the current hour, plus the next one, which the allowed clock skew can reach.
_CLOCK_MARGIN_HOURS = 2
# Policy: a smaller source is audited in one step, often enough that any change is detected within a minute.
_SMALL_STORE_ROWS = 1_000_000
_MIN_AUDIT_ROUND_SECONDS = 25.0
# Policy: the rows in one audit step, with and without indexes, and the steps between two audits of the newest hours.
_AUDIT_STEP_ROWS, _WAREHOUSE_AUDIT_STEP_ROWS = 500_000, 100_000_000
_NEWEST_AUDIT_STEP_INTERVAL = 4


def refresh_counts(
    database: Database, model: Model, synced: SyncResult | None, now: datetime, reference: Period | None
) -> SyncResult:
    """Run a tick, or a rebuild if `synced` is missing or does not match the config or the source's schema."""
    with database.open_session():
        if (
            not synced
            or not synced.cursor.matches_config(database.source, model)
            or _needs_rebuild(database, model, synced, now)
        ):
            return rebuild_counts(database, model, synced, now, reference)
        _check_clock(database, model, synced, now)
        cursor = synced.cursor
        is_small_rollback = 0 < cursor.last_tick_at - now.timestamp() < _MAX_IGNORED_ROLLBACK_SECONDS
        transaction = SyncTransaction(database, model, synced, None if is_small_rollback else now.timestamp())
        started_at = time.monotonic()
        try:
            transaction.run_tick(reference or model.reference_period)
        except SourceError:
            # A column's type may have changed. If a column or table is missing, `detect_schema` raises a clearer error.
            is_fast = time.monotonic() - started_at < min(_FAST_FAILURE_SECONDS, database.dialect.timeout_seconds)
            if is_fast and detect_schema(database, model).type_signature != cursor.schema.type_signature:
                return rebuild_counts(database, model, synced, now, reference)
            raise
        return transaction.build_result()


def rebuild_counts(
    database: Database,
    model: Model,
    old: SyncResult | None,
    now: datetime,
    reference: Period | None,
    progress: ProgressCallback | None = None,
) -> SyncResult:
    """Count the whole history. Of `old`, keep only the layout and the hours that the source no longer has."""
    source_config_hash, counting_config_hash = compute_config_hashes(database.source, model)
    timestamp, latest_hour = now.timestamp(), floor_to_hour(now)
    if old:
        _check_clock(database, model, old, now)
        if old.counts.span:  # as in a tick, so that a clock that is ahead drops no stored hour
            latest_hour = min(latest_hour, old.counts.span.end)
    start_hour, reference = latest_hour - get_history_hours(model), reference or model.reference_period
    backfill = backfill_counts(
        database,
        model,
        start_hour,
        timestamp,
        get_prediction_cutoff(timestamp),
        reference,
        progress,
        previous_counts=old.counts if old else None,
        sample_start_hour=old.cursor.retention.until_hour if old else None,
    )
    counts, reader = backfill.counts, backfill.reader
    reader.detect_text_time_order()
    cursor = SyncCursor(
        source_config_hash=source_config_hash,
        counting_config_hash=counting_config_hash,
        schema=reader.schema,
        is_layout_final=backfill.is_layout_final,
        start_hour=backfill.start_hour,
        reference=reference,
        last_tick_at=timestamp,
        audited_at=timestamp,
        next_audit_at=timestamp + _get_audit_round_seconds(database.source, model),
        round_started_at=timestamp,
        outcome_cutoff=reader.find_outcome_cutoff(timestamp - _LATE_ROW_HOURS * SECONDS_PER_HOUR, timestamp),
    )
    if old:
        stored, retention = convert_counts(old.counts, counts.layout), old.cursor.retention
        # During a mass loss, missing rows must not be attributed to the new config.
        has_same_source = old.cursor.source_config_hash == source_config_hash or retention.mass_loss is not None
        reads_same_rows = has_same_source and stored.layout.classes == old.counts.layout.classes
        if not reference:  # the few rows that a purge has left must not be dropped as leading outliers
            cursor = replace(cursor, start_hour=min(cursor.start_hour, max(start_hour, old.cursor.start_hour)))
        merge_cursor = replace(
            cursor,
            audited_at=old.cursor.audited_at,
            retention=retention if reads_same_rows else Retention(until_hour=retention.until_hour),
        )
        counts, retention = merge_retained_hours(
            reader, merge_cursor, timestamp, stored=stored, fresh=counts, reads_same_rows=reads_same_rows
        )
        cursor = replace(cursor, retention=advance_mass_loss_state(retention, counts, model, timestamp))
    return SyncResult(counts.update_unassigned_row_counts(count_future_rows(reader)), cursor, is_rebuilt=True)


def audit_counts(
    database: Database, model: Model, synced: SyncResult, now: datetime, model_count: int
) -> SyncResult | None:
    """Run the next audit step, or return None if none is scheduled. `model_count` models divide the `audit_share`."""
    cursor = synced.cursor
    is_scheduled = now.timestamp() >= max(cursor.next_audit_at, cursor.last_tick_at)
    if not (is_scheduled and database.source.audit_share and synced.cursor.matches_config(database.source, model)):
        return None
    with database.open_session():
        if cursor.round_end_hour is None:
            # A table may have been recreated with other indexes, or with a time unit that the stored schema misreads.
            schema = detect_schema(database, model)
            has_all_time_formats = schema.time_formats.keys() >= cursor.schema.time_formats.keys()
            if has_all_time_formats and schema.type_signature != cursor.schema.type_signature:
                return SyncResult(synced.counts, replace(cursor, counting_config_hash=""))  # the next tick rebuilds
            cursor = replace(cursor, schema=replace(cursor.schema, unindexed_columns=schema.unindexed_columns))
        transaction = SyncTransaction(database, model, SyncResult(synced.counts, cursor))
        transaction.run_audit_step(now.timestamp(), model_count)
    return transaction.build_result()


def verify_period(database: Database, model: Model, synced: SyncResult, period: Period) -> SyncResult:
    """Recount `period`, to confirm an alert before it is sent or while it fires."""
    transaction = SyncTransaction(database, model, synced)
    with database.open_session():
        transaction.recount_covered_hours(period)
    return transaction.build_result()


def recount_newest_hours(database: Database, model: Model, synced: SyncResult) -> SyncResult:
    """Recount as many of the newest hours as one audit step would."""
    transaction = SyncTransaction(database, model, synced)
    with database.open_session():
        for period in synced.cursor.get_covered_periods(transaction.end_hour)[:1]:
            transaction.recount_hours(Period(transaction.find_audit_step_start(period), period.end))
    return transaction.build_result()


def get_audit_age_seconds(synced: SyncResult, now: datetime) -> float:
    """Return the age of the last completed audit round, which compared every hour with the source."""
    return max(0.0, now.timestamp() - synced.cursor.audited_at)


class SyncTransaction:
    """Accumulates changes to `synced`. It reads the source as of `now` (epoch seconds), by default of the last tick."""

    def __init__(self, database: Database, model: Model, synced: SyncResult, now: float | None = None) -> None:
        self.counts, self.cursor = synced.counts, synced.cursor
        self.now = synced.cursor.last_tick_at if now is None else now
        self.reader = AggregateReader(
            database,
            model,
            schema=self.cursor.schema,
            layout=self.counts.layout,
            outcome_cutoff=self.cursor.outcome_cutoff or self.cursor.last_tick_at,
            prediction_cutoff=get_prediction_cutoff(self.now),
        )
        self.end_hour = math.ceil(self.reader.prediction_cutoff / SECONDS_PER_HOUR)
        self._revises_past = False
        self._changes: list[CountsChange] = []

    def run_tick(self, reference: Period | None) -> None:
        reader, previous_cutoff = self.reader, self.reader.outcome_cutoff
        is_rollback, last_tick_hour = self.now < self.cursor.last_tick_at, self.cursor.last_tick_at // SECONDS_PER_HOUR
        reader.outcome_cutoff = self.now if is_rollback else reader.find_outcome_cutoff(previous_cutoff, self.now)
        self._count_reference_and_expire_days(reference)
        if not reader.schema.has_prediction_times:
            return
        if is_rollback:
            self._handle_clock_rollback()
        else:
            # A lagging replica or a batch continues from the newest row, however old that is.
            newest_hour = self.counts.span.end - 1 if self.counts.span else self.cursor.start_hour
            recent = Period(max(self.cursor.start_hour, min(int(last_tick_hour) - 1, newest_hour)), self.end_hour)
            for period in self.cursor.get_covered_periods(recent.start):
                self._add_new_outcomes(period, previous_cutoff)
            self.recount_hours(
                recent, reader.read_recent_counts(recent) if recent.hour_count <= HOURS_PER_DAY else None
            )
            self._probe_mass_loss()
            self._recount_late_rows(recent.start, is_new_hour=self.now // SECONDS_PER_HOUR != last_tick_hour)
        self.counts = self.counts.update_unassigned_row_counts(count_future_rows(reader))

    def run_audit_step(self, now: float, model_count: int) -> None:
        """Recount the round's next hours, and schedule the next step within the model's part of `audit_share`."""
        started_at, cursor, source = time.monotonic(), self.cursor, self.reader.database.source
        if cursor.round_end_hour is None:
            cursor = self.cursor = replace(
                cursor, round_started_at=now, round_end_hour=self.end_hour, round_step_count=0
            )
            self.counts = self.counts.update_unassigned_row_counts(count_data_quality_issues(self.reader, self.counts))
            self.reader.detect_text_time_order()
        is_small = self.counts.row_count < _SMALL_STORE_ROWS
        revisits_newest = not is_small and (cursor.round_step_count + 1) % _NEWEST_AUDIT_STEP_INTERVAL == 0
        boundary_hour = self.end_hour if revisits_newest else cursor.round_end_hour or self.end_hour
        for period in cursor.get_covered_periods(boundary_hour)[: None if is_small else 1]:
            boundary_hour = period.start if is_small else self.find_audit_step_start(period)
            self.recount_hours(Period(boundary_hour, period.end))

        elapsed_seconds = time.monotonic() - started_at
        delay_seconds = 0.0 if is_small and model_count == 1 else elapsed_seconds * model_count / source.audit_share
        cursor = replace(self.cursor, round_step_count=cursor.round_step_count + 1, next_audit_at=now + delay_seconds)
        if revisits_newest:
            self.cursor = cursor
        elif cursor.get_covered_periods(boundary_hour):
            self.cursor = replace(cursor, round_end_hour=boundary_hour)
        else:
            next_round_at = cursor.round_started_at + _get_audit_round_seconds(source, self.reader.model)
            self.cursor = replace(
                cursor,
                round_end_hour=None,
                audited_at=cursor.round_started_at,
                next_audit_at=max(cursor.next_audit_at, next_round_at),
            )

    def find_audit_step_start(self, period: Period) -> int:
        """Return the start of the longest suffix of `period` within one step's row limit; at least one hour long."""
        max_rows = _AUDIT_STEP_ROWS if self.reader.database.dialect.has_indexes else _WAREHOUSE_AUDIT_STEP_ROWS
        suffix_row_counts = np.cumsum(self.counts.count_rows_by_hour(period)[::-1])
        return period.end - max(1, int(np.searchsorted(suffix_row_counts, max_rows, side="right")))

    def recount_hours(self, period: Period, fresh: Counts | None = None) -> None:
        """`fresh` is the source's counts of `period`, if they have been read already."""
        if period.hour_count <= 0:
            return
        result = recount_period(self.reader, self.cursor, period, self.now, stored=self.counts, fresh=fresh)
        self.cursor = replace(self.cursor, retention=result.retention)
        previous_hour = self.cursor.last_tick_at // SECONDS_PER_HOUR - 1
        for change in result.changes:
            is_older = change.cleared_period is not None and change.cleared_period.start < previous_hour
            self._revises_past |= is_older or bool((result.comparison.fresh < result.comparison.stored).any())
            self._apply_change(change)

    def recount_covered_hours(self, period: Period) -> None:
        """Recount the intersection of `period` with the history and the reference."""
        for covered in self.cursor.select_covered_periods(Period(period.start, min(period.end, self.end_hour))):
            self.recount_hours(covered)

    def build_result(self) -> SyncResult:
        reader = self.reader
        cursor = replace(self.cursor, schema=reader.schema, last_tick_at=self.now, outcome_cutoff=reader.outcome_cutoff)
        counts = self.counts if self.counts.layout == reader.layout else replace(self.counts, layout=reader.layout)
        return SyncResult(counts, cursor, changes=tuple(self._changes), revises_past=self._revises_past)

    def _apply_change(self, change: CountsChange, changed_counts: Counts | None = None) -> None:
        """`changed_counts` is `self.counts.apply_change(change)`, if that has been computed already."""
        self.counts = changed_counts or self.counts.apply_change(change)
        self._changes.append(change)

    def _count_reference_and_expire_days(self, reference: Period | None) -> None:
        """Count a new `reference`, and drop the days that are in neither the history nor `reference`."""
        cursor, span = self.cursor, self.counts.span
        if reference and reference != cursor.reference:
            self.recount_hours(Period(reference.start, min(reference.end, cursor.start_hour, self.end_hour)))
        # The history is measured from the newest row, so that a clock that jumps ahead drops nothing.
        latest_hour = min(int(self.now // SECONDS_PER_HOUR), span.end if span else cursor.start_hour)
        history_hours = get_history_hours(self.reader.model) if reference else count_hours(MAX_DURATION)
        start_hour = max(cursor.start_hour, (latest_hour - history_hours) // HOURS_PER_DAY * HOURS_PER_DAY)
        self.cursor = replace(cursor, start_hour=start_hour, reference=reference)
        for day in sorted(self.counts.days):
            if day < start_hour // HOURS_PER_DAY and not (reference and day in reference.day_range):
                self._apply_change(CountsChange(cleared_period=Period.from_day(day)))

    def _handle_clock_rollback(self) -> None:
        """Remove the predictions and outcomes that are now in the future."""
        now, span = self.now, self.counts.span
        if span and span.end > self.end_hour:
            self._apply_change(CountsChange(cleared_period=Period(self.end_hour, span.end)))
        start_hour = min(self.cursor.start_hour, int(now // SECONDS_PER_HOUR) - get_history_hours(self.reader.model))
        self.cursor = replace(
            self.cursor, start_hour=start_hour, audited_at=now, next_audit_at=now, round_end_hour=None
        )
        for period in self.cursor.get_covered_periods(self.end_hour):
            self.recount_hours(period)

    def _add_new_outcomes(self, period: Period, since: float) -> None:
        """Apply the outcomes dated from `since` on as a delta, and recount the hours for which the delta is invalid.

        A new outcome only moves a row between cells. An hour's delta is invalid if it changes the row count or makes a
        cell negative, which happens when an outcome was updated in place or back-dated.
        """
        delta = self.reader.read_outcome_delta(period, since)
        if not delta:
            return
        change, labels = CountsChange(delta), delta.labels
        changed_counts = self.counts.apply_change(change)
        net_row_counts = np.bincount(labels["hour"] - period.start, labels["row_count"])
        tables = [table for day in change.affected_days for table in changed_counts.days.get(day, CountTables()).tables]
        invalid_hours = np.concatenate(
            [
                period.start + np.flatnonzero(net_row_counts),
                *(table["hour"][table["row_count"] < 0] for table in tables),
            ]
        )
        if len(invalid_hours):  # exclude them from the delta, since the recount does not replace a retained hour
            valid_delta = delta.map_tables(lambda table: filter_table(table, ~np.isin(table["hour"], invalid_hours)))
            self._apply_change(CountsChange(valid_delta))
        else:
            self._apply_change(change, changed_counts)
        self._revises_past |= bool(((labels["row_count"] < 0) & (labels["label"] != UNLABELLED)).any())
        for day in np.unique(invalid_hours // HOURS_PER_DAY):
            hours = invalid_hours[invalid_hours // HOURS_PER_DAY == day]
            self.recount_hours(Period(int(hours.min()), int(hours.max()) + 1))

    def _probe_mass_loss(self) -> None:
        """Recount the probe period of a mass loss, and the whole loss once half of the probe's rows are restored."""
        if (mass_loss := self.cursor.retention.mass_loss) is None:
            return
        probe, model = mass_loss.probe_period, self.reader.model
        fresh = self.reader.read_counts(probe)
        comparison = compare_counts(model, self.cursor, probe, self.now, stored=self.counts, fresh=fresh)
        if comparison.lost[mass_loss.stratum].sum() <= mass_loss.probe_lost_count / 2:
            self.recount_covered_hours(Period(mass_loss.period.start, self.end_hour))
        retention = advance_mass_loss_state(self.cursor.retention, self.counts, model, self.now)
        self.cursor = replace(self.cursor, retention=retention)

    def _recount_late_rows(self, end_hour: int, *, is_new_hour: bool) -> None:
        """Recount the hours before `end_hour` whose number of predictions has changed, as when one writer lags."""
        retention, days = self.cursor.retention, self.counts.days
        start_hour = max(
            self.cursor.start_hour,
            end_hour - _LATE_ROW_HOURS,
            retention.until_hour + PURGE_MARGIN_HOURS if retention.until_hour else 0,
            retention.mass_loss.period.end if retention.mass_loss else 0,
        )
        period = Period(start_hour, end_hour)
        row_count = sum(days[day].row_count for day in period.day_range if day in days)
        if period.hour_count <= 0 or (row_count > _MAX_ROWS_CHECKED_EVERY_TICK and not is_new_hour):
            return
        stored = count_by_stratum(self.counts, self.reader.model, period)[ALL_ROWS]
        if self.reader.count_rows(period) == stored.sum():
            return
        changed_hours = period.start + np.flatnonzero(self.reader.count_rows_by_hour(period) != stored)
        if len(changed_hours):
            # A batch also has back-dated outcomes for the previous batch's rows, so recount twice its length.
            batch = Period(int(changed_hours[0]), int(changed_hours[-1]) + 1)
            self.recount_covered_hours(Period(batch.start - batch.hour_count, batch.end))


def _get_audit_round_seconds(source: Source, model: Model) -> float:
    return max(_MIN_AUDIT_ROUND_SECONDS, (model.every or source.default_interval).total_seconds())


def _check_clock(database: Database, model: Model, synced: SyncResult, now: datetime) -> None:
    """Raise SourceError if counting as of `now` would drop stored hours that the source no longer has."""
    span, max_end_hour = synced.counts.span, floor_to_hour(now) + _CLOCK_MARGIN_HOURS
    if span is None or span.end <= max_end_hour:
        return
    if synced.cursor.retention.get_end_hour() <= max_end_hour and synced.cursor.matches_config(database.source, model):
        # Detect a purge that no audit has reached yet.
        synced = verify_period(database, model, synced, Period(floor_to_hour(now), span.end))
    if (end_hour := synced.cursor.retention.get_end_hour()) > max_end_hour:
        raise SourceError(
            f"The system clock reads {format_datetime(now)}, but rows up to "
            f"{format_datetime(hour_to_datetime(end_hour))} were counted and have since been deleted from the source. "
            "Correct the clock. The stored counts are kept."
        )


def _needs_rebuild(database: Database, model: Model, synced: SyncResult, now: datetime) -> bool:
    """Return whether the layout is provisional, and introspection now gives a final or a different one."""
    cursor, timestamp = synced.cursor, now.timestamp()
    if cursor.is_layout_final:
        return False
    start_hour = max(cursor.start_hour, cursor.retention.until_hour or cursor.start_hour)
    reader, is_layout_final = introspect_source(
        database, model, start_hour, timestamp, get_prediction_cutoff(timestamp)
    )
    stored, current = (
        (schema.type_signature, schema.is_single_precision, layout.grid, layout.background)
        for schema, layout in ((cursor.schema, synced.counts.layout), (reader.schema, reader.layout))
    )
    return is_layout_final or stored != current
