"""100 models, each every minute: `python -m tests.benchmarks.daemon_fleet [MODELS] [DAYS]`.

Every model reads the same SQLite tables of 2,000 rows a day, with a slice, costs and late labels.
"""

import statistics
import sys
import tempfile
import time
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import psutil

from tests.support.daemon import (
    COLLAPSE_STREAM,
    DaemonProcess,
    StreamTables,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.servers import wait_until

STEADY_MINUTES = 2
TIMEOUT_SECONDS = 900


def measure_seconds(function):
    start_time = time.monotonic()
    function()
    return time.monotonic() - start_time


def get_cpu_seconds(daemon):
    return sum(psutil.Process(daemon.process.pid).cpu_times()[:4])


def get_peak_megabytes(daemon):
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1000


def get_temporary_megabytes(daemon):
    """Return the disk usage of the daemon's unlinked files."""
    files = [path.stat() for path in Path(f"/proc/{daemon.process.pid}/fd").iterdir() if path.is_file()]
    return sum(file.st_blocks * 512 for file in files if not file.st_nlink) / 1e6


def wait_for_series(daemon, name, model_count, poll_seconds):
    start_time = time.monotonic()
    wait_until(lambda: daemon.client.get("/-/ready").is_success)
    while len(daemon.get_samples(name)) < model_count:
        assert not any(sample.value for sample in daemon.get_samples("tick_errors_total")), "a model is failing"
        assert time.monotonic() < start_time + TIMEOUT_SECONDS, f"fewer than {model_count} models have {name}"
        time.sleep(poll_seconds)
    return time.monotonic() - start_time


def main(model_count, days):
    with tempfile.TemporaryDirectory() as directory_name:
        directory, now = Path(directory_name), get_day_time(days + 0.5)
        stream = replace(COLLAPSE_STREAM, days=days + 1, rows_per_day=2000, prior=0.02, incidents=())
        tables = StreamTables(f"sqlite:///{directory}/rows.db", stream=stream)
        tables.write_until(now)
        model = make_model_config(every="1m", slices=["region"], costs={"false_negative": 100, "false_positive": 50})
        config = write_config(directory, tables.url, models={f"model-{index}": model for index in range(model_count)})
        with DaemonProcess(directory, "run", "-c", config, now=now) as daemon:
            start_time = time.monotonic()
            seconds = wait_for_series(daemon, "last_success_timestamp_seconds", model_count, poll_seconds=5)
            print(f"cold start of {model_count}: {seconds:.0f} s, {get_cpu_seconds(daemon):.0f} s of CPU", flush=True)

            initial_cpu_seconds, steady_start, latencies = (
                get_cpu_seconds(daemon),
                time.monotonic(),
                {"/metrics": [], "/": []},
            )
            while time.monotonic() < steady_start + 60 * STEADY_MINUTES:
                time.sleep(10)
                tables.write_until(now + timedelta(seconds=time.monotonic() - start_time))
                for path, times in latencies.items():
                    times.append(measure_seconds(lambda path=path: daemon.client.get(path).raise_for_status()) * 1000)
            core_count = (get_cpu_seconds(daemon) - initial_cpu_seconds) / (time.monotonic() - steady_start)
            print(f"steady: {core_count:.2f} cores")
            print(
                f"peak memory: {get_peak_megabytes(daemon):.0f} MB; "
                f"temporary file: {get_temporary_megabytes(daemon):.0f} MB"
            )
            for path, times in latencies.items():
                print(f"GET {path}: median {statistics.median(times):.0f} ms, slowest {max(times):.0f} ms")
            tick = statistics.median(sample.value for sample in daemon.get_samples("evaluation_duration_seconds"))
            errors = sum(sample.value for sample in daemon.get_samples("tick_errors_total"))
            print(f"tick: median {tick * 1000:.0f} ms; {errors:.0f} failed")
            print(f"SIGTERM: {measure_seconds(daemon.stop):.1f} s")

            daemon.start()
            first_model_seconds = wait_for_series(daemon, "predictions", 1, poll_seconds=0.05)
            print(
                f"restart to first metrics: {first_model_seconds:.1f} s, {get_cpu_seconds(daemon):.1f} s of CPU",
                flush=True,
            )
            remaining_seconds = wait_for_series(daemon, "last_success_timestamp_seconds", model_count, poll_seconds=1)
            print(f"restart to every model's metrics: {first_model_seconds + remaining_seconds:.1f} s")


if __name__ == "__main__":
    arguments = [int(argument) for argument in sys.argv[1:]]
    main(*arguments, *(100, 180)[len(arguments) :])
