"""Cold start, tick, restart and memory compared with the peers, as whole processes on the same tables: `make bench`."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path

import psutil

from monitor.time_utils import format_iso
from tests.benchmarks import speed_tables
from tests.benchmarks.speed_tables import END, FIRST_TICK
from tests.support.daemon import DaemonProcess
from tests.support.postgres import Postgres
from tests.support.servers import wait_until

VIRTUALENV_DIRECTORY = Path(__file__).parents[2] / ".bench"
PEERS = {
    "script": ["scikit-learn", "pandas"],
    "nannyml": ["nannyml", "statsmodels", "pandas<3"],
    "evidently": ["evidently", "pandas<3"],
}
TICK_MINUTES = [*range(21, 40), 60]  # tick cost grows during the hour, so sample around its middle
NO_TELEMETRY = {"NML_DISABLE_USAGE_LOGGING": "1", "DO_NOT_TRACK": "1"}
# A child inherits its parent's peak memory, so a small intermediate process measures it.
MEASUREMENT_SCRIPT = """
import resource, subprocess, sys, time
started = time.monotonic()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.monotonic() - started, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1024)
"""


def install_peer(peer):
    """Create the virtualenv of `peer` unless it exists, and return its interpreter."""
    directory = VIRTUALENV_DIRECTORY / peer
    if not (directory / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", directory], check=True)
        subprocess.run(
            [directory / "bin/pip", "install", "-q", *PEERS[peer], "sqlalchemy", "psycopg[binary]"], check=True
        )
        (directory / "installed").touch()
    return directory / "bin/python"


def measure_command(*command):
    """Return the wall time of `command` in seconds, and the peak megabytes of its largest process."""
    environment = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    arguments = [sys.executable, "-c", MEASUREMENT_SCRIPT, *map(str, command)]
    result = subprocess.run(arguments, env=environment | NO_TELEMETRY, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-2000:]
    return tuple(map(float, result.stdout.split()))


def create_loaded_store(stack, store, rows):
    """Return a directory and the URL of a store with `rows` up to FIRST_TICK. `stack` removes both."""
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    url = f"sqlite:///{directory}/rows.db" if store == "sqlite" else stack.enter_context(Postgres()).get_url()
    speed_tables.create_tables(url, speed_tables.select_tables(rows, 0, FIRST_TICK.timestamp()))
    return directory, url


def measure_ticks(daemon, url, rows):
    """Yield the duration of a tick at each of TICK_MINUTES, after inserting the new rows and labels."""
    now = FIRST_TICK
    for minute in TICK_MINUTES:
        start, now = now.timestamp(), END + timedelta(minutes=minute)
        speed_tables.insert_rows(url, speed_tables.select_tables(rows, start, now.timestamp()))
        daemon.set_clock(now)
        wait_until(lambda at=now: daemon.get_gauge("last_success_timestamp_seconds") >= at.timestamp() - 1)
        yield daemon.get_gauge("evaluation_duration_seconds")


def measure_daemon(directory, config, url, rows):
    """Return the seconds of the median tick, the hour-closing tick and a restart, and the peak megabytes."""
    with DaemonProcess(directory, "run", "-c", config, now=FIRST_TICK) as daemon:
        wait_until(lambda: daemon.get_gauge("figures_fresh"), timeout_seconds=900)
        ticks = list(measure_ticks(daemon, url, rows))
        status = Path(f"/proc/{daemon.process.pid}/status")
        peak_megabytes = psutil.Process(daemon.process.pid).memory_info().rss / 2**20
        if status.exists():
            peak_megabytes = int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024
        daemon.stop()
        started = time.monotonic()
        daemon.start()
        wait_until(lambda: daemon.get_samples("recall"))
        return statistics.median(ticks[:-1]), ticks[-1], time.monotonic() - started, peak_megabytes


def compare_with_peers(directory, url, rows, case, peers):
    config = speed_tables.write_config(directory, url, case)
    seconds, megabytes = measure_command(
        sys.executable, "-m", "monitor", "report", "-c", config, "--at", format_iso(END)
    )
    print(f"  {case}: cold report {seconds:.1f} s, {megabytes:.0f} MB", flush=True)
    timings = {}
    for peer in peers if case == "plain" else ["script"]:
        script = Path(__file__).with_name("speed_peers.py")
        timings[peer], megabytes = measure_command(
            install_peer(peer), "-P", script, peer, url, int(END.timestamp()), case
        )
        print(f"    {peer} {timings[peer]:.1f} s, {megabytes:.0f} MB: {timings[peer] / seconds:.1f}x ours", flush=True)
    if case != "slices":  # it shares its tables with `plain`, whose ticks have already inserted their rows
        tick, hour_closing_tick, restart, peak_megabytes = measure_daemon(directory, config, url, rows)
        print(
            f"    tick {1000 * tick:.0f} ms: {timings['script'] / tick:.0f}x a rerun of the script; "
            f"closing the hour {1000 * hour_closing_tick:.0f} ms; restart {restart:.1f} s; "
            f"daemon {peak_megabytes:.0f} MB",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--stores", nargs="+", choices=["sqlite", "postgres"], default=["sqlite", "postgres"])
    parser.add_argument("--cases", nargs="+", default=["plain", "slices", "classes"])
    parser.add_argument("--peers", nargs="*", choices=list(PEERS)[1:], default=list(PEERS)[1:])
    options = parser.parse_args()
    print(f"--help {min(measure_command(sys.executable, '-m', 'monitor', '--help')[0] for _ in range(3)):.2f} s")
    for row_count in options.rows:
        for cases in (["plain", "slices"], ["classes"]):
            if not (cases := [case for case in cases if case in options.cases]):
                continue
            rows = speed_tables.generate_rows(row_count, cases[0])
            pending_rows = rows[rows["labelled_at"] >= END.timestamp()]
            for store in options.stores:
                with ExitStack() as stack:
                    directory, url = create_loaded_store(stack, store, rows)
                    print(f"{row_count:,} rows on {store}", flush=True)
                    for case in cases:
                        compare_with_peers(directory, url, pending_rows, case, ["script", *options.peers])


if __name__ == "__main__":
    main()
