import sqlite3
import threading
from contextlib import closing
from datetime import timedelta

import pytest

from monitor import pipeline
from monitor.alerts.state import AlertState
from monitor.daemon.scheduler import ConcurrencyLimiter
from monitor.daemon.worker import ModelWorker, StateWriter
from monitor.sources import sync
from monitor.state.store import load_read_only
from tests.support.daemon import COLLAPSED_DAY, HEALTHY_DAY, get_day_time
from tests.support.deployment import COLLAPSING_STREAM, Deployment, get_timestamp


class WorkerHarness(Deployment):
    """A Deployment whose ticks and audits go through a ModelWorker."""

    @property
    def snapshot(self):
        return self.worker.snapshot

    def _load_config(self, model_settings):
        return super()._load_config({"windows": ["28d"]} | model_settings)

    def reload_config(self, **model_settings):
        self.config = self._load_config(model_settings)
        return self.worker.apply_config(self.config)

    def restart(self, alerts=None):
        self.state_writer = StateWriter(self.store, self.notifier, lambda: self.now)
        self.worker = ModelWorker(
            "fraud",
            self.config,
            alerts or self.load_alerts(),
            self.state_writer,
            ConcurrencyLimiter(),
            lambda: self.now,
        )
        self.callback(self.worker.stop)

    def _execute_tick(self):
        self.worker.run_tick()

    def run_audits(self):
        for _ in range(10):
            self.now += timedelta(seconds=30)
            self.worker.run_audit()

    def connect_to_store(self):
        return closing(sqlite3.connect(self.config.state.resolved_url.database, isolation_level=None))

    def get_row_count(self):
        return self.snapshot.evaluation.windows["28d"].row_count


class ObservedLock:
    """Sets `is_contended` when a thread has to wait."""

    def __init__(self):
        self._lock, self.is_contended = threading.Lock(), threading.Event()

    def __enter__(self):
        if not self._lock.acquire(blocking=False):
            self.is_contended.set()
            self._lock.acquire()

    def __exit__(self, *_):
        self._lock.release()


@pytest.fixture
def harness(tmp_path):
    with WorkerHarness(tmp_path, COLLAPSING_STREAM) as harness:
        yield harness


def test_an_audit_publishes_its_changes_without_a_tick(harness):
    before, row_count = harness.run_tick(HEALTHY_DAY), harness.get_row_count()
    assert before.last_success_time == get_day_time(HEALTHY_DAY)
    harness.execute_sql("DELETE FROM fraud_scores WHERE id BETWEEN 3001 AND 3010")
    harness.run_audits()
    after = harness.snapshot
    assert harness.get_row_count() == row_count - 10
    assert (after.last_success_time, after.duration_seconds) == (before.last_success_time, before.duration_seconds)


def test_data_that_contradicts_the_config_fails_until_it_is_corrected(harness):
    harness.run_tick(COLLAPSED_DAY)
    harness.execute_sql("UPDATE fraud_labels SET label = 'pending' WHERE id = 3000")
    harness.run_audits()
    for _ in range(3):
        assert "pending" in harness.run_tick().error
    assert {"RecallCollapse", "SourceFailing"} <= harness.get_firing_names()
    harness.execute_sql("UPDATE fraud_labels SET label = 0 WHERE id = 3000")
    assert harness.run_tick().error is None and "SourceFailing" not in harness.get_firing_names()


def test_an_exception_in_the_metrics_is_published_and_suppresses_no_page(harness, monkeypatch):
    healthy = harness.run_tick(HEALTHY_DAY)
    monkeypatch.setattr(pipeline, "evaluate_model", lambda *_: 1 / 0)
    failed = harness.run_tick(COLLAPSED_DAY)
    assert "ZeroDivisionError: division by zero" in failed.error and "RecallCollapse" in harness.get_firing_names()
    assert (failed.evaluation, failed.last_success_time) == (healthy.evaluation, healthy.last_success_time)
    harness.run_tick(), harness.run_tick()
    assert "SourceFailing" in harness.get_firing_names()
    assert (harness.worker.get_health().tick_count, harness.worker.get_health().error_count) == (4, 3)


def test_no_audit_runs_during_a_tick_and_a_stop_is_not_a_failure(harness, monkeypatch):
    harness.run_tick(HEALTHY_DAY)
    query_started, query_released, audit_calls = threading.Event(), threading.Event(), []
    harness.callback(query_released.set)
    monkeypatch.setattr(harness.worker, "_run_lock", lock := ObservedLock())
    monkeypatch.setattr(sync, "refresh_counts", lambda *_: (query_started.set(), query_released.wait()))
    monkeypatch.setattr(sync, "audit_counts", lambda *arguments: audit_calls.append(arguments))
    tick_thread = threading.Thread(target=harness.worker.run_tick)
    audit_thread = threading.Thread(target=harness.worker.run_audit)
    tick_thread.start()
    assert query_started.wait(20)
    audit_thread.start()
    assert lock.is_contended.wait(20) and not audit_calls
    harness.worker.stop()
    tick_thread.join(), audit_thread.join()
    assert not audit_calls and harness.snapshot.error is None


def test_an_audit_that_starts_during_a_tick_runs_after_it(harness, monkeypatch):
    harness.run_tick(HEALTHY_DAY)
    row_count = harness.get_row_count()
    harness.execute_sql("DELETE FROM fraud_scores WHERE id BETWEEN 3001 AND 3100")
    refresh_counts, audit_thread = sync.refresh_counts, threading.Thread(target=harness.worker.run_audit)

    def start_audit_then_refresh(*arguments):
        audit_thread.start()
        lock.is_contended.wait(20)
        return refresh_counts(*arguments)

    monkeypatch.setattr(harness.worker, "_run_lock", lock := ObservedLock())
    monkeypatch.setattr(sync, "refresh_counts", start_audit_then_refresh)
    harness.run_tick()
    audit_thread.join()
    assert lock.is_contended.is_set() and harness.get_row_count() < row_count - 90


def test_a_tick_after_the_store_is_closed_logs_no_failure(harness, caplog):
    harness.run_tick(HEALTHY_DAY)
    harness.store.close()
    harness.run_tick()
    assert harness.state_writer.error_count == 0
    harness.restart(AlertState())
    harness.run_tick()
    assert harness.state_writer.error_count == 0
    assert [record.message for record in caplog.records if record.levelname == "ERROR"] == []


def test_a_newly_configured_reference_is_read_before_alerts_are_evaluated(harness):
    settings = {"history": "7d", "windows": ["7d"]}
    harness.reload_config(**settings, reference={"from": get_day_time(34), "to": get_day_time(38)})
    harness.run_tick(39.5)
    assert "RecallCollapse" not in harness.get_firing_names()
    assert harness.reload_config(**settings, reference={"from": get_day_time(0), "to": get_day_time(28)})
    assert harness.run_tick().evaluation.reference.end == get_day_time(28)
    assert "RecallCollapse" in harness.get_firing_names()
    assert not harness.reload_config(**settings, reference={"from": get_day_time(0), "to": get_day_time(28)})


def test_a_restart_publishes_the_stored_metrics_and_recounts_the_newest_hours(harness):
    before = harness.run_tick(HEALTHY_DAY)
    harness.execute_sql(
        f"UPDATE fraud_scores SET score = score / 3 WHERE scored_at > {get_timestamp(HEALTHY_DAY - 3)}",
        "ALTER TABLE fraud_scores RENAME TO renamed",
    )
    harness.restart()
    restored = harness.run_tick(loads_rows=False)
    assert "fraud_scores" in restored.error
    assert (restored.evaluation.windows, restored.last_success_time) == (
        before.evaluation.windows,
        before.last_success_time,
    )
    harness.execute_sql("ALTER TABLE renamed RENAME TO fraud_scores")
    assert harness.run_tick().status == "critical"


def test_a_source_that_recovers_while_the_store_is_locked_is_evaluated(harness):
    harness.execute_sql("ALTER TABLE fraud_scores RENAME TO renamed")
    with harness.connect_to_store() as connection:
        connection.execute("BEGIN IMMEDIATE")
        assert "fraud_scores" in harness.run_tick(HEALTHY_DAY, loads_rows=False).error
        harness.execute_sql("ALTER TABLE renamed RENAME TO fraud_scores")
        assert harness.run_tick().error is None


def test_a_damaged_cursor_causes_a_rebuild(harness):
    harness.run_tick(HEALTHY_DAY)
    with harness.connect_to_store() as connection:
        connection.execute("UPDATE recall_monitor_documents SET content = replace(content, 'audited_at', 'x')")
    saved = load_read_only(harness.config.state, "fraud")
    assert saved.cursor.source_config_hash == "" and saved.counts.row_count > 0
    harness.restart()
    assert harness.run_tick().error is None and harness.worker.get_health().audit_age_seconds == 0
