"""The state store backend for one schema of a PostgreSQL database."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

from sqlalchemy import Connection, ExceptionContext, NullPool, create_engine, event, text
from sqlalchemy.exc import DBAPIError

from monitor.config.daemon import State
from monitor.config.database import parse_postgres_options
from monitor.errors import ConfigError, StateError
from monitor.sources.sql.database import run_watchdog
from monitor.state.database import LOCK_TIMEOUT_SECONDS, Database

# Policy: both timeouts together are shorter than MUTEX_TIMEOUT_SECONDS.
STATEMENT_TIMEOUT_SECONDS = 10.0
_CONNECT_TIMEOUT_SECONDS = 3
_ADVISORY_LOCK_CLASS_ID = 0x52434C4D  # Policy: "RCLM" in ASCII; every release must use the same number.
# SQLSTATE codes
_LOCK_NOT_AVAILABLE = "55P03"
_DISK_FULL = "53100"
_READ_ONLY_TRANSACTION = "25006"
# LOCAL, so that nothing remains on a server connection that a pooler assigns to another client.
_SET_TIMEOUTS = (
    f"SET LOCAL lock_timeout = '{LOCK_TIMEOUT_SECONDS}s'; SET LOCAL statement_timeout = '{STATEMENT_TIMEOUT_SECONDS}s'"
)
# With these settings the server releases the lock of a daemon on an unreachable host within a minute.
_SET_KEEPALIVES = "SET tcp_keepalives_idle = 30; SET tcp_keepalives_interval = 10; SET tcp_keepalives_count = 3"
# Keepalives end at a pooler, so behind one this timeout has the same effect. The daemon writes every 10 s.
_BEGIN_IDLE_TRANSACTION = "BEGIN; SET LOCAL idle_in_transaction_session_timeout = '60s'"


class PostgresDatabase(Database):
    """The owner's advisory lock belongs to a server session, which a transaction pooler reassigns between transactions.

    Behind a pooler the owner therefore pins its session: the message that ends one transaction begins the next.
    PgBouncer closes a server connection whose client disconnects inside a transaction, which releases the lock.
    """

    def __init__(self, config: State, *, read_only: bool) -> None:
        super().__init__(config, read_only=read_only)
        url = config.resolved_url
        self.description = f"The state store in PostgreSQL ({url.host or 'local'}/{url.database or ''})"
        self._options = parse_postgres_options(url)
        self._is_owner = self._is_pinned = self._is_session_read_only = False
        self._last_statement_time = 0.0
        self._connect_watchdogs = ExitStack()
        defaults = {"connect_timeout": str(_CONNECT_TIMEOUT_SECONDS), "application_name": "recall-monitor"}
        try:
            self._engine = create_engine(
                url.set(query=defaults | dict(url.query)), poolclass=NullPool, connect_args=self._options.connect_args
            )
        except ImportError:
            raise ConfigError(
                "state.url: the PostgreSQL driver is not installed: pip install 'recall-monitor[postgres]'"
            ) from None
        event.listen(self._engine, "before_cursor_execute", self._record_statement_time)
        event.listen(self._engine, "handle_error", self._detect_read_only_session)
        # `insert=True` starts the watchdog before the engine's own initialization queries.
        event.listen(self._engine, "connect", self._start_connect_watchdog, insert=True)

    def acquire_owner_lock(self) -> None:
        """The lock belongs to the connection that writes, so a daemon that has lost it cannot write."""
        self._is_owner = True
        with self.open_transaction(write=False):
            pass

    def _connect(self) -> Connection:
        with self._open_connection() as connection:
            if self._is_owner:
                self._acquire_advisory_lock(connection)
        return connection

    @contextmanager
    def _open_connection(self) -> Iterator[Connection]:
        """Bound the duration of the connect and of the block. Close the connection only if the block fails."""
        with self._connect_watchdogs:
            connection = self._engine.connect()
            try:
                yield connection
            except BaseException:
                connection.invalidate()
                raise

    def _connect_and_begin(self, write: bool) -> Connection:
        if write and self._is_session_read_only and self._connection is not None:
            self._replace_read_only_session()
        return super()._connect_and_begin(write)

    def _replace_read_only_session(self) -> None:
        """A session stays read-only after a failover or an ALTER DATABASE. Keep its lock until a new one can write."""
        with self._open_connection() as connection:
            if connection.scalar(text("SHOW transaction_read_only")) == "on":
                connection.invalidate()  # no ROLLBACK, so that a pooler discards this session too
                return
            self._disconnect()
            self._acquire_advisory_lock(connection)
        self._connection = connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.invalidate()  # no ROLLBACK, which would return a pinned session and its lock to the pool
        super()._disconnect()
        self._is_pinned = self._is_session_read_only = False

    def _start_connect_watchdog(self, driver_connection: Any, _: object) -> None:
        self._connect_watchdogs.enter_context(self._run_socket_watchdog(driver_connection.fileno()))

    def _acquire_advisory_lock(self, connection: Connection) -> None:
        self._apply_settings(connection)
        server_pid, schema = connection.execute(text("SELECT pg_backend_pid(), current_schema()")).one()
        if schema is None:
            raise StateError(
                f"{self.description} has no schema: search_path={connection.scalar(text('SHOW search_path'))} names "
                "none that exists and that this user may use. Create the schema, or change `state.url`."
            )
        lock_query = text("SELECT pg_advisory_lock(:class_id, hashtext(current_schema()))")
        try:
            connection.execute(lock_query, {"class_id": _ADVISORY_LOCK_CLASS_ID})
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) != _LOCK_NOT_AVAILABLE:
                raise
            self._last_error = StateError(
                f"{self.description} is in use by another daemon. Stop it, or give each its own database or schema."
            )
            raise self._last_error from None
        # A pooler reports a process id of its own at login. Its pooling mode cannot be queried.
        driver_connection: Any = connection.connection.driver_connection
        self._is_pinned = server_pid != driver_connection.info.backend_pid
        if not self._is_pinned:
            connection.exec_driver_sql(_SET_KEEPALIVES)
        self._commit(connection)

    def _begin(self, connection: Connection, write: bool) -> None:
        mode = "ISOLATION LEVEL READ COMMITTED" if write else "ISOLATION LEVEL REPEATABLE READ, READ ONLY"
        with self._enforce_timeout(connection):
            connection.exec_driver_sql(f"SET TRANSACTION {mode}")
            self._apply_settings(connection)

    def _apply_settings(self, connection: Connection) -> None:
        connection.exec_driver_sql(_SET_TIMEOUTS)
        self._options.set_search_path(connection.exec_driver_sql)

    def _commit(self, connection: Connection) -> None:
        if not self._is_pinned:
            connection.commit()
            return
        try:
            connection.exec_driver_sql(f"COMMIT; {_BEGIN_IDLE_TRANSACTION}")
        except DBAPIError:
            connection.invalidate()  # BEGIN did not run, so the next statement could reach a session without the lock
            raise

    def _rollback(self, connection: Connection) -> None:
        if self._is_pinned and not connection.invalidated:
            with self._enforce_timeout(connection):
                connection.exec_driver_sql(f"ROLLBACK; {_BEGIN_IDLE_TRANSACTION}")
        else:
            connection.rollback()

    def _is_unwritable_error(self, error: BaseException) -> bool:
        return getattr(error, "sqlstate", None) in (_DISK_FULL, _READ_ONLY_TRANSACTION)

    def _detect_read_only_session(self, context: ExceptionContext) -> None:
        self._is_session_read_only |= getattr(context.original_exception, "sqlstate", None) == _READ_ONLY_TRANSACTION

    def _record_statement_time(self, *_: object) -> None:
        self._last_statement_time = time.monotonic()

    def _enforce_timeout(self, connection: Connection) -> AbstractContextManager[None]:
        return self._run_socket_watchdog(connection.connection.fileno())

    @contextmanager
    def _run_socket_watchdog(self, fileno: int) -> Iterator[None]:
        """Shut down the socket if a statement hangs: a frozen or unreachable server enforces no `statement_timeout`."""

        def shut_down_if_hung() -> None:
            if time.monotonic() - self._last_statement_time > STATEMENT_TIMEOUT_SECONDS:
                duplicate_socket.shutdown(socket.SHUT_RDWR)

        self._record_statement_time()
        with (
            socket.socket(fileno=os.dup(fileno)) as duplicate_socket,
            run_watchdog(shut_down_if_hung, STATEMENT_TIMEOUT_SECONDS / 10, wait_on_exit=True),
        ):
            yield
