"""The base class of the store backends: one connection, shared by threads, with timeouts and reconnection."""

import sqlite3
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress

from sqlalchemy import Connection
from sqlalchemy.exc import DBAPIError, SQLAlchemyError

from monitor.config.daemon import State
from monitor.errors import StateClosedError, StateError
from monitor.state.schema import REVISIONS, read_schema_revision, run_migrations

LOCK_TIMEOUT_SECONDS = 1  # Policy: the wait for a lock that another process holds.
MUTEX_TIMEOUT_SECONDS = 15  # Policy: the wait for another thread's transaction, which can write a whole history.


class StateUnwritableError(StateError):
    """The store's disk is full or its server is read-only. Reads still work, and a later write can succeed."""


class Database(ABC):
    description: str  # for error messages; contains no secret
    _unwritable_hint = ""  # appended to the driver's message in a StateUnwritableError

    def __init__(self, config: State, *, read_only: bool) -> None:
        self._config = config
        self._read_only = read_only
        self._connection: Connection | None = None
        self._mutex = threading.Lock()
        self._last_error: StateError | None = None
        self._is_closed = False

    def is_created(self) -> bool:
        """Return False if connecting would create the database."""
        return True

    @abstractmethod
    def acquire_owner_lock(self) -> None:
        """Acquire the lock that only one daemon can hold, until `close` or the end of the process."""

    @abstractmethod
    def _connect(self) -> Connection: ...

    @abstractmethod
    def _begin(self, connection: Connection, write: bool) -> None: ...

    @abstractmethod
    def _is_unwritable_error(self, error: BaseException) -> bool:
        """Return True if the driver's `error` indicates a full disk or a read-only server."""

    def _commit(self, connection: Connection) -> None:
        connection.commit()

    def _rollback(self, connection: Connection) -> None:
        connection.rollback()

    def _enforce_timeout(self, connection: Connection) -> AbstractContextManager[None]:
        """Return a context in which a hung statement is aborted."""
        return nullcontext()

    @contextmanager
    def hold_mutex(self) -> Iterator[None]:
        """Exclude other threads. A thread that shares this object must hold the mutex during each transaction."""
        previous_error = self._last_error
        if not self._mutex.acquire(timeout=MUTEX_TIMEOUT_SECONDS):
            raise StateError(
                f"{self.description} timed out after {MUTEX_TIMEOUT_SECONDS} s waiting for the connection mutex."
            )
        try:
            if self._is_closed:
                raise StateClosedError(f"{self.description} is closed.")
            # If a transaction failed while this thread waited for the mutex, raise that error now.
            # Otherwise each waiting thread would block for another LOCK_TIMEOUT_SECONDS.
            if self._last_error is not previous_error:
                raise StateError(str(self._last_error))
            yield
        finally:
            self._mutex.release()

    @contextmanager
    def open_transaction(self, *, write: bool) -> Iterator[Connection]:
        """Commit when the block ends, or roll back if it raises. Driver errors are raised as StateError."""
        with self._translate_errors():
            connection = self._connect_and_begin(write)
            with self._enforce_timeout(connection):
                try:
                    yield connection
                    self._commit(connection)
                except BaseException:
                    with suppress(SQLAlchemyError):
                        self._rollback(connection)
                    raise

    def read_revision(self) -> str | None:
        with self.open_transaction(write=False) as connection:
            return read_schema_revision(connection, self.description)

    def upgrade_schema(self) -> None:
        if self.read_revision() != REVISIONS[-1]:
            with self.open_transaction(write=True) as connection:
                run_migrations(connection)

    def close(self) -> None:
        self._is_closed = True
        if self._mutex.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            self._disconnect()
            self._mutex.release()

    def _connect_and_begin(self, write: bool) -> Connection:
        if self._connection is not None:
            try:
                self._begin(self._connection, write)
                return self._connection
            except DBAPIError as error:
                if not error.connection_invalidated:
                    raise
                self._disconnect()  # the server has restarted since the last transaction
        self._connection = self._connect()
        self._begin(self._connection, write)
        return self._connection

    def _disconnect(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            with suppress(SQLAlchemyError):
                connection.close()

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, sqlite3.Error, OSError) as error:
            if self._connection is not None:
                with suppress(SQLAlchemyError):
                    self._rollback(self._connection)
                # The owner lock can belong to this connection, so close it only if it is broken.
                if self._connection.invalidated:
                    self._disconnect()
            cause = getattr(error, "orig", None) or error
            reason = str(cause).strip().partition("\n")[0]
            message = f"{self.description} failed: {self._config.redact_secrets(reason)}"
            if self._is_unwritable_error(cause):
                # Not shared with waiting threads: it involves no timeout, and their reads can succeed.
                raise StateUnwritableError(message + self._unwritable_hint) from None
            self._last_error = StateError(message)
            raise self._last_error from None
