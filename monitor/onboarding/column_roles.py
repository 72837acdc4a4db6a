"""Samples tables, and infers which column is the time, score, decision or label from its name and its values."""

import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from monitor.config.model import MAX_CLASSES, Relation
from monitor.config.values import normalize_label
from monitor.errors import DataError, SourceError
from monitor.sources.sql.codes import NULL_KEYS, normalize_value
from monitor.sources.sql.database import Database
from monitor.sources.sql.dialects.base import Rows
from monitor.sources.sql.schema import build_relation_sql
from monitor.sources.sql.times import detect_time_format

# Policy: the words that suggest each role in a column or table name, as `tokenize_name` returns them.
SCORE_WORDS = {"score", "prob", "proba", "probability", "p", "risk", "confidence", "margin", "logit", "likelihood"}
DECISION_WORDS = {"decision", "flagged", "predicted", "prediction", "pred", "hat"}
WEAK_DECISION_WORDS = {"flag", "blocked", "action", "alert"}
LABEL_WORDS = {"label", "outcome", "truth", "true", "target", "actual", "y", "verdict", "confirmed"}
WEAK_LABEL_WORDS = {"class", "result"}
POSITIVE_CLASS_WORDS = {
    *("fraud", "fraudulent", "abuse", "spam", "scam", "phishing", "malicious", "toxic", "anomaly", "chargeback"),
    *("dispute", "positive", "bad", "default", "defaulted", "churn", "churned", "defect", "defective"),
}
OUTCOME_TABLE_WORDS = LABEL_WORDS | POSITIVE_CLASS_WORDS | {"review", "feedback", "annotation", "investigation"}
TIME_WORDS = {"time", "timestamp", "datetime", "date", "day", "ts", "dt", "t", "at", "on", "epoch", "utc", "ms"}
PREDICTION_TIME_WORDS = {"scored", "predicted", "prediction", "created", "event", "inference", "request", "logged"}
LABEL_TIME_WORDS = {
    "label",
    "labelled",
    "labeled",
    "outcome",
    "resolved",
    "reviewed",
    "confirmed",
    "reported",
    "closed",
}
ID_WORDS = {"id", "key", "uuid", "ref"}
# The ids of these entities often occur in both tables, but do not identify a prediction.
ENTITY_WORDS = {"user", "customer", "account", "merchant", "device", "card", "session", "model", "tenant"}
STOP_WORDS = {"is", "was", "has", "final", "ground", "model", "ml", "transaction", "txn"}

_KNOWN_WORDS = (
    SCORE_WORDS
    | DECISION_WORDS
    | WEAK_DECISION_WORDS
    | OUTCOME_TABLE_WORDS
    | TIME_WORDS
    | PREDICTION_TIME_WORDS
    | LABEL_TIME_WORDS
    | ID_WORDS
    | ENTITY_WORDS
    | STOP_WORDS
)
BINARY_VALUES = {"0", "1", "-1"}

# Policy: limits on sampling, and the rows of each group that `compute_separation` needs.
MAX_TABLES, _SAMPLE_ROWS, _MIN_GROUP_ROWS = 200, 2000, 5
# Policy: the separation that a label with an unrecognised name needs; it corresponds to a ROC-AUC of 0.6.
_MIN_LABEL_SEPARATION = 0.2
# Policy: the separation that a decision needs. It is below 1 because rules may override some of the model's decisions.
_MIN_DECISION_SEPARATION = 0.7


@dataclass(frozen=True, eq=False)
class ColumnSample:
    name: str
    cells: list[Any]  # one for each sampled row; None where it is NULL or empty

    @cached_property
    def non_null_values(self) -> list[Any]:
        return [cell for cell in self.cells if cell is not None]

    @cached_property
    def name_words(self) -> set[str]:
        return tokenize_name(self.name)

    def has_only_words(self, words: set[str]) -> bool:
        """Return whether the name has one of `words` and no unrelated word: `fraud_score`, but not `credit_score`."""
        return bool(self.name_words & words) and self.name_words <= words | POSITIVE_CLASS_WORDS | STOP_WORDS

    @cached_property
    def value_counts(self) -> Counter[str]:
        keys = (normalize_label(normalize_value(value)) for value in self.non_null_values)
        return Counter(key for key in keys if key not in NULL_KEYS)

    @property
    def distinct_fraction(self) -> float:
        return len(self.value_counts) / len(self.non_null_values) if self.non_null_values else 1

    @cached_property
    def numeric_values(self) -> list[float]:
        """The finite numbers among the values; empty unless they are the majority."""
        numbers = [number for number in map(_parse_number, self.non_null_values) if number is not None]
        return numbers if 2 * len(numbers) > len(self.non_null_values) else []

    @cached_property
    def is_time(self) -> bool:
        if not self.non_null_values:
            return bool(self.name_words & TIME_WORDS)
        try:
            return (
                "id" not in self.name_words and detect_time_format(self.non_null_values, False, self.name) is not None
            )
        except DataError:
            return False

    def compute_separation(self, score: "ColumnSample | None") -> float | None:
        """Return |2 * AUC - 1|, in [0, 1], of `score` as a predictor of this column's mode (Somers' D).

        Returns None without `score`, or if fewer than `_MIN_GROUP_ROWS` rows are in either group.
        """
        if score is None or not self.value_counts:
            return None
        mode = self.value_counts.most_common(1)[0][0]
        pairs = [pair for pair in zip(self.cells, map(_parse_number, score.cells), strict=True) if None not in pair]
        is_mode = np.array([normalize_label(normalize_value(cell)) == mode for cell, _ in pairs], dtype=bool)
        scores = np.array([value for _, value in pairs])
        if min(is_mode.sum(), (~is_mode).sum()) < _MIN_GROUP_ROWS:
            return None
        above, below = (compare.outer(scores[is_mode], scores[~is_mode]) for compare in (np.greater, np.less))
        return float(abs(above.mean() - below.mean()))


@dataclass(frozen=True, eq=False)
class TableSample:
    name: str
    sql: str
    columns: list[ColumnSample]

    @cached_property
    def name_words(self) -> set[str]:
        return tokenize_name(self.name)


def tokenize_name(name: str) -> set[str]:
    """Split `name` into lower-case singular words: `isFraud`, `is_fraud` and `isfraud` all give `is` and `fraud`."""
    words = re.findall(r"[a-z]+|[0-9]+", re.sub(r"([a-z])([A-Z])", r"\1 \2", name).lower())
    singular = [word.removesuffix("s") if len(word) > 3 and not word.endswith(("ss", "us")) else word for word in words]
    return {part for word in singular for part in _split_compound_word(word)}


def sample_tables(database: Database, table_names: tuple[str, ...]) -> list[TableSample]:
    """Sample the tables in `table_names`, or every readable table if it is empty."""
    tables = list(table_names) or sorted(name for (name,) in database.fetch_rows(database.dialect.list_tables_sql))
    if len(tables) > MAX_TABLES:
        raise DataError(f"The database has over {MAX_TABLES} tables. Select the ones to read with --table.")
    samples = []
    for table_name in tables:
        try:
            samples.append(_sample_table(database, table_name))
        except SourceError:
            if table_names:
                raise
    return samples


def find_time_columns(table: TableSample) -> list[ColumnSample]:
    """Return the time columns. Phone numbers parse as epoch times, so numbers without a time word are a fallback."""
    candidates = [column for column in table.columns if column.is_time]
    role_words = TIME_WORDS | PREDICTION_TIME_WORDS | LABEL_TIME_WORDS
    return [
        column for column in candidates if column.name_words & role_words or not column.numeric_values
    ] or candidates


def find_prediction_time_column(table: TableSample) -> ColumnSample | None:
    def rank_column(column: ColumnSample) -> tuple[int, ...]:
        words = column.name_words
        has_exact_name = column.has_only_words(TIME_WORDS | PREDICTION_TIME_WORDS)
        return (
            not words & LABEL_TIME_WORDS,
            has_exact_name,
            len(words & PREDICTION_TIME_WORDS),
            bool(words & TIME_WORDS),
        )

    return max((column for column in find_time_columns(table) if column.non_null_values), key=rank_column, default=None)


def find_label_time_column(
    table: TableSample, label: ColumnSample | None, prediction_time: ColumnSample
) -> ColumnSample | None:
    """In the predictions table, the column must have a label word in its name, or be NULL exactly where `label` is."""
    candidates = [column for column in find_time_columns(table) if column is not prediction_time]
    if label and prediction_time in table.columns:
        null_mask = [cell is None for cell in label.cells]
        candidates = [
            column
            for column in candidates
            if column.name_words & (LABEL_TIME_WORDS | label.name_words - STOP_WORDS)
            or (any(null_mask) and null_mask == [cell is None for cell in column.cells])
        ]
    return max(
        candidates,
        key=lambda column: (len(column.name_words & LABEL_TIME_WORDS), bool(column.non_null_values)),
        default=None,
    )


def find_score_columns(table: TableSample) -> list[ColumnSample]:
    """Return the candidates, most likely first. A tie goes to the lower mean, which is the minority class's score."""

    def rank_column(column: ColumnSample) -> int:
        is_probability = all(0 <= number <= 1 for number in column.numeric_values)
        has_exact_name = column.has_only_words(SCORE_WORDS | DECISION_WORDS | {"y"})
        return 2 * bool(column.name_words & (SCORE_WORDS | DECISION_WORDS)) + has_exact_name + is_probability

    numeric = [column for column in table.columns if len(set(column.numeric_values)) > 2 and not column.is_time]
    score_like = [
        column
        for column in numeric
        if column.name_words & SCORE_WORDS or any(number % 1 for number in column.numeric_values)
    ]
    candidates = [
        column for column in score_like if rank_column(column) and not column.name_words & {"id", "weight", "threshold"}
    ]
    return sorted(candidates, key=lambda column: (-rank_column(column), fmean(column.numeric_values)))


def find_score_column(table: TableSample) -> ColumnSample | None:
    return next(iter(find_score_columns(table)), None)


def find_categorical_columns(table: TableSample) -> list[ColumnSample]:
    discrete = [
        column
        for column in table.columns
        if not column.is_time and not any(number % 1 for number in column.numeric_values)
    ]
    return [
        column
        for column in discrete
        if len(column.value_counts) <= MAX_CLASSES
        and (column.value_counts or column.has_only_words(LABEL_WORDS | POSITIVE_CLASS_WORDS))
    ]


def find_decision_column(table: TableSample, label: ColumnSample | None = None) -> ColumnSample | None:
    """Return the model's decision. The score must predict a column with an ambiguous name, such as `action`."""
    score, candidates = find_score_column(table), []
    for column in find_categorical_columns(table):
        if (
            column is label
            or column is score
            or not column.value_counts
            or column.name_words & {"id", "true", "actual"}
        ):
            continue
        is_named = bool(column.name_words & (DECISION_WORDS | WEAK_DECISION_WORDS))
        if not (is_named or column.name_words & (LABEL_WORDS | POSITIVE_CLASS_WORDS)):
            continue
        has_exact_name = (
            column.has_only_words(DECISION_WORDS | WEAK_LABEL_WORDS | {"y", "label"})
            and column.name_words & DECISION_WORDS
        )
        separation = column.compute_separation(score)
        is_determined_by_score = separation is not None and separation >= (_MIN_DECISION_SEPARATION if is_named else 1)
        if has_exact_name or is_determined_by_score or (is_named and not score):
            candidates.append(((bool(has_exact_name), separation or 0), column))
    return max(candidates, key=lambda pair: pair[0], default=(None, None))[1]


def find_label_column(table: TableSample) -> ColumnSample | None:
    """Return the column that is most likely the true class, or None if there is no candidate."""
    score = find_score_column(table)
    role_words = LABEL_WORDS | WEAK_LABEL_WORDS | POSITIVE_CLASS_WORDS

    def is_candidate(column: ColumnSample) -> bool:
        separation = column.compute_separation(score)
        is_related = separation is None or separation > _MIN_LABEL_SEPARATION
        return bool(column.name_words & role_words) or (_has_class_values(column) and is_related)

    def rank_column(column: ColumnSample) -> tuple[float, ...]:
        separation = column.compute_separation(score) or 0
        is_named = bool(column.name_words & role_words)
        # A separation of exactly 1 indicates a decision, so `% 1` ranks it last.
        return is_unambiguous_label(column, score), is_named and _has_class_values(column), separation % 1, is_named

    columns = [
        column
        for column in find_categorical_columns(table)
        if not column.name_words & (DECISION_WORDS | {"id"}) and column is not score
    ]
    return max(filter(is_candidate, columns), key=rank_column, default=None)


def is_unambiguous_label(column: ColumnSample, score: ColumnSample | None) -> bool:
    """Return whether the name can only mean a label. A column that `score` separates perfectly is a decision."""
    is_named = column.has_only_words(LABEL_WORDS | POSITIVE_CLASS_WORDS | WEAK_LABEL_WORDS | {"flag"})
    is_count = column.numeric_values and not _has_class_values(column)  # such as a customer's earlier chargebacks
    has_label_word = column.name_words & LABEL_WORDS or (column.name_words & POSITIVE_CLASS_WORDS and not is_count)
    return is_named and bool(has_label_word) and column.compute_separation(score) != 1


def _has_class_values(column: ColumnSample) -> bool:
    return column.value_counts.keys() <= BINARY_VALUES or bool(column.value_counts.keys() & POSITIVE_CLASS_WORDS)


def _sample_table(database: Database, table_name: str) -> TableSample:
    dialect = database.dialect
    sql = build_relation_sql(dialect, Relation(table=table_name))
    result = database.fetch_result(f"SELECT * FROM {sql} t LIMIT {_SAMPLE_ROWS}")
    columns = _build_columns(result.column_names, result.rows)
    # Labels may be sparse, or may begin after the first rows.
    empty_columns = [
        column
        for column in columns
        if not column.non_null_values and column.name_words & (LABEL_WORDS | POSITIVE_CLASS_WORDS | LABEL_TIME_WORDS)
    ]
    if empty_columns and len(result.rows) == _SAMPLE_ROWS:
        condition = " OR ".join(
            f"{dialect.build_text_sql(dialect.quote_identifier(column.name))} <> ''" for column in empty_columns
        )
        labelled_rows = database.fetch_rows(f"SELECT * FROM {sql} t WHERE {condition} LIMIT {_SAMPLE_ROWS}")
        columns = _build_columns(result.column_names, [*result.rows, *labelled_rows])
    return TableSample(table_name, sql, columns)


def _parse_number(value: Any) -> float | None:
    try:
        return float(value) if np.isfinite(float(value)) else None
    except (TypeError, ValueError):
        return None


def _build_columns(column_names: list[str], rows: Rows) -> list[ColumnSample]:
    return [
        ColumnSample(name, [None if row[i] == "" else row[i] for row in rows]) for i, name in enumerate(column_names)
    ]


def _split_compound_word(word: str) -> tuple[str, ...]:
    pairs = ((word[:index], word[index:]) for index in range(2, len(word) - 1))
    return (word,) if word in _KNOWN_WORDS else next((pair for pair in pairs if _KNOWN_WORDS.issuperset(pair)), (word,))
