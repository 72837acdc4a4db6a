"""SQLite connections, and the entry point of a backfill's worker processes.

Every worker process imports this module, so it must not import SQLAlchemy, pydantic, pandas or SciPy.
"""

import sqlite3
import time
from contextlib import closing
from pathlib import Path

from monitor.sources.sql.query_result import QueryResult, ResultFormat, decode_text, parse_query_result

# Policy: the page cache (which also bounds an in-memory sort), the longest wait for the writer's lock, and the number
# of virtual machine instructions between deadline checks.
CACHE_SIZE_KIB = 32_000
_MAX_BUSY_TIMEOUT_SECONDS = 30.0
_DEADLINE_CHECK_INSTRUCTIONS = 1_000_000


def connect_read_only(path: Path, timeout_seconds: float) -> sqlite3.Connection:
    """Return a connection whose statements are interrupted `timeout_seconds` after this call."""
    deadline = time.monotonic() + timeout_seconds
    connection = sqlite3.connect(
        f"{path.as_uri()}?mode=ro",
        uri=True,
        timeout=min(timeout_seconds, _MAX_BUSY_TIMEOUT_SECONDS),
        check_same_thread=False,
    )
    connection.set_progress_handler(lambda: time.monotonic() > deadline, _DEADLINE_CHECK_INSTRUCTIONS)
    connection.text_factory = decode_text
    connection.execute(f"PRAGMA cache_size = -{CACHE_SIZE_KIB}")
    return connection


def execute_undecoded(connection: sqlite3.Connection, sql: str) -> sqlite3.Cursor:
    """Return text as bytes, so that only its distinct values need decoding."""
    connection.text_factory = bytes
    return connection.execute(sql)


def fetch_sqlite_aggregates(path: Path, timeout_seconds: float, sql: str, result_format: ResultFormat) -> QueryResult:
    with closing(connect_read_only(path, timeout_seconds)) as connection:
        return parse_query_result(execute_undecoded(connection, sql), result_format)
