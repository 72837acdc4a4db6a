import copy
import gc
import os
import resource
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import numpy as np
import pytest

from monitor.counts import Counts, CountsChange, CountTables, cache_per_day, day_cache
from monitor.counts.day_cache import CachedTable, SpillFile
from monitor.counts.tables import LABELS_DTYPE, TABLE_DTYPES
from monitor.demo.stream import Stream
from monitor.evaluation.evaluate import evaluate_model
from monitor.state.serialization import dump_count_tables, load_count_tables
from monitor.time_utils import Period
from tests.support.rows import aggregate_rows, make_model

STREAM = Stream(days=12, rows_per_day=2000)
MODEL = make_model(slices=["region"])


@pytest.fixture(scope="module")
def layout_and_blobs():
    counts = aggregate_rows(STREAM.generate_rows(), MODEL, STREAM.start + timedelta(days=12))
    return counts.layout, {day: dump_count_tables(tables) for day, tables in counts.days.items()}


@pytest.fixture
def load_counts(layout_and_blobs):
    layout, blobs = layout_and_blobs
    return lambda: Counts(layout, {day: load_count_tables(blob) for day, blob in blobs.items()})


@pytest.fixture
def limit_cache(monkeypatch):
    def evict_all():
        while day_cache._cache:
            day_cache._cache.popitem()

    def replace_cache(max_bytes):
        evict_all()
        monkeypatch.setattr(day_cache, "_cache", day_cache._TableCache(max_bytes))

    yield replace_cache
    evict_all()


def make_random_table(seed, row_count, dtype=LABELS_DTYPE):
    return np.frombuffer(np.random.default_rng(seed).bytes(row_count * dtype.itemsize), dtype)


@pytest.mark.parametrize("dtype", TABLE_DTYPES.values())
def test_eviction_preserves_every_bit(dtype, limit_cache):
    limit_cache(1)
    tables = [make_random_table(1, row_count, dtype) for row_count in (0, 1, 5000, 2)]
    handles = [CachedTable(table) for table in tables]
    for handle, table in zip(handles, tables, strict=True):
        loaded = handle.load_table()
        assert loaded is not table and loaded.dtype == dtype and loaded.tobytes() == table.tobytes()


def test_results_do_not_depend_on_the_cache_size(load_counts, limit_cache):
    def compute_results():
        counts = load_counts()
        period = Period(counts.span.start + 5, counts.span.end - 80)
        methods = ("get_labels", "get_scores", "get_slices", "get_faults", "sum_scores", "sum_slices")
        change = CountsChange(counts.days[min(counts.days)], cleared_period=Period(period.start, period.start + 30))
        return (
            [getattr(counts, method)(period).tobytes() for method in methods],
            [dump_count_tables(tables) for tables in counts.apply_change(change).days.values()],
            evaluate_model(counts, MODEL, STREAM.start + timedelta(days=12), Period(period.start, period.start + 97)),
        )

    expected = compute_results()
    limit_cache(1000)
    assert compute_results() == expected


def test_memory_is_bounded_by_the_cache_size(layout_and_blobs, load_counts, limit_cache):
    max_bytes = sum(map(len, layout_and_blobs[1].values())) // 5
    limit_cache(max_bytes)
    tracemalloc.start()
    try:
        counts = load_counts()
        counts.sum_scores(counts.span)
        gc.collect()
        # Arrays and the package's own allocations: a process-wide dict that earlier tests filled can resize here.
        filters = [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain), tracemalloc.Filter(True, "*/monitor/*")]
        allocated_bytes = sum(trace.size for trace in tracemalloc.take_snapshot().filter_traces(filters).traces)
        assert max_bytes / 4 < allocated_bytes < 1.5 * max_bytes
    finally:
        tracemalloc.stop()


def test_the_least_recently_used_table_is_evicted_and_dropped_tables_take_no_space(limit_cache):
    first, second, third = (make_random_table(seed, 100) for seed in range(3))
    limit_cache(2 * first.nbytes)
    first_handle = CachedTable(first)
    for _ in range(5):
        CachedTable(third)
    second_handle = CachedTable(second)
    assert first_handle.load_table() is first
    third_handle = CachedTable(third)
    assert first_handle.load_table() is first and third_handle.load_table() is third
    assert second_handle.load_table() is not second


def test_a_copy_outlives_its_original():
    table = make_random_table(1, 10)
    copied = copy.deepcopy(CountTables(labels=table))
    assert copied.select_hours(0, 0).row_count == 0 and copied.labels.tobytes() == table.tobytes()


def test_concurrent_threads_load_their_own_tables(limit_cache):
    limit_cache(20_000)

    def replace_and_load(seed):
        entries = {}
        for index in range(200):
            table = make_random_table((seed, index), 1 + index % 50)
            entries[index % 7] = table, CachedTable(table)
            assert all(handle.load_table().tobytes() == table.tobytes() for table, handle in entries.values())

    with ThreadPoolExecutor() as pool:
        list(pool.map(replace_and_load, range(4)))


def test_a_derived_value_is_computed_once_per_day_and_arguments_and_freed_with_the_day(load_counts):
    calls = []

    @cache_per_day
    def scale_row_count(tables, factor):
        calls.append(factor)
        return np.array(factor * tables.row_count)

    counts = load_counts()
    first_day = min(counts.days)
    changed = counts.apply_change(CountsChange(counts.days[first_day]))
    original_values = [scale_row_count(tables, 1) for tables in counts.days.values()]
    changed_values = [scale_row_count(changed.days[day], 1) for day in counts.days]
    assert len(calls) == len(counts.days) + 1
    assert changed_values == [scale_row_count(counts.days[first_day], 2), *original_values[1:]]
    reference = weakref.ref(original_values[0])
    del counts, original_values
    assert reference() is None


def test_the_spill_file_reuses_slots_across_threads():
    spill_file = SpillFile()

    def replace_and_read(seed):
        random, entries = np.random.default_rng(seed), {}
        for _ in range(500):
            content = random.bytes(random.integers(5000))
            entries[random.integers(10)] = content, spill_file.write_bytes(content)
            assert all(read_bytes() == content for content, read_bytes in entries.values())

    with ThreadPoolExecutor() as pool:
        list(pool.map(replace_and_read, range(4)))
    assert os.fstat(spill_file._file.fileno()).st_size < 4 * 11 * 2 * 8192


@pytest.mark.parametrize("max_file_bytes", [0, 10_000])
def test_a_full_disk_loses_nothing(max_file_bytes):
    script = """
import os
from monitor.counts.day_cache import _spill_bytes
entries = [(content, _spill_bytes(content)) for content in (os.urandom(3000) for _ in range(20))]
print(sum(read_bytes() == content for content, read_bytes in entries))
"""
    process = subprocess.run(
        [sys.executable, "-B", "-c", script],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, max_file_bytes)),
        capture_output=True,
        text=True,
    )
    assert (process.stdout, process.stderr) == ("20\n", "")
