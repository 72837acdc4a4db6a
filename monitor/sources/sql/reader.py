"""Reads the counts of a period: plans the statements, executes them, and decodes their results into count tables."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.config import Model
from monitor.counts import NO_BIN, UNLABELLED, Counts, CountsChange, CountTables, Layout, Table
from monitor.counts.slice_names import MAX_SLICE_VALUES, POOLED_SLICE, encode_slice_name
from monitor.counts.tables import (
    FAULT_REASONS,
    LAG_STEPS,
    SCORE_FAULTS,
    TABLE_DTYPES,
    Columns,
    aggregate_table,
    concatenate_tables,
)
from monitor.errors import DataError
from monitor.sources.sql import introspection
from monitor.sources.sql.codes import get_unknown_code
from monitor.sources.sql.database import MAX_WORKER_PROCESSES, Database, Statement
from monitor.sources.sql.query import AggregateQuery, build_result_format
from monitor.sources.sql.query_result import (
    BIN_OFFSET,
    CONFLICT_CODE,
    FIRST_CLASS_CODE,
    LABEL_GROUPING_SET,
    UNRECOGNISED_CODE,
    FaultCode,
    QueryResult,
    ResultFormat,
)
from monitor.sources.sql.schema import SourceSchema, SourceTables
from monitor.sources.sql.times import MAX_UTC_OFFSET_HOURS, MIN_UTC_OFFSET_HOURS
from monitor.time_utils import HOURS_PER_DAY, SECONDS_PER_DAY, SECONDS_PER_HOUR, Period

# Policy: how far the writer's clock may be ahead of ours before its predictions are reported as `future`.
_MAX_CLOCK_SKEW_SECONDS = 300
# Policy: on a database without indexes, a tick ignores outcomes dated more than this long before their prediction.
_MAX_OUTCOME_LEAD_SECONDS = SECONDS_PER_DAY
# Policy: the attempts at one statement. Each retry follows the discovery of repeated outcomes or of a new value.
_MAX_QUERY_ATTEMPTS = 5
# Policy: hours × grouping sets in one statement, which bounds the size of its result.
_STATEMENT_HOURS = 2000
# Calibrated: a SQLite statement over this many rows of up to this many columns blocks the writer for under a second.
_SQLITE_STATEMENT_ROWS, _SQLITE_NARROW_ROW_COLUMNS = 200_000, 8
# Calibrated: fewer statements do not amortize the start of the worker processes.
_SQLITE_MIN_PARALLEL_STATEMENTS = 3

ProgressCallback = Callable[[float], None]  # receives the completed fraction


def get_prediction_cutoff(now: float) -> int:
    """Return the time from which a prediction is reported as `future` instead of being counted."""
    return math.ceil(now) + _MAX_CLOCK_SKEW_SECONDS


class AggregateReader:
    """Reads one model's counts. Times are epoch seconds. Not thread-safe.

    Outcomes from `outcome_cutoff` on and predictions from `prediction_cutoff` on are excluded.
    Only the reader's own methods replace `schema` and `layout`, as they discover new label, decision and slice values
    or repeated outcomes. A caller must store both with the counts that it has read.
    """

    def __init__(
        self,
        database: Database,
        model: Model,
        *,
        schema: SourceSchema,
        layout: Layout,
        outcome_cutoff: float,
        prediction_cutoff: float,
    ) -> None:
        self.database, self.model, self._schema, self._layout = database, model, schema, layout
        self.outcome_cutoff, self.prediction_cutoff = outcome_cutoff, prediction_cutoff

    @property
    def schema(self) -> SourceSchema:
        return self._schema

    @property
    def layout(self) -> Layout:
        return self._layout

    def get_tables(self, start: float) -> SourceTables:
        """Return the SQL builder for times from `start` to the prediction cutoff."""
        return SourceTables(
            dialect=self.database.dialect,
            model=self.model,
            schema=self.schema,
            time_range=(start, self.prediction_cutoff),
        )

    def read_counts(
        self, period: Period, *, is_backfill: bool = False, progress: ProgressCallback | None = None
    ) -> Counts:
        """Read all counts of `period`. Only a backfill runs statements in parallel."""
        counts = Counts(self.layout)
        if not self.schema.has_prediction_times:
            return counts
        plan = list(self._plan_statements(period, is_backfill))
        is_parallel = is_backfill and len(plan) > 1 and self._is_worth_parallelizing(period)
        queries: list[AggregateQuery] = []

        def iter_statements() -> Iterator[Statement]:
            for statement_period, row_filter in plan:  # built lazily, to use the latest schema and layout
                queries.append(self._build_query(statement_period, row_filter))
                yield queries[-1].build_statement()

        with closing(self.database.iter_aggregates(iter_statements(), parallel=is_parallel)) as results:
            for index, result in enumerate(results):
                for chunk in self._fetch_validated_result(queries[index], result).split_by_hour():
                    counts = counts.apply_change(CountsChange(self._decode_result(queries[index], chunk)))
                del result, chunk  # free them before waiting for the next result
                if progress:
                    progress((index + 1) / len(plan))
        return replace(counts, layout=self.layout)

    def read_initial_counts(self, period: Period, progress: ProgressCallback | None = None) -> Counts:
        """Backfill `period`, keeping the most frequent values of a slice column that has more than MAX_SLICE_VALUES."""
        self._discover_slice_values(period, sampled=True)
        sampled_layout = self.layout
        counts = self.read_counts(period, is_backfill=True, progress=progress)
        if counts.layout.pooled_columns == sampled_layout.pooled_columns:
            return counts
        # The sample underestimated a column's cardinality, so its earliest values were kept, not its most frequent.
        self._layout = sampled_layout
        self._discover_slice_values(period, sampled=False)
        return self.read_counts(period, is_backfill=True, progress=progress)

    def read_recent_counts(self, period: Period) -> Counts:
        """Read the few newest hours in one statement, with the narrowest time filters."""
        start, end = self._get_time_bounds(period)
        row_filter = self.get_tables(start).prediction_time.build_range_condition(start, end, is_recent=True)
        query = replace(self._build_query(period, row_filter), outcomes_since=start - _MAX_OUTCOME_LEAD_SECONDS)
        tables = self._read_tables(query)
        return Counts(self.layout).apply_change(CountsChange(tables))

    def read_outcome_delta(self, period: Period, since: float) -> CountTables:
        """Return the change to the counts of `period` caused by the outcomes dated in `[since, outcome_cutoff)`."""
        if not self.database.dialect.has_indexes and self.model.maturity_hours is not None:
            # A warehouse scans the whole period, so the few outcomes that arrive after maturity are left to audits.
            period = Period(max(period.start, int(since // SECONDS_PER_HOUR) - self.model.maturity_hours), period.end)
        start, end = self._get_time_bounds(period)
        tables = self.get_tables(start)
        if tables.outcome_time is None or since >= self.outcome_cutoff or start >= end:
            return CountTables()
        is_recent, id_subquery = self.prediction_cutoff - since < SECONDS_PER_DAY, None
        has_new_outcome = tables.outcome_time.build_range_condition(since, self.outcome_cutoff, is_recent=is_recent)
        if tables.is_joined:
            outcome_id = tables.build_column_sql("outcomes.id")
            id_subquery = f"SELECT {outcome_id} FROM {tables.outcomes_sql} WHERE {has_new_outcome}"
            has_new_outcome = f"{tables.build_column_sql('predictions.id')} IN ({id_subquery})"
        # The condition on the outcomes is far more selective than the index on the prediction time.
        time = replace(tables.prediction_time, sql=tables.dialect.build_index_bypass_sql(tables.prediction_time.sql))
        deltas = []
        for chunk in _split_period(period, self._build_result_format().max_hours // 2):
            row_filter = f"{has_new_outcome} AND {time.build_coarse_range_condition(*self._get_time_bounds(chunk))}"
            query = replace(
                self._build_query(chunk, row_filter),
                outcomes_since=start - _MAX_OUTCOME_LEAD_SECONDS,
                id_subquery=id_subquery,
            )
            deltas += [self._read_tables(query), self._read_tables(replace(query, outcome_cutoff=since)).negate_sums()]
        return CountTables.from_sum(deltas)

    def find_boundary_time(
        self, key: str, start: float, end: float | None = None, *, last: bool = False
    ) -> float | None:
        """See `introspection.find_boundary_time`. `end` defaults to the prediction cutoff."""
        return introspection.find_boundary_time(
            self.database, self.get_tables(start), key, start, end or self.prediction_cutoff, last=last
        )

    def find_outcome_cutoff(self, since: float, now: float) -> float:
        """Return the second after the newest outcome in `[since, now)`, at most `now`; `since` if there is none."""
        tables = self.get_tables(since)
        if (time := tables.outcome_time) is None:
            return now
        condition = time.build_range_condition(since, now, is_recent=now - since < SECONDS_PER_DAY)
        newest = self.database.fetch_value(f"SELECT MAX({time.epoch_sql}) FROM {tables.outcomes_sql} WHERE {condition}")
        return since if newest is None else min(now, math.floor(newest) + 1)

    def count_rows(self, period: Period) -> int:
        """Return the number of predictions in `period`, without joining the outcomes."""
        return int(self.database.fetch_value(f"SELECT COUNT(*) FROM {self._build_from_where_sql(period)}"))

    def count_rows_by_hour(self, period: Period) -> NDArray[np.int64]:
        """Like `count_rows`, with shape (period.hour_count,)."""
        time = self.get_tables(period.start * SECONDS_PER_HOUR).prediction_time
        hour_sql = self.database.dialect.build_floor_division_sql(time.epoch_sql, SECONDS_PER_HOUR)
        row_counts = np.zeros(period.hour_count, np.int64)
        for hour, row_count in self.database.fetch_rows(
            "SELECT hour_index, COUNT(*) "
            f"FROM (SELECT {hour_sql} AS hour_index FROM {self._build_from_where_sql(period)}) period_rows "
            "GROUP BY hour_index"
        ):
            row_counts[np.clip(int(hour) - period.start, 0, period.hour_count - 1)] += row_count
        return row_counts

    def detect_text_time_order(self) -> None:
        """Record in `schema` which text time columns sort chronologically, so that a tick can filter them by minute."""
        self._schema = introspection.detect_text_time_order(
            self.database,
            self.get_tables(self.prediction_cutoff - SECONDS_PER_DAY),
            since=self.prediction_cutoff - _MAX_CLOCK_SKEW_SECONDS - SECONDS_PER_HOUR,
        )

    def _discover_slice_values(self, period: Period, *, sampled: bool) -> None:
        """Add the slice values to `layout`, so that the query can combine small columns and pool large ones."""
        tables = self.get_tables(period.start * SECONDS_PER_HOUR)
        for column in self.layout.slices if self.schema.has_prediction_times else ():
            value = tables.dialect.build_text_sql(tables.build_column_sql(f"slices.{column}"))
            for limit in (f" LIMIT {introspection.VALUE_SAMPLE_ROWS}", "") if sampled else ("",):
                rows = self.database.fetch_undecoded_rows(
                    f"SELECT slice_value, COUNT(*) FROM (SELECT {value} AS slice_value "
                    f"FROM {self._build_from_where_sql(period)}{limit}) period_rows "
                    f"GROUP BY slice_value ORDER BY COUNT(*) DESC, slice_value LIMIT {MAX_SLICE_VALUES + 1}"
                )
                if len(rows) < MAX_SLICE_VALUES / 2:  # far enough below the limit to trust a sample
                    break
            names = [encode_slice_name(value) for value, _ in rows]
            self._index_slice_values(column, names, np.array([row_count for _, row_count in rows]))

    def _index_slice_values(self, column: str, names: list[str], row_counts: NDArray[Any]) -> NDArray[np.int64]:
        """Return each name's index in `layout.slices[column]`, after appending the new names, most frequent first.

        Names beyond MAX_SLICE_VALUES get the index of POOLED_SLICE. A name with no rows is not appended.
        """
        indexes = {name: index for index, name in enumerate(self.layout.slices[column])}
        for _, name in sorted((-count, name) for name, count in zip(names, row_counts.tolist(), strict=True) if count):
            if name not in indexes:
                indexes.setdefault(name if len(indexes) < MAX_SLICE_VALUES else POOLED_SLICE, len(indexes))
        self._layout = replace(self.layout, slices=self.layout.slices | {column: tuple(indexes)})
        return np.array([indexes.get(name, indexes.get(POOLED_SLICE, 0)) for name in names], dtype=np.int64)

    def _get_time_bounds(self, period: Period) -> tuple[float, float]:
        return period.start * SECONDS_PER_HOUR, min(period.end * SECONDS_PER_HOUR, self.prediction_cutoff)

    def _build_from_where_sql(self, period: Period) -> str:
        """Return the FROM item and the WHERE clause that select the predictions of `period`."""
        tables = self.get_tables(period.start * SECONDS_PER_HOUR)
        condition = tables.prediction_time.build_range_condition(*self._get_time_bounds(period))
        return f"{tables.predictions_sql} WHERE {condition}"

    def _build_result_format(self) -> ResultFormat:
        return build_result_format(self.model, self.layout, self.database.dialect)

    def _build_query(self, period: Period, row_filter: str) -> AggregateQuery:
        start, end = self._get_time_bounds(period)
        return AggregateQuery(
            tables=self.get_tables(start),
            result_format=self._build_result_format(),
            period=period,
            end_time=end,
            row_filter=row_filter,
            outcome_cutoff=self.outcome_cutoff,
        )

    def _read_tables(self, query: AggregateQuery) -> CountTables:
        return self._decode_result(query, self._fetch_validated_result(query))

    def _fetch_validated_result(self, query: AggregateQuery, result: QueryResult | None = None) -> QueryResult:
        """Update `schema` and repeat `query` while its result has join duplicates or an unknown label or decision."""
        for _ in range(_MAX_QUERY_ATTEMPTS):
            if result is None:
                query = replace(query, tables=replace(query.tables, schema=self.schema))
                result = self.database.fetch_aggregates(*query.build_statement())
            if result.has_join_duplicates:
                self._schema = replace(self.schema, has_multiple_outcomes=True)
            elif not result.has_code(get_unknown_code(self.model)):
                return result
            elif query.tables.schema == self.schema:
                self._schema = introspection.detect_value_codes(self.database, query.tables, sampled=False)
            result = None
        keys = [key for key in ("outcomes.label", "predictions.decision") if key in self.schema.columns]
        raise DataError(
            f"{' or '.join(f'{key} ({self.schema.columns[key]})' for key in keys)} still has unmatched values after "
            f"{_MAX_QUERY_ATTEMPTS} attempts. Cast the column to text in a `query`."
        )

    def _decode_result(self, query: AggregateQuery, result: QueryResult) -> CountTables:
        """Convert `result` to count tables, and add its new slice values to `layout`."""
        chunks = {name: [np.zeros(0, dtype)] for name, dtype in TABLE_DTYPES.items()}
        for grouping_set, fields in zip(query.result_format.grouping_sets, result.tables, strict=True):
            columns = _decode_key_fields(query, fields)
            is_counted = columns["is_counted"]
            if grouping_set == LABEL_GROUPING_SET:
                chunks["labels"].append(_build_label_table(columns, self.layout))
                reasons = np.full(len(is_counted), FAULT_REASONS.index("label_unrecognised"))
                is_unrecognised = is_counted & (fields["label"] == UNRECOGNISED_CODE)
                chunks["faults"] += [
                    _build_table("faults", ~columns["is_valid"], columns),
                    _build_table("faults", is_unrecognised, columns | {"reason": reasons}),
                ]
            if grouping_set.score_class is not None:
                chunks["scores"].append(_build_score_table(columns, self.layout, grouping_set.score_class))
            for index, column in enumerate(grouping_set.slice_columns):
                values = fields[f"value_{index}"].astype(np.intp)
                row_counts = np.bincount(values[is_counted], columns["row_count"][is_counted], len(result.slice_names))
                slice_keys = {
                    "column": np.full(len(values), list(self.layout.slices).index(column)),
                    "value": self._index_slice_values(column, result.slice_names, row_counts)[values],
                    "lag": columns["lag"] * columns["is_minority"],
                }
                chunks["slices"].append(_build_table("slices", is_counted, columns | slice_keys))
        return CountTables.from_function(lambda name: aggregate_table(concatenate_tables(chunks[name])))

    def _get_statement_row_limit(self) -> int:
        result_format = self._build_result_format()
        column_count = max(_SQLITE_NARROW_ROW_COLUMNS, len(result_format.numeric_columns + result_format.text_columns))
        return _SQLITE_STATEMENT_ROWS * _SQLITE_NARROW_ROW_COLUMNS // column_count

    def _is_worth_parallelizing(self, period: Period) -> bool:
        """Return False on SQLite if `period` has too few rows to amortize the start of the worker processes."""
        if not self.database.dialect.lacks_hash_operators:
            return True
        tables = self.get_tables(period.start * SECONDS_PER_HOUR)
        condition = tables.prediction_time.build_coarse_range_condition(*self._get_time_bounds(period))
        offset = self._get_statement_row_limit() * (_SQLITE_MIN_PARALLEL_STATEMENTS - 1)
        return bool(
            self.database.fetch_value(
                f"SELECT 1 FROM {tables.predictions_sql} WHERE {condition} LIMIT 1 OFFSET {offset}"
            )
        )

    def _plan_statements(self, period: Period, is_backfill: bool) -> Iterator[tuple[Period, str]]:
        """Yield each statement's period and row filter.

        A statement on a server may scan every outcome, so the plan has as few as possible.
        On indexed SQLite tables it has many short ones, because each blocks the writer.
        """
        dialect, result_format = self.database.dialect, self._build_result_format()
        max_hours = max(1, min(result_format.max_hours // 2, _STATEMENT_HOURS // len(result_format.grouping_sets)))
        if period.hour_count > 2 * HOURS_PER_DAY:  # long enough to be worth trimming to the hours that have rows
            first_time, last_time = (
                self.find_boundary_time("predictions.time", *self._get_time_bounds(period), last=last)
                for last in (False, True)
            )
            if first_time is None or last_time is None:
                return
            is_text = self.schema.time_formats["predictions.time"].kind == "text"
            margin_hours = MAX_UTC_OFFSET_HOURS - MIN_UTC_OFFSET_HOURS if is_text else 1
            period = Period(
                max(period.start, int(first_time // SECONDS_PER_HOUR) - margin_hours),
                min(period.end, int(last_time // SECONDS_PER_HOUR) + 1 + margin_hours),
            )
        is_indexed = {"predictions.time", "outcomes.id"}.isdisjoint(self.schema.unindexed_columns)
        splits_by_row_count = dialect.lacks_hash_operators and is_indexed
        max_worker_count = MAX_WORKER_PROCESSES if dialect.lacks_hash_operators else dialect.max_parallel_queries
        worker_count = max_worker_count if is_backfill and not splits_by_row_count else 1
        chunk_count = worker_count * math.ceil(period.hour_count / max_hours / worker_count)
        for chunk in _split_period(period, math.ceil(period.hour_count / max(1, chunk_count))):
            start, end = self._get_time_bounds(chunk)
            time = self.get_tables(start).prediction_time
            lower, upper = time.build_coarse_range_condition(start, None), time.build_coarse_range_condition(None, end)
            split_points = self._find_split_points(time.sql, lower, upper) if splits_by_row_count else []
            lower_conditions = [lower, *(f"{time.sql} >= {point}" for point in split_points)]
            upper_conditions = [*(f"{time.sql} < {point}" for point in split_points), upper]
            for conditions in zip(lower_conditions, upper_conditions, strict=True):
                yield chunk, " AND ".join(conditions)

    def _find_split_points(self, column: str, lower_condition: str, upper_condition: str) -> list[str]:
        """Return literals of `column` that are one statement's row limit apart. Counts are additive over any split."""
        literals: list[str] = []
        while value := self.database.fetch_value(
            f"SELECT {column} FROM {self.get_tables(0).predictions_sql} WHERE {lower_condition} AND {upper_condition} "
            f"ORDER BY {column} LIMIT 1 OFFSET {self._get_statement_row_limit()}"
        ):
            literals.append(self.database.dialect.build_literal(value))
            lower_condition = f"{column} > {literals[-1]}"
        return literals


def _split_period(period: Period, max_hours: int) -> list[Period]:
    boundaries = [*range(period.start, period.end, max(1, max_hours)), period.end]
    return [Period(start, end) for start, end in pairwise(boundaries)]


def _decode_key_fields(query: AggregateQuery, fields: Columns) -> Columns:
    """Convert one grouping set's `fields` to count table columns, and add three masks.

    `is_minority` marks minority labels and `is_valid` the groups without a fault. `is_counted` marks the groups that
    belong in `labels` and `slices`: the valid ones, and those with only a score fault if the decision is logged.
    """
    model, reason = query.tables.model, _get_fault_reasons(fields)
    is_labelled = fields["label"] >= FIRST_CLASS_CODE
    label = np.where(is_labelled, fields["label"] - FIRST_CLASS_CODE, UNLABELLED)
    is_minority = is_labelled & (label != query.result_format.layout.background)
    if model.outcomes.time:
        lag = np.where(is_minority, fields["lag"], LAG_STEPS[np.minimum(fields["lag"], len(LAG_STEPS) - 1)])
    else:
        lag = is_labelled * (model.maturity_hours or 0)
    weight = fields.get("weight", fields["row_count"])
    return {
        "weight": weight,
        "ipw_sum": weight,
        "ipw_squared_sum": fields["row_count"],
        **fields,
        "hour": fields["hour"] + query.period.start,
        "lag": lag,
        "label": label,
        "decision": fields["decision"] - FIRST_CLASS_CODE,
        "bin": fields["bin"] - BIN_OFFSET,
        "reason": reason,
        "is_minority": is_minority,
        "is_valid": reason < 0,
        "is_counted": reason < (len(SCORE_FAULTS) if model.predictions.decision else 0),
    }


def _get_fault_reasons(fields: Columns) -> NDArray[np.int64]:
    """Return each group's index into FAULT_REASONS, or -1 if it has no fault."""
    masks = {
        "label_conflict": fields["label"] == CONFLICT_CODE,
        "decision_unknown": fields["decision"] < FIRST_CLASS_CODE,
        **{fault.name.lower(): fields["bin"] == fault.value for fault in FaultCode if fault != FaultCode.NONE},
    }
    return np.select(list(masks.values()), [FAULT_REASONS.index(reason) for reason in masks], -1)


def _build_label_table(columns: Columns, layout: Layout) -> Table:
    is_scored = (columns["label"] != UNLABELLED) & columns["is_valid"] & ("loss" in columns)
    loss = columns.get("loss", 0) * is_scored
    # As in scikit-learn, the Brier score of two classes is half the sum of their squared errors.
    brier = columns["brier"] * is_scored / (2 if len(layout.classes) == 2 else 1) if "brier" in columns else loss
    true_class_bin = np.where(columns["is_minority"] & columns["is_valid"], columns["bin"], NO_BIN)
    label_columns = {"bin": true_class_bin, "scored": columns["ipw_sum"] * is_scored, "loss": loss, "brier": brier}
    return _build_table("labels", columns["is_counted"], columns | label_columns)


def _build_score_table(columns: Columns, layout: Layout, score_class: int) -> Table:
    score_keys = {
        "of_class": np.full(len(columns["row_count"]), score_class),
        "truth": np.where(columns["label"] == UNLABELLED, UNLABELLED, columns["label"] == score_class),
        "flagged": columns["decision"] != layout.background,
    }
    return _build_table("scores", columns["is_valid"], columns | score_keys)


def _build_table(table_name: str, mask: NDArray[np.bool_], columns: Columns) -> Table:
    indexes = np.flatnonzero(mask)
    table = np.zeros(len(indexes), TABLE_DTYPES[table_name])
    for name in table.dtype.names or ():
        table[name] = columns[name][indexes]
    return table
