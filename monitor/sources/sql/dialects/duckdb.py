"""The DuckDB dialect, which also reads Parquet and CSV files.

Queries run on a snapshot: a private copy of the database file. DuckDB fails immediately on a conflicting lock, so even
a brief read lock can fail the user's writer. The file is therefore copied with system calls, which take no lock.

The copy is consistent because DuckDB never overwrites a block that the current header or write-ahead log (WAL)
references. Copying the WAL and then the blocks gives a committed state, provided that no checkpoint replaced the
header meanwhile. Otherwise the pass is repeated; it copies only the blocks that changed, so it converges.
"""

import errno
import fcntl
import os
import shutil
import struct
import tempfile
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import Empty, LifoQueue
from typing import Any, NamedTuple

import duckdb
from duckdb_engine import ConnectionWrapper
from sqlalchemy import Engine, NullPool, create_engine

from monitor.config import Source
from monitor.errors import SourceError
from monitor.sources.sql.dialects.base import Dialect, get_url_parameters, parse_boolean_parameter

_DIRECTORY_PREFIX = "recall-monitor-duckdb-"
# Policy: two, so that one slow query does not block the other models.
_MAX_SNAPSHOTS_PER_FILE = 2
# Derived: DuckDB's storage format. Sizes are in bytes.
_WAL_SUFFIXES = (".wal", ".wal.checkpoint", ".wal.recovery")
_MAIN_HEADER_SIZE = 4096
_HEADERS_SIZE = 3 * _MAIN_HEADER_SIZE  # two database headers follow, which checkpoints write alternately
_BLOCK_SIZE_OFFSET = _MAIN_HEADER_SIZE + 40
_BLOCK_SIZES = (2**14, 2**15, 2**16, 2**17, 2**18)
_BLOCK_PREFIX_SIZE = 512  # starts with the checksum of the whole block
# A URL that is shared with the writer may contain these, which conflict with a read-only, time-limited session in UTC.
_IGNORED_PARAMETERS = ("access_mode", "read_only", "timezone", "calendar", "lock_configuration")


class DuckDB(Dialect):
    has_indexes = False

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        parameters = {name.lower(): value for name, value in get_url_parameters(source.resolved_url).items()}
        self._snapshot_parameter = parameters.pop("snapshot", "true")
        self._settings = {name: value for name, value in parameters.items() if name not in _IGNORED_PARAMETERS}
        self._snapshot_pool: SnapshotPool | None = None
        self._aborted_at = float("-inf")

    def build_engine(self) -> Engine:
        uses_snapshot = parse_boolean_parameter("snapshot", self._snapshot_parameter)
        # No pool: a connection holds a snapshot, or the lock of the user's file.
        return create_engine("duckdb://", creator=lambda: self._connect(uses_snapshot), poolclass=NullPool)

    def _connect(self, uses_snapshot: bool) -> Any:
        if self.source.resolved_url.database in (None, "", ":memory:"):
            return ConnectionWrapper(self._open_database(None))
        if not uses_snapshot:
            return ConnectionWrapper(self._open_database(self.get_database_path()))

        path = self.get_database_path().resolve()
        pool = self._snapshot_pool = get_snapshot_pool(path)
        snapshot = self._acquire_snapshot(pool)
        try:
            snapshot.keep_open(self._settings, self._open_database)
            return _SnapshotConnection(ConnectionWrapper(self._open_database(snapshot.path)), pool, snapshot)
        except BaseException as error:
            pool.release_snapshot(snapshot)
            if isinstance(error, duckdb.Error):
                raise OSError(str(error).replace(str(snapshot.path), str(path))) from None
            raise

    def _open_database(self, path: Path | None) -> Any:
        """Open the file at `path` read-only, or an in-memory database, with the URL's settings."""
        session_names = [name for name in self._settings if name in _list_session_settings()]
        config: dict[str, Any] = {name: value for name, value in self._settings.items() if name not in session_names}
        connection = duckdb.connect(path or ":memory:", read_only=bool(path), config=config)
        try:
            for name in session_names:
                connection.execute(f"SET {name} = {self.build_literal(self._settings[name])}")
        except BaseException:
            connection.close()
            raise
        return connection

    def _acquire_snapshot(self, pool: "SnapshotPool") -> "FileSnapshot":
        started_at = time.monotonic()

        def check_aborted() -> None:
            if self._aborted_at >= started_at:
                raise InterruptedError("copying the DuckDB file was cancelled")

        try:
            return pool.acquire_snapshot(check_aborted)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                raise
            raise SourceError(
                f"{tempfile.gettempdir()} has no space for a copy of {self.source.resolved_url.database}. "
                "Set TMPDIR to a larger directory, or add `?snapshot=false` to the `url` if no process writes to the "
                "file."
            ) from None

    def release_idle_resources(self) -> None:
        if self._snapshot_pool:
            self._snapshot_pool.close_idle_databases()

    def abort_connections(self) -> None:
        self._aborted_at = time.monotonic()

    def configure_session(self, cursor: Any) -> None:
        search_path = self._settings.get("file_search_path", str(self.source.base_directory))
        cursor.execute(
            f"SET max_execution_time = {int(self.timeout_seconds * 1000)}; SET TimeZone = 'UTC'; "
            f"SET enable_progress_bar = false; SET file_search_path = {self.build_literal(search_path)}"
        )

    def build_text_sql(self, column: str) -> str:
        return f'({super().build_text_sql(column)} COLLATE "C")'  # a cast keeps NOCASE and NOACCENT

    def build_is_nan_sql(self, value: str) -> str:
        return f"ISNAN({value})"

    def build_epoch_sql(self, column: str) -> str:
        return f"(EPOCH_US({column}) / 1e6)"

    def build_text_epoch_sql(self, column: str) -> str:
        return self.build_epoch_sql(f"TRY_CAST({column} AS TIMESTAMPTZ)")


class _Checkpoint(NamedTuple):
    inode: int
    headers: bytes
    wal_inodes: dict[str, int]


class FileSnapshot:
    """One copy of `source_path`, deleted when it is garbage-collected. Not thread-safe."""

    def __init__(self, source_path: Path) -> None:
        self._source_path = source_path
        _remove_orphaned_directories()
        directory = Path(tempfile.mkdtemp(prefix=_DIRECTORY_PREFIX))
        lock_descriptor = os.open(directory, os.O_RDONLY)
        fcntl.flock(lock_descriptor, fcntl.LOCK_EX)
        weakref.finalize(self, _remove_directory, directory, lock_descriptor)
        self.path = directory / source_path.name  # the file name is the catalog name, which queries may use
        self._file_identity: tuple[int, bytes] | None = None
        self._version: object = None
        self._last_copied_offsets: set[int] = set()
        self._idle_connection: Any = None
        self._open_settings: dict[str, str] | None = None

    def keep_open(self, settings: dict[str, str], open_database: Callable[[Path], Any]) -> None:
        """Keep the database open between statements: a further connection then takes 0.4 ms instead of 20."""
        if settings != self._open_settings:
            self.close_database()
            self._idle_connection, self._open_settings = open_database(self.path), settings

    def close_database(self) -> None:
        if self._idle_connection:
            self._idle_connection.close()
        self._idle_connection = self._open_settings = None

    def refresh_copy(self, check_aborted: Callable[[], None]) -> None:
        """Update the copy to the last committed state. `check_aborted` raises to stop it."""
        while True:
            check_aborted()
            checkpoint = self._read_checkpoint()
            version = (
                checkpoint,
                {suffix: (stat.st_size, stat.st_mtime_ns) for suffix, stat in self._stat_wal_files().items()},
            )
            if version == self._version and self.path.exists():
                return
            self._version = None
            self.close_database()
            self._copy_wal_files()
            self._copy_blocks(checkpoint, check_aborted)
            if self._read_checkpoint() == checkpoint:
                self._version = version
                return

    def _stat_wal_files(self) -> dict[str, os.stat_result]:
        statuses = {}
        for suffix in _WAL_SUFFIXES:
            with suppress(FileNotFoundError):
                statuses[suffix] = Path(f"{self._source_path}{suffix}").stat()
        return statuses

    def _read_checkpoint(self) -> _Checkpoint:
        wal_inodes = {suffix: status.st_ino for suffix, status in self._stat_wal_files().items()}
        with self._source_path.open("rb") as source:
            return _Checkpoint(os.fstat(source.fileno()).st_ino, source.read(_HEADERS_SIZE), wal_inodes)

    def _copy_wal_files(self) -> None:
        for suffix in _WAL_SUFFIXES:
            target = Path(f"{self.path}{suffix}")
            target.unlink(missing_ok=True)
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{self._source_path}{suffix}", target)

    def _copy_blocks(self, checkpoint: _Checkpoint, check_aborted: Callable[[], None]) -> None:
        identity = checkpoint.inode, checkpoint.headers[:_MAIN_HEADER_SIZE]
        is_same_file = identity == self._file_identity and self.path.exists()
        block_size = _parse_block_size(checkpoint.headers)
        # With an unknown file format, blocks are compared whole.
        stride, prefix_size = (block_size, _BLOCK_PREFIX_SIZE) if block_size else (_BLOCK_SIZES[-1],) * 2
        self._file_identity, copied_offsets = None, set()
        with self._source_path.open("rb") as source, self.path.open("r+b" if is_same_file else "w+b") as target:
            target.write(checkpoint.headers)
            file_size = os.fstat(source.fileno()).st_size
            for offset in range(_HEADERS_SIZE, file_size, stride):
                # A block that the last pass copied may have been partly written at that time.
                size = stride if offset in self._last_copied_offsets else prefix_size
                if os.pread(source.fileno(), size, offset) != os.pread(target.fileno(), size, offset):
                    check_aborted()
                    target.seek(offset)
                    target.write(os.pread(source.fileno(), stride, offset))
                    copied_offsets.add(offset)
            target.truncate(file_size)
        self._file_identity = identity
        self._last_copied_offsets = copied_offsets


class SnapshotPool:
    """The snapshots of one file, each used by one statement at a time. Thread-safe."""

    def __init__(self, source_path: Path) -> None:
        self._source_path = source_path
        # LIFO, so that a second copy is made only when two statements overlap. None is a copy not yet made.
        self._idle: LifoQueue[FileSnapshot | None] = LifoQueue()
        for _ in range(_MAX_SNAPSHOTS_PER_FILE):
            self._idle.put(None)

    def acquire_snapshot(self, check_aborted: Callable[[], None]) -> FileSnapshot:
        """Return an up-to-date snapshot, which must be passed to `release_snapshot`."""
        while True:
            check_aborted()
            with suppress(Empty):
                snapshot = self._idle.get(timeout=0.1)
                break
        try:
            snapshot = snapshot or FileSnapshot(self._source_path)
            snapshot.refresh_copy(check_aborted)
        except BaseException:
            self._idle.put(None)  # a partial copy must not keep its disk space
            raise
        return snapshot

    def release_snapshot(self, snapshot: FileSnapshot) -> None:
        self._idle.put(snapshot)

    def close_idle_databases(self) -> None:
        """Free the buffer caches of the snapshots that no statement is using."""
        with self._idle.mutex:
            for snapshot in filter(None, self._idle.queue):
                snapshot.close_database()


class _SnapshotConnection:
    """A DB-API connection that returns its snapshot to the pool when it is closed."""

    def __init__(self, connection: Any, pool: SnapshotPool, snapshot: FileSnapshot) -> None:
        self._connection, self._pool = connection, pool
        self._snapshot: FileSnapshot | None = snapshot

    def __getattr__(self, name: str) -> Any:
        return getattr(self._connection, name)

    def close(self) -> None:
        snapshot, self._snapshot = self._snapshot, None
        try:
            self._connection.close()
        finally:
            if snapshot:
                self._pool.release_snapshot(snapshot)


_pools: weakref.WeakValueDictionary[Path, SnapshotPool] = weakref.WeakValueDictionary()
_pools_lock = threading.Lock()


def get_snapshot_pool(source_path: Path) -> SnapshotPool:
    """Return the pool that all models reading `source_path` share."""
    with _pools_lock:
        return _pools.setdefault(source_path, SnapshotPool(source_path))


def _parse_block_size(headers: bytes) -> int | None:
    block_size = struct.unpack_from("<Q", headers, _BLOCK_SIZE_OFFSET)[0] if len(headers) == _HEADERS_SIZE else None
    return block_size if block_size in _BLOCK_SIZES else None


def _remove_directory(directory: Path, lock_descriptor: int) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    os.close(lock_descriptor)


def _remove_orphaned_directories() -> None:
    """Remove the copies of killed processes. A live process locks its directory before it writes to it."""
    for directory in Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*"):
        with suppress(OSError):
            descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(descriptor).st_uid == os.geteuid() and any(directory.iterdir()):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(directory)
            finally:
                os.close(descriptor)


@cache
def _list_session_settings() -> frozenset[str]:
    """Return the names of the settings that only SET accepts, such as `search_path`."""
    with duckdb.connect() as connection:
        rows = connection.execute("SELECT LOWER(name) FROM duckdb_settings() WHERE scope = 'LOCAL'").fetchall()
    return frozenset(name for (name,) in rows)
