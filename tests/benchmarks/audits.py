"""The fraction of time that audits keep a large source busy: `python -m tests.benchmarks.audits [ROWS] [MINUTES]`.

It includes one tick a minute. For PostgreSQL it is the server's active time, and for SQLite the daemon's CPU time.
"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import yaml

from tests.benchmarks import speed_tables
from tests.benchmarks.speed_tables import END
from tests.support.daemon import DaemonProcess
from tests.support.postgres import Postgres
from tests.support.servers import wait_until


def get_busy_seconds(url, daemon):
    if url.startswith("sqlite"):
        return sum(psutil.Process(daemon.process.pid).cpu_times()[:2])
    with speed_tables.open_connection(url) as connection:
        return connection.execute("SELECT SUM(active_time) / 1000 FROM pg_stat_database").fetchone()[0]


def measure_busy_fraction(url, minutes):
    with tempfile.TemporaryDirectory() as directory:
        config = speed_tables.write_config(Path(directory), url, "plain")
        config_data = yaml.safe_load(config.read_text())
        config_data["models"]["fraud"]["every"] = "1m"
        config.write_text(yaml.safe_dump(config_data))
        with DaemonProcess(Path(directory), "run", "-c", config, now=END) as daemon:
            wait_until(lambda: daemon.get_gauge("figures_fresh"), timeout_seconds=900)
            time.sleep(60)  # no audit is due sooner
            initial_seconds = get_busy_seconds(url, daemon)
            time.sleep(60 * minutes)
            return (get_busy_seconds(url, daemon) - initial_seconds) / 60 / minutes


def main(row_count, minutes):
    tables = speed_tables.select_tables(speed_tables.generate_rows(row_count, "plain"), 0, END.timestamp())
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        urls = {"SQLite": f"sqlite:///{directory}/rows.db", "PostgreSQL": stack.enter_context(Postgres()).get_url()}
        for url in urls.values():
            speed_tables.create_tables(url, tables)
        with ThreadPoolExecutor() as pool:
            for store, fraction in zip(
                urls, pool.map(measure_busy_fraction, urls.values(), [minutes] * 2), strict=True
            ):
                print(f"{store}: {fraction:.1%}")


if __name__ == "__main__":
    arguments = [int(argument) for argument in sys.argv[1:]]
    main(*arguments, *(10_000_000, 15)[len(arguments) :])
