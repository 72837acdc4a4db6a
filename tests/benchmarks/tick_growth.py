"""Tick duration at 10M rows and at 1M. The two daemons tick alternately, so machine load affects both equally."""

import statistics
import sys
from contextlib import ExitStack

from tests.benchmarks import speed_tables
from tests.benchmarks.speed import create_loaded_store, measure_ticks
from tests.benchmarks.speed_tables import END, FIRST_TICK
from tests.support.daemon import DaemonProcess
from tests.support.servers import wait_until


def start_tick_measurement(stack, store, row_count):
    rows = speed_tables.generate_rows(row_count, "plain")
    directory, url = create_loaded_store(stack, store, rows)
    config = speed_tables.write_config(directory, url, "plain")
    daemon = stack.enter_context(DaemonProcess(directory, "run", "-c", config, now=FIRST_TICK))
    wait_until(lambda: daemon.get_gauge("figures_fresh"), timeout_seconds=900)
    return measure_ticks(daemon, url, rows[rows["labelled_at"] >= END.timestamp()])


def main():
    for store in sys.argv[1:] or ["sqlite", "postgres"]:
        with ExitStack() as stack:
            measurements = [start_tick_measurement(stack, store, row_count) for row_count in (1_000_000, 10_000_000)]
            *tick_pairs, _hour_closing_pair = zip(*measurements, strict=True)
        small, large = (1000 * statistics.median(ticks) for ticks in zip(*tick_pairs, strict=True))
        print(f"{store}: {small:.0f} ms at 1M rows, {large:.0f} ms at 10M: {large / small:.2f}x", flush=True)


if __name__ == "__main__":
    main()
