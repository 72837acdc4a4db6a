"""One size-bounded LRU cache for the count tables of all days and models in the process.

On its first eviction a table is compressed and written to an anonymous temporary file, from which a cache miss reads
it. Resident memory therefore does not grow with the length of the history, and no caller manages it.
"""

import math
import os
import tempfile
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import cache

import numpy as np
import zstandard
from cachetools import LRUCache
from numpy.typing import NDArray

Table = NDArray[np.void]
_CacheKey = weakref.ref["CachedTable"]

# Calibrated on 1M rows of 10 classes. A command reads most days once, so a larger cache only raises its peak memory.
_COMMAND_CACHE_BYTES = 12_000_000
# Every tick reads the same days. With 16 MB it takes a fifth longer.
_DAEMON_CACHE_BYTES = 28_000_000
# Policy: the smallest slot of the spill file is one disk sector.
_MIN_SLOT_BYTES = 512


class CachedTable:
    """A thread-safe handle on an immutable table. Dropping the handle frees its cache entry and its file slot."""

    __slots__ = ("__weakref__", "_dtype", "_key", "_read_compressed")

    def __init__(self, table: Table) -> None:
        self._dtype = table.dtype
        self._read_compressed: Callable[[], bytes] | None = None
        self._key = weakref.ref(self, _cache.dead_keys.append)
        _cache.insert_table(self._key, table)

    def __reduce__(self) -> tuple[type["CachedTable"], tuple[Table]]:
        return CachedTable, (self.load_table(),)

    def load_table(self) -> Table:
        """Return the table, from the spill file if it has been evicted. The caller must not modify it."""
        with _cache.lock:
            table = _cache.get(self._key)
        if table is None:
            assert self._read_compressed is not None
            byte_columns = np.frombuffer(zstandard.decompress(self._read_compressed()), np.uint8)
            table = byte_columns.reshape(self._dtype.itemsize, -1).T.copy().ravel().view(self._dtype)
            _cache.insert_table(self._key, table)
        return table

    def spill_table(self, table: Table) -> None:
        """Called by the cache when it evicts `table`."""
        if self._read_compressed is None:
            # Byte shuffle, as in HDF5 and Blosc: byte i of all rows is stored contiguously, which compresses better.
            byte_rows = np.ascontiguousarray(table).view(np.uint8).reshape(-1, table.itemsize)
            self._read_compressed = _spill_bytes(zstandard.compress(byte_rows.T.tobytes(), level=1))


class _TableCache(LRUCache[_CacheKey, Table]):
    """A write-back cache. A table larger than `max_bytes` evicts all others and stays until the next insertion."""

    def __init__(self, max_bytes: int) -> None:
        super().__init__(math.inf, getsizeof=lambda table: table.nbytes)
        self.max_bytes = max_bytes
        self.lock = threading.Lock()
        # Filled by weakref callbacks, which can run in a thread that holds `lock`.
        self.dead_keys: list[_CacheKey] = []

    def insert_table(self, key: _CacheKey, table: Table) -> None:
        with self.lock:
            while self.dead_keys:
                self.pop(self.dead_keys.pop(), None)
            self[key] = table
            while self.currsize > self.max_bytes and len(self) > 1:
                self.popitem()

    def popitem(self) -> tuple[_CacheKey, Table]:
        key, table = super().popitem()
        if handle := key():
            handle.spill_table(table)
        return key, table


_cache = _TableCache(_COMMAND_CACHE_BYTES)


def enlarge_cache_for_ticks() -> None:
    _cache.max_bytes = _DAEMON_CACHE_BYTES


class SpillFile:
    """An anonymous temporary file, divided into reusable slots whose sizes are powers of two."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        _register_finalizer(self, self._file.close)
        self._lock = threading.Lock()
        self._end_offset = 0
        self._free_offsets: dict[int, list[int]] = defaultdict(list)  # by slot size

    def write_bytes(self, content: bytes) -> Callable[[], bytes]:
        """Return a function that reads `content` back. The slot is freed when that function is dropped."""
        content_size = len(content)
        slot_size = max(_MIN_SLOT_BYTES, 1 << (content_size - 1).bit_length())

        def read_bytes() -> bytes:
            with self._lock:
                self._file.seek(offset)
                return self._file.read(content_size)

        with self._lock:
            free_offsets = self._free_offsets[slot_size]
            if free_offsets:
                offset = free_offsets.pop()
            else:
                offset, self._end_offset = self._end_offset, self._end_offset + slot_size
            _register_finalizer(read_bytes, free_offsets.append, offset)  # can run in a thread that holds the lock
            self._file.seek(offset)
            if self._file.write(content) != content_size:
                raise OSError(f"short write of {content_size} bytes to the spill file")
        return read_bytes


def _register_finalizer(owner: object, callback: Callable[..., None], *arguments: object) -> None:
    weakref.finalize(owner, callback, *arguments).atexit = False  # other threads can still read at interpreter exit


@cache
def _get_spill_file(process_id: int) -> SpillFile:
    """Keyed by `process_id`, so that a forked child does not allocate slots in its parent's file."""
    return SpillFile()


def _spill_bytes(content: bytes) -> Callable[[], bytes]:
    """Keep `content` in memory if the spill file is unwritable, so that a full disk does not stop alerting."""
    try:
        return _get_spill_file(os.getpid()).write_bytes(content)
    except OSError:
        trimmed = bytes(memoryview(content))  # a copy, because zstandard returns its result in a larger buffer
        return lambda: trimmed
