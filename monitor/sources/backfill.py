"""Counts a model's history without stored counts, and runs the data-quality checks that apply to no single hour.

Arguments named `*_hour` are hours since the epoch; other times are epoch seconds.
"""

import math
import re
from dataclasses import dataclass, replace

from monitor.config import Model
from monitor.config.model import DEFAULT_HISTORY
from monitor.counts import UNLABELLED, Counts, CountsChange, Layout
from monitor.detection.parameters import (
    REFERENCE_DAYS,
    REFERENCE_MIN_POSITIVES,
    TRIAL_TRAFFIC_GAP_DAYS,
    TRIAL_TRAFFIC_MAX_FRACTION,
)
from monitor.errors import DataError
from monitor.sources.sql.database import Database
from monitor.sources.sql.introspection import MIN_FINAL_LAYOUT_ROWS, detect_schema, find_boundary_time, fit_layout
from monitor.sources.sql.reader import AggregateReader, ProgressCallback
from monitor.sources.sql.schema import SourceTables
from monitor.sources.sql.times import MIN_VALID_TIMESTAMP
from monitor.time_utils import HOURS_PER_DAY, SECONDS_PER_DAY, SECONDS_PER_HOUR, Period, count_hours

# Policy: how often the default history is extended by its own length in search of enough positives for a reference.
_MAX_HISTORY_EXTENSIONS = 8
# Policy: at most this many rows before a long gap are dropped as test traffic.
_MAX_LEADING_OUTLIER_ROWS = 30
# Derived: `Grid.from_scores` divides the step by this factor for tied scores. A larger change means a new score scale.
_MAX_GRID_STEP_RATIO = 16
# Policy: ids are checked in this many of the newest rows, of which this fraction may be duplicates.
_MAX_ID_CHECK_ROWS, _MAX_DUPLICATE_ID_FRACTION = 200_000, 0.01
_AMBIGUOUS_DATE_PATTERN = re.compile(r"\d{1,2}[/.-]\d{1,2}[/.-]\d{2,4}\b.*")


@dataclass(frozen=True, kw_only=True)
class BackfillResult:
    counts: Counts
    reader: AggregateReader
    start_hour: int  # the start of the counted history; a reference can be earlier
    is_layout_final: bool


def get_history_hours(model: Model) -> int:
    """Return `model.history`. The default covers every window, and two reference periods with mature labels."""
    if model.history:
        return count_hours(model.history)
    min_hours = (model.maturity_hours or 0) + 2 * REFERENCE_DAYS * HOURS_PER_DAY
    return max(count_hours(DEFAULT_HISTORY), min_hours, *model.window_hours.values())


def introspect_source(
    database: Database,
    model: Model,
    start_hour: int,
    outcome_cutoff: float,
    prediction_cutoff: float,
    *,
    previous_counts: Counts | None = None,
) -> tuple[AggregateReader, bool]:
    """Return a reader fitted to the rows from `start_hour` on, and whether they were enough for a final layout.

    The layout is that of `previous_counts`, as far as the config and the scores allow.
    """
    time_range = (start_hour * SECONDS_PER_HOUR, prediction_cutoff)
    tables = SourceTables(
        dialect=database.dialect, model=model, schema=detect_schema(database, model), time_range=time_range
    )
    if not model.history and find_boundary_time(database, tables, "predictions.time", *time_range) is None:
        tables = replace(tables, time_range=(MIN_VALID_TIMESTAMP, prediction_cutoff))
    schema, layout, is_layout_final = fit_layout(database, tables)
    reader = AggregateReader(
        database,
        model,
        schema=schema,
        layout=_reuse_layout(previous_counts, layout, model, is_layout_final) if previous_counts else layout,
        outcome_cutoff=outcome_cutoff,
        prediction_cutoff=prediction_cutoff,
    )
    return reader, is_layout_final


def backfill_counts(
    database: Database,
    model: Model,
    start_hour: int,
    outcome_cutoff: float,
    prediction_cutoff: float,
    reference: Period | None,
    progress: ProgressCallback | None = None,
    *,
    previous_counts: Counts | None = None,
    sample_start_hour: int | None = None,
) -> BackfillResult:
    """Count the hours from `start_hour` on, and `reference`. Raises DataError if the data contradicts the config.

    Without `reference`, the history is adjusted so that one can be selected from it.
    Rows before `sample_start_hour` do not affect the layout. For `previous_counts`, see `introspect_source`.
    """
    reader, is_layout_final = introspect_source(
        database,
        model,
        max(start_hour, sample_start_hour or start_hour),
        outcome_cutoff,
        prediction_cutoff,
        previous_counts=previous_counts,
    )
    counts = reader.read_initial_counts(Period(start_hour, math.ceil(prediction_cutoff / SECONDS_PER_HOUR)), progress)
    if reference:
        counts = _add_period_counts(reader, counts, Period(reference.start, min(reference.end, start_hour)))
    else:
        if not model.history:
            counts, start_hour = _extend_history(reader, counts, start_hour)
        counts, start_hour = _drop_leading_outliers(counts, start_hour)
    counts = counts.update_unassigned_row_counts(count_data_quality_issues(reader, counts))
    _check_duplicate_ids(model, counts)
    if positive_count := count_positive_only_labels(model, counts):
        raise DataError(
            f"Unflagged rows have {positive_count:,} positive outcomes and no negative one. If no outcome means "
            "negative, set `outcomes.missing: negative`; if that applies only to unflagged rows, set "
            "`outcomes.missing: {flagged: unknown, unflagged: negative}`."
        )
    return BackfillResult(counts=counts, reader=reader, start_hour=start_hour, is_layout_final=is_layout_final)


def count_future_rows(reader: AggregateReader) -> dict[str, int]:
    """Return the entry of `Counts.unassigned_row_counts` for the predictions after the reader's cutoff."""
    if not reader.schema.has_prediction_times:
        return {"future": 0}
    tables = reader.get_tables(reader.prediction_cutoff)
    condition = tables.prediction_time.build_range_condition(reader.prediction_cutoff, None, is_recent=True)
    return {
        "future": int(reader.database.fetch_value(f"SELECT COUNT(*) FROM {tables.predictions_sql} WHERE {condition}"))
    }


def count_data_quality_issues(reader: AggregateReader, counts: Counts) -> dict[str, int]:
    """Return the entries of `Counts.unassigned_row_counts` for unreadable times, duplicate ids and orphan outcomes."""
    if not reader.schema.has_prediction_times:
        return {}
    issue_counts = {"time_unreadable": _count_unreadable_times(reader)}
    if reader.model.outcomes.is_configured:
        start = _find_id_check_start(counts, reader.prediction_cutoff)
        issue_counts |= {
            "repeated_id": _count_duplicate_ids(reader, start),
            "orphan_outcome": _count_orphan_outcomes(reader, start),
        }
    return issue_counts


def count_positive_only_labels(model: Model, counts: Counts) -> int:
    """Return the number of false negatives if only positives appear to be recorded for unflagged rows; otherwise 0.

    Under `missing: unknown`, such labels would imply that nearly every unflagged row is positive.
    """
    if model.outcomes.missing.is_assumed_negative(flagged=False) or counts.span is None:
        return 0
    unflagged_counts = counts.count_rows_by_label()[:, counts.layout.background]
    negative_count, unlabelled_count = unflagged_counts[counts.layout.background], unflagged_counts[UNLABELLED]
    positive_count = unflagged_counts.sum() - negative_count - unlabelled_count
    is_mature = counts.span.hour_count > (model.maturity_hours or 0) or not model.outcomes.time
    return int(positive_count) if is_mature and not negative_count and unlabelled_count > positive_count > 1 else 0


def _reuse_layout(previous_counts: Counts, fitted: Layout, model: Model, is_fitted_final: bool) -> Layout:
    """Return `fitted` with the previous slice values, background class and grid, where those are still valid."""
    previous = previous_counts.layout
    layout = replace(fitted, slices={column: previous.slices.get(column, ()) for column in model.slices})
    if previous_counts.row_count < MIN_FINAL_LAYOUT_ROWS:
        return layout
    if previous.classes == fitted.classes and not model.background:
        layout = replace(layout, background=previous.background)
    if previous.grid and fitted.grid and previous.grid.score_type == fitted.grid.score_type:
        has_same_scale = 1 / _MAX_GRID_STEP_RATIO <= previous.grid.step / fitted.grid.step <= _MAX_GRID_STEP_RATIO
        return replace(layout, grid=previous.grid) if has_same_scale or not is_fitted_final else layout
    return layout


def _add_period_counts(reader: AggregateReader, counts: Counts, period: Period) -> Counts:
    """Read `period`, which must not overlap `counts`, and add it."""
    if period.hour_count > 0:
        for tables in reader.read_counts(period, is_backfill=True).days.values():
            counts = counts.apply_change(CountsChange(tables))
    return replace(counts, layout=reader.layout)


def _extend_history(reader: AggregateReader, counts: Counts, start_hour: int) -> tuple[Counts, int]:
    """Read earlier hours until there are enough positives for a reference. Return the counts and their start hour."""
    for _ in range(_MAX_HISTORY_EXTENSIONS):
        if counts.span:
            label_counts = counts.count_rows_by_label().sum(axis=1)[:UNLABELLED]
            if label_counts[counts.layout.minority_indexes].sum() >= REFERENCE_MIN_POSITIVES or not label_counts.any():
                break
        end = start_hour * SECONDS_PER_HOUR
        if (last_time := reader.find_boundary_time("predictions.time", MIN_VALID_TIMESTAMP, end, last=True)) is None:
            break
        extension = Period(int(last_time // SECONDS_PER_DAY) * HOURS_PER_DAY - count_hours(DEFAULT_HISTORY), start_hour)
        counts, start_hour = _add_period_counts(reader, counts, extension), extension.start
    return counts, start_hour


def _drop_leading_outliers(counts: Counts, start_hour: int) -> tuple[Counts, int]:
    """Drop a few rows that precede all others by a long gap. Return the counts and their start hour."""
    days = sorted(counts.days)
    row_allowance, first_index = min(_MAX_LEADING_OUTLIER_ROWS, TRIAL_TRAFFIC_MAX_FRACTION * counts.row_count), 0
    for index in range(1, len(days)):
        row_allowance -= counts.days[days[index - 1]].row_count
        if row_allowance < 0:
            break
        if days[index] - days[index - 1] > TRIAL_TRAFFIC_GAP_DAYS:
            first_index, start_hour = index, HOURS_PER_DAY * days[index]
    return replace(counts, days={day: counts.days[day] for day in days[first_index:]}), start_hour


def _check_duplicate_ids(model: Model, counts: Counts) -> None:
    duplicate_count = counts.unassigned_row_counts.get("repeated_id", 0)
    checked_count = min(_MAX_ID_CHECK_ROWS, counts.row_count)
    if duplicate_count > max(1, _MAX_DUPLICATE_ID_FRACTION * checked_count):
        raise DataError(
            f"{duplicate_count:,} of {checked_count:,} rows repeat an earlier predictions.id ({model.predictions.id}). "
            "If the table contains several models, or scores a case more than once, select the rows with a `query`."
        )


def _find_id_check_start(counts: Counts, end: float) -> float:
    """Return the latest midnight after which there are _MAX_ID_CHECK_ROWS rows, or else the start of the first day."""
    row_count, start = 0, end - SECONDS_PER_DAY
    for day in sorted(counts.days, reverse=True):
        row_count, start = row_count + counts.days[day].row_count, day * SECONDS_PER_DAY
        if row_count >= _MAX_ID_CHECK_ROWS:
            break
    return start


def _count_unreadable_times(reader: AggregateReader) -> int:
    """Count NULL, placeholder and unparsable times. Raises DataError for text such as 03/04/2026."""
    tables, database = reader.get_tables(MIN_VALID_TIMESTAMP), reader.database
    time = tables.prediction_time
    conditions = [time.build_coarse_range_condition(None, MIN_VALID_TIMESTAMP)]
    if time.format.kind == "text":
        sorts_after_cutoff = time.build_coarse_range_condition(reader.prediction_cutoff, None)
        conditions.append(f"{sorts_after_cutoff} AND {time.epoch_sql} IS NULL")
        for condition in conditions:
            for (value,) in database.fetch_rows(
                f"SELECT {time.sql} FROM {tables.predictions_sql} WHERE {condition} LIMIT 100"
            ):
                if _AMBIGUOUS_DATE_PATTERN.fullmatch(str(value)):
                    raise DataError(
                        f"predictions.time ({reader.model.predictions.time}) contains {value[:40]!r}, in which the "
                        "order of day and month is ambiguous. Write the year first, such as 2026-03-04 12:00:00."
                    )
    return sum(
        int(database.fetch_value(f"SELECT COUNT(*) FROM {tables.predictions_sql} WHERE {condition}"))
        for condition in (f"{time.sql} IS NULL", *conditions)
    )


def _count_duplicate_ids(reader: AggregateReader, start: float) -> int:
    tables = reader.get_tables(start)
    condition = tables.prediction_time.build_coarse_range_condition(start, reader.prediction_cutoff)
    sql = (
        f"SELECT COUNT(id) - COUNT(DISTINCT id) FROM (SELECT {tables.build_column_sql('predictions.id')} AS id "
        f"FROM {tables.predictions_sql} WHERE {condition} LIMIT {_MAX_ID_CHECK_ROWS}) checked_ids"
    )
    return int(reader.database.fetch_value(sql))


def _count_orphan_outcomes(reader: AggregateReader, start: float) -> int:
    """Count the outcomes from `start` on whose id matches no prediction."""
    tables, dialect = reader.get_tables(start), reader.database.dialect
    time, predictions = tables.outcome_time, tables.predictions_sql
    prediction_id, outcome_id = tables.build_column_sql("predictions.id"), tables.build_column_sql("outcomes.id")
    where = f" WHERE {time.build_coarse_range_condition(start, reader.outcome_cutoff)}" if time else ""
    ids = f"SELECT {outcome_id} AS id FROM {tables.outcomes_sql}{where} LIMIT {_MAX_ID_CHECK_ROWS}"
    lookup_key = dialect.build_lookup_key_sql("checked_ids.id")
    scans_for_each_id = dialect.lacks_hash_operators and "predictions.id" in tables.schema.unindexed_columns
    if dialect.has_indexes and not scans_for_each_id:
        anti_join = f"LEFT JOIN {predictions} ON {prediction_id} = {lookup_key} WHERE {prediction_id} IS NULL"
    else:  # the semi-join keeps only the checked ids in memory, and the time filter prunes partitions
        earliest = MIN_VALID_TIMESTAMP if dialect.has_indexes else start - DEFAULT_HISTORY.total_seconds()
        anti_join = (
            f"LEFT JOIN (SELECT DISTINCT {prediction_id} AS id FROM {predictions} "
            f"WHERE {tables.prediction_time.build_coarse_range_condition(earliest, None)} "
            f"AND {prediction_id} IN ({ids})) matched_ids ON matched_ids.id = {lookup_key} WHERE matched_ids.id IS NULL"
        )
    return int(reader.database.fetch_value(f"{tables.join_hint}SELECT COUNT(*) FROM ({ids}) checked_ids {anti_join}"))
