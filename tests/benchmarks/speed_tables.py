"""The tables and configs of the speed benchmark: a stream with late labels, in two indexed tables."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import numpy as np
import psycopg
import yaml

from monitor.demo.stream import Stream
from tests.benchmarks.speed_peers import CLASSES, SLICES
from tests.support.stores import extract_outcomes

DAYS = 56
END = Stream.start + timedelta(days=DAYS)
FIRST_TICK = END + timedelta(minutes=20)
_SQL_TYPES = {"i": "bigint", "f": "double precision"}


def generate_rows(row_count, case):
    stream = Stream(days=DAYS + 1 / 24, rows_per_day=row_count // DAYS, flagged_lag_hours=3, unflagged_lag_hours=24)
    rows, random = stream.generate_rows().drop(columns="flagged"), np.random.default_rng(1)
    rows = rows.astype({"labelled_at": np.int64})
    if case == "classes":
        label = random.choice(10, len(rows), p=[0.91] + [0.01] * 9)
        odds = random.normal(size=(len(rows), 10))
        odds[np.arange(len(rows)), label] += 4
        odds[:, 0] += 2
        odds = np.exp(odds, out=odds)
        odds /= odds.sum(axis=1, keepdims=True)
        return rows.drop(columns=["score", "region"]).assign(label=label, **dict(zip(CLASSES, odds.T, strict=True)))
    channel, version = (random.choice(np.array(v, object), len(rows)) for v in (["web", "app", "shop"], list("abcd")))
    return rows.assign(channel=channel, version=version)


def select_tables(rows, start, end):
    outcomes = extract_outcomes(rows[rows["labelled_at"].between(start, end, inclusive="left")])
    predictions = rows[rows["scored_at"].between(start, end, inclusive="left")].drop(columns=["label", "labelled_at"])
    return {"predictions": predictions, "outcomes": outcomes.sort_values("labelled_at")}


def open_connection(url):
    return closing(psycopg.connect(url) if url.startswith("postgres") else sqlite3.connect(url.split("///")[1]))


def insert_rows(url, tables):
    with open_connection(url) as connection:
        for name, table in tables.items():
            for start in range(0, len(table), 500_000):
                values = zip(*(table[column][start : start + 500_000].tolist() for column in table), strict=True)
                if url.startswith("sqlite"):
                    connection.executemany(f"INSERT INTO {name} VALUES ({','.join('?' * table.shape[1])})", values)
                    continue
                with connection.cursor().copy(f"COPY {name} FROM STDIN (FORMAT BINARY)") as copy:
                    copy.set_types([_SQL_TYPES.get(dtype.kind, "text") for dtype in table.dtypes])
                    for row in values:
                        copy.write_row(row)
        connection.commit()


def execute_sql(url, *statements):
    with open_connection(url) as connection:
        if url.startswith("postgres"):
            connection.autocommit = True
        for statement in statements:
            connection.execute(statement)


def create_tables(url, tables):
    for name, table in tables.items():
        columns = ", ".join(f"{column} {_SQL_TYPES.get(dtype.kind, 'text')}" for column, dtype in table.dtypes.items())
        key = "integer PRIMARY KEY" if url.startswith("sqlite") else "bigint PRIMARY KEY"
        execute_sql(url, f"CREATE TABLE {name} ({columns.replace('bigint', key, name == 'predictions')})")
    insert_rows(url, tables)
    indexed = [("predictions", "scored_at"), ("outcomes", "prediction_id"), ("outcomes", "labelled_at")]
    execute_sql(url, *(f"CREATE INDEX ix_{column} ON {table} ({column})" for table, column in indexed))
    execute_sql(url, "ANALYZE" if url.startswith("sqlite") else "VACUUM ANALYZE")


def write_config(directory, url, case):
    """Write a config with costs, capacity and `min_recall`, and return its path."""
    model = {
        "source": "db",
        "every": "2s",
        "predictions": {"table": "predictions", "id": "id", "time": "scored_at"},
        "outcomes": {"table": "outcomes", "id": "prediction_id", "label": "label", "time": "labelled_at"},
        "costs": {"false_negative": 1000, "false_positive": 50},
        "capacity": {"false_alarms_per_day": 2000},
        "alerts": {"min_recall": 0.3},
        "slices": SLICES if case == "slices" else [],
    }
    model["predictions"] |= {"scores": dict(enumerate(CLASSES))} if case == "classes" else {"score": "score"}
    config = {"sources": {"db": {"url": url}}, "state": {"url": f"sqlite:///{case}.db"}, "models": {"fraud": model}}
    path = directory / f"{case}.yaml"
    path.write_text(yaml.safe_dump(config))
    return path
