"""Memory, file descriptors and threads over 10,000 ticks: `python -m tests.benchmarks.daemon_soak [TICKS]`.

The clock and the rows advance by ten minutes per tick. The history is full from the start, so its size is constant.
Collapses and source failures recur, and the gauges and the status page are read throughout.
"""

import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil

from monitor.demo.stream import Incident
from tests.support.daemon import (
    COLLAPSE_STREAM,
    DaemonProcess,
    StreamTables,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

FIRST_DAY = 75
STEP = timedelta(minutes=10)


def main(total_tick_count):
    days = FIRST_DAY + total_tick_count * STEP / timedelta(days=1) + 2
    incidents = tuple(Incident(first_day, first_day + 3, shift=-8) for first_day in range(FIRST_DAY + 3, int(days), 14))
    stream = replace(COLLAPSE_STREAM, days=days, incidents=incidents, flagged_lag_hours=0, unflagged_lag_hours=0)
    with tempfile.TemporaryDirectory() as directory_name, Webhook() as webhook:
        directory = Path(directory_name)
        tables = StreamTables(f"sqlite:///{directory}/rows.db", stream=stream)
        tables.write_until(get_day_time(FIRST_DAY))
        models = {"fraud": make_model_config(every="15ms", history="40d", windows=["7d"], slices=["region"])}
        config = write_config(directory, tables.url, models=models, notify={"webhook": {"url": webhook.url}})
        print("ticks  RSS MB  handles  threads  state MB  CPU ms a tick  notifications")
        with DaemonProcess(directory, "run", "-c", config, now=get_day_time(FIRST_DAY)) as daemon:
            process, reported_decile, last_cpu_seconds, last_tick_count = psutil.Process(daemon.process.pid), 0, 0, 0
            tick_count = wait_until(lambda: daemon.get_gauge("ticks_total"))
            while tick_count < total_tick_count:
                tables.write_until(get_day_time(FIRST_DAY) + tick_count * STEP)
                daemon.set_clock(get_day_time(FIRST_DAY) + tick_count * STEP)
                time.sleep(4)
                daemon.wait_for_ticks(1)  # times out if the daemon has stopped ticking
                tick_count = daemon.get_gauge("ticks_total")
                if tick_count // (total_tick_count / 10) > reported_decile:
                    reported_decile, cpu_seconds = tick_count // (total_tick_count / 10), sum(process.cpu_times()[:2])
                    state_bytes = sum(file.stat().st_size for file in directory.glob("recall-monitor.db*"))
                    print(
                        f"{tick_count:5.0f}  {process.memory_info().rss / 1e6:6.0f}  {process.num_fds():7}  "
                        f"{process.num_threads():7}  {state_bytes / 1e6:8.1f}  "
                        f"{(cpu_seconds - last_cpu_seconds) / (tick_count - last_tick_count) * 1000:13.0f}  "
                        f"{len(webhook.get_alerts()):13}",
                        flush=True,
                    )
                    last_cpu_seconds, last_tick_count = cpu_seconds, tick_count
                    daemon.client.get("/").raise_for_status()
                    tables.execute("ALTER TABLE fraud_labels RENAME TO gone")
                    daemon.wait_for_ticks(5)
                    tables.execute("ALTER TABLE gone RENAME TO fraud_labels")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10_000)
