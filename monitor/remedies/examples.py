"""Reads `training.examples` and splits it by time. A large table is sampled in SQL."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from monitor.config import Model
from monitor.errors import ConfigError, DataError
from monitor.formatting import format_percent
from monitor.remedies.result import SplitSummary
from monitor.sources.sql import codes
from monitor.sources.sql.database import Database
from monitor.sources.sql.introspection import TIME_SAMPLE_ROWS
from monitor.sources.sql.query_result import FIRST_CLASS_CODE, NULL_CODE
from monitor.sources.sql.schema import build_relation_sql, resolve_columns
from monitor.sources.sql.times import MAX_VALID_TIMESTAMP, MIN_VALID_TIMESTAMP, TimeColumn, detect_time_format
from monitor.stats.intervals import Floats, safe_divide
from monitor.time_utils import DAYS_PER_WEEK, EPOCH, SECONDS_PER_DAY

# Policy: limits on the sample, in rows and in rows × features, which bound the memory and the fitting time.
MAX_EXAMPLE_ROWS, MAX_EXAMPLE_VALUES = 100_000, 4_000_000
# Policy: each split's fraction of the labelled rows, in time order, and its minimum rows of each class.
SPLIT_FRACTIONS = {"train": 0.6, "validation": 0.2, "test": 0.2}
MIN_CLASS_ROWS = {"train": 20, "validation": 10, "test": 10}
# Policy: the fraction of a sample that is reserved for positives, if there are enough of them.
_MIN_POSITIVE_FRACTION = 0.1
# Policy: a longer gap between rows does not count towards a split's duration.
_MAX_GAP_SECONDS = DAYS_PER_WEEK * SECONDS_PER_DAY
# Derived: the fractional parts of its multiples are evenly spread, and do not alias with any period in the rows.
_INVERSE_GOLDEN_RATIO = 0.6180339887498949
# The values of the SQL column `y`, which are also the column indexes of a table of counts.
_NEGATIVE, _POSITIVE, _UNLABELLED = range(3)
_CONFIG_KEY = "training.examples"

Mask = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled rows in time order."""

    features: pd.DataFrame
    labels: Mask
    weights: Floats  # the number of source rows that each row represents
    summary: SplitSummary


@dataclass(frozen=True)
class Examples:
    splits: dict[str, Split]
    rows_without_time: int


def read_examples(database: Database, model: Model, max_rows: int = MAX_EXAMPLE_ROWS) -> Examples:
    """Read the labelled rows, or a deterministic stratified sample of about `max_rows` of them.

    Raises:
        ConfigError: `training.examples` is missing or invalid, or the model is not binary.
        DataError: The rows cannot be split by time, a split has too few rows of a class, or there is no imbalance.
    """
    dialect, (table_sql, features) = database.dialect, _build_examples_sql(database, model)
    max_rows = min(max_rows, MAX_EXAMPLE_VALUES // len(features))
    has_time, has_label = _build_valid_time_condition("t"), f"y < {_UNLABELLED}"
    is_usable = f"{has_time} AND {has_label}"
    row_count, timed_count, labelled_count = map(
        int,
        database.fetch_rows(
            f"SELECT COUNT(*), COUNT(CASE WHEN {has_time} THEN 1 END), COUNT(CASE WHEN {is_usable} THEN 1 END) "
            f"FROM {table_sql}"
        )[0],
    )

    def fetch_sample(columns: str, condition: str, rate: float | str) -> list[tuple[object, ...]]:
        multiple = f"n * {dialect.build_literal(_INVERSE_GOLDEN_RATIO)}"
        return database.fetch_rows(
            f"SELECT {columns} FROM (SELECT {columns}, ROW_NUMBER() OVER () AS n FROM {table_sql} WHERE {condition}) s "
            f"WHERE {multiple} - {dialect.build_floor_sql(multiple)} < {rate}"
        )

    overall_rate = max_rows / max(labelled_count, 1)
    boundaries, days = _find_split_boundaries(np.array(fetch_sample("t", is_usable, overall_rate), np.float64).ravel())
    validation_start, test_start = map(dialect.build_literal, boundaries)
    split_sql = f"CASE WHEN t < {validation_start} THEN 0 WHEN t < {test_start} THEN 1 ELSE 2 END"
    end = dialect.build_literal(float(database.fetch_value(f"SELECT MAX(t) FROM {table_sql} WHERE {is_usable}")) + 1)
    table_sql = f"(SELECT e.*, {split_sql} AS p FROM {table_sql} WHERE {has_time} AND t < {end}) e"
    counts = np.zeros((len(SPLIT_FRACTIONS), _UNLABELLED + 1), np.int64)
    for split_index, label, count in database.fetch_rows(f"SELECT p, y, COUNT(*) FROM {table_sql} GROUP BY p, y"):
        counts[split_index, label] = count
    _validate_class_counts(counts)

    class_counts = counts[:, :_UNLABELLED]
    rates = np.ones(class_counts.shape) if overall_rate >= 1 else _compute_sampling_rates(class_counts, overall_rate)
    cases = " ".join(f"WHEN p = {p} AND y = {y} THEN {rate:.17e}" for (p, y), rate in np.ndenumerate(rates))
    columns = ["t", "p", "y", *(f"f{index}" for index in range(len(features)))]
    rows = pd.DataFrame(fetch_sample(", ".join(columns), has_label, f"CASE {cases} END"), columns=columns)
    rows = rows.sort_values("t", kind="stable")
    splits = {
        name: _build_split(rows[rows["p"] == index], features, counts[index], days[index])
        for index, name in enumerate(SPLIT_FRACTIONS)
    }
    return Examples(splits, row_count - timed_count)


def _build_examples_sql(database: Database, model: Model) -> tuple[str, list[str]]:
    """Return a subquery with columns `t` (epoch seconds), `y` (label) and `f0`, `f1`..., and the feature names."""
    examples, dialect = model.training.examples, database.dialect
    if not model.is_binary:
        raise ConfigError(
            "`remedies` compares models of two classes. Add a model that sets one class against the rest, "
            "with `outcomes.positive` and `outcomes.negative`."
        )
    if examples is None:
        raise ConfigError(
            f"`remedies` needs training rows. Add `{_CONFIG_KEY}`, such as "
            "{table: training_rows, time: seen_at, label: label, features: [amount, age]}."
        )
    column_names = {f"{_CONFIG_KEY}.time": examples.time, f"{_CONFIG_KEY}.label": examples.label}
    column_names |= {f"{_CONFIG_KEY}.features.{index}": name for index, name in enumerate(examples.features)}
    time, label, *features = resolve_columns(database, examples, column_names).values()
    features = list(dict.fromkeys(features))
    if label in features:
        raise ConfigError(f"{_CONFIG_KEY}.features contains the label column, {label!r}. Remove it.")
    relation = f"{build_relation_sql(dialect, examples)} r"
    time_sql, label_sql, *features_sql = (f"r.{dialect.quote_identifier(name)}" for name in (time, label, *features))

    times = database.fetch_result(
        f"SELECT {time_sql} FROM {relation} WHERE {time_sql} IS NOT NULL LIMIT {TIME_SAMPLE_ROWS}"
    )
    is_instant = dialect.is_instant_type(next(iter(times.column_types), ""))
    time_format = detect_time_format([value for (value,) in times.rows], is_instant, f"{_CONFIG_KEY}.time ({time})")
    label_rows = database.fetch_rows(
        f"SELECT {label_sql} FROM {relation} WHERE {label_sql} IS NOT NULL "
        f"GROUP BY {dialect.build_grouping_sql(label_sql)} LIMIT {codes.MAX_DISTINCT_LABELS + 1}"
    )
    if not (time_format and label_rows):
        raise DataError(f"{_CONFIG_KEY} has no row with {'a label' if time_format else 'a time'}.")
    label_codes = codes.assign_label_codes(
        [codes.normalize_value(value) for (value,) in label_rows], model, f"{_CONFIG_KEY}.label"
    )
    null_label_case = (
        f"WHEN {NULL_CODE} THEN {_NEGATIVE}" if model.outcomes.missing.is_assumed_negative(flagged=False) else ""
    )
    time_range = (MIN_VALID_TIMESTAMP, MIN_VALID_TIMESTAMP)
    if dialect.source.timezone != "UTC":  # the SQL lists only the UTC offset transitions within `time_range`
        approximate_time = TimeColumn(time_sql, time_format, dialect, time_range).epoch_sql
        span = database.fetch_rows(
            f"SELECT MIN({approximate_time}), MAX({approximate_time}) FROM {relation} "
            f"WHERE {_build_valid_time_condition(approximate_time)}"
        )[0]
        time_range = (float(span[0] or MIN_VALID_TIMESTAMP), float(span[1] or MIN_VALID_TIMESTAMP))
    columns = [
        f"{dialect.build_double_sql(TimeColumn(time_sql, time_format, dialect, time_range).epoch_sql)} AS t",
        f"CASE {codes.build_code_sql(dialect, label_sql, label_codes, model)} "
        f"WHEN {FIRST_CLASS_CODE} THEN {_NEGATIVE} WHEN {FIRST_CLASS_CODE + 1} THEN {_POSITIVE} "
        f"{null_label_case} ELSE {_UNLABELLED} END AS y",
        *(f"{column} AS f{index}" for index, column in enumerate(features_sql)),
    ]
    return f"(SELECT {', '.join(columns)} FROM {relation}) e", features


def _build_valid_time_condition(epoch_sql: str) -> str:
    return f"{epoch_sql} >= {MIN_VALID_TIMESTAMP} AND {epoch_sql} < {MAX_VALID_TIMESTAMP}"


def _find_split_boundaries(times: Floats) -> tuple[list[float], Floats]:
    """Return the two boundaries in epoch seconds, and the splits' durations in days. Equal times share a split."""
    distinct_times, row_counts = np.unique(times, return_counts=True)
    if len(distinct_times) < len(SPLIT_FRACTIONS):
        raise DataError(
            f"{_CONFIG_KEY} cannot be split by time: its labelled rows have {len(distinct_times)} distinct times, "
            f"and at least {len(SPLIT_FRACTIONS)} are required."
        )
    cumulative = np.cumsum(row_counts)[:-1] / len(times)
    validation_start, test_start = (
        int(np.abs(cumulative - fraction).argmin()) + 1 for fraction in np.cumsum(list(SPLIT_FRACTIONS.values()))[:-1]
    )
    validation_start = min(validation_start, len(distinct_times) - 2)
    starts = np.array([0, validation_start, max(test_start, validation_start + 1)])
    gaps = np.diff(distinct_times)
    median_gap = np.median(gaps)
    # Long gaps are replaced by the median, so that an outlying time or an outage does not lower the rows per day.
    durations = np.append(np.where(gaps > max(_MAX_GAP_SECONDS, 2 * median_gap), median_gap, gaps), median_gap)
    boundaries = distinct_times[starts[1:]] - gaps[starts[1:] - 1] / 2
    return boundaries.tolist(), np.add.reduceat(durations, starts) / SECONDS_PER_DAY


def _validate_class_counts(counts: NDArray[np.int64]) -> None:
    """Raise `DataError` unless `counts`, indexed by [split, label], are sufficient and imbalanced."""
    for label, class_name in ((_POSITIVE, "positives"), (_NEGATIVE, "negatives")):
        if (counts[:, label] < list(MIN_CLASS_ROWS.values())).any():
            actual = ", ".join(
                f"{count:,} in {name}" for name, count in zip(SPLIT_FRACTIONS, counts[:, label], strict=True)
            )
            raise DataError(
                f"{_CONFIG_KEY} has too few {class_name}: {actual}. The splits, which are by time, need at least "
                f"{', '.join(map(str, MIN_CLASS_ROWS.values()))}. Use a longer period, and check `outcomes.positive`."
            )
    negatives, positives, _ = counts[0]
    if positives >= negatives:
        raise DataError(
            f"{format_percent(positives / (positives + negatives))} of the training rows in {_CONFIG_KEY} are "
            "positive, so there is no imbalance to remedy. Use rows that were not resampled, and check "
            "`outcomes.positive`."
        )


def _compute_sampling_rates(class_counts: NDArray[np.int64], overall_rate: float) -> Floats:
    """Return the rate for each [split, class]; 1 or more selects every row. A split's rates use only its own labels."""
    sample_sizes, positives = class_counts.sum(axis=1) * overall_rate, class_counts[:, _POSITIVE]
    positives = np.minimum(positives, np.maximum(positives * overall_rate, sample_sizes * _MIN_POSITIVE_FRACTION))
    target_counts = np.stack([sample_sizes - positives, positives], axis=1)
    return safe_divide(np.maximum(target_counts, 2 * max(MIN_CLASS_ROWS.values())), class_counts)


def _build_split(rows: pd.DataFrame, features: list[str], counts: NDArray[np.int64], days: float) -> Split:
    """Weight the sampled `rows` of one split to match `counts`, its source rows by label."""
    labels, labelled_count = rows["y"].to_numpy(np.intp), int(counts[:_UNLABELLED].sum())
    # Unlabelled rows count towards cost and capacity too, so the weights sum to the number of all rows.
    weights = safe_divide(counts[:_UNLABELLED], np.bincount(labels, minlength=2)) * counts.sum() / labelled_count
    first_time, last_time = (EPOCH + timedelta(seconds=int(time)) for time in rows["t"].iloc[[0, -1]])
    summary = SplitSummary(
        first_time=first_time,
        last_time=last_time,
        days=float(days),
        row_count=int(counts.sum()),
        labelled_count=labelled_count,
        positive_count=int(counts[_POSITIVE]),
        sampled_count=len(rows),
    )
    feature_table = rows.drop(columns=["t", "p", "y"]).set_axis(features, axis=1)
    return Split(feature_table, labels == _POSITIVE, weights[labels], summary)
