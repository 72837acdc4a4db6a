"""What a tick writes and a restart reads: python -m tests.benchmarks.state_store [POSTGRESQL_URL]"""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from functools import partial

import numpy as np

from monitor.alerts.state import AlertState
from monitor.config.daemon import State
from monitor.counts import CountsChange, CountTables
from monitor.demo.stream import Stream
from monitor.state import journal
from monitor.state.serialization import dump_count_tables
from monitor.state.store import NotifiedReceivers, StateStore
from monitor.time_utils import Period
from tests.support.alerting import make_sync_result
from tests.support.rows import aggregate_rows, make_model

DAYS, ROWS_PER_DAY, LATE_DAYS = 180, 55_000, 30


def history():
    """One simulated day, repeated."""
    rows = Stream(days=1, rows_per_day=ROWS_PER_DAY, flagged_lag_hours=6, unflagged_lag_hours=168).generate_rows()
    counts = aggregate_rows(rows, make_model(slices=["region"]))
    ((first, cells),) = counts.days.items()
    days = {}
    for offset in range(DAYS):
        days[first + offset] = cells.map_tables(partial(shift_table, hour_count=24 * offset))
    return replace(counts, days=days)


def shift_table(table, hour_count):
    shifted = table.copy()
    shifted["hour"] += hour_count
    return shifted


def tick(counts, random):
    """A recount of two hours, and a few late labels on each of 30 days."""
    last = max(counts.days)
    recent = Period(24 * last + 22, 24 * last + 24)
    late = [
        counts.days[last - age].map_tables(lambda table: random.choice(table, min(2, len(table))))
        for age in range(1, LATE_DAYS + 1)
    ]
    return [
        CountsChange(counts.days[last].select_hours(recent.start, recent.end), recent),
        CountsChange(CountTables.from_sum(late)),
    ]


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return 1000 * (time.perf_counter() - wall), 1000 * (time.process_time() - cpu)


def show(what, timings, summary=statistics.median):
    wall, cpu = (summary(column) for column in zip(*timings, strict=True))
    print(f"{what:38} {wall:7.1f} ms wall {cpu:7.1f} ms CPU")


def main(url):
    counts, random = history(), np.random.default_rng(0)
    print(f"{DAYS} days, {sum(len(dump_count_tables(cells)) for cells in counts.days.values()) / 1e6:.0f} MB of counts")
    with StateStore(State(url=url)) as store:

        def save(synced):
            store.stage_update("model", AlertState(), NotifiedReceivers(), sync_results=[synced])
            store.commit("model")

        show("first write", [timed(lambda: save(make_sync_result(counts, rebuilt=True)))])
        ticks = []
        for _ in range(3 * (journal.MAX_JOURNAL_ENTRIES // 2 + 1) - 1):  # two folds, ending on a full journal
            for change in (changes := tick(counts, random)):
                counts = counts.apply_change(change)
            ticks.append(timed(lambda synced=make_sync_result(counts, *changes): save(synced)))  # noqa: B008
        show("tick, median", ticks)
        show("tick, slowest (folds the journal)", ticks, max)
        show("load with a full journal", [timed(lambda: store.load_model("model")) for _ in range(3)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else f"sqlite:///{folder}/state.db")
