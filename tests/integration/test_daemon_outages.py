"""During an outage of any dependency, a critical alert keeps firing, and the daemon recovers without data loss."""

import resource
import sqlite3
from contextlib import closing

import psycopg
import pytest

from monitor.config import load_config
from monitor.state.store import load_read_only
from tests.support.daemon import (
    COLLAPSED_DAY,
    HEALTHY_DAY,
    RECOVERED_DAY,
    DaemonProcess,
    StreamTables,
    assert_counts_are_exact,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.postgres import Postgres
from tests.support.receivers import Webhook
from tests.support.relay import Relay
from tests.support.servers import wait_until

COLLAPSE_LABELS = {"alertname": "RecallCollapse"}


class DaemonHarness:
    """A daemon process, its source tables with COLLAPSE_STREAM, and a webhook."""

    def __init__(self, directory, url, source_url=None, **settings):
        self.tables, self.webhook = StreamTables(url), Webhook()
        notify = {"webhook": [{"url": self.webhook.url}, *settings.pop("webhooks", ())]}
        self.config = write_config(directory, source_url or url, notify=notify, **settings)
        self.daemon = DaemonProcess(directory, "run", "-c", self.config)

    def start_at_day(self, day):
        self.advance_to_day(day)
        self.webhook.__enter__()
        self.daemon.start()
        return self

    def __enter__(self):
        return self

    def __exit__(self, *exception_info):
        self.daemon.__exit__(*exception_info)
        self.webhook.__exit__()

    def advance_to_day(self, day):
        self.tables.write_until(get_day_time(day))
        self.daemon.set_clock(get_day_time(day))

    def wait_for_collapse_alert(self):
        wait_until(
            lambda: (
                self.webhook.get_alerts("firing", **COLLAPSE_LABELS)
                and "RecallCollapse" in self.daemon.get_firing_names()
            )
        )

    def assert_outage_is_reported(self):
        daemon = self.daemon
        wait_until(lambda: daemon.get_gauge("tick_errors_total", model="fraud"))
        assert daemon.get_gauge("figures_fresh", model="fraud") == 0
        daemon.set_clock(get_day_time(COLLAPSED_DAY + 0.01))
        wait_until(lambda: self.webhook.get_alerts("firing", alertname="SourceFailing"))
        wait_until(lambda: {"RecallCollapse", "SourceFailing"} <= daemon.get_firing_names())
        assert not daemon.get_samples("recall", model="fraud")

    def assert_recovers(self):
        self.daemon.wait_for_ticks()
        wait_until(lambda: self.daemon.get_gauge("figures_fresh", model="fraud"))
        wait_until(lambda: "SourceFailing" not in self.daemon.get_firing_names())
        assert "RecallCollapse" in self.daemon.get_firing_names() and not self.webhook.get_alerts(
            "resolved", **COLLAPSE_LABELS
        )
        self.advance_to_day(RECOVERED_DAY)
        wait_until(lambda: self.webhook.get_alerts("resolved", **COLLAPSE_LABELS))
        assert len({alert["startsAt"] for alert in self.webhook.get_alerts(**COLLAPSE_LABELS)}) == 1
        wait_until(lambda: assert_counts_are_exact(self.config, get_day_time(RECOVERED_DAY + 0.01)))
        assert not [line for line in self.daemon.read_logs() if "Traceback" in line.get("error", "")]


def test_a_restart_of_the_database_that_holds_the_source_and_the_state(tmp_path):
    with Postgres() as server:
        state = {"url": server.create_database()}
        with DaemonHarness(tmp_path, server.create_database(), state=state).start_at_day(COLLAPSED_DAY) as harness:
            harness.wait_for_collapse_alert()
            server.stop()
            try:
                harness.assert_outage_is_reported()
                assert harness.daemon.get_gauge("state_store_up") == 0
            finally:
                server.start()
            harness.assert_recovers()
            assert harness.daemon.get_gauge("state_store_up") == 1


def test_a_source_that_is_down_at_a_restart(tmp_path):
    with Postgres() as server, DaemonHarness(tmp_path, server.create_database()).start_at_day(COLLAPSED_DAY) as harness:
        harness.wait_for_collapse_alert()
        harness.daemon.kill()
        server.stop()
        try:
            harness.daemon.start()
            wait_until(lambda: harness.daemon.client.get("/metrics").is_success)
            assert "RecallCollapse" in harness.daemon.get_firing_names()
            harness.assert_outage_is_reported()
        finally:
            server.start()
        harness.assert_recovers()


def test_a_blocked_query_delays_no_other_model(tmp_path, postgres):
    url = postgres.create_database()
    StreamTables(url, "other").write_until(get_day_time(COLLAPSED_DAY))
    models = {"fraud": make_model_config(), "other": make_model_config("other")}
    with DaemonHarness(tmp_path, url, source={"timeout": "3s"}, models=models).start_at_day(COLLAPSED_DAY) as harness:
        wait_until(lambda: harness.daemon.get_gauge("figures_fresh", model="other"))
        harness.wait_for_collapse_alert()
        with psycopg.connect(url) as blocker:
            blocker.execute("LOCK TABLE fraud_labels")
            harness.assert_outage_is_reported()
            harness.daemon.wait_for_ticks(model="other")
            assert harness.daemon.get_gauge("figures_fresh", model="other") == 1
        harness.assert_recovers()


def test_a_network_hang_that_the_server_timeout_cannot_detect(tmp_path, postgres):
    url = postgres.create_database()
    with closing(Relay(postgres.port)) as relay:
        source_url = relay.convert_url(url)
        with DaemonHarness(tmp_path, url, source_url, source={"timeout": "2s"}).start_at_day(COLLAPSED_DAY) as harness:
            harness.wait_for_collapse_alert()
            relay.frozen = True
            harness.assert_outage_is_reported()
            relay.frozen = False
            harness.assert_recovers()


@pytest.mark.parametrize(
    "destructive_sql", ["DROP TABLE fraud_labels", "TRUNCATE fraud_labels", "TRUNCATE fraud_scores"]
)
def test_a_table_that_is_lost_and_restored(tmp_path, postgres, destructive_sql):
    table = destructive_sql.split()[-1]
    with DaemonHarness(tmp_path, postgres.create_database()).start_at_day(COLLAPSED_DAY) as harness:
        harness.wait_for_collapse_alert()
        backup = f"CREATE TABLE backup (LIKE {table} INCLUDING ALL)", f"INSERT INTO backup TABLE {table}"
        harness.tables.execute(*backup, destructive_sql)
        harness.assert_outage_is_reported()
        harness.tables.execute(f"DROP TABLE IF EXISTS {table}", f"ALTER TABLE backup RENAME TO {table}")
        harness.assert_recovers()


@pytest.mark.parametrize(("fault", "faulty_value", "healthy_value"), [("status", 500, 200), ("hang", True, False)])
def test_a_broken_receiver_delays_no_other_and_gets_everything_later(
    tmp_path, postgres, fault, faulty_value, healthy_value
):
    with Webhook() as broken:
        setattr(broken, fault, faulty_value)
        with DaemonHarness(tmp_path, postgres.create_database(), webhooks=[{"url": broken.url}]).start_at_day(
            COLLAPSED_DAY
        ) as harness:
            harness.wait_for_collapse_alert()
            harness.assert_recovers()
            assert broken.requests and not broken.bodies
            assert harness.daemon.get_gauge("outbox_pending", receiver="webhook-2") >= 2
            assert harness.daemon.stop() == 0
            setattr(broken, fault, healthy_value)
            harness.daemon.start()
            wait_until(lambda: broken.get_alerts("resolved", **COLLAPSE_LABELS))
            statuses = [alert["status"] for alert in broken.get_alerts(**COLLAPSE_LABELS)]
            assert statuses[0] == "firing" and statuses == sorted(statuses)


@pytest.mark.parametrize("fault", ["locked", "full"])
def test_a_state_store_that_cannot_be_written(tmp_path, postgres, fault):
    with DaemonHarness(tmp_path, postgres.create_database()).start_at_day(HEALTHY_DAY) as harness:
        daemon, state = harness.daemon, load_config(harness.config).state
        wait_until(lambda: daemon.get_gauge("figures_fresh"))
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with closing(sqlite3.connect(state.resolved_url.database, timeout=30)) as blocker:
            if fault == "locked":
                blocker.execute("BEGIN EXCLUSIVE")
            else:
                resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
            harness.advance_to_day(COLLAPSED_DAY)
            harness.wait_for_collapse_alert()
            assert daemon.get_gauge("state_store_up") == 0 and daemon.get_gauge("state_store_errors_total") > 0
            assert "state store" in daemon.client.get("/?model=fraud").text
            assert "RecallCollapse" not in {key.name for key in load_read_only(state, "fraud").alerts.firing_alerts}
        resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
        wait_until(lambda: daemon.get_gauge("state_store_up") == 1)
        daemon.wait_for_ticks()
        daemon.kill()
        assert "RecallCollapse" in {key.name for key in load_read_only(state, "fraud").alerts.firing_alerts}
        daemon.start()
        harness.assert_recovers()


@pytest.mark.parametrize("days", [-500, -3, -0.1, 3, 500])
def test_a_temporary_clock_jump(tmp_path, postgres, days):
    with DaemonHarness(tmp_path, postgres.create_database()).start_at_day(COLLAPSED_DAY) as harness:
        harness.wait_for_collapse_alert()
        reference = harness.daemon.get_report()["reference"]
        harness.daemon.set_clock(get_day_time(COLLAPSED_DAY + days))
        harness.daemon.wait_for_ticks(4)
        assert "RecallCollapse" in harness.daemon.get_firing_names()
        harness.daemon.set_clock(get_day_time(COLLAPSED_DAY + 0.001))
        harness.assert_recovers()
        assert harness.daemon.get_report()["reference"] == reference
        assert "PredictionsStalled" not in harness.daemon.get_firing_names()
