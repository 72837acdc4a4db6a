"""Detects a model's schema and layout from small samples, and checks that the config matches the data."""

from collections import Counter
from dataclasses import replace
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.config import Model
from monitor.counts import Grid, Layout
from monitor.errors import DataError
from monitor.sources.sql import codes
from monitor.sources.sql.database import Database
from monitor.sources.sql.query_result import FIRST_CLASS_CODE, NULL_CODE
from monitor.sources.sql.schema import SourceSchema, SourceTables, get_score_keys, resolve_columns
from monitor.sources.sql.times import NULL_TIME_VALUES, detect_time_format
from monitor.time_utils import SECONDS_PER_DAY

# Policy: the sample sizes for a time format, for the score grid, and for the distinct values of a column.
TIME_SAMPLE_ROWS, _SCORE_SAMPLE_ROWS, VALUE_SAMPLE_ROWS = 1000, 5000, 20_000
# Policy: the score sample is read from the shortest of these ranges that fills it, to avoid sorting a whole table.
_SCORE_SAMPLE_DAYS = (2, 60, 100_000)
# Policy: with a smaller sample the layout is provisional, and every tick repeats the introspection.
MIN_FINAL_LAYOUT_ROWS = 200
# Policy: `score_type` is rejected if a larger fraction is out of range, both in the sample and on its first day,
# which is extended to the minimum row count.
_MAX_OUT_OF_RANGE_FRACTION, _MIN_FIRST_DAY_ROWS = 0.01, 100
# Policy: the default threshold is rejected if it flags every row of a sample of at least this size.
_MIN_THRESHOLD_CHECK_ROWS = 20


def detect_schema(database: Database, model: Model) -> SourceSchema:
    """Detect the column names, types and indexes. `fit_layout` adds the value codes and the score precision."""
    predictions, outcomes = model.predictions, model.outcomes
    fields = ["time", "score", "decision", "weight", "label_probability", *(["id"] if outcomes.is_configured else [])]
    prediction_columns = {
        **{f"predictions.{name}": getattr(predictions, name) for name in fields},
        **{f"predictions.scores.{name}": column for name, column in predictions.scores.items()},
        **{f"slices.{column}": column for column in model.slices},
    }
    outcome_columns = {"outcomes.label": outcomes.label, "outcomes.time": outcomes.time}
    if outcomes.is_configured:
        columns = resolve_columns(database, predictions, prediction_columns)
        columns |= resolve_columns(database, outcomes, outcome_columns | {"outcomes.id": outcomes.id})
    else:
        columns = resolve_columns(database, predictions, prediction_columns | outcome_columns)
    tables = SourceTables(
        dialect=database.dialect, model=model, schema=SourceSchema(columns=columns), time_range=(0, 0)
    )

    time_formats = {}
    for key in columns.keys() & {"predictions.time", "outcomes.time"}:
        values, type_code = _sample_column(database, tables, key, TIME_SAMPLE_ROWS)
        if values and all(value in NULL_TIME_VALUES for value in values):  # later rows may have times
            values, _ = _sample_column(database, tables, key, TIME_SAMPLE_ROWS, distinct=True)
        is_instant = database.dialect.is_instant_type(type_code)
        if time_format := detect_time_format(values, is_instant, f"{key} ({columns[key]})"):
            time_formats[key] = time_format
    numeric_keys = [*get_score_keys(model).values(), "predictions.weight", "predictions.label_probability"]
    text_columns = [
        key for key in numeric_keys if key in columns and _detect_type_name(database, tables, key) == "text"
    ]
    if outcomes.is_configured:
        _check_id_types(database, tables)
    unindexed_columns = [
        key
        for key in ("predictions.time", "predictions.id", "outcomes.id")
        if key in columns
        and tables.dialect.needs_full_scan(database.fetch_rows, tables.get_table_sql(key), tables.build_column_sql(key))
    ]
    return SourceSchema(
        columns=columns,
        time_formats=time_formats,
        text_columns=tuple(text_columns),
        unindexed_columns=tuple(unindexed_columns),
    )


def detect_value_codes(database: Database, tables: SourceTables, *, sampled: bool) -> SourceSchema:
    """Return `tables.schema` with a code for each label and decision value.

    With `sampled`, a column is scanned completely only if its sample lacks a class.
    """
    schema, model = tables.schema, tables.model
    updates: dict[str, Any] = {}
    for field_name, key, assign_codes in (
        ("label_codes", "outcomes.label", codes.assign_label_codes),
        ("decision_codes", "predictions.decision", codes.assign_decision_codes),
    ):
        if key not in schema.columns:
            continue
        if sampled:
            try:
                updates[field_name] = assign_codes(list(_count_values(database, tables, key, sampled=True)), model)
            except DataError:  # the sample may only lack the minority class
                updates[field_name] = ()
            if codes.has_every_class(updates[field_name], model):
                continue
        values = list(_count_values(database, tables, key, sampled=False))
        previous_values = [value for value, _ in getattr(schema, field_name)]
        try:  # keep the previous values, in case the table no longer contains the minority class
            updates[field_name] = assign_codes(list(dict.fromkeys(values + previous_values)), model)
        except DataError:  # a class was renamed
            updates[field_name] = assign_codes(values, model)
    return replace(schema, **updates)


def detect_text_time_order(database: Database, tables: SourceTables, since: float) -> SourceSchema:
    """Return `tables.schema` with the `TimeFormat.separator` of each text column, based on the rows from `since` on."""
    time_formats = dict(tables.schema.time_formats)
    for key in [key for key, time_format in time_formats.items() if time_format.kind == "text"]:
        time = tables.get_time_column(key)
        condition = time.build_coarse_range_condition(since, tables.time_range[1])
        recent_rows = f"SELECT 1 FROM {tables.get_table_sql(key)} WHERE {condition}"
        valid_separators = (
            separator
            for separator in "T "
            if not database.fetch_rows(f"{recent_rows} AND {time.build_unsortable_condition(separator)} LIMIT 1")
        )
        has_rows = database.fetch_rows(f"{recent_rows} LIMIT 1")
        time_formats[key] = replace(time.format, separator=next(valid_separators, None) if has_rows else None)
    return replace(tables.schema, time_formats=time_formats)


def find_boundary_time(
    database: Database, tables: SourceTables, key: str, start: float, end: float, *, last: bool = False
) -> float | None:
    """Return the first or last time of the column `key` in `[start, end)`, or None if there is none.

    For text with mixed UTC offsets, the result can differ from the true boundary by the range of those offsets.
    """
    if key not in tables.schema.time_formats:
        return None
    time = tables.get_time_column(key)

    def fetch_boundary(condition: str) -> list[float]:
        """Return one time, which is NaN if it cannot be parsed; or an empty list if no row matches."""
        rows = database.fetch_rows(
            f"SELECT {replace(time, sql='boundary_row.time_value').epoch_sql} "
            f"FROM (SELECT {time.sql} AS time_value FROM {tables.get_table_sql(key)} WHERE {condition} "
            f"ORDER BY {time.sql} {'DESC' if last else 'ASC'} LIMIT 1) boundary_row"
        )
        return [np.nan if seconds is None else float(seconds) for (seconds,) in rows]

    times = []
    if time.format.kind == "text":
        # Without an index the exact condition parses every row, which takes ten times as long as comparing text.
        times = fetch_boundary(time.build_coarse_range_condition(start, end))
        if not times:
            return None
        if not start <= times[0] < end:
            margin = 2 * SECONDS_PER_DAY
            edge_range = (max(start, end - margin), end) if last else (start, min(end, start + margin))
            times = fetch_boundary(time.build_range_condition(*edge_range))
    return next(iter(times or fetch_boundary(time.build_range_condition(start, end))), None)


def fit_layout(database: Database, tables: SourceTables) -> tuple[SourceSchema, Layout, bool]:
    """Fit the score grid and the background class to the earliest rows of `tables.time_range`.

    Return the completed schema, the layout, and whether the sample was large enough for both to be final.
    """
    model, schema = tables.model, detect_value_codes(database, tables, sampled=True)
    tables = replace(tables, schema=schema)
    times, scores, decision_codes = _sample_predictions(database, tables)
    has_scores, finite_scores = bool(get_score_keys(model)), scores[np.isfinite(scores)]
    if scores.size:
        _check_scores(model, times, scores)
    with np.errstate(over="ignore"):
        is_single_precision = bool(len(finite_scores) and (finite_scores.astype(np.float32) == finite_scores).all())

    if model.is_binary or model.background:
        background = model.class_names.index(model.background) if model.background else 0
    else:
        decisions = decision_codes - FIRST_CLASS_CODE if model.predictions.decision else scores.argmax(axis=1)
        background = _find_majority_class(database, tables, decisions)
    layout = Layout(
        classes=model.class_names,
        background=background,
        grid=Grid.from_scores(model.score_type, finite_scores) if has_scores else None,
        slices=dict.fromkeys(model.slices, ()),
    )
    has_all_time_formats = len(schema.time_formats) == 1 + bool(model.outcomes.time)
    is_final = has_all_time_formats and len(finite_scores if has_scores else times) >= MIN_FINAL_LAYOUT_ROWS
    return replace(schema, is_single_precision=is_single_precision), layout, is_final


def _sample_column(
    database: Database, tables: SourceTables, key: str, row_count: int, *, distinct: bool = False
) -> tuple[list[Any], Any]:
    """Return up to `row_count` non-null values of the column `key`, and the driver's code for its type."""
    column = tables.build_column_sql(key)
    result = database.fetch_result(
        f"SELECT {'DISTINCT ' * distinct}{column} FROM {tables.get_table_sql(key)} "
        f"WHERE {column} IS NOT NULL LIMIT {row_count}"
    )
    return [value for (value,) in result.rows], next(iter(result.column_types), "")


def _sample_predictions(database: Database, tables: SourceTables) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    """Return the times (n_rows,), scores (n_rows, n_scores) and decision codes (n_rows,) of the earliest rows.

    The decision codes are meaningful only if decisions are logged.
    """
    model, (start, end) = tables.model, tables.time_range
    score_columns = [tables.build_number_sql(key) for key in get_score_keys(model).values()]
    decision = str(NULL_CODE)
    if model.predictions.decision:
        column = tables.build_column_sql("predictions.decision")
        decision = codes.build_code_sql(tables.dialect, column, tables.schema.decision_codes, model)
    rows: list[tuple[Any, ...]] = []
    first_time = find_boundary_time(database, tables, "predictions.time", start, end)
    for day_count in _SCORE_SAMPLE_DAYS if first_time else ():
        time, sample_end = tables.prediction_time, min(end, int(first_time or 0) + day_count * SECONDS_PER_DAY)
        rows = database.fetch_rows(
            f"SELECT {', '.join([time.epoch_sql, *score_columns, decision])} FROM {tables.predictions_sql} "
            f"WHERE {time.build_range_condition(start, sample_end)} ORDER BY {time.sql} LIMIT {_SCORE_SAMPLE_ROWS}"
        )
        if len(rows) == _SCORE_SAMPLE_ROWS:
            break
    sample = np.array(rows, dtype=np.float64).reshape(len(rows), len(score_columns) + 2)
    return sample[:, 0], sample[:, 1:-1], sample[:, -1]


def _detect_type_name(database: Database, tables: SourceTables, key: str) -> str | None:
    """Return "text", "a number" or the Python type of the column's first non-null value; None if it has none."""
    for value in _sample_column(database, tables, key, 1)[0]:
        is_number = isinstance(value, int | float | Decimal)
        return "text" if isinstance(value, str) else "a number" if is_number else type(value).__name__
    return None


def _check_id_types(database: Database, tables: SourceTables) -> None:
    prediction_type, outcome_type = (
        _detect_type_name(database, tables, key) for key in ("predictions.id", "outcomes.id")
    )
    if prediction_type and outcome_type and prediction_type != outcome_type:
        raise DataError(
            f"predictions.id ({tables.schema.columns['predictions.id']}) is {prediction_type}, but outcomes.id "
            f"({tables.schema.columns['outcomes.id']}) is {outcome_type}. Cast one to the other's type in a `query`."
        )


def _count_values(database: Database, tables: SourceTables, key: str, *, sampled: bool) -> Counter[Any]:
    """Return the row counts of the most frequent non-null values of the label or decision column `key`."""
    column, limit = tables.build_column_sql(key), f" LIMIT {VALUE_SAMPLE_ROWS}" if sampled else ""
    rows = database.fetch_rows(
        f"SELECT raw_value, COUNT(*) FROM (SELECT {column} AS raw_value FROM {tables.get_table_sql(key)} "
        f"WHERE {column} IS NOT NULL{limit}) non_null_rows GROUP BY {tables.dialect.build_grouping_sql('raw_value')} "
        f"ORDER BY COUNT(*) DESC LIMIT {codes.MAX_DISTINCT_LABELS + 1}"
    )
    return Counter({codes.normalize_value(value): int(row_count) for value, row_count in rows})


def _find_majority_class(database: Database, tables: SourceTables, decisions: NDArray[Any]) -> int:
    """Return the class of over half the `decisions`, or else the most frequent label.

    Decisions take precedence, because only flagged rows may have been labelled.
    """
    is_class = (decisions >= 0) & (decisions < len(tables.model.class_names))
    decision_counts = Counter(decisions[is_class].astype(int).tolist())
    label_counts: Counter[int] = Counter()
    code_by_value = dict(tables.schema.label_codes)
    for value, row_count in _count_values(database, tables, "outcomes.label", sampled=True).items():
        if code_by_value.get(value, NULL_CODE) >= FIRST_CLASS_CODE:
            label_counts[code_by_value[value] - FIRST_CLASS_CODE] += row_count
    has_majority_decision = 2 * max(decision_counts.values(), default=0) > len(decisions)
    class_counts = decision_counts if has_majority_decision or not label_counts else label_counts
    return max(sorted(class_counts), key=class_counts.__getitem__, default=0)


def _check_scores(model: Model, times: NDArray[np.float64], scores: NDArray[np.float64]) -> None:
    """Raise DataError if the earliest scores contradict the config. ScoresBroken reports faults that start later."""
    is_finite = np.isfinite(scores).all(axis=1)
    scores, times = scores[is_finite], times[is_finite]
    if not len(scores):
        return
    if max_score := Grid(score_type=model.score_type).max_score:
        is_out_of_range = (scores.min(axis=1) < 0) | (scores.max(axis=1) > max_score)
        first_day_row_count = max(_MIN_FIRST_DAY_ROWS, int((times < times[0] + SECONDS_PER_DAY).sum()))
        if min(is_out_of_range.mean(), is_out_of_range[:first_day_row_count].mean()) > _MAX_OUT_OF_RANGE_FRACTION:
            is_percent = max_score == 1 and scores.min() >= 0 and scores.max() <= 100
            raise DataError(
                f"{is_out_of_range.mean():.0%} of the first scores are outside 0 to {max_score:g}: they range from "
                f"{scores.min():g} to {scores.max():g}. Set `score_type: percent` for scores from 0 to 100, or "
                "`score_type: margin` for any other scale. "
                f"These appear to be {'percentages' if is_percent else 'margins'}."
            )
    uses_default_threshold = model.threshold is None and not model.threshold_steps and not model.predictions.decision
    is_checked = model.is_binary and uses_default_threshold and len(scores) >= _MIN_THRESHOLD_CHECK_ROWS
    if is_checked and scores.min() > model.fixed_threshold:
        raise DataError(
            f"The default threshold of {model.fixed_threshold:g} flags every row: the first scores range from "
            f"{scores.min():g} to {scores.max():g}. Set `threshold` to the one in use, and check `score_type`."
        )
