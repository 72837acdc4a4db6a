"""Signals, reloads, a second daemon and secrets."""

import signal

import psycopg
import pytest
from click.testing import CliRunner

from monitor.cli import main
from tests.support.daemon import (
    COLLAPSED_DAY,
    DaemonProcess,
    StreamTables,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import find_free_port, wait_until


@pytest.fixture
def tables(postgres):
    tables = StreamTables(postgres.create_database())
    tables.write_until(get_day_time(COLLAPSED_DAY))
    return tables


def make_daemon(directory, config, *arguments):
    return DaemonProcess(directory, "run", "-c", config, *arguments, now=get_day_time(COLLAPSED_DAY))


def test_sigterm_in_mid_query_exits_cleanly_and_cancels_it(tmp_path, tables):
    def count_waiting_locks():
        with psycopg.connect(tables.url) as connection:
            return connection.execute("SELECT count(*) FROM pg_locks WHERE NOT granted").fetchone()[0]

    with psycopg.connect(tables.url) as blocker:
        blocker.execute("LOCK TABLE fraud_scores")
        with make_daemon(tmp_path, write_config(tmp_path, tables.url)) as daemon:
            wait_until(count_waiting_locks)
            assert daemon.client.get("/").is_success and daemon.get_gauge("figures_fresh") == 0
            assert daemon.stop() == 0
        wait_until(lambda: not count_waiting_locks(), timeout_seconds=10)
    assert [line["message"] for line in daemon.read_logs()] == ["started", "stopped"]


def test_a_restart_serves_stored_alerts_and_metrics_before_any_query_but_not_as_fresh(tmp_path, tables):
    with make_daemon(tmp_path, write_config(tmp_path, tables.url)) as daemon:
        wait_until(lambda: "RecallCollapse" in daemon.get_firing_names())
        recall = daemon.get_gauge("recall", window="7d", **{"class": "positive"})
        daemon.process.send_signal(signal.SIGINT)
        assert daemon.process.wait(5) == 0
        with psycopg.connect(tables.url) as blocker:
            blocker.execute("LOCK TABLE fraud_scores")
            daemon.set_clock(get_day_time(COLLAPSED_DAY + 0.001))
            daemon.start()
            wait_until(lambda: daemon.client.get("/metrics").is_success)
            assert "RecallCollapse" in daemon.get_firing_names()
            restored = wait_until(lambda: daemon.get_gauge("recall", window="7d", **{"class": "positive"}))
            assert restored == pytest.approx(recall, abs=0.01)
            daemon.set_clock(get_day_time(COLLAPSED_DAY + 1))
            assert not daemon.get_samples("recall") and "RecallCollapse" in daemon.get_firing_names()
            assert daemon.get_gauge("last_success_timestamp_seconds") < get_day_time(COLLAPSED_DAY + 0.001).timestamp()


def test_sighup_rejects_an_invalid_config_and_applies_a_valid_one(tmp_path, tables):
    with Webhook() as webhook:

        def write_models(**models):
            return write_config(tmp_path, tables.url, notify={"webhook": {"url": webhook.url}}, models=models)

        config = write_models(fraud=make_model_config(), old=make_model_config())
        with make_daemon(tmp_path, config) as daemon:
            wait_until(lambda: webhook.get_alerts("firing", model="old") and daemon.get_firing_names())
            config.write_text("models: [")
            daemon.reload()
            wait_until(lambda: daemon.get_gauge("config_last_reload_successful") == 0)
            daemon.wait_for_ticks(model="old")

            write_models(
                fraud=make_model_config(every="1h", windows=["2d"], slices=["region"]),
                new=make_model_config(every="1h"),
            )
            daemon.reload()
            wait_until(lambda: daemon.get_gauge("config_last_reload_successful") == 1)
            wait_until(lambda: daemon.get_report()["windows"]["2d"]["slices"]["region"])
            wait_until(lambda: webhook.get_alerts("firing", model="new", alertname="RecallCollapse"))
            wait_until(lambda: webhook.get_alerts("resolved", model="old", alertname="RecallCollapse"))
            assert 'model="old"' not in daemon.client.get("/metrics").text
            assert not webhook.get_alerts("resolved", model="fraud", alertname="RecallCollapse")


def test_a_running_daemon_applies_a_rebaseline_request(tmp_path, tables):
    config = write_config(tmp_path, tables.url)
    with make_daemon(tmp_path, config) as daemon:
        wait_until(lambda: "RecallCollapse" in daemon.get_firing_names())
        period = ["--from", get_day_time(34).isoformat(), "--to", get_day_time(38).isoformat()]
        result = CliRunner().invoke(main, ["rebaseline", "-c", str(config), "--model", "fraud", *period])
        assert result.exit_code == 0, result.output
        wait_until(lambda: "RecallCollapse" not in daemon.get_firing_names())
        assert daemon.get_report()["reference"]["from"] == "2026-02-04T00:00:00Z"


def test_a_second_daemon_on_the_same_store_is_refused(tmp_path, tables):
    config = write_config(tmp_path, tables.url)
    (tmp_path / "second").mkdir()
    with make_daemon(tmp_path, config) as first:
        first.wait_for_ticks(0)
        with make_daemon(tmp_path / "second", config) as second:
            assert second.process.wait(60) == 1
        [error_line] = second.stderr.read_text().splitlines()
        assert "another daemon" in error_line.lower()
        first.wait_for_ticks()


def test_no_secret_appears_anywhere(tmp_path, postgres, tables):
    secret = "s3cr3t"
    with Webhook() as webhook:
        webhook.status = 500
        closed_address = f"127.0.0.1:{find_free_port()}"
        sources = {
            "db": {"url": tables.url, "password": f"{secret}:@/%"},
            "down": {"url": f"postgresql://me:{secret}-a@{closed_address}/db?sslpassword={secret}-b"},
            "unknown": {"url": postgres.get_url("absent").replace("postgres@", f"postgres:{secret}-c@")},
        }
        notify = {
            "webhook": [{"url": f"{webhook.url}/{secret}-d?token={secret}-e"}],
            "alertmanager": [{"url": f"http://me:{secret}-f@{closed_address}"}],
            "apprise": [{"url": f"json://me:{secret}-g@{closed_address}/{secret}-h"}],
        }
        config = write_config(
            tmp_path,
            tables.url,
            sources=sources,
            notify=notify,
            models={
                "fraud": make_model_config(),
                **{name: make_model_config(source=name) for name in ("down", "unknown")},
            },
            server={"basic_auth": {"username": "ops", "password": f"{secret}-i"}},
        )
        with make_daemon(tmp_path, config, "--log-level", "debug") as daemon:
            daemon.client.auth = ("ops", f"{secret}-i")
            daemon.wait_for_ticks(model="down")
            daemon.set_clock(get_day_time(COLLAPSED_DAY + 0.01))
            wait_until(lambda: all("SourceFailing" in daemon.get_firing_names(name) for name in ("down", "unknown")))
            wait_until(lambda: [sample.value for sample in daemon.get_samples("receiver_failing")] == [1, 1, 1])
            config.write_text(f"sources: {{db: {{url: [{secret}")
            daemon.reload()
            wait_until(lambda: daemon.get_gauge("config_last_reload_successful") == 0)
            paths = ["/", "/?model=down", "/?model=unknown", "/?model=fraud", "/metrics", "/api/report"]
            outputs = [daemon.client.get(path).raise_for_status().content for path in paths]
        outputs += [file.read_bytes() for file in tmp_path.iterdir() if file != config]
        outputs += [str(request.body).encode() for request in webhook.requests]
    assert any(line["message"] == "evaluation failed" for line in daemon.read_logs())
    assert not [content for content in outputs if secret.encode() in content]
