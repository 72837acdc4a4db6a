"""`run_tick` and `run_audit`, without the daemon."""

import sqlite3
import threading
from contextlib import closing
from dataclasses import replace
from datetime import timedelta

import pytest

from monitor import pipeline
from monitor.errors import SourceError, StateError
from monitor.sources import sync
from monitor.state.store import load_read_only, request_rebaseline
from monitor.time_utils import Period
from tests.support.alerting import make_episode
from tests.support.daemon import COLLAPSED_DAY, HEALTHY_DAY, RECOVERED_DAY, get_day_time
from tests.support.deployment import COLLAPSING_STREAM, Deployment, get_timestamp
from tests.support.receivers import Webhook

LOWER_RECENT_SCORES = f"UPDATE fraud_scores SET score = score / 3 WHERE scored_at > {get_timestamp(HEALTHY_DAY - 3)}"


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("template"), COLLAPSING_STREAM) as deployment:
        assert deployment.run_tick(HEALTHY_DAY + 0.01).error is None
        assert "RecallCollapse" not in deployment.get_firing_names()
    return deployment


@pytest.fixture
def deployment(tmp_path, template):
    with Deployment(tmp_path, template=template) as deployment:
        yield deployment


def test_counts_alerts_and_messages_are_committed_in_one_transaction(tmp_path, template):
    def read_state():
        saved = load_read_only(deployment.config.state, "fraud")
        has_page = any(key.name == "RecallCollapse" for key in saved.alerts.firing_alerts)
        has_message = any("RecallCollapse" in message.content for message in deployment.store.load_messages())
        return saved.counts.row_count > initial_row_count, has_page, has_message

    with Webhook() as webhook:
        webhook.status = 503  # keeps the messages in the outbox
        with (
            Deployment(tmp_path, template=template, notify={"webhook": webhook.url}) as deployment,
            closing(sqlite3.connect(deployment.config.state.resolved_url.database, isolation_level=None)) as connection,
        ):
            initial_row_count, now = deployment.get_counts().row_count, get_day_time(COLLAPSED_DAY)
            deployment.load_rows(now)
            for table in ("recall_monitor_outbox", "recall_monitor_documents"):
                for event in ("INSERT", "UPDATE"):
                    action = "SELECT RAISE(ABORT, 'rejected')"
                    connection.execute(f"CREATE TRIGGER reject_{event} BEFORE {event} ON {table} BEGIN {action}; END")
                with pytest.raises(StateError):
                    pipeline.run_tick(deployment.context, deployment.state, now)
                assert read_state() == (False, False, False)
                connection.executescript("DROP TRIGGER reject_INSERT; DROP TRIGGER reject_UPDATE")
            deployment.store.commit("fraud")
            assert read_state() == (True, True, True)


def test_a_tick_runs_its_queries_and_evaluation_in_the_calling_thread(deployment, monkeypatch):
    threads = set()

    def record_thread(function):
        return lambda *arguments: (threads.add(threading.current_thread()), function(*arguments))[-1]

    monkeypatch.setattr(sync, "refresh_counts", record_thread(sync.refresh_counts))
    monkeypatch.setattr(pipeline, "evaluate_model", record_thread(pipeline.evaluate_model))
    assert deployment.run_tick().error is None
    assert threads == {threading.current_thread()}


def test_a_resolved_episode_is_deleted_400_days_before_the_newest_row(deployment):
    assert deployment.run_tick(COLLAPSED_DAY).status == "critical" and "RecallCollapse" in deployment.get_firing_names()
    [page] = [alert for alert in deployment.run_tick(RECOVERED_DAY).episodes if alert.key.name == "RecallCollapse"]
    assert page.until and "RecallCollapse" not in deployment.get_firing_names()
    assert page in deployment.run_tick(450).episodes
    deployment.execute_sql(f"INSERT INTO fraud_scores VALUES (0, {get_timestamp(450)}, 0.1, 'north')")
    assert page not in deployment.run_tick().episodes


def test_a_page_is_not_sent_for_labels_that_have_been_corrected(deployment, monkeypatch):
    refresh_counts = sync.refresh_counts

    def refresh_then_correct_labels(*arguments):
        result = refresh_counts(*arguments)
        unflagged_ids = f"SELECT id FROM fraud_scores WHERE score <= 0.5 AND scored_at > {get_timestamp(34)}"
        deployment.execute_sql(f"UPDATE fraud_labels SET label = 0 WHERE id IN ({unflagged_ids})")
        return result

    monkeypatch.setattr(sync, "refresh_counts", refresh_then_correct_labels)
    assert deployment.run_tick(36.5).error is None
    assert "RecallCollapse" not in deployment.get_firing_names()


def test_a_recount_that_always_fails_delays_a_page_by_one_tick(deployment, monkeypatch):
    def raise_timeout(*_):
        raise SourceError("timeout")

    monkeypatch.setattr(sync, "verify_period", raise_timeout)
    assert deployment.run_tick(36.5).error == "timeout" and "RecallCollapse" not in deployment.get_firing_names()
    assert deployment.run_tick().error is None and "RecallCollapse" in deployment.get_firing_names()


def test_back_dated_false_negatives_page_within_the_hour(deployment):
    deployment.execute_sql(LOWER_RECENT_SCORES)
    deployment.run_audit_round()
    assert "RecallCollapse" in deployment.get_firing_names()
    episodes = deployment.run_tick(HEALTHY_DAY + 0.1).episodes
    assert [alert.until for alert in episodes if alert.key.name == "RecallCollapse"] == [None]


@pytest.mark.parametrize(("offset_minutes", "is_paging"), [(1, True), (-1, False)])
def test_report_reevaluates_the_daemons_last_hour_only_if_it_is_closed(deployment, offset_minutes, is_paging):
    deployment.execute_sql(LOWER_RECENT_SCORES)
    now = get_day_time(HEALTHY_DAY) + timedelta(minutes=offset_minutes)
    (snapshot,) = pipeline.build_report(deployment.config, clock=lambda: now)
    assert ("RecallCollapse" in {alert.key.name for alert in snapshot.firing_alerts}) == is_paging


def test_a_rebaseline_request_is_visible_immediately_and_applied_once(deployment):
    assert deployment.run_tick(COLLAPSED_DAY).status == "critical"
    period = Period.from_covering_days(get_day_time(34), get_day_time(38))
    request_rebaseline(deployment.config.state, "fraud", period, deployment.now)
    preview = pipeline.load_saved_model(deployment.config.state, "fraud").alerts
    assert preview.reference == period and "RecallCollapse" not in {key.name for key in preview.firing_alerts}

    deployment.run_tick()
    assert deployment.load_alerts().reference == period and "RecallCollapse" not in deployment.get_firing_names()
    paging_again = replace(deployment.load_alerts(), episodes=(make_episode(),))
    pipeline.commit_model(deployment.notifier, "fraud", paging_again)
    assert pipeline.load_saved_model(deployment.config.state, "fraud").alerts == paging_again


def test_a_rebaseline_requested_before_the_first_tick_is_applied(tmp_path):
    with Deployment(tmp_path, COLLAPSING_STREAM) as deployment:
        period = Period.from_covering_days(get_day_time(2), get_day_time(9))
        request_rebaseline(deployment.config.state, "fraud", period, get_day_time(10))
        deployment.run_tick(10.5)
        assert deployment.load_alerts().reference == period
