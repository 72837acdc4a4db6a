"""Tests of a store that rejects writes. A subclass provides the fixtures `state` and `reject_writes`.

`reject_writes()` is a context manager. The store is readable inside it, and writable again after it.
"""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import httpx
import pytest
from sqlalchemy import text

from monitor.config import load_config
from monitor.daemon.service import Daemon
from monitor.errors import StateError
from monitor.state.schema import REVISIONS
from monitor.state.store import NotifiedReceivers, OutboxMessage, StateStore, load_read_only, open_write_transaction
from tests.state.contract import CHANGED_COUNTS, COUNTS, DELETION, FIRING_STATE, save_model
from tests.support.alerting import CURSOR, NOW, make_alert_state, make_sync_result
from tests.support.daemon import (
    COLLAPSE_STREAM,
    COLLAPSED_DAY,
    HEALTHY_DAY,
    StreamTables,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import find_free_port, wait_until
from tests.support.stores import assert_same_counts

OLD_MESSAGE, NEW_MESSAGE = OutboxMessage(1, "key", "{}"), OutboxMessage(2, "key", "{}")


def execute_sql(state, statement):
    with open_write_transaction(state) as connection:
        result = connection.execute(text(statement))
        return result.all() if result.returns_rows else None


@contextmanager
def run_daemon(config_path, now):
    """Run a daemon in a thread. Yield it and the event that requests a reload."""
    daemon = Daemon(lambda: load_config(config_path), lambda: now)
    stop_event, reload_event = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        future = pool.submit(daemon.run, stop_event, reload_event)
        try:
            wait_until(lambda: daemon.ready.is_set() or future.done())
            yield daemon, reload_event
        finally:
            stop_event.set()
            future.result()


def wait_for_ticks(daemon, model, tick_count):
    wait_until(lambda: daemon.get_health().models[model].tick_count >= tick_count)
    assert daemon.get_health().models[model].error_count == 0


class UnwritableStoreContract:
    @pytest.mark.parametrize("revision", REVISIONS)
    def test_restart_reads_stored_state_and_writes_later(self, state, reject_writes, revision):
        with StateStore(state) as store:
            save_model(store, make_alert_state(0), make_sync_result(COUNTS, rebuilt=True), messages=[OLD_MESSAGE])
        execute_sql(state, f"UPDATE recall_monitor_version SET version_num = '{revision}'")
        with ExitStack() as stack:
            with reject_writes():
                assert load_read_only(state, "fraud").alerts == make_alert_state(0)
                store = stack.enter_context(StateStore(state))
                assert store.load_messages() == [OLD_MESSAGE]
                with pytest.raises(StateError):
                    save_model(store, FIRING_STATE)
                saved = store.load_model("fraud")
                assert (saved.alerts, saved.cursor) == (FIRING_STATE, CURSOR)
                assert_same_counts(saved.counts, COUNTS)
                store.finish_messages([OLD_MESSAGE.id])
                with pytest.raises(StateError):
                    save_model(
                        store,
                        FIRING_STATE,
                        make_sync_result(saved.counts.apply_change(DELETION), DELETION),
                        messages=[NEW_MESSAGE],
                    )
                assert store.load_alert_states() == {"fraud": (FIRING_STATE, NotifiedReceivers())}
                assert_same_counts(store.load_model("fraud").counts, CHANGED_COUNTS)
            store.run_maintenance(NOW)
            assert store.load_messages() == [NEW_MESSAGE]
            assert load_read_only(state, "fraud").alerts == FIRING_STATE
            assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)
        assert execute_sql(state, "SELECT * FROM recall_monitor_version") == [(REVISIONS[-1],)]

    def test_first_start_is_exclusive_and_writes_later(self, state, reject_writes):
        with ExitStack() as stack:
            with reject_writes():
                store = stack.enter_context(StateStore(state))
                assert (store.load_model("fraud"), store.load_alert_states(), store.load_messages()) == (None, {}, [])
                assert store.load_rebaseline_request("fraud") is None
                with pytest.raises(StateError):
                    save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True), messages=[NEW_MESSAGE])
                with pytest.raises(StateError, match="another daemon"):
                    StateStore(state)
            with pytest.raises(StateError, match="another daemon"):
                StateStore(state)
            store.run_maintenance(NOW)
            assert store.load_messages() == [NEW_MESSAGE]
        assert_same_counts(load_read_only(state, "fraud").counts, COUNTS)

    def test_restarted_daemon_pages_once_and_accepts_a_new_model(self, state, reject_writes, tmp_path):
        tables = StreamTables(
            f"sqlite:///{tmp_path}/rows.db", stream=replace(COLLAPSE_STREAM, rows_per_day=200, prior=0.2)
        )
        tables.write_until(get_day_time(HEALTHY_DAY))
        with Webhook() as webhook, ExitStack() as stack:
            sections = {
                "state": {"url": state.url.get_secret_value()},
                "server": {"listen": f"127.0.0.1:{find_free_port()}"},
                "notify": {"webhook": [{"url": webhook.url}]},
            }
            two_models = {"fraud": make_model_config(), "added": make_model_config()}
            next_config = write_config(tmp_path, tables.url, models=two_models, **sections).rename(tmp_path / "next")
            config_path = write_config(tmp_path, tables.url, **sections)
            webhook.status = 503
            with run_daemon(config_path, get_day_time(HEALTHY_DAY + 1)) as (daemon, _):
                wait_until(lambda: webhook.requests)  # PredictionsStalled fires, and its message remains pending
            webhook.status = 200
            reference = load_read_only(state, "fraud").alerts.reference
            tables.write_until(get_day_time(COLLAPSED_DAY))

            with reject_writes():
                daemon, reload_event = stack.enter_context(run_daemon(config_path, get_day_time(COLLAPSED_DAY)))
                wait_until(lambda: webhook.get_alerts("firing", alertname="RecallCollapse", model="fraud"))
                next_config.replace(config_path)
                reload_event.set()
                wait_for_ticks(daemon, "added", 2)
                wait_for_ticks(daemon, "fraud", 3)
                with httpx.Client(base_url=daemon.config.server.base_url, trust_env=False, timeout=60) as client:
                    assert "recall_monitor_state_store_up 0" in client.get("/metrics").text
                    assert "state store cannot be written" in client.get("/?model=fraud").text
            wait_until(lambda: daemon.get_health().is_state_store_up and load_read_only(state, "added").counts)
            wait_until(lambda: not execute_sql(state, "SELECT id FROM recall_monitor_outbox"))
            stack.close()

        alerts = load_read_only(state, "fraud").alerts
        assert alerts.reference == reference and "RecallCollapse" in {key.name for key in alerts.firing_alerts}
        assert len(webhook.get_alerts(alertname="RecallCollapse", model="fraud")) == 1
        assert [alert["status"] for alert in webhook.get_alerts(alertname="PredictionsStalled")] == [
            "firing",
            "resolved",
        ]


class FullDiskContract(UnwritableStoreContract):
    """The cases that apply only to SQLite. A subclass also provides `state_directory`."""

    @pytest.mark.parametrize("suffixes", [("-wal", "-shm", ".lock"), ("-wal", ".lock"), ("-wal",)])
    def test_restart_after_kill_reads_the_write_ahead_log(self, state, reject_writes, state_directory, suffixes):
        with StateStore(state) as store:
            save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True), messages=[OLD_MESSAGE])
            files_at_kill = {path: path.read_bytes() for path in state_directory.iterdir()}
        for path, content in files_at_kill.items():
            path.unlink(missing_ok=True)
            if path.name.endswith((".db", *suffixes)):
                path.write_bytes(content)
        with ExitStack() as stack:
            with reject_writes():
                store = stack.enter_context(StateStore(state))
                assert store.load_messages() == [OLD_MESSAGE]
                counts = store.load_model("fraud").counts
                assert_same_counts(counts, COUNTS)
                assert load_read_only(state, "fraud").alerts == FIRING_STATE
                with pytest.raises(StateError, match="free space, inodes and quota"):
                    save_model(store, make_alert_state(2), make_sync_result(counts.apply_change(DELETION), DELETION))
            store.run_maintenance(NOW)
        assert load_read_only(state, "fraud").alerts == make_alert_state(2)
        assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)
