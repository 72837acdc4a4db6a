"""The daemon as a subprocess, and source tables for it."""

import json
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import httpx
import numpy as np
import psycopg
import yaml
from prometheus_client.parser import text_string_to_metric_families

from monitor.config import load_config
from monitor.demo.stream import Incident, Stream
from monitor.sources import sync
from monitor.sources.sql.database import Database
from monitor.state.store import load_read_only
from monitor.time_utils import get_system_time
from tests.support.servers import find_free_port, wait_until
from tests.support.stores import assert_same_counts

ROOT = Path(__file__).parents[2]
HEALTHY_DAY, COLLAPSED_DAY, RECOVERED_DAY = 32.5, 38.5, 48.5  # days of COLLAPSE_STREAM
COLLAPSE_STREAM = Stream(
    days=56,
    rows_per_day=600,
    prior=0.08,
    flagged_lag_hours=0.5,
    unflagged_lag_hours=2,
    incidents=(Incident(34, 40, separation=1.5),),
)


def get_day_time(day):
    return COLLAPSE_STREAM.start + timedelta(days=day)


def shift_stream_to_now(day):
    """Return COLLAPSE_STREAM, shifted by whole days so that `day` is within the last 24 hours, and the offset."""
    time_offset = timedelta(days=(get_system_time() - get_day_time(day)).days)
    return replace(COLLAPSE_STREAM, start=COLLAPSE_STREAM.start + time_offset), time_offset


def assert_counts_are_exact(config_file, now, name="fraud"):
    """Assert that the stored counts equal a rebuild from the source. Return True, for `wait_until`."""
    config = load_config(config_file)
    model, saved = config.models[name], load_read_only(config.state, name)
    with Database(config.sources[model.source]) as database:
        rebuilt_counts = sync.refresh_counts(database, model, None, now, saved.alerts.reference).counts
    assert_same_counts(saved.counts, rebuilt_counts)
    return True


def make_model_config(name="fraud", **settings):
    """Return the config of a model that reads `StreamTables(name=name)`."""
    return {
        "source": "db",
        "every": "500ms",
        "predictions": {"table": f"{name}_scores", "id": "id", "time": "scored_at", "score": "score"},
        "outcomes": {"table": f"{name}_labels", "id": "id", "label": "label", "time": "labelled_at"},
        **settings,
    }


def write_config(directory, url, *, source=None, **sections):
    path = directory / "config.yaml"
    config = {"sources": {"db": {"url": url, **(source or {})}}, "models": {"fraud": make_model_config()}}
    path.write_text(yaml.safe_dump(config | sections))
    return path


class StreamTables:
    """A stream's rows in SQLite or PostgreSQL, inserted incrementally by `write_until`."""

    def __init__(self, url, name="fraud", stream=COLLAPSE_STREAM):
        self.url, self.name, self.rows, self.written_until = url, name, stream.generate_rows(), 0
        self.rows["labelled_at"] = self.rows["labelled_at"].astype(np.int64)
        self.execute(
            f"CREATE TABLE {name}_scores (id integer PRIMARY KEY, scored_at bigint, score float, region text)",
            f"CREATE TABLE {name}_labels (id integer PRIMARY KEY, label integer, labelled_at bigint)",
            f"CREATE INDEX {name}_scored ON {name}_scores (scored_at)",
            f"CREATE INDEX {name}_labelled ON {name}_labels (labelled_at)",
        )

    @contextmanager
    def connect(self):
        if self.url.startswith("sqlite"):
            connection = sqlite3.connect(self.url.removeprefix("sqlite:///"), timeout=30)
        else:
            connection = psycopg.connect(self.url)
        with closing(connection):
            yield connection
            connection.commit()

    def execute(self, *statements):
        with self.connect() as connection:
            for statement in statements:
                connection.execute(statement)

    def write_until(self, time):
        placeholder = "?" if self.url.startswith("sqlite") else "%s"
        with self.connect() as connection:
            for table, time_column, columns in (
                ("scores", "scored_at", ["id", "scored_at", "score", "region"]),
                ("labels", "labelled_at", ["id", "label", "labelled_at"]),
            ):
                new_rows = self.rows[
                    self.rows[time_column].between(self.written_until, time.timestamp(), inclusive="left")
                ]
                connection.cursor().executemany(
                    f"INSERT INTO {self.name}_{table} VALUES ({', '.join([placeholder] * len(columns))})",
                    list(zip(*(new_rows[column].tolist() for column in columns), strict=True)),
                )
        self.written_until = time.timestamp()


class DaemonProcess:
    """A command that serves HTTP, such as `DaemonProcess(directory, "run", "-c", path)`. Its clock starts at `now`."""

    def __init__(self, directory, *arguments, now=None, **options):
        self.arguments, self.options = [str(argument) for argument in arguments], options
        self.address = f"127.0.0.1:{find_free_port()}"
        self.offset_path, self.stdout, self.stderr = directory / "offset", directory / "stdout", directory / "stderr"
        limits = httpx.Limits(max_keepalive_connections=0)
        self.client = httpx.Client(base_url=f"http://{self.address}", timeout=20, limits=limits, trust_env=False)
        self.set_clock(now)

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, exception_type, *_):
        if self.process.poll() is None:
            self.stop()
        if exception_type:
            print(self.stderr.read_text()[-6000:])

    def start(self):
        command = [sys.executable, "-m", "tests.support.launcher", self.offset_path, *self.arguments]
        with self.stdout.open("a") as stdout, self.stderr.open("a") as stderr:
            self.process = subprocess.Popen(
                [*command, "--listen", self.address], cwd=ROOT, stdout=stdout, stderr=stderr, **self.options
            )

    def stop(self):
        """Send SIGTERM and return the exit status. The timeout is 5 seconds."""
        self.process.terminate()
        try:
            return self.process.wait(5)
        finally:
            self.kill()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def reload(self):
        self.process.send_signal(signal.SIGHUP)

    def set_clock(self, now):
        temporary_path = self.offset_path.with_suffix(".draft")
        temporary_path.write_text(str(now.timestamp() - time.time() if now else 0))
        temporary_path.replace(self.offset_path)

    def read_logs(self):
        return [json.loads(line) for line in self.stderr.read_text().splitlines()]

    def get_samples(self, name, **labels):
        name = f"recall_monitor_{name}"
        lines = self.client.get("/metrics").raise_for_status().text.splitlines()
        text = "\n".join(line for line in lines if line.startswith((name + "{", name + " ")))
        samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
        return [sample for sample in samples if labels.items() <= sample.labels.items()]

    def get_gauge(self, name, **labels):
        """Return the value of the only matching series, or None."""
        (value,) = [sample.value for sample in self.get_samples(name, **labels)] or [None]
        return value

    def get_firing_names(self, model="fraud"):
        return {sample.labels["alert"] for sample in self.get_samples("alert_firing", model=model)}

    def get_report(self, model="fraud"):
        return self.client.get("/api/report").raise_for_status().json()["models"][model]

    def wait_for_ticks(self, count=2, model="fraud"):
        """Wait for `count` more ticks. The default ensures that one of them started after this call."""
        initial_count = wait_until(lambda: self.get_samples("ticks_total", model=model))[0].value
        wait_until(lambda: self.get_gauge("ticks_total", model=model) >= initial_count + count)


@contextmanager
def run_demo():
    with tempfile.TemporaryDirectory() as directory, DaemonProcess(Path(directory), "demo") as demo:
        wait_until(lambda: demo.get_gauge("figures_fresh"), timeout_seconds=120)
        yield demo
