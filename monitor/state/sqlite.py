"""The state store backend for a SQLite file."""

import hashlib
import os
import sqlite3
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from sqlalchemy import Connection, NullPool, create_engine

from monitor.config.daemon import State
from monitor.errors import ConfigError, StateError
from monitor.state.database import LOCK_TIMEOUT_SECONDS, MUTEX_TIMEOUT_SECONDS, Database, StateUnwritableError

_FLOCK_STRUCT = struct.Struct("hhqqi4x")  # struct flock: l_type, l_whence, l_start, l_len, l_pid
_MAX_IDLE_WAL_BYTES = 16_000_000  # Policy: SQLite truncates a longer write-ahead log after a checkpoint.
_FIRST_READ_PRAGMA = "schema_version"  # opens the -wal and -shm files, so that a full disk fails the connect


class SqliteDatabase(Database):
    _unwritable_hint = ". Check the disk's free space, inodes and quota."

    def __init__(self, config: State, *, read_only: bool) -> None:
        super().__init__(config, read_only=read_only)
        if config.resolved_url.database in (None, "", ":memory:"):
            raise ConfigError("state.url: name a file, such as sqlite:///recall-monitor.db")
        self._path = Path(os.path.realpath(str(config.resolved_url.database)))
        self._is_owner = self._has_lock_file = False
        self._locks = ExitStack()
        self.description = f"The state store {self._path}"

    def is_created(self) -> bool:
        with self._translate_errors():
            return self._path.exists()

    def acquire_owner_lock(self) -> None:
        """If the lock file cannot be created, each connection attempt retries it, so no write precedes it."""
        self._is_owner = True
        with suppress(StateUnwritableError), self._translate_errors():
            self._acquire_lock_file()
        if not _try_lock_file_name(self._path, self._locks):
            raise self._build_in_use_error()

    @contextmanager
    def open_transaction(self, *, write: bool) -> Iterator[Connection]:
        with ExitStack() as stack:
            try:
                connection = stack.enter_context(super().open_transaction(write=write))
            except StateUnwritableError:
                if write:
                    raise
                stack.enter_context(self._translate_errors())
                engine = create_engine("sqlite://", creator=self._open_without_allocating, poolclass=NullPool)
                connection = stack.enter_context(engine.connect())
                self._begin(connection, write=False)
            yield connection

    def close(self) -> None:
        super().close()
        self._locks.close()

    def _acquire_lock_file(self) -> None:
        # SQLite's own lock on an empty file works on every system, and no child process inherits it.
        with ExitStack() as stack:
            lock = stack.enter_context(closing(self._open_file(self._get_sibling_path(".lock"), "mode=rwc")))
            try:
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
            except sqlite3.OperationalError as error:
                if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                    raise
                raise self._build_in_use_error() from None
            self._locks.push(stack.pop_all())
        self._has_lock_file = True

    def _build_in_use_error(self) -> StateError:
        return StateError(f"{self.description} is in use by another daemon. Stop it, or give each its own `state.url`.")

    def _connect(self) -> Connection:
        if self._is_owner and not self._has_lock_file:
            self._acquire_lock_file()
        return create_engine("sqlite://", creator=self._open_store, poolclass=NullPool).connect()

    def _begin(self, connection: Connection, write: bool) -> None:
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")

    def _is_unwritable_error(self, error: BaseException) -> bool:
        primary_code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if primary_code == sqlite3.SQLITE_CANTOPEN:
            # SQLite hides the errno. With valid paths and permissions, what remains is a lack of inodes or quota.
            paths = [self._get_sibling_path(suffix) for suffix in ("", ".lock", "-wal", "-shm")]
            return os.access(self._path.parent, os.W_OK) and all(
                path.is_file() and os.access(path, os.R_OK | os.W_OK) for path in paths if os.path.lexists(path)
            )
        # An exceeded quota or file size limit, and a -shm file that cannot grow, are reported as I/O errors.
        return primary_code in (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR)

    def _open_store(self) -> sqlite3.Connection:
        if self._read_only:
            return self._open_file(self._path, self._get_read_only_mode(), "query_only = ON", _FIRST_READ_PRAGMA)
        # With a write-ahead log, `report` and the daemon never wait for each other. With NORMAL, a power failure
        # can lose the last commits, but only atomically, and the daemon recomputes them.
        return self._open_file(
            self._path,
            "mode=rwc",
            "journal_mode = WAL",
            f"busy_timeout = {1000 * (LOCK_TIMEOUT_SECONDS if self._is_owner else MUTEX_TIMEOUT_SECONDS)}",
            f"synchronous = {'NORMAL' if self._is_owner else 'FULL'}",
            f"journal_size_limit = {_MAX_IDLE_WAL_BYTES}",
            _FIRST_READ_PRAGMA,
        )

    def _open_without_allocating(self) -> sqlite3.Connection:
        """Open the store for one read transaction, without creating or extending a file."""
        if not self._path.exists():
            return sqlite3.connect(":memory:", isolation_level=None)
        if any(path.exists() and path.stat().st_size for path in map(self._get_sibling_path, ("-wal", "-journal"))):
            # In this locking mode SQLite keeps the index of the write-ahead log on the heap, not in the -shm file.
            return self._open_file(self._path, "mode=rw", "locking_mode = EXCLUSIVE", "query_only = ON")
        return self._open_file(self._path, "immutable=1")

    def _get_sibling_path(self, suffix: str) -> Path:
        return Path(f"{self._path}{suffix}")

    def _get_read_only_mode(self) -> str:
        """Choose a URI mode that leaves no file behind: only a writable connection removes the -wal file it creates."""
        if self._get_sibling_path("-wal").exists() or self._get_sibling_path("-journal").exists():
            return "mode=ro"
        is_writable = os.access(self._path, os.W_OK) and os.access(self._path.parent, os.W_OK)
        return "mode=rw" if is_writable else "immutable=1"

    def _open_file(self, path: Path, mode: str, *pragmas: str) -> sqlite3.Connection:
        if not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
            raise StateError(
                f"{self.description} needs {path.parent} to be a writable directory. "
                "Create it, grant write permission, or change `state.url`."
            )
        connection = sqlite3.connect(
            f"{path.as_uri()}?{mode}",
            uri=True,
            timeout=LOCK_TIMEOUT_SECONDS,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            for pragma in pragmas:
                connection.execute(f"PRAGMA {pragma}").fetchall()
        except sqlite3.Error:
            connection.close()
            raise
        return connection


def _try_lock_file_name(path: Path, resources: ExitStack) -> bool:
    """Lock one byte of `path.parent`, at an offset derived from `path.name`, until `resources` is closed.

    Unlike a lock file, this needs no disk block or inode. Return False if the byte is already locked. If the system
    has no open file description locks, do nothing and return True.
    """
    if sys.platform == "linux":
        import fcntl

        offset = int.from_bytes(hashlib.sha256(os.fsencode(path.name)).digest()[:7])
        with suppress(OSError):
            descriptor = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
            resources.callback(os.close, descriptor)
            # A directory admits only read locks, so take one and then query whether a write lock would conflict.
            fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, _FLOCK_STRUCT.pack(fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0))
            conflict = fcntl.fcntl(
                descriptor, fcntl.F_OFD_GETLK, _FLOCK_STRUCT.pack(fcntl.F_WRLCK, os.SEEK_SET, offset, 1, 0)
            )
            return bool(_FLOCK_STRUCT.unpack(conflict)[0] == fcntl.F_UNLCK)
    return True
