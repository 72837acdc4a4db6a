"""Checks of the files in deploy/ that need no external program. The others are in tests/integration."""

import re

import yaml

from monitor.alerts.definitions import ALERT_DEFINITIONS
from monitor.config import load_config
from monitor.views.prometheus import render_exposition
from monitor.views.prometheus.daemon_metrics import DaemonHealth
from tests.support.alerting import NOW
from tests.support.daemon import ROOT

RULES_DIRECTORY = ROOT / "deploy/prometheus"


def test_every_alert_is_forwarded_under_its_own_name():
    rules = yaml.safe_load((RULES_DIRECTORY / "rules.yml").read_text())["groups"][0]["rules"]
    forwarded = {rule["alert"]: re.search('alert="(.*)"', rule["expr"])[1] for rule in rules if "alert" in rule}
    assert forwarded == {name: name for name in ALERT_DEFINITIONS}


def test_the_rules_read_only_metrics_that_the_daemon_exports():
    exported = re.findall(r"# TYPE (\w+)", render_exposition([], DaemonHealth(), NOW).decode())
    assert set(re.findall(r"recall_monitor_\w+", (RULES_DIRECTORY / "rules.yml").read_text())) <= set(exported)


def test_the_compose_stack_monitors_the_demo_model():
    compose_config, demo_config = (
        yaml.safe_load((directory / "config.yaml").read_text())
        for directory in (ROOT / "deploy/compose", ROOT / "monitor/demo")
    )
    assert compose_config["models"] == demo_config["models"]


def test_the_systemd_config_keeps_the_state_where_the_unit_can_write():
    unit = ROOT / "deploy/systemd/recall-monitor.service"
    config = load_config(unit.with_name("config.yaml"), {"DATABASE_URL": "postgresql://reader@db/risk"})
    (directory,) = re.findall(r"^StateDirectory=(.+)", unit.read_text(), re.M)
    assert config.state.resolved_url.database.startswith(f"/var/lib/{directory}/")
