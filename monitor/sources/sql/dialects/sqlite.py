"""The SQLite dialect. A column can contain values of any type, and a long read blocks the user's writer."""

import sqlite3
import threading
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any

from sqlalchemy import Engine, NullPool, create_engine

from monitor.sources.sql.dialects.base import FETCH_BATCH_ROWS, Dialect, Rows
from monitor.sources.sql.sqlite_worker import CACHE_SIZE_KIB, connect_read_only, execute_undecoded

_FETCH_LOCK = threading.Lock()  # concurrent fetches contend for the GIL, and are slower than sequential ones


class SQLite(Dialect):
    double_type = "REAL"
    text_type = "TEXT"
    optimization_fence = " LIMIT -1 OFFSET 0"
    lacks_hash_operators = True
    allows_invalid_utf8 = True
    nul_character = "CHAR(0)"
    list_tables_sql = (
        "SELECT IIF(name LIKE '%.%', PRINTF('\"%w\"', name), name) FROM sqlite_master "
        "WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite_%'"
    )

    def build_engine(self) -> Engine:
        # The engine's own connections would replace FLOOR with Python's, and create a missing file.
        return create_engine(
            "sqlite://",
            creator=lambda: connect_read_only(self.get_database_path(), self.timeout_seconds),
            poolclass=NullPool,
        )

    def stream_rows(self, cursor: Any, sql: str) -> Iterable[tuple[Any, ...]]:
        # The driver releases the GIL for every value, so a fetch is many times slower while another thread is busy.
        # Fetching from a temporary table releases the lock on the user's file first.
        cursor.execute(f"PRAGMA temp.cache_size = -{CACHE_SIZE_KIB}")
        cursor.execute(f"CREATE TEMP TABLE query_result AS {sql}")
        rows = execute_undecoded(cursor.connection, "SELECT * FROM temp.query_result")
        return chain.from_iterable(iter(lambda: _fetch_batch(rows), []))

    def needs_full_scan(self, fetch_rows: Callable[[str], Rows], table: str, column: str) -> bool:
        plan = fetch_rows(f"EXPLAIN QUERY PLAN SELECT 1 FROM {table} WHERE {column} = 1")
        return any(detail.startswith("SCAN") or "AUTOMATIC" in detail for *_, detail in plan)

    def build_literal(self, value: Any) -> str:
        return str(int(value)) if isinstance(value, bool) else super().build_literal(value)

    def build_text_literal(self, value: str | bytes) -> str:
        literal = super().build_text_literal(value)
        return f"CAST({literal} AS TEXT)" if isinstance(value, bytes) else literal

    def build_number_sql(self, column: str, is_text: bool) -> str:
        # The comparison is true only for well-formed numbers. A cast alone converts any other text to 0.
        return f"CASE WHEN CAST({column} AS REAL) = {column} THEN CAST({column} AS REAL) END"

    def build_text_sql(self, column: str) -> str:
        return f"{super().build_text_sql(column)} COLLATE BINARY"

    def build_length_sql(self, text: str) -> str:
        return f"LENGTH(CAST({text} AS BLOB))"  # the length of text ends at its first NUL

    def build_floor_sql(self, value: str) -> str:
        return f"CAST({value} AS INTEGER)"

    def build_floor_division_sql(self, value: str, divisor: int) -> str:
        return f"({self.build_floor_sql(value)} / {divisor})"

    def build_index_bypass_sql(self, column: str) -> str:
        return f"+{column}"

    def build_lookup_key_sql(self, column: str) -> str:
        # Unary plus removes the type affinity, which would prevent using an index on an untyped or computed column.
        return f"+{column}"

    def build_text_epoch_sql(self, column: str) -> str:
        # SQLite rounds to milliseconds, which would move 59.9999 s into the next hour.
        text = f"REPLACE({column}, '.999', '.998')"
        with_minutes = f"{text} || ':00'"  # +02
        with_colon = f"SUBSTR({text}, 1, LENGTH({text}) - 2) || ':' || SUBSTR({text}, -2)"  # +0200
        variants = [text, with_minutes, with_colon, f"REPLACE(UPPER({text}), 'UTC', '')"]
        julian_day = f"COALESCE({', '.join(f'JULIANDAY({variant})' for variant in variants)})"
        return f"(CAST(({julian_day} - 2440587.5) * 86400000 + 0.5 AS INTEGER) / 1000.0)"  # 2440587.5 is the epoch


def _fetch_batch(cursor: sqlite3.Cursor) -> Rows:
    with _FETCH_LOCK:
        return cursor.fetchmany(FETCH_BATCH_ROWS)
