"""The PostgreSQL dialect, on psycopg 3."""

import os
import re
import socket
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any
from weakref import WeakSet

from psycopg import capabilities
from psycopg.adapt import Buffer, Loader
from sqlalchemy import Engine, event

from monitor.config import Source
from monitor.config.database import parse_postgres_options
from monitor.sources.sql.dialects.base import (
    CANCEL_TIMEOUT_SECONDS,
    CONNECT_TIMEOUT_SECONDS,
    Dialect,
    FetchedRows,
    Rows,
)

_NUMBER_PATTERN = "^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]{1,3})? *$"
# Calibrated: for one grouping set, the plan cost below which JIT compilation takes longer than it saves.
_MIN_JIT_COST = 125_000


class Postgres(Dialect):
    double_type = "DOUBLE PRECISION"
    text_type = "TEXT"
    allows_invalid_utf8 = True
    optimization_fence = " OFFSET 0"
    max_parallel_queries = 2
    # New rows are outside the range of the statistics, so the planner estimates one row and chooses a nested loop.
    hash_join_hint = "SET LOCAL enable_nestloop = off; SET LOCAL jit = off; "
    list_tables_sql = (
        "SELECT oid::regclass::text FROM pg_class WHERE relkind IN ('r', 'p', 'v', 'm') AND NOT relispartition "
        "AND relnamespace::regnamespace::text !~ '^(pg_|information_schema)'"
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._connections: WeakSet[Any] = WeakSet()
        self._options = parse_postgres_options(source.resolved_url)

    def build_engine(self) -> Engine:
        engine = super().build_engine()
        # `insert` runs the listener before the engine's own first statements.
        event.listen(engine, "connect", lambda connection, _: self._connections.add(connection), insert=True)
        # Catalog queries run through the engine, not through `Database`'s cursors, and need the same settings.
        event.listen(engine, "begin", lambda connection: self.configure_session(connection.connection.cursor()))
        return engine

    def get_connect_args(self) -> dict[str, Any]:
        defaults = {
            "connect_timeout": CONNECT_TIMEOUT_SECONDS,
            "application_name": "recall-monitor",
            "client_encoding": "utf8",
        }
        defaults = {name: value for name, value in defaults.items() if name not in self.source.resolved_url.query}
        return defaults | self._options.connect_args

    def configure_session(self, cursor: Any) -> None:
        for name in ("date", "timestamp", "timestamptz"):
            cursor.adapters.register_loader(name, _TimeLoader)
        timeout_milliseconds = min(int(self.timeout_seconds * 1000), 2**31 - 1)
        # LOCAL, so that no setting remains on a connection that a pooler assigns to another client.
        cursor.execute(
            f"SET TRANSACTION READ ONLY; SET LOCAL statement_timeout = {timeout_milliseconds}; "
            "SET LOCAL TIME ZONE 'UTC'; SET LOCAL DateStyle = 'ISO'; SET LOCAL standard_conforming_strings = on; "
            "SET LOCAL extra_float_digits = 3; SET LOCAL work_mem = '128MB'; SET LOCAL jit_above_cost = -1"
        )
        self._options.set_search_path(cursor.execute)

    def build_aggregation_hint(self, grouping_set_count: int) -> str:
        # The planner costs each copy of a row with the expressions of every set, although it evaluates only one set's.
        return f"SET LOCAL jit_above_cost = {_MIN_JIT_COST * grouping_set_count**2}; "

    def execute_query(self, cursor: Any, sql: str) -> FetchedRows:
        return super().execute_query(cursor, _apply_leading_settings(cursor, sql))

    def stream_rows(self, cursor: Any, sql: str) -> Iterable[tuple[Any, ...]]:
        batch_rows = 1000 if capabilities.has_stream_chunked() else 1
        yield from cursor.stream(_apply_leading_settings(cursor, sql), binary=True, size=batch_rows)

    def needs_full_scan(self, fetch_rows: Callable[[str], Rows], table: str, column: str) -> bool:
        lookup = f"SELECT 1 FROM {table} WHERE {column} = (SELECT {column} FROM {table} LIMIT 1)"
        plan = fetch_rows(f"SET LOCAL enable_seqscan = off; EXPLAIN {lookup}")
        return not any(re.search(r"Index Cond: .*(\$\d|InitPlan)", line) for (line,) in plan)

    def cancel_statement(self, connection: Any, cursor: Any) -> None:
        with suppress(Exception):
            connection.cancel_safe(timeout=CANCEL_TIMEOUT_SECONDS)
        _abort_connection(connection)  # an unresponsive server also ignores the cancel request

    def abort_connections(self) -> None:
        for connection in self._connections.copy():
            _abort_connection(connection)

    def build_literal(self, value: Any) -> str:
        return self.build_double_sql(repr(value)) if isinstance(value, float) else super().build_literal(value)

    def can_store_text(self, value: str | bytes) -> bool:
        return isinstance(value, bytes) or "\0" not in value

    def build_text_literal(self, value: str | bytes) -> str:
        return rf"'\x{(value.encode() if isinstance(value, str) else value).hex()}'::bytea"

    def build_text_sql(self, column: str) -> str:
        # As bytes: a cast keeps a nondeterministic collation, and a SQL_ASCII database may hold invalid UTF-8.
        encoding = "(SELECT CASE GETDATABASEENCODING() WHEN 'SQL_ASCII' THEN 'SQL_ASCII' ELSE 'UTF8' END)"
        return f"CONVERT_TO({super().build_text_sql(column)}, {encoding})"

    def build_number_sql(self, column: str, is_text: bool) -> str:
        value = self.build_double_sql(column)
        return f"CASE WHEN {column} ~ '{_NUMBER_PATTERN}' THEN {value} END" if is_text else value

    def build_square_sql(self, value: str) -> str:
        # Rounding a tiny value to 0 avoids the error that PostgreSQL raises on underflow.
        return super().build_square_sql(f"({value} + 1 - 1)")

    def build_is_nan_sql(self, value: str) -> str:
        return f"{value} = 'NaN'"

    def build_epoch_sql(self, column: str) -> str:
        return f"DATE_PART('epoch', {column})"  # EXTRACT gives a NUMERIC, which is slow

    def build_text_epoch_sql(self, column: str) -> str:
        is_time = f"{column} LIKE '____-__-__%' AND {column} NOT LIKE '0000%'"  # MySQL exports NULL as a zero date
        return f"CASE WHEN {is_time} THEN {self.build_epoch_sql(f'CAST({column} AS TIMESTAMPTZ)')} END"


class _TimeLoader(Loader):
    """Reads a time outside Python's range, such as `infinity`, as blank. The driver's loader fails the statement."""

    def load(self, data: Buffer) -> datetime | str:
        try:
            return datetime.fromisoformat(bytes(data).decode())
        except ValueError:
            return ""


def _abort_connection(connection: Any) -> None:
    with suppress(Exception), socket.socket(fileno=os.dup(connection.fileno())) as duplicate:  # it may be closed
        duplicate.shutdown(socket.SHUT_RDWR)


def _apply_leading_settings(cursor: Any, sql: str) -> str:
    """Execute the SET LOCAL statements at the start of `sql`, and return the remainder."""
    settings, statement = re.findall(r"(?s)^((?:SET LOCAL [^;]*; )*)(.*)", sql)[0]
    if settings:
        cursor.execute(settings)
    return str(statement)
