"""Executes statements on a source: read-only, with a timeout, and with secrets redacted from every error."""

import logging
import multiprocessing
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from itertools import starmap
from multiprocessing.pool import Pool, ThreadPool
from queue import SimpleQueue
from typing import Any, TypeVar

from sqlalchemy import inspect
from sqlalchemy.exc import NoSuchModuleError

from monitor.config import Source
from monitor.errors import ConfigError, MonitorError, SourceError
from monitor.sources.sql.dialects import create_dialect, get_dialect_name
from monitor.sources.sql.dialects.base import FetchedRows, Rows
from monitor.sources.sql.query_result import QueryResult, ResultFormat, parse_query_result
from monitor.sources.sql.sqlite_worker import fetch_sqlite_aggregates

Statement = tuple[str, ResultFormat]  # the arguments of `Database.fetch_aggregates`
_Result = TypeVar("_Result")

# Policy: the client cancels a statement this long after its timeout, so that the server's own timeout applies first.
_GRACE_SECONDS = 2
# Policy: at most one pool of SQLite worker processes exists at a time. Concurrent backfills run sequential statements.
MAX_WORKER_PROCESSES = 4
_PROCESS_POOL_LOCK = threading.Lock()


def make_timeout_error(source: Source) -> SourceError:
    return SourceError(
        f"The database did not respond within its `timeout` of {source.timeout.total_seconds():g} s. "
        "Check the server and the network connection."
    )


@contextmanager
def run_watchdog(
    callback: Callable[[], None], interval_seconds: float, *, wait_on_exit: bool = False
) -> Iterator[None]:
    """Call `callback` from another thread every `interval_seconds` until the block exits, and ignore its errors.

    With `wait_on_exit`, the exit waits for a running `callback`, so that the caller can then close what it uses.
    """

    def call_periodically() -> None:
        while not finished.wait(interval_seconds):
            _call_ignoring_errors(callback)

    finished = threading.Event()
    thread = threading.Thread(target=call_periodically, name="watchdog", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        if wait_on_exit:
            thread.join()


class Database:
    """The connections to one source. Thread-safe. Every driver error is raised as SourceError."""

    def __init__(self, source: Source) -> None:
        self.source = source
        try:
            self.dialect = create_dialect(source)
            self._engine = self.dialect.build_engine()
        except (ImportError, NoSuchModuleError):
            raise ConfigError(
                f"The driver for {source.resolved_url.drivername} is not installed. In recall-monitor's directory, "
                f'run pip install ".[{get_dialect_name(source).lower()}]" and name no other driver in the `url`.'
            ) from None
        except (ValueError, TypeError) as error:
            raise ConfigError(f"A source's `url` is not valid: {source.redact_secrets(str(error))}") from None
        # The pool would log a lost connection with a traceback. This logger is outside the global hierarchy.
        self._engine.pool.logger = logging.Logger("pool", logging.CRITICAL)
        self._start_times: dict[Callable[[], None], float] = {}  # by the cancel function of each running statement
        self._is_closed = False

    def __enter__(self) -> "Database":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def oldest_statement_seconds(self) -> float:
        """The elapsed time of the oldest running statement; 0 if none is running."""
        now = time.monotonic()
        return now - min(self._start_times.copy().values(), default=now)

    @contextmanager
    def open_session(self) -> Iterator[None]:
        """Reuse connections inside the block and close them at its exit, so that an idle model has none open."""
        try:
            yield
        finally:
            self._close_idle_connections()

    def fetch_result(self, sql: str) -> FetchedRows:
        return self._run_with_cursor(lambda cursor: self.dialect.execute_query(cursor, sql))

    def fetch_rows(self, sql: str) -> Rows:
        return self.fetch_result(sql).rows

    def fetch_undecoded_rows(self, sql: str) -> Rows:
        """Like `fetch_rows`, but text that can be invalid UTF-8 is returned as bytes."""
        return self._run_with_cursor(lambda cursor: list(self.dialect.stream_rows(cursor, sql)))

    def fetch_value(self, sql: str) -> Any:
        """Return the first column of the first row, or None if there are no rows."""
        return next((row[0] for row in self.fetch_rows(sql)), None)

    def fetch_aggregates(self, sql: str, result_format: ResultFormat) -> QueryResult:
        return self._run_with_cursor(
            lambda cursor: parse_query_result(self.dialect.stream_rows(cursor, sql), result_format)
        )

    def iter_aggregates(self, statements: Iterable[Statement], *, parallel: bool) -> Generator[QueryResult]:
        """Yield the result of each statement, in order. `statements` is consumed lazily."""
        dialect, is_sqlite = self.dialect, self.source.resolved_url.get_backend_name() == "sqlite"
        if not parallel or (is_sqlite and not _PROCESS_POOL_LOCK.acquire(blocking=False)):
            yield from starmap(self.fetch_aggregates, statements)
        elif is_sqlite:  # its threads contend for the allocator's mutex, so only processes run in parallel
            process_count, context = (
                min(MAX_WORKER_PROCESSES, os.cpu_count() or 1),
                multiprocessing.get_context("spawn"),
            )
            try:
                fetch = partial(fetch_sqlite_aggregates, dialect.get_database_path(), dialect.timeout_seconds)
                with context.Pool(process_count, signal.signal, (signal.SIGINT, signal.SIG_IGN)) as pool:
                    yield from self._map_in_pool(pool, process_count, fetch, statements)
            finally:
                _PROCESS_POOL_LOCK.release()
        else:
            with ThreadPool(dialect.max_parallel_queries) as pool:
                yield from self._map_in_pool(pool, dialect.max_parallel_queries, self.fetch_aggregates, statements)

    def is_index_missing(self, schema: str | None, table: str, column: str) -> bool:
        """Return whether `table` supports indexes but has none that starts with `column`. False for a view."""
        if not self.dialect.has_indexes:
            return False
        with self._translate_errors(), self._guard_engine():
            inspector = inspect(self._engine)
            names = inspector.get_table_names(schema)
            table = table if table in names else next((name for name in names if name.lower() == table.lower()), "")
            if not table:
                return False
            indexes: list[Any] = [
                *inspector.get_indexes(table, schema),
                *inspector.get_unique_constraints(table, schema),
            ]
            primary_key = inspector.get_pk_constraint(table, schema)["constrained_columns"]
            return [column] not in [primary_key[:1], *(index["column_names"][:1] for index in indexes)]

    def cancel_statements(self) -> None:
        """Cancel every running statement, which then raises SourceError. Blocks for at most a second."""
        threads = [threading.Thread(target=cancel, daemon=True) for cancel in tuple(self._start_times)]
        for thread in threads:
            thread.start()
        deadline = time.monotonic() + 1
        for thread in threads:
            thread.join(max(0, deadline - time.monotonic()))

    def close(self) -> None:
        self._is_closed = True
        self.cancel_statements()
        self._close_idle_connections()

    def _close_idle_connections(self) -> None:
        self._engine.pool.dispose()
        self.dialect.release_idle_resources()

    def _run_with_cursor(self, read: Callable[[Any], _Result]) -> _Result:
        with self._translate_errors():
            with self._guard_engine():
                connection = self._engine.raw_connection()
            try:
                cursor = connection.cursor()
                cancel = partial(self.dialect.cancel_statement, connection.driver_connection, cursor)
                with self._guard_statement(cancel, _GRACE_SECONDS):
                    if self._is_closed:  # `close` was called during the connect
                        raise InterruptedError("the query was cancelled")
                    self.dialect.configure_session(cursor)
                    result = read(cursor)
                    cursor.close()
                    connection.close()
                    return result
            except BaseException:
                connection.invalidate()
                raise

    def _map_in_pool(
        self, pool: Pool, worker_count: int, fetch: Callable[..., QueryResult], statements: Iterable[Statement]
    ) -> Iterator[QueryResult]:
        """Like `pool.imap`, but cancellable, and with at most `worker_count + 1` results pending."""
        pending: deque[SimpleQueue[QueryResult | BaseException]] = deque()
        for statement in statements:
            pending.append(SimpleQueue())
            pool.apply_async(fetch, statement, callback=pending[-1].put, error_callback=pending[-1].put)
            if len(pending) > worker_count:
                yield self._wait_for_result(pending.popleft())
        while pending:
            yield self._wait_for_result(pending.popleft())

    def _wait_for_result(self, queue: SimpleQueue[QueryResult | BaseException]) -> QueryResult:
        cancel = partial(queue.put, InterruptedError("the query was cancelled"))
        with self._translate_errors(), self._guard_statement(cancel, 2 * _GRACE_SECONDS):  # after the worker's own
            if isinstance(result := queue.get(), BaseException):
                raise result
            return result

    def _guard_engine(self) -> AbstractContextManager[None]:
        """Guard the engine's own statements: connection setup, the pool's ping and catalog queries."""
        return self._guard_statement(self.dialect.abort_connections, _GRACE_SECONDS)

    @contextmanager
    def _guard_statement(self, cancel: Callable[[], None], grace_seconds: float) -> Iterator[None]:
        """Call `cancel` on a timeout, on KeyboardInterrupt and from `cancel_statements`.

        The timeout repeats, because the engine replaces an aborted connection and can then block again.
        """
        try_cancel = partial(_call_ignoring_errors, cancel)
        self._start_times[try_cancel] = time.monotonic()
        try:
            with run_watchdog(cancel, self.dialect.timeout_seconds + grace_seconds):
                yield
        except KeyboardInterrupt:
            try_cancel()
            raise
        finally:
            del self._start_times[try_cancel]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        started_at, timeout_seconds = time.monotonic(), self.dialect.timeout_seconds
        try:
            yield
        except MonitorError:
            raise
        except Exception as error:  # drivers have no common exception class
            elapsed_seconds = time.monotonic() - started_at
            if self.source.resolved_url.host and elapsed_seconds >= timeout_seconds + _GRACE_SECONDS:
                # The watchdog closed the socket, which the driver would report as a disconnect by the server.
                raise make_timeout_error(self.source) from None
            cause = getattr(error, "orig", None) or error
            message = self.source.redact_secrets(str(cause)).strip().partition("\n")[0][:400]
            if elapsed_seconds >= timeout_seconds:
                message += f" (the statement exceeded the source's `timeout` of {timeout_seconds:g} s)"
            raise SourceError(f"The source could not be read: {message or type(cause).__name__}") from None


def _call_ignoring_errors(callback: Callable[[], None]) -> None:
    with suppress(Exception):  # the statement or connection may have just ended
        callback()
