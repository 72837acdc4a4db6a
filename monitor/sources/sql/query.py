"""Builds the aggregate query, whose result `query_result` describes.

The query has four nested levels:

    joined_rows    each prediction with its outcome; the only level that references the user's columns
    derived_rows   hour, label, lag, decision and fault code
    keyed_rows     for each grouping set, the group key and the terms of each sum
    the result     GROUP BY the group key and the slice values
"""

import math
import sys
from dataclasses import dataclass

import numpy as np

from monitor.config import Model
from monitor.counts import Layout
from monitor.counts.slice_names import POOLED_SLICE, decode_slice_name
from monitor.sources.sql.codes import build_code_sql, get_unknown_code
from monitor.sources.sql.dialects.base import Dialect
from monitor.sources.sql.query_result import (
    BIN_OFFSET,
    CONFLICT_CODE,
    FIRST_CLASS_CODE,
    IGNORED_KEY,
    LABEL_GROUPING_SET,
    MAX_LAG_HOURS,
    NULL_CODE,
    PREDICTION_COUNT_KEY,
    FaultCode,
    GroupingSet,
    ResultFormat,
)
from monitor.sources.sql.schema import SourceTables, get_score_keys
from monitor.stats.grid import BINS_PER_SCALE, MAX_BIN, MIN_BIN, Grid
from monitor.time_utils import SECONDS_PER_HOUR, Period

# Derived: exceeds every label code, given MAX_CLASSES. An outcome is packed as `epoch milliseconds × radix + code`.
_CODE_RADIX = 64
# Policy: limits that keep every sum finite. A larger margin or weight is a fault; a smaller probability is read as 1.
_MAX_ABSOLUTE_VALUE = 1e30
_MIN_LABEL_PROBABILITY = 1e-12

_SqlColumns = dict[str, str]  # SQL expressions by alias


@dataclass(frozen=True, kw_only=True)
class _OutcomeJoin:
    clause: str = ""  # follows the predictions table in FROM
    columns: _SqlColumns  # selected from the join; `label_sql` and `outcome_time_sql` reference these aliases
    label_sql: str
    outcome_time_sql: str | None
    may_duplicate_rows: bool = False


def build_result_format(model: Model, layout: Layout, dialect: Dialect) -> ResultFormat:
    predictions, is_probability = model.predictions, bool(layout.grid and layout.grid.max_score)
    sum_conditions = {
        "weight": predictions.weight,
        "ipw_sum": predictions.label_probability,
        "ipw_squared_sum": predictions.weight or predictions.label_probability,
        "score": layout.grid,
        "loss": is_probability,
        "brier": is_probability and predictions.scores,
    }
    return ResultFormat(
        layout=layout,
        scored_classes=tuple(get_score_keys(model)),
        sum_columns=tuple(name for name, is_needed in sum_conditions.items() if is_needed),
        is_row_level=dialect.lacks_hash_operators and bool(layout.grid or layout.slices),  # multiple grouping sets
    )


@dataclass(frozen=True, kw_only=True)
class AggregateQuery:
    """Counts the predictions of `period` that match `row_filter`. Times are epoch seconds."""

    tables: SourceTables
    result_format: ResultFormat
    period: Period
    end_time: float  # the end of `period`, or the prediction cutoff if that is earlier
    row_filter: str  # a condition on the predictions; rows outside `period` may match it, and get IGNORED_KEY
    outcome_cutoff: float  # outcomes from this time on are excluded
    outcomes_since: float | None = None  # a database without indexes does not read older outcomes
    id_subquery: str | None = None  # selects a superset of the matching ids, more cheaply than `row_filter`

    def build_statement(self) -> tuple[str, ResultFormat]:
        """Return the arguments of `Database.fetch_aggregates`."""
        tables, join = self.tables, self._build_outcome_join()
        joined_rows = self._build_subquery(
            self._build_source_columns(join), f"{tables.predictions_sql} {join.clause} WHERE {self.row_filter}"
        )
        derived_rows = self._build_subquery(self._build_derived_columns(join), f"{joined_rows} joined_rows")
        build_sql = self._build_row_level_sql if self.result_format.is_row_level else self._build_grouped_sql
        sql, count_row = build_sql(f"{derived_rows} derived_rows")
        if join.may_duplicate_rows:  # `parse_query_result` compares this count with the number of joined rows
            sql += f"\nUNION ALL SELECT {', '.join(count_row)} FROM {tables.predictions_sql} WHERE {self.row_filter}"
        hint = tables.dialect.build_aggregation_hint(len(self.result_format.grouping_sets))
        return hint + (tables.join_hint if self.outcomes_since else "") + sql, self.result_format

    @property
    def _score_aliases(self) -> dict[int, str]:
        return {index: f"score_{index}" for index in self.result_format.scored_classes}

    def _build_subquery(self, columns: _SqlColumns, from_clause: str) -> str:
        select_list = ",\n  ".join(f"{expression} AS {alias}" for alias, expression in columns.items())
        return f"(SELECT {select_list}\nFROM {from_clause}{self.tables.dialect.optimization_fence})"

    def _build_float_literal(self, value: float) -> str:
        return self.tables.dialect.build_literal(float(value))

    # joined_rows

    def _build_outcome_join(self) -> _OutcomeJoin:
        """Use a plain LEFT JOIN, which is fastest, unless it needs a scan or a prediction has multiple outcomes."""
        tables, dialect, schema, time = self.tables, self.tables.dialect, self.tables.schema, self.tables.outcome_time
        code = build_code_sql(dialect, tables.build_column_sql("outcomes.label"), schema.label_codes, tables.model)
        is_after_cutoff = f"- {self._build_float_literal(self.outcome_cutoff)} >= 0"  # not true of a NULL or blank time
        columns = {"outcome_code": code} | ({"outcome_epoch": time.epoch_sql} if time else {})
        label_as_of = f"CASE WHEN outcome_epoch {is_after_cutoff} THEN {NULL_CODE} ELSE outcome_code END"
        label, outcome_time = (label_as_of, "outcome_epoch") if time else ("outcome_code", None)
        if not tables.is_joined:
            return _OutcomeJoin(columns=columns, label_sql=label, outcome_time_sql=outcome_time)

        prediction_id, outcome_id = tables.build_column_sql("predictions.id"), tables.build_column_sql("outcomes.id")
        lookup_key = dialect.build_lookup_key_sql(prediction_id)
        filters = []
        if time and not dialect.has_indexes:
            in_range = time.build_coarse_range_condition(self.outcomes_since, self.outcome_cutoff)
            filters.append(f"({in_range} OR {time.sql} IS NULL)")
        is_indexed = "outcomes.id" not in schema.unindexed_columns
        # SQLite has no hash join, and a warehouse might hash every outcome to join the few rows of a tick.
        is_plain_join_fast = (
            is_indexed if dialect.lacks_hash_operators else dialect.has_indexes or self.outcomes_since is None
        )
        if is_plain_join_fast and not schema.has_multiple_outcomes:
            outcomes = f"(SELECT * FROM {tables.outcomes_sql} WHERE {filters[0]}) o" if filters else tables.outcomes_sql
            return _OutcomeJoin(
                clause=f"LEFT JOIN {outcomes} ON {outcome_id} = {lookup_key}",
                columns=columns,
                label_sql=label,
                outcome_time_sql=outcome_time,
                may_duplicate_rows=True,
            )

        # Reduce each prediction's outcomes to one number: the latest, or without times their common class.
        if time:
            seconds = f"COALESCE({time.epoch_sql}, 0)"
            filters.append(f"NOT ({seconds} {is_after_cutoff})")
            milliseconds = f"CASE WHEN {seconds} > 0 THEN {seconds} * {self._build_float_literal(1000)} ELSE 0 END"
            aggregate = f"MAX({dialect.build_floor_sql(milliseconds)} * {_CODE_RADIX} + {code})"
            label = (
                f"packed_outcome - {dialect.build_floor_division_sql('packed_outcome', _CODE_RADIX)} * {_CODE_RADIX}"
            )
            outcome_time = dialect.build_floor_division_sql("packed_outcome", 1000 * _CODE_RADIX)
        else:
            class_code = f"CASE WHEN {code} >= {FIRST_CLASS_CODE} THEN {code} END"
            has_conflict = f"MAX({code}) < {get_unknown_code(tables.model)} AND MIN({class_code}) < MAX({code})"
            aggregate, label = f"CASE WHEN {has_conflict} THEN {CONFLICT_CODE} ELSE MAX({code}) END", "packed_outcome"
        if dialect.lacks_hash_operators and is_indexed:
            condition = " AND ".join([f"{outcome_id} = {lookup_key}", *filters])
            clause, packed_outcome = "", f"(SELECT {aggregate} FROM {tables.outcomes_sql} WHERE {condition})"
        else:
            ids = self.id_subquery or f"SELECT {prediction_id} FROM {tables.predictions_sql} WHERE {self.row_filter}"
            clause, packed_outcome = (
                f"LEFT JOIN (SELECT {outcome_id} AS id, {aggregate} AS packed_outcome FROM {tables.outcomes_sql} "
                f"WHERE {' AND '.join([*filters, f'{outcome_id} IN ({ids})'])} GROUP BY {outcome_id}) "
                f"outcomes_by_id ON outcomes_by_id.id = {lookup_key}",
                "outcomes_by_id.packed_outcome",
            )
        return _OutcomeJoin(
            clause=clause,
            columns={"packed_outcome": packed_outcome},
            label_sql=f"COALESCE({label}, {NULL_CODE})",
            outcome_time_sql=outcome_time,
        )

    def _build_source_columns(self, join: _OutcomeJoin) -> _SqlColumns:
        tables, model, dialect = self.tables, self.tables.model, self.tables.dialect
        columns = {"prediction_epoch": tables.prediction_time.epoch_sql, **join.columns}
        if score_keys := get_score_keys(model):
            columns |= {self._score_aliases[index]: tables.build_number_sql(key) for index, key in score_keys.items()}
            columns["has_null_score"] = " OR ".join(
                f"{tables.build_column_sql(key)} IS NULL" for key in score_keys.values()
            )
        if model.predictions.decision:
            decision = tables.build_column_sql("predictions.decision")
            columns["logged_decision_code"] = build_code_sql(dialect, decision, tables.schema.decision_codes, model)
        if model.predictions.weight:
            columns["raw_weight"] = tables.build_number_sql("predictions.weight")
        if model.predictions.label_probability:
            columns["raw_probability"] = tables.build_number_sql("predictions.label_probability")
        for index, (column, names) in enumerate(self.result_format.layout.slices.items()):
            value = dialect.build_text_sql(tables.build_column_sql(f"slices.{column}"))
            columns[f"slice_{index}"] = self._build_pooling_sql(value, names) if POOLED_SLICE in names else value
        return columns

    def _build_pooling_sql(self, column: str, names: tuple[str, ...]) -> str:
        """Replace the values that are not in `names` by one placeholder, to keep the result small.

        The reader pools every value that is not in `names`. So any such value serves as the placeholder, and values
        too long for the dialect's `max_literal_bytes` can pass through.
        """
        dialect = self.tables.dialect
        values = [value for name in names if name != POOLED_SLICE and (value := decode_slice_name(name)) is not None]
        placeholder = dialect.build_text_literal(min({str(number) for number in range(len(names))}.difference(values)))
        literals, length_condition = [placeholder], ""
        remaining_bytes = dialect.max_literal_bytes // len(self.result_format.layout.pooled_columns)
        for value in sorted(filter(dialect.can_store_text, values), key=len):
            literal = dialect.build_text_literal(value)
            remaining_bytes -= len(literal.encode())
            if remaining_bytes < 0:
                length_condition = f" AND {dialect.build_length_sql(column)} < {len(value)}"
                break
            literals.append(literal)
        is_pooled = f"{column} NOT IN ({', '.join(literals)}){length_condition}"
        return f"CASE WHEN {is_pooled} THEN {placeholder} ELSE {column} END"

    # derived_rows

    def _build_derived_columns(self, join: _OutcomeJoin) -> _SqlColumns:
        dialect, predictions = self.tables.dialect, self.tables.model.predictions
        start, end = self.period.start * SECONDS_PER_HOUR, math.ceil(self.end_time)
        in_period = f"prediction_epoch >= {start} AND prediction_epoch < {end}"
        hour = dialect.build_floor_division_sql("prediction_epoch", SECONDS_PER_HOUR)
        outcome_hour = join.outcome_time_sql and dialect.build_floor_division_sql(
            join.outcome_time_sql, SECONDS_PER_HOUR
        )
        build_decision = self._build_argmax_decision_sql if predictions.scores else self._build_threshold_decision_sql
        columns = {
            "hour_index": f"CASE WHEN {in_period} THEN {hour} - {self.period.start} END",
            "label_code": join.label_sql,
            "lag_hours": f"{outcome_hour} - {hour}" if outcome_hour else "0",
            "decision_code": "logged_decision_code" if predictions.decision else build_decision(),
            "fault_code": self._build_fault_sql(),
        }
        if predictions.weight:
            columns["weight"] = f"CASE WHEN {self._valid_weight_condition} THEN raw_weight END"
        if predictions.label_probability:
            columns["label_probability"] = (
                f"CASE WHEN raw_probability > {self._build_float_literal(_MIN_LABEL_PROBABILITY)} "
                "AND raw_probability <= 1 THEN raw_probability ELSE 1 END"
            )
        slice_aliases = (f"slice_{index}" for index in range(len(self.result_format.layout.slices)))
        return columns | {alias: alias for alias in (*self._score_aliases.values(), *slice_aliases)}

    def _build_threshold_decision_sql(self) -> str:
        model, steps = self.tables.model, self.tables.model.threshold_steps
        threshold = self._build_threshold_literal(steps[0].value if steps else model.fixed_threshold)
        if cases := [
            f"WHEN prediction_epoch >= {self._build_float_literal(step.start.timestamp())} "
            f"THEN {self._build_threshold_literal(step.value)}"
            for step in reversed(steps[1:])
        ]:
            threshold = f"CASE {' '.join(cases)} ELSE {threshold} END"
        operator = ">=" if model.ties == "positive" else ">"
        return f"CASE WHEN score_1 {operator} {threshold} THEN {FIRST_CLASS_CODE + 1} ELSE {FIRST_CLASS_CODE} END"

    def _build_threshold_literal(self, threshold: float) -> str:
        """A single-precision score ties with `threshold` if it equals the float32 nearest to `threshold`."""
        is_rounded = self.tables.schema.is_single_precision and abs(threshold) < _MAX_ABSOLUTE_VALUE
        tied_values = [threshold, float(np.float32(threshold)) if is_rounded else threshold]
        return self._build_float_literal(min(tied_values) if self.tables.model.ties == "positive" else max(tied_values))

    def _build_argmax_decision_sql(self) -> str:
        """The first class with the maximum score."""
        scores = list(self._score_aliases.values())
        cases = [
            f"WHEN {' AND '.join(f'{score} >= {other}' for other in scores[index + 1 :])} "
            f"THEN {FIRST_CLASS_CODE + index}"
            for index, score in enumerate(scores[:-1])
        ]
        return f"CASE {' '.join(cases)} ELSE {FIRST_CLASS_CODE + len(scores) - 1} END"

    @property
    def _valid_weight_condition(self) -> str:
        return f"raw_weight BETWEEN 0 AND {self._build_float_literal(_MAX_ABSOLUTE_VALUE)}"

    def _build_fault_sql(self) -> str:
        """The row's FaultCode; the first matching condition applies."""
        predictions, grid, dialect = self.tables.model.predictions, self.result_format.layout.grid, self.tables.dialect
        faults: dict[str, FaultCode] = {}  # by condition
        if predictions.weight:
            faults[f"raw_weight IS NULL OR NOT ({self._valid_weight_condition})"] = FaultCode.WEIGHT_INVALID
        if predictions.label_probability:
            is_nan = dialect.build_is_nan_sql("raw_probability")
            faults[f"(raw_probability < 0 OR raw_probability > 1) AND NOT ({is_nan})"] = FaultCode.WEIGHT_INVALID
        if grid:
            bounds = (0, grid.max_score) if grid.max_score else (-_MAX_ABSOLUTE_VALUE, _MAX_ABSOLUTE_VALUE)
            low, high, max_finite = map(self._build_float_literal, (*bounds, sys.float_info.max))
            scores = self._score_aliases.values()
            is_nan = " OR ".join(f"{score} IS NULL OR {dialect.build_is_nan_sql(score)}" for score in scores)
            faults |= {
                " AND ".join(f"{score} BETWEEN {low} AND {high}" for score in scores): FaultCode.NONE,
                "has_null_score": FaultCode.SCORE_NULL,
                is_nan: FaultCode.SCORE_NOT_A_NUMBER,
                " OR ".join(f"ABS({score}) > {max_finite}" for score in scores): FaultCode.SCORE_INFINITE,
            }
        cases = " ".join(f"WHEN {condition} THEN {fault}" for condition, fault in faults.items())
        default = FaultCode.SCORE_OUT_OF_RANGE if grid else FaultCode.NONE
        return f"CASE {cases} ELSE {default} END" if cases else str(default)

    # keyed_rows

    def _build_grouping_set_columns(self, set_index: int, grouping_set: GroupingSet) -> _SqlColumns:
        """Return the group key, the slice values, and a column `<name>_term` for each sum of `grouping_set`."""
        predictions, layout = self.tables.model.predictions, self.result_format.layout
        weight = "weight" if predictions.weight else "1"
        ipw = f"({weight} / label_probability)" if predictions.label_probability else weight
        terms = {"weight": weight, "ipw_sum": ipw, "ipw_squared_sum": f"{ipw} * {ipw}"}
        background_code = FIRST_CLASS_CODE + layout.background
        is_minority = f"label_code >= {FIRST_CLASS_CODE} AND label_code <> {background_code}"
        lag = f"CASE WHEN lag_hours > {MAX_LAG_HOURS} THEN {MAX_LAG_HOURS} ELSE lag_hours END"
        fields = {"set_index": str(set_index), "label": "label_code", "decision": "decision_code", "bin": "fault_code"}
        columns = {
            f"value_{index}": f"slice_{list(layout.slices).index(name)}"
            for index, name in enumerate(grouping_set.slice_columns)
        }
        if grouping_set == LABEL_GROUPING_SET:
            # The index into LAG_STEPS, which are a factor of sqrt(2) apart.
            lag_step = f"LN(lag_hours + 0.5) * {self._build_float_literal(2 / math.log(2))}"
            fields["lag"] = (
                f"CASE WHEN label_code < {FIRST_CLASS_CODE} THEN 0 WHEN lag_hours > 0 THEN "
                f"CASE WHEN label_code = {background_code} THEN {self.tables.dialect.build_floor_sql(lag_step)} "
                f"ELSE {lag} END ELSE 0 END"
            )
            if layout.grid:
                score = self._build_true_class_score_sql()
                fields["bin"] = (
                    "CASE WHEN fault_code > 0 THEN fault_code "
                    f"WHEN {is_minority} THEN {self._build_bin_sql(layout.grid, score)} ELSE 0 END"
                )
                terms |= self._build_loss_terms(layout.grid.max_score, score, ipw) if layout.grid.max_score else {}
        elif grouping_set.score_class is not None and layout.grid:
            score = self._score_aliases[grouping_set.score_class]
            fields["bin"] = f"CASE WHEN fault_code = 0 THEN {self._build_bin_sql(layout.grid, score)} END"
            valid_score = f"CASE WHEN fault_code = 0 THEN {score} END"
            terms["score"] = f"weight * {valid_score}" if predictions.weight else valid_score
            columns = {"unweighted_score": valid_score} if predictions.weight else {}
            if predictions.scores:  # one-vs-rest
                fields["label"] = (
                    f"CASE WHEN label_code < {FIRST_CLASS_CODE} "
                    f"OR label_code = {FIRST_CLASS_CODE + grouping_set.score_class} THEN label_code "
                    f"ELSE {self.result_format.get_other_class_code(grouping_set.score_class)} END"
                )
                fields["decision"] = (
                    f"CASE WHEN decision_code IN ({NULL_CODE}, {background_code}) THEN decision_code "
                    f"ELSE {self.result_format.get_other_class_code(layout.background)} END"
                )
        else:
            fields["lag"] = f"CASE WHEN {is_minority} AND lag_hours > 0 THEN {lag} ELSE 0 END"
        term_columns = {f"{name}_term": terms[name] for name in self.result_format.sum_columns if name in terms}
        return {"group_key": self.result_format.build_key_sql(**fields), **term_columns, **columns}

    def _build_true_class_score_sql(self) -> str:
        """The score of the row's true class; with a single score column, that score."""
        if len(self._score_aliases) == 1:
            return "score_1"
        cases = [f"WHEN {FIRST_CLASS_CODE + index} THEN {score}" for index, score in self._score_aliases.items()]
        return f"CASE label_code {' '.join(cases)} ELSE score_0 END"

    def _build_bin_sql(self, grid: Grid, score: str) -> str:
        """The SQL equivalent of `grid.assign_bins(score) + BIN_OFFSET`."""
        dialect, max_score = self.tables.dialect, grid.max_score and self._build_float_literal(grid.max_score)
        link = f"LN({score} / ({max_score} - {score}))" if max_score else score
        centred = f"({link} - {self._build_float_literal(grid.centre)})" if grid.centre else link
        scaled = dialect.build_asinh_sql(f"({centred} / {self._build_float_literal(grid.scale)})")
        interior_bin = dialect.build_floor_sql(f"{BINS_PER_SCALE} * {scaled} + {BIN_OFFSET}")
        if not max_score:
            return interior_bin
        return (
            f"CASE WHEN {score} = 0 THEN {MIN_BIN + BIN_OFFSET} "
            f"WHEN {score} = {max_score} THEN {MAX_BIN + BIN_OFFSET} ELSE {interior_bin} END"
        )

    def _build_loss_terms(self, max_score: float, true_class_score: str, ipw: str) -> dict[str, str]:
        """Return the row's terms of the sums `loss` and, with a score for each class, `brier`."""

        def build_squared_error(score: str, target: str = "") -> str:
            probability = score if max_score == 1 else f"{score} / {self._build_float_literal(max_score)}"
            return self.tables.dialect.build_square_sql(f"({probability} - {target})" if target else f"({probability})")

        if len(self._score_aliases) == 1:
            errors = {"loss": build_squared_error(true_class_score, f"(label_code - {FIRST_CLASS_CODE})")}
        else:
            class_errors = [
                f"CASE WHEN label_code = {FIRST_CLASS_CODE + index} THEN {build_squared_error(score, '1')} "
                f"ELSE {build_squared_error(score)} END"
                for index, score in self._score_aliases.items()
            ]
            errors = {"loss": build_squared_error(true_class_score, "1"), "brier": " + ".join(class_errors)}
        return {
            name: f"CASE WHEN fault_code = 0 THEN {error if ipw == '1' else f'{ipw} * ({error})'} END"
            for name, error in errors.items()
        }

    # The result

    def _build_row_level_sql(self, from_clause: str) -> tuple[str, list[str]]:
        """Return the query, and the select list of the row that counts the predictions."""
        columns = self._build_grouping_set_columns(0, LABEL_GROUPING_SET)
        names = [*self.result_format.numeric_columns[1:], *self.result_format.text_columns]
        select_list = [f"COALESCE({columns['group_key']}, {IGNORED_KEY})"]
        select_list += [columns.get(f"{name}_term", name) for name in names]
        count_row = [f"{IGNORED_KEY - 1} - COUNT(*)", *["NULL"] * len(names)]
        return f"SELECT {', '.join(select_list)}\nFROM {from_clause}", count_row

    def _build_grouped_sql(self, from_clause: str) -> tuple[str, list[str]]:
        """Return the query, and the select list of the row that counts the predictions."""
        columns_by_set = [
            self._build_grouping_set_columns(index, grouping_set)
            for index, grouping_set in enumerate(self.result_format.grouping_sets)
        ]
        columns = columns_by_set[0]
        if len(columns_by_set) > 1:
            # Repeat each row for each set. A UNION ALL of one query for each set would scan the tables repeatedly.
            set_indexes = " UNION ALL ".join(f"SELECT {index} AS set_index" for index in range(len(columns_by_set)))
            from_clause += f" CROSS JOIN ({set_indexes}) set_indexes"
            columns = _merge_grouping_set_columns(columns_by_set)
        columns["group_key"] = f"COALESCE({columns['group_key']}, {IGNORED_KEY})"
        sql = (
            f"SELECT group_key, {', '.join(self._build_aggregate_columns(columns))}\n"
            f"FROM {self._build_subquery(columns, from_clause)} keyed_rows\n"
            f"GROUP BY {', '.join(['group_key', *self.result_format.text_columns])}"
        )
        return sql, [str(PREDICTION_COUNT_KEY), *self._build_aggregate_columns({})]

    def _build_aggregate_columns(self, columns: _SqlColumns) -> list[str]:
        """Return the select list after the group key. An aggregate whose input is not in `columns` is 0 or NULL."""
        result_format = self.result_format
        sums = [f"SUM({name}_term)" if f"{name}_term" in columns else "0" for name in result_format.sum_columns]
        score = "unweighted_score" if "unweighted_score" in columns else "score_term"
        bounds = [f"{function}({score})" if score in columns else "0" for function in ("MIN", "MAX")]
        values = [name if name in columns else "NULL" for name in result_format.text_columns]
        return ["COUNT(*)", *sums, *(bounds if result_format.layout.grid else []), *values]


def _merge_grouping_set_columns(columns_by_set: list[_SqlColumns]) -> _SqlColumns:
    """Combine the expressions of each alias into one CASE on `set_index`. It is NULL for a set without that alias."""
    merged = {}
    for alias in dict.fromkeys(alias for columns in columns_by_set for alias in columns):
        cases = [
            f"WHEN {index} THEN {columns[alias]}" for index, columns in enumerate(columns_by_set) if alias in columns
        ]
        merged[alias] = f"CASE set_index {' '.join(cases)} END"
    return merged
