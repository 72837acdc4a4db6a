"""The base class of the dialects, which implements standard SQL on a DB-API driver, and helpers for URL parameters.

Methods named `build_*` take and return SQL text, except that the `*_literal` ones take a Python value.
"""

from collections.abc import Callable, Iterable
from datetime import datetime
from itertools import chain, repeat, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from sqlalchemy import URL, Engine, create_engine
from sqlalchemy.util import asbool

from monitor.config import Source
from monitor.errors import SourceError

SqlValue = bool | int | float | str
Rows = list[tuple[Any, ...]]

# Policy: the rows fetched from the driver at once.
FETCH_BATCH_ROWS = 2000
# Policy: the timeouts for connecting and for a cancel request, and the margin by which a driver's socket timeout
# exceeds the statement timeout.
CONNECT_TIMEOUT_SECONDS, CANCEL_TIMEOUT_SECONDS, SOCKET_GRACE_SECONDS = 10, 2, 5


class FetchedRows(NamedTuple):
    column_names: list[str]
    column_types: list[Any]  # the driver's type codes
    rows: Rows


class Dialect:
    double_type = "DOUBLE"
    text_type = "VARCHAR"
    has_asinh = True
    has_backslash_escapes = False
    allows_invalid_utf8 = False  # in the result of `build_text_sql`
    max_literal_bytes = 2_000_000  # total for the slice values listed in one statement
    nul_character = "CHR(0)"
    optimization_fence = ""  # subquery suffix that prevents inlining, so each expression is evaluated once
    has_indexes = True  # False for a warehouse, where a join scans all rows that pass its time filters
    lacks_hash_operators = False  # True if GROUP BY sorts and a join needs an index
    max_parallel_queries = 1
    hash_join_hint = ""  # prefix for a statement that joins on unindexed columns
    list_tables_sql = "SELECT table_name FROM information_schema.tables WHERE table_schema = current_schema"

    def __init__(self, source: Source) -> None:
        self.source = source
        self.timeout_seconds = source.timeout.total_seconds()

    def build_engine(self) -> Engine:
        # The pool is unbounded, so that one model's hung query does not block the other models.
        return create_engine(self.get_url(), pool_pre_ping=True, max_overflow=-1, connect_args=self.get_connect_args())

    def get_url(self) -> URL:
        """Return the URL for SQLAlchemy, without the parameters that `get_connect_args` translates."""
        return self.source.resolved_url

    def get_connect_args(self) -> dict[str, Any]:
        return {}

    def configure_session(self, cursor: Any) -> None:
        """Make the next statement read-only, with the time zone UTC and a timeout of `timeout_seconds`."""

    def build_aggregation_hint(self, grouping_set_count: int) -> str:
        """Return the prefix for an aggregate query that repeats each row `grouping_set_count` times."""
        return ""

    def execute_query(self, cursor: Any, sql: str) -> FetchedRows:
        cursor.execute(sql)
        return FetchedRows(
            column_names=[name for name, *_ in cursor.description],
            column_types=[type_code for _, type_code, *_ in cursor.description],
            rows=list(cursor.fetchall()),
        )

    def stream_rows(self, cursor: Any, sql: str) -> Iterable[tuple[Any, ...]]:
        """Iterate over a large result, if possible without buffering it. Consume it before closing `cursor`."""
        cursor.execute(sql)
        return chain.from_iterable(takewhile(bool, map(cursor.fetchmany, repeat(FETCH_BATCH_ROWS))))

    def cancel_statement(self, connection: Any, cursor: Any) -> None:
        """Cancel the statement that is running on `cursor`. Called from another thread."""
        connection.interrupt()

    def release_idle_resources(self) -> None:
        """Free what the dialect holds between statements, apart from the engine's connection pool."""

    def abort_connections(self) -> None:
        """Abort every connection. Called from another thread; needed if the driver has no socket timeout."""

    def needs_full_scan(self, fetch_rows: Callable[[str], Rows], table: str, column: str) -> bool:
        """Return whether a lookup by `column` scans `table`. Needed only if the query must adapt to that."""
        return False

    def get_database_path(self) -> Path:
        path = Path(self.source.resolved_url.database or "")
        if not path.is_file():
            raise SourceError(f"The database file {path} does not exist; check the source's `url`.")
        return path

    def quote_identifier(self, name: str) -> str:
        return self._enclose_text(name, '"')

    def build_literal(self, value: SqlValue) -> str:
        if isinstance(value, str):
            return self._quote_text(value)
        if isinstance(value, float):
            return f"{value:.17e}"  # with an exponent it is a double, not a decimal
        return str(value).upper()

    def build_text_literal(self, value: str | bytes) -> str:
        """Return a literal comparable with the result of `build_text_sql`. `value` must satisfy `can_store_text`."""
        return f"X'{value.hex()}'" if isinstance(value, bytes) else self._quote_text(value)

    def can_store_text(self, value: str | bytes) -> bool:
        """Return whether `build_text_sql` can produce `value`, which may have been read from another database."""
        return isinstance(value, str) or self.allows_invalid_utf8

    def _quote_text(self, text: str) -> str:
        """NUL would terminate the statement, so it is concatenated, as a balanced tree to limit the nesting depth."""
        if "\0" not in text:
            return self._enclose_text(text, "'")
        if text == "\0":
            return self.nul_character
        middle = len(text) // 2
        return f"({self._quote_text(text[:middle])} || {self._quote_text(text[middle:])})"

    def _enclose_text(self, text: str, quote: str) -> str:
        text = text.replace("\\", "\\\\") if self.has_backslash_escapes else text
        return quote + text.replace(quote, 2 * quote) + quote

    def build_double_sql(self, value: str) -> str:
        return f"CAST({value} AS {self.double_type})"

    def build_number_sql(self, column: str, is_text: bool) -> str:
        """Convert `column` to a double; NULL for text that is not a number."""
        return f"TRY_CAST(TRIM({column}) AS {self.double_type})" if is_text else self.build_double_sql(column)

    def build_text_sql(self, column: str) -> str:
        """Convert `column` to text with a binary collation."""
        return f"CAST({column} AS {self.text_type})"

    def build_length_sql(self, text: str) -> str:
        """The length of a result of `build_text_sql`: in bytes if `allows_invalid_utf8`, else bytes or characters."""
        return f"LENGTH({text})"

    def build_equality_sql(self, column: str, value: SqlValue) -> str:
        """Return the condition that `column` equals `value`, which the driver returned for that column."""
        return f"{column} = {self.build_literal(value)}"

    def build_grouping_sql(self, column: str) -> str:
        """Return GROUP BY keys that distinguish the same values as `build_equality_sql`."""
        return column

    def build_floor_sql(self, value: str) -> str:
        """Round down `value`, which must not be negative."""
        return f"FLOOR({value})"

    def build_floor_division_sql(self, value: str, divisor: int) -> str:
        return self.build_floor_sql(f"({value}) / {self.build_literal(float(divisor))}")

    def build_square_sql(self, value: str) -> str:
        return f"{value} * {value}"

    def build_asinh_sql(self, value: str) -> str:
        """The function name is in lower case, which ClickHouse requires."""
        return (
            f"asinh({value})" if self.has_asinh else f"SIGN({value}) * LN(ABS({value}) + SQRT(POWER({value}, 2) + 1))"
        )

    def build_is_nan_sql(self, value: str) -> str:
        """Must be exactly FALSE if the database has no NaN."""
        return "FALSE"

    def build_index_bypass_sql(self, column: str) -> str:
        """Return `column` in a form that prevents the planner from using its index."""
        return column

    def build_lookup_key_sql(self, column: str) -> str:
        """Return `column` in a form that lets the planner look it up in another table's index."""
        return column

    def is_instant_type(self, type_code: Any) -> bool:
        """Return whether this column type is an absolute time, although the driver returns naive datetimes."""
        return False

    def build_epoch_sql(self, column: str) -> str:
        """Convert a date or timestamp to epoch seconds. A value without a time zone is read as UTC."""
        raise NotImplementedError

    def build_text_epoch_sql(self, column: str) -> str:
        """Like `build_epoch_sql`, for ISO 8601 text; NULL for text that cannot be parsed."""
        raise NotImplementedError

    def build_timestamp_literal(self, time: datetime) -> str:
        return f"TIMESTAMP '{time:%Y-%m-%d %H:%M:%S}'"


def get_url_parameters(url: URL) -> dict[str, str]:
    """Return the value of each query parameter; for a repeated parameter, the last."""
    return {name: values[-1] for name, values in url.normalized_query.items()}


def parse_boolean_parameter(name: str, value: str) -> bool:
    """The ValueError names the parameter but not `value`, which may be a secret."""
    try:
        return asbool(value)
    except ValueError:
        raise ValueError(f"the parameter `{name}` must be true or false") from None
