"""The `demo` command and the incident that it simulates, on SQLite."""

import subprocess
import sys
from datetime import UTC, datetime, timedelta
from importlib import resources

import pytest

from monitor.config import load_config
from monitor.demo.feed import DemoFeed
from monitor.pipeline import build_report
from tests.support.daemon import run_demo
from tests.support.parameters import limit_quick_cases
from tests.support.servers import wait_until

COMMAND = [sys.executable, "-m", "monitor", "demo"]


def build_demo_snapshot(url, now):
    with resources.as_file(resources.files("monitor.demo") / "config.yaml") as path:
        config = load_config(path, {"DEMO_DATABASE_URL": url})
    [snapshot] = build_report(config, None, None, lambda: now)
    return snapshot


def test_once_prints_a_collapse_and_removes_its_temporary_files(tmp_path):
    result = subprocess.run([*COMMAND, "--once"], cwd=tmp_path, env={"TMPDIR": tmp_path}, capture_output=True)
    assert result.returncode == 0, result.stderr
    assert b"RecallCollapse" in result.stdout
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("hours", limit_quick_cases([1000.99, 0, 5003.5, 9023.99], 1))
def test_accuracy_hides_a_collapse_with_a_clear_cause_at_any_time(tmp_path, hours):
    url, now = f"sqlite:///{tmp_path}/demo.db", datetime(2028, 2, 29, tzinfo=UTC) + timedelta(hours=hours)
    DemoFeed(url).initialize_tables(now)
    snapshot = build_demo_snapshot(url, now)
    [critical_alert] = [alert for alert in snapshot.episodes if alert.severity == "critical"]
    assert (critical_alert.key.name, critical_alert.until, critical_alert.explanation.cause) == (
        "RecallCollapse",
        None,
        "scores_shifted",
    )
    week = snapshot.evaluation.windows["7d"]
    assert week.accuracy.value > 0.98 and week.classes["positive"].recall.value < 0.45


@pytest.mark.service  # it runs the daemon as a server, in real time
def test_gauges_update_and_sigterm_stops_the_demo():
    with run_demo() as demo:
        assert "RecallCollapse" in demo.get_firing_names("card-fraud")
        initial_value = demo.get_gauge("predictions", window="28d")
        wait_until(lambda: demo.get_gauge("predictions", window="28d") != initial_value)
        assert demo.stop() == 0
        assert "RecallCollapse" in demo.stdout.read_text()
