"""The detected schema of a model's tables, and the SQL that references those tables and their columns.

A column is identified by its config key, such as `predictions.time` or `slices.region`.
"""

import csv
import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field

from monitor.config import Model
from monitor.config.model import Relation
from monitor.errors import ConfigError, DataError, SourceError
from monitor.sources.sql.codes import ValueCodes
from monitor.sources.sql.database import Database
from monitor.sources.sql.dialects.base import Dialect
from monitor.sources.sql.times import TimeColumn, TimeFormat

_COMMENT_PATTERN = r"--[^\n]*+|/\*.*?\*/"
_COMMENT_OR_QUOTED_PATTERN = rf"""{_COMMENT_PATTERN}|'[^']*+'|"[^"]*+"|`[^`]*+`"""
# Group 1 captures comments and quoted text, so that a substitution can preserve the semicolons in them.
_TRAILING_SEMICOLON_PATTERN = re.compile(rf"({_COMMENT_OR_QUOTED_PATTERN})|;(?>\s|;|{_COMMENT_PATTERN})*+\Z", re.DOTALL)


@dataclass(frozen=True, kw_only=True)
class SourceSchema:
    """The result of introspection. It is stored in the cursor."""

    columns: dict[str, str] = field(default_factory=dict)  # the database's name of each column, by config key
    time_formats: dict[str, TimeFormat] = field(default_factory=dict)  # absent for a column that has no value yet
    text_columns: tuple[str, ...] = ()  # numeric columns that are stored as text
    is_single_precision: bool = False  # every sampled score is a float32
    label_codes: ValueCodes = ()
    decision_codes: ValueCodes = ()
    unindexed_columns: tuple[str, ...] = ()  # only for dialects that implement `needs_full_scan`
    has_multiple_outcomes: bool = False  # for at least one prediction

    @property
    def has_prediction_times(self) -> bool:
        """False until the predictions table has a row with a time. Until then no query can filter by time."""
        return "predictions.time" in self.time_formats

    @property
    def type_signature(self) -> object:
        """Equal for two schemas unless a column was renamed or changed its type or unit."""
        time_types = {key: (time.kind, time.units_per_second) for key, time in self.time_formats.items()}
        return self.columns, self.text_columns, time_types


@dataclass(frozen=True, kw_only=True)
class SourceTables:
    """Builds SQL for a model's tables. The predictions have the alias `p`, and a separate outcomes table has `o`."""

    dialect: Dialect
    model: Model
    schema: SourceSchema
    time_range: tuple[float, float]  # see `TimeColumn.time_range`

    @property
    def is_joined(self) -> bool:
        """Whether the outcomes are in a separate table."""
        return self.model.outcomes.is_configured

    @property
    def predictions_sql(self) -> str:
        return f"{build_relation_sql(self.dialect, self.model.predictions)} p"

    @property
    def outcomes_sql(self) -> str:
        return f"{build_relation_sql(self.dialect, self.model.outcomes)} o" if self.is_joined else self.predictions_sql

    @property
    def join_hint(self) -> str:
        """The prefix for a statement that joins a few recent rows."""
        is_indexed = {"predictions.id", "outcomes.id"}.isdisjoint(self.schema.unindexed_columns)
        return "" if is_indexed else self.dialect.hash_join_hint

    @property
    def prediction_time(self) -> TimeColumn:
        return self.get_time_column("predictions.time")

    @property
    def outcome_time(self) -> TimeColumn | None:
        return self.get_time_column("outcomes.time") if "outcomes.time" in self.schema.time_formats else None

    def get_time_column(self, key: str) -> TimeColumn:
        return TimeColumn(self.build_column_sql(key), self.schema.time_formats[key], self.dialect, self.time_range)

    def get_table_sql(self, key: str) -> str:
        """Return the aliased table that contains the column `key`."""
        return self.outcomes_sql if key.startswith("outcomes.") else self.predictions_sql

    def build_column_sql(self, key: str) -> str:
        alias = "o" if self.is_joined and key.startswith("outcomes.") else "p"
        return f"{alias}.{self.dialect.quote_identifier(self.schema.columns[key])}"

    def build_number_sql(self, key: str) -> str:
        return self.dialect.build_number_sql(self.build_column_sql(key), key in self.schema.text_columns)


def get_score_keys(model: Model) -> dict[int, str]:
    """Return the config key of each score column, by class index."""
    if model.predictions.score:
        return {1: "predictions.score"}
    return {index: f"predictions.scores.{name}" for index, name in enumerate(model.predictions.scores)}


def build_relation_sql(dialect: Dialect, relation: Relation) -> str:
    """Return a FROM item, without its alias. Raises ConfigError if `relation.query` has multiple statements."""
    if relation.query:
        query = _TRAILING_SEMICOLON_PATTERN.sub(r"\1", relation.query)
        # A second statement could be a COMMIT, which would end the read-only transaction.
        if ";" in re.sub(_COMMENT_OR_QUOTED_PATTERN, "", query, flags=re.DOTALL):
            raise ConfigError("A `query` must be one SELECT; remove the other statements.")
        return f"(\n{query}\n)"  # the newline terminates a trailing comment
    return ".".join(map(dialect.quote_identifier, split_qualified_name(relation.table or "")))


def split_qualified_name(table: str) -> list[str]:
    """Split `table` at the dots that are outside double quotes."""
    return next(csv.reader([" ".join(table.splitlines())], delimiter="."))


def resolve_columns(
    database: Database, relation: Relation, configured_names: Mapping[str, str | None]
) -> dict[str, str]:
    """Return the database's name of each configured column, by config key. Keys whose name is None are omitted.

    Without an exact match, case and surrounding whitespace are ignored. Raises DataError for a missing column.
    """
    description = f"the table {relation.table!r}" if relation.table else "the `query`"
    database.fetch_rows("SELECT 1")  # so that a connection failure is not attributed to the table
    try:
        sql = f"SELECT * FROM {build_relation_sql(database.dialect, relation)} r LIMIT 0"
        column_names = database.fetch_result(sql).column_names
    except SourceError as error:
        raise SourceError(f"{error} (while reading {description})") from None
    by_normalized_name = {name.casefold().strip(): name for name in column_names}
    resolved = {}
    for key, name in configured_names.items():
        if name is None:
            continue
        if name.casefold().strip() not in by_normalized_name:
            matches = difflib.get_close_matches(name, column_names, n=1)
            hint = f"Did you mean {matches[0]!r}?" if matches else f"It has: {', '.join(column_names[:50])}."
            raise DataError(f"{key}: {description} has no column {name!r}. {hint}")
        resolved[key] = name if name in column_names else by_normalized_name[name.casefold().strip()]
    return resolved
