"""The source tables, config and daemon runs behind the recorded store.

The rows must not change: the store holds their counts. They depend only on the standard library's seeded generator.
The daemon is controlled through its config and HTTP API where possible, as it was for the recording.
"""

import math
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import cache
from statistics import NormalDist

import httpx
import yaml
from prometheus_client.parser import text_string_to_metric_families

from monitor.config import load_config
from monitor.daemon.service import Daemon
from tests.support.servers import find_free_port, wait_until

START = datetime(2026, 1, 1, tzinfo=UTC)
STORED_DAY = 70.4  # days since START at which the store was recorded
LATER_DAYS = (70.45, 73.52, 84.52)  # at which the daemon continues from it; it also audits on the last

MODELS = {
    # Purged reference, text times, threshold schedule, and two collapses of which the second is firing.
    "fraud": {
        "predictions": {"table": "fraud", "id": "id", "time": "scored_at", "score": "score"},
        "outcomes": {"table": "fraud_labels", "id": "id", "label": "label", "time": "labelled_at", "positive": "fraud"},
        "threshold": [{"from": "2026-01-01", "value": 0.5}, {"from": "2026-01-20T06:00:00Z", "value": 0.45}],
        "slices": ["region"],
        "costs": {"false_negative": 4, "false_positive": 1},
        "capacity": {"alerts_per_day": 40},
        "training": {"prior": 0.2},
        "alerts": {"min_recall": 0.6},
        "labels": {"team": "risk"},
    },
    # Pooled slice column, broken scores, and a configured reference that an applied rebaseline overrides.
    "merchants": {
        "predictions": {"table": "merchants", "time": "scored_at", "score": "score"},
        "outcomes": {"label": "label", "time": "labelled_at"},
        "slices": ["merchant"],
        "capacity": {"alerts_per_day": 30},
        "reference": {"from": "2026-02-05", "to": "2026-02-19"},
    },
    # Stalled predictions and labels, and one late batch.
    "stalls": {
        "predictions": {"table": "stalls", "time": "scored_at", "score": "score"},
        "outcomes": {"label": "label", "time": "labelled_at"},
    },
    # A prior shift while the reference grows, and another that is firing.
    "shifts": {
        "predictions": {"table": "shifts", "time": "scored_at", "score": "score"},
        "outcomes": {"label": "label", "time": "labelled_at"},
        "capacity": {"alerts_per_day": 30},
    },
    # Three classes and no scores. Its table is missing, so it has not caught up with its rebaseline.
    "offline": {
        "predictions": {"table": "offline", "time": "scored_at", "decision": "decision"},
        "outcomes": {"label": "label", "maturity": "2h"},
        "classes": ["ok", "spam", "abuse"],
    },
    # A collapse, and a rebaseline onto it that the daemon has not applied yet.
    "rebaselined": {
        "predictions": {"table": "rebaselined", "time": "scored_at", "score": "score", "weight": "weight"},
        "outcomes": {"label": "label", "time": "labelled_at"},
    },
}
_END_DAY = 85
_PURGE_DAY, _FIRST_UNPURGED_DAY = 66, 35


def get_time(day):
    return START + timedelta(seconds=round(day * 86400))


def _is_within(day, *intervals):
    return any(start <= day < end for start, end in intervals)


def _generate_rows(seed, first_day, rows_per_day, collapses=(), prior_shifts=()):
    """Yield (day, score, label, day of the label). Scores are calibrated outside the given intervals of days."""
    uniform, normal = random.Random(seed).random, NormalDist().inv_cdf
    for index in range((_END_DAY - first_day) * rows_per_day):
        day = first_day + (index + uniform()) / rows_per_day
        label = int(uniform() < (0.6 if _is_within(day, *prior_shifts) else 0.2))
        signal = normal(uniform()) + label * (0.3 if _is_within(day, *collapses) else 3)
        score = round(1 / (1 + 4 * math.exp(-3 * (signal - 1.5))), 3)
        yield day, score, label, day + 0.01 + 0.1 * uniform()


@cache
def _generate_streams():
    return {
        "fraud": list(_generate_rows(1, 0, 120, collapses=[(38, 45), (62, 72)])),
        "merchants": list(_generate_rows(2, 35, 130, prior_shifts=[(58, 62.5)])),
        "stalls": list(_generate_rows(3, 20, 120)),
        "shifts": list(_generate_rows(4, 10, 80, prior_shifts=[(30, 42), (62, 71)])),
        "offline": list(_generate_rows(5, 35, 50)),
        "rebaselined": list(_generate_rows(6, 25, 50, collapses=[(54, _END_DAY)])),
    }


def _build_tables(today):
    """The rows of each table as of the day `today`, by table definition."""
    streams = {name: [row for row in rows if row[0] < today] for name, rows in _generate_streams().items()}

    def to_text(day):
        return f"{get_time(day):%Y-%m-%d %H:%M:%S}"

    def to_seconds(day):
        return int(get_time(day).timestamp())

    def build_row(day, score, label, label_day):
        outcome = (label, to_seconds(label_day)) if label_day < today else (None, None)
        return to_seconds(day), score, *outcome

    first_day = _FIRST_UNPURGED_DAY if today >= _PURGE_DAY else 0
    fraud = [(index, *row) for index, row in enumerate(streams["fraud"]) if row[0] >= first_day]
    delayed_intervals = [(59.7, 61)] if today < 61 else []
    columns = "scored_at integer, score real, label integer, labelled_at integer"
    tables = {
        "fraud (id integer PRIMARY KEY, scored_at text, score real, region text)": [
            (index, to_text(day), None if index % 997 == 5 else score, ("north", "süd", None, "(other)")[index % 4])
            for index, day, score, _, _ in fraud
        ]
        + [(-1, "2099-01-01 00:00:00", 0.5, "north")],
        "fraud_labels (id integer PRIMARY KEY, label text, labelled_at text)": [
            (index, ("ok", "fraud")[label], to_text(label_day))
            for index, _, _, label, label_day in fraud
            if label_day < today
        ],
        f"merchants ({columns}, merchant text)": [
            (*build_row(day, None if _is_within(day, (69.5, 70.3)) else score, *outcome), f"m{index % 1100}")
            for index, (day, score, *outcome) in enumerate(streams["merchants"])
        ],
        f"stalls ({columns})": [
            build_row(day, score, label, math.inf if _is_within(day, (50, 54), (64, 71)) else label_day)
            for day, score, label, label_day in streams["stalls"]
            if not _is_within(day, (57, 58.5), (69, 71), *delayed_intervals)
        ],
        f"shifts ({columns})": [build_row(*row) for row in streams["shifts"]],
        f"rebaselined ({columns}, weight real)": [(*build_row(*row), 2.5) for row in streams["rebaselined"]],
    }
    if not 70 < today <= STORED_DAY:
        tables["offline (scored_at integer, decision text, label text)"] = [
            (1000 * to_seconds(day), minority if score > 0.5 else "ok", minority if label else "ok")
            for index, (day, score, label, _) in enumerate(streams["offline"])
            for minority in [("spam", "abuse")[index % 2]]
        ]
    return tables


def write_source(directory, day):
    """Replace source.db with the tables as of `day`."""
    path = directory / "source.db"
    path.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("PRAGMA synchronous = OFF")
        for definition, rows in _build_tables(day).items():
            connection.execute(f"CREATE TABLE {definition}")
            placeholders = ", ".join("?" * (definition.count(",") + 1))
            connection.executemany(f"INSERT INTO {definition.split()[0]} VALUES ({placeholders})", rows)


def write_config(directory, state_url, receiver_url, *, with_audits=False):
    """Without audits, a daemon ticks once at its start and is then idle."""
    config = {
        "sources": {"db": {"url": "sqlite:///source.db", "audit_share": 0.5 if with_audits else 0}},
        "state": {"url": state_url},
        "server": {"listen": f"127.0.0.1:{find_free_port()}", "external_url": "https://monitor.example.com"},
        "notify": {"webhook": [{"url": receiver_url}]},
        "models": {
            name: {"source": "db", "every": "3s" if with_audits else "1d", "windows": ["7d"], **settings}
            for name, settings in MODELS.items()
        },
    }
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def run_daemon(directory, state_url, receiver, day, *, with_audits=False):
    """Run a daemon with its clock stopped at `day` until it is idle. Return what it served and sent, by model."""
    write_source(directory, day)
    path = write_config(directory, state_url, receiver.url, with_audits=with_audits)
    base_url = f"http://{yaml.safe_load(path.read_text())['server']['listen']}"
    daemon, stopping = Daemon(lambda: load_config(path), lambda: get_time(day)), threading.Event()
    receiver.requests.clear()
    with ThreadPoolExecutor() as executor, httpx.Client(base_url=base_url, timeout=60, trust_env=False) as client:
        running = executor.submit(daemon.run, stopping, threading.Event())

        def get_metric(name, label="model"):
            lines = client.get("/metrics").raise_for_status().text.splitlines()
            text = "\n".join(line for line in lines if line.startswith(f"recall_monitor_{name}{{"))
            samples = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
            return {sample.labels[label]: sample.value for sample in samples}

        def wait_for_ticks(previous_counts):
            wait_until(lambda: all(get_metric("ticks_total")[name] > previous_counts.get(name, 0) for name in MODELS))

        try:
            while not daemon.ready.wait(0.01):
                if running.done():
                    running.result()  # raises the reason why it did not start
            wait_for_ticks({})
            if with_audits:
                wait_until(lambda: set(get_metric("audit_age_seconds").values()) == {0})
                wait_for_ticks(get_metric("ticks_total"))  # a tick saves and publishes the audit's result
            if receiver.status == 200:
                wait_until(lambda: set(get_metric("outbox_pending", "receiver").values()) == {0})
            reports = client.get("/api/report").raise_for_status().json()["models"]
            audit_ages = get_metric("audit_age_seconds")
        finally:
            stopping.set()
        running.result()
    return {
        name: {
            "report": reports[name],
            "audit_age_seconds": audit_ages.get(name),
            "messages": receiver.get_alerts(model=name),
        }
        for name in MODELS
    }
