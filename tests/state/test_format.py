"""Every later release must continue from a store that release 0.1.1 wrote, as that release itself does.

The recorded files are never rewritten to make a test pass. A new release adds a directory of its own.
"""

import hashlib
import json
import lzma
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sa

from monitor.alerts.state import RuleStates
from monitor.config import load_config
from monitor.config.daemon import State
from monitor.errors import StateError
from monitor.notify.notification import NOTIFICATION_FORMAT
from monitor.pipeline import build_report, load_saved_model, run_rebaseline
from monitor.state import schema, serialization
from monitor.state.store import load_read_only, open_write_transaction
from monitor.time_utils import Period, floor_to_hour
from monitor.views.json import render_report_json
from tests.state.release_0_1_1 import scenario
from tests.support.receivers import Webhook

FIXTURE_DIRECTORY = Path(scenario.__file__).parent
DOCUMENT_KINDS = ("alerts", "episodes", "audience", "layout", "strays", "cursor")
DOCUMENT_FORMATS = {
    value.name: value
    for value in [*vars(serialization).values(), NOTIFICATION_FORMAT]
    if isinstance(value, serialization.DocumentFormat)
}
# Keys that release 0.1.1 stored and that no rule reads any more, by rule. Never list a key that was renamed.
RETIRED_MEMORY_KEYS = {"predictions_stalled": ("newest", "judged_until")}


def load_released_memory(memory):
    """Return the alert state that a document of release 0.1.1 with this `memory` is upgraded to."""
    return serialization.ALERTS_FORMAT.load(json.dumps({"memory": memory}))


def describe_rule_state(alerts):
    """Return all of `alerts` that release 0.1.1 kept in `memory`, as stored JSON."""
    data = json.loads(serialization.ALERTS_FORMAT.dump(alerts))["data"]
    for name in ("judged_until", "reference", "reference_is_final", "config_hash"):
        del data[name]
    # The load history is newer, and so are these fields of the hold states.
    for rule in ("labels_stalled", "predictions_stalled"):
        del data["memory"][rule]["loads"]
    holds = {
        f"{name}/{class_name}/{field}": value
        for name, by_class in data["hold_states"].items()
        for class_name, hold in by_class.items()
        for field, value in hold.items()
        if value and field != ("ok_hours" if name == "ScoresBroken" else "last_firing_hour")
    }
    return data | {"hold_states": holds}


def load_expected():
    """With the one intended difference from release 0.1.1: the text `(other)` in `region` is now escaped."""
    expected = json.loads(lzma.decompress((FIXTURE_DIRECTORY / "expected.json.xz").read_bytes()))
    for run in expected["runs"]:
        for window in run["models"]["fraud"]["report"]["windows"].values():
            regions = window["slices"]["region"]
            regions[r"\(other)"] = regions.pop("(other)")
    return expected


EXPECTED = load_expected()


@pytest.fixture
def state(tmp_path):
    path = tmp_path / "state.db"
    path.write_bytes(lzma.decompress((FIXTURE_DIRECTORY / "store.db.xz").read_bytes()))
    return State(url=f"sqlite:///{path}")


def execute_sql(state, statement, **parameters):
    url = state.resolved_url.set(drivername="postgresql+psycopg") if state.resolved_url.host else state.resolved_url
    with sa.create_engine(url, poolclass=sa.NullPool).begin() as connection:
        result = connection.execute(sa.text(statement), parameters)
        return result.all() if result.returns_rows else None


def read_documents(state, kind):
    rows = execute_sql(state, "SELECT model, content FROM recall_monitor_documents WHERE kind = :kind", kind=kind)
    return dict(rows)


def replace_receiver_url(state, url):
    """The store identifies a receiver by a digest of its URL, which contains the port of the recording."""
    old_digest, new_digest = (
        hashlib.pbkdf2_hmac("sha256", json.dumps([address, {}, None]).encode(), b"webhook", 10_000, dklen=6).hex()
        for address in (EXPECTED["receiver_url"], url)
    )
    for table, column in (("outbox", "receiver"), ("documents", "content")):
        execute_sql(
            state, f"UPDATE recall_monitor_{table} SET {column} = replace({column}, '{old_digest}', '{new_digest}')"
        )


def copy_to_postgres(state, url):
    """Revision 0002 changed no table, so the rows of revision 0001 fit a store that is migrated up to it."""
    copy = State(url=url)
    with open_write_transaction(copy) as connection:
        for (table,) in execute_sql(state, "SELECT name FROM sqlite_master WHERE type = 'table'"):
            rows = [row._asdict() for row in execute_sql(state, f"SELECT * FROM {table}")]
            target = sa.table(table, *map(sa.column, rows[0]))
            connection.execute(target.delete())
            connection.execute(target.insert(), rows)
    return copy


def assert_contains(actual, expected, path=""):
    """`actual` may have more keys than `expected`, at any depth, except where `expected` is empty."""
    if isinstance(expected, dict) and expected:
        assert isinstance(actual, dict) and expected.keys() <= actual.keys(), path
        for key, value in expected.items():
            assert_contains(actual[key], value, f"{path}/{key}")
    elif isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), f"{path}: {actual} != {expected}"[:2000]
        for index, value in enumerate(expected):
            assert_contains(actual[index], value, f"{path}/{index}")
    elif actual != expected:
        assert isinstance(expected, float) and actual == pytest.approx(expected, rel=1e-4, abs=1e-7), (
            f"{path}: {actual!r} != {expected!r}"
        )


@pytest.mark.parametrize("backend", ["sqlite", pytest.param("postgres", marks=pytest.mark.service)])
def test_the_daemon_continues_with_nothing_rebuilt_lost_or_sent_twice(state, backend, tmp_path, request):
    """The daemon restarts for each run. A rebuild would reset `audit_age_seconds`."""
    with Webhook() as receiver:
        replace_receiver_url(state, receiver.url)
        if backend == "postgres":
            state = copy_to_postgres(state, request.getfixturevalue("postgres").create_database())
        for day, expected in zip(scenario.LATER_DAYS, EXPECTED["runs"], strict=True):
            is_last = day == scenario.LATER_DAYS[-1]
            models = scenario.run_daemon(tmp_path, state.url.get_secret_value(), receiver, day, with_audits=is_last)
            assert_contains(models, expected["models"], f"day {day}")
            actual_states = {
                name: describe_rule_state(serialization.ALERTS_FORMAT.load(content))
                for name, content in read_documents(state, "alerts").items()
            }
            assert actual_states == {
                name: describe_rule_state(load_released_memory(memory)) for name, memory in expected["memory"].items()
            }, f"day {day}"
    assert execute_sql(state, "SELECT * FROM recall_monitor_outbox") == []
    # Release 0.1.1 refuses any other revision, rather than overwrite blobs that it cannot read.
    assert execute_sql(state, "SELECT * FROM recall_monitor_version") != [("0001",)]


@pytest.mark.parametrize("model", scenario.MODELS)
def test_every_count_column_is_loaded(state, model):
    days = load_read_only(state, model).counts.days.values()
    column_sums = {
        table_format.name: {
            stored_name: sum(float(getattr(tables, attribute)[name].sum(dtype="f8")) for tables in days)
            for name, stored_name in table_format.column_names.items()
        }
        for attribute, table_format in serialization.TABLE_FORMATS.items()
    }
    for table, sums in EXPECTED["column_sums"][model].items():
        assert {name: column_sums[table][name] for name in sums} == pytest.approx(sums, rel=1e-12)


@pytest.mark.parametrize("kind", [*DOCUMENT_KINDS, "notice"])
def test_every_document_field_is_written_back_under_its_released_name(state, kind):
    document_format = DOCUMENT_FORMATS[kind]
    notices = [content for (content,) in execute_sql(state, "SELECT content FROM recall_monitor_outbox")]
    contents = notices if kind == "notice" else read_documents(state, kind).values()
    assert len(contents) >= len(scenario.MODELS)
    for content in contents:
        expected = json.loads(content)
        for upgrade in document_format.upgrades:
            expected = upgrade(expected)
        if kind == "alerts" and not expected["memory"]:  # a model whose rules have never run
            assert document_format.load(content).rule_states == RuleStates()
            del expected["memory"]
        assert_contains(json.loads(document_format.dump(document_format.load(content)))["data"], expected)


def test_the_upgrade_uses_every_stored_memory_key(state):
    """A key that the upgrade drops falls back to a default, which seldom changes the next episodes."""
    memories = [json.loads(content)["memory"] for content in read_documents(state, "alerts").values()]
    memories += [memory for run in EXPECTED["runs"] for memory in run["memory"].values()]
    stored_keys, used_keys = set(), set()
    for memory in memories:
        for name, entry in memory.items():
            for key, value in entry.items():
                stored_keys.add((name, key))
                if load_released_memory(memory | {name: entry | {key: change_value(value)}}) != load_released_memory(
                    memory
                ):
                    used_keys.add((name, key))
    assert stored_keys - used_keys == {(name, key) for name, keys in RETIRED_MEMORY_KEYS.items() for key in keys}


def change_value(value):
    """Return a different JSON value of the same type, unless `value` is an empty container."""
    if isinstance(value, dict):
        return {key: change_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [change_value(item) for item in value]
    if isinstance(value, str):
        return value.replace("20", "21", 1) if value.startswith("20") else value + "x"
    return not value if isinstance(value, bool) else (24 if value == 3 else (value or 0) + 1)


def test_report_and_rebaseline_do_not_migrate_the_store_of_a_running_old_daemon(state, tmp_path):
    now = scenario.get_time(scenario.LATER_DAYS[0])
    scenario.write_source(tmp_path, scenario.LATER_DAYS[0])
    config = load_config(scenario.write_config(tmp_path, state.url.get_secret_value(), EXPECTED["receiver_url"]))
    start, end = scenario.get_time(40), scenario.get_time(60)
    with closing(sqlite3.connect(f"{state.resolved_url.database}.lock")) as daemon_lock:
        daemon_lock.execute("BEGIN EXCLUSIVE")
        report = json.loads(render_report_json(now, build_report(config, "fraud", clock=lambda: now)))
        run_rebaseline(config, "fraud", start, end, now)
    assert_contains(report["models"]["fraud"], EXPECTED["runs"][0]["models"]["fraud"]["report"])
    assert load_saved_model(state, "fraud").alerts.reference == Period(floor_to_hour(start), floor_to_hour(end))
    assert execute_sql(state, "SELECT * FROM recall_monitor_version") == [("0001",)]


@pytest.mark.parametrize("kind", [*DOCUMENT_KINDS, "days", "journal", "outbox"])
def test_the_daemon_overwrites_nothing_of_a_newer_format(state, kind, tmp_path, monkeypatch):
    newer = '{"format_version": 99}\n'
    if kind in DOCUMENT_KINDS:
        execute_sql(
            state, "UPDATE recall_monitor_documents SET content = :new WHERE kind = :kind", new=newer, kind=kind
        )
    elif kind == "outbox":
        execute_sql(state, "UPDATE recall_monitor_outbox SET content = :new", new=newer)
    else:
        execute_sql(state, f"UPDATE recall_monitor_{kind} SET cells = :new", new=newer.encode())

    def read_protected_rows():
        if kind in ("alerts", "episodes", "audience", "outbox"):
            return [execute_sql(state, f"SELECT * FROM {name}") for name in schema.metadata.tables]
        blobs = [execute_sql(state, f"SELECT * FROM recall_monitor_{name}") for name in ("days", "journal")]
        return blobs, [read_documents(state, name) for name in ("layout", "strays", "cursor")]

    monkeypatch.setattr(scenario, "write_source", lambda *_: None)  # the source is never reached
    with Webhook() as receiver:
        replace_receiver_url(state, receiver.url)
        before = read_protected_rows()
        try:
            models = scenario.run_daemon(tmp_path, state.url.get_secret_value(), receiver, scenario.LATER_DAYS[0])
            error = models["fraud"]["report"]["error"]
        except StateError as state_error:
            error = str(state_error)
    assert "newer release" in error and "version 99" in error
    assert read_protected_rows() == before


def test_a_damaged_message_stops_the_start_with_an_error(state, tmp_path):
    execute_sql(state, "UPDATE recall_monitor_outbox SET content = substr(content, 1, 50)")
    with Webhook() as receiver, pytest.raises(StateError, match="message in the state store is damaged"):
        replace_receiver_url(state, receiver.url)
        scenario.run_daemon(tmp_path, state.url.get_secret_value(), receiver, scenario.LATER_DAYS[0])
