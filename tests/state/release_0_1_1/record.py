"""Writes store.db.xz and expected.json.xz. Only release 0.1.1 (commit 101f6c2) may run it:

PYTHONPATH=CHECKOUT_OF_0_1_1 python tests/state/release_0_1_1/record.py

It imports that release's names, and needs scenario.py as of the commit that added the recorded files.
"""

import json
import lzma
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from monitor.counts.cells import TABLES
from monitor.pipeline.rebaseline import rebaseline
from scenario import LATER_DAYS, MODELS, STORED_DAY, get_time, run_daemon
from tests.support.webhook import Webhook

from monitor.config import load_config
from monitor.state.schema import REVISIONS
from monitor.state.store import peek

OUTPUT_DIRECTORY = Path(__file__).parent
STATE_URL = "sqlite:///state.db"


def request_rebaseline(directory, model, start_day, end_day, today):
    rebaseline(load_config(directory / "config.yaml"), model, *map(get_time, (start_day, end_day, today)))


def write_store(directory, receiver):
    for day in (30.52, 45.52, 60.02, 61.52):
        run_daemon(directory, STATE_URL, receiver, day)
    request_rebaseline(directory, "merchants", 37, 58, today=61.52)
    run_daemon(directory, STATE_URL, receiver, 67.52, with_audits=True)
    request_rebaseline(directory, "offline", 40, 60, today=67.52)
    receiver.status = 503
    for day in (70.2, 70.3, STORED_DAY):
        run_daemon(directory, STATE_URL, receiver, day)
    request_rebaseline(directory, "rebaselined", 55, 70, today=STORED_DAY)
    receiver.status = 200


def sum_columns(directory, model):
    days = peek(load_config(directory / "config.yaml").state, model).counts.days.values()
    return {
        table: {name: sum(float(getattr(day, table)[name].sum(dtype="f8")) for day in days) for name in dtype.names}
        for table, dtype in TABLES.items()
    }


def read_memory(directory):
    with closing(sqlite3.connect(directory / "state.db")) as connection:
        rows = connection.execute("SELECT model, content FROM recall_monitor_documents WHERE kind = 'alerts'")
        return {model: json.loads(content)["memory"] for model, content in rows}


def main():
    assert REVISIONS == ("0001",), "PYTHONPATH must name a checkout of release 0.1.1"
    with tempfile.TemporaryDirectory() as name, Webhook() as receiver:
        directory = Path(name)
        write_store(directory, receiver)
        with closing(sqlite3.connect(directory / "state.db")) as connection:
            connection.execute("VACUUM")
        (OUTPUT_DIRECTORY / "store.db.xz").write_bytes(lzma.compress((directory / "state.db").read_bytes()))
        expected = {
            "receiver_url": receiver.url,
            "column_sums": {model: sum_columns(directory, model) for model in MODELS},
            "runs": [],
        }
        for day in LATER_DAYS:
            models = run_daemon(directory, STATE_URL, receiver, day, with_audits=day == LATER_DAYS[-1])
            expected["runs"].append({"models": models, "memory": read_memory(directory)})
    (OUTPUT_DIRECTORY / "expected.json.xz").write_bytes(lzma.compress(json.dumps(expected, indent=1).encode()))


if __name__ == "__main__":
    main()
