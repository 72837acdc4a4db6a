"""The image and the compose stack, as far as they can be checked with no container engine."""

import json
import os
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import yaml

from tests.support.daemon import ROOT, DaemonProcess
from tests.support.prometheus import Alertmanager, Prometheus, run_promtool
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

DOCKERFILE = ROOT / "deploy/Dockerfile"
COMPOSE_DIRECTORY = ROOT / "deploy/compose"


@pytest.fixture(scope="module")
def services(run_program):
    result = run_program("docker-compose", "-f", COMPOSE_DIRECTORY / "compose.yaml", "config", "--format", "json")
    assert not result.stderr
    return json.loads(result.stdout)["services"]


def test_the_dockerfile_passes_its_linter_and_drops_root(run_program, node_modules):
    assert not run_program("node", node_modules / ".bin/dockerfile-utils", "lint", DOCKERFILE).stdout.strip()
    assert int(re.findall(r"^USER (\d+)", DOCKERFILE.read_text(), re.M)[-1]) > 0


def test_the_files_that_the_image_copies_build_a_complete_wheel(run_program, tmp_path):
    allowed = re.findall(r"^!(.+)", DOCKERFILE.with_name("Dockerfile.dockerignore").read_text(), re.M)
    for line in re.findall(r"^COPY (?!--from)(.+)", DOCKERFILE.read_text(), re.M):
        *sources, target = line.split()
        (tmp_path / target).mkdir(exist_ok=True)
        for source in sources:
            assert source in allowed
            if (ROOT / source).is_dir():
                shutil.copytree(ROOT / source, tmp_path / target, dirs_exist_ok=True)
            else:
                shutil.copy(ROOT / source, tmp_path / target)
    run_program(sys.executable, "-m", "pip", "wheel", "--no-deps", ".", cwd=tmp_path)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        names = wheel.namelist()
        metadata = wheel.read(next(name for name in names if name.endswith("METADATA"))).decode()
    assert {"monitor/state/migrations/env.py", "monitor/views/html/runbook.md"} <= set(names)
    for extra in re.search(r"EXTRAS=(.+)", DOCKERFILE.read_text())[1].split(","):
        assert f"Provides-Extra: {extra}\n" in metadata


def test_the_stack_listens_on_loopback_and_mounts_files_that_exist(services):
    assert {port["host_ip"] for service in services.values() for port in service.get("ports", [])} == {"127.0.0.1"}
    mounts = [mount for service in services.values() for mount in service.get("volumes", []) if mount["type"] == "bind"]
    assert mounts
    assert all(Path(mount["source"]).exists() for mount in mounts)


def test_grafana_is_pointed_at_the_dashboards_and_at_prometheus(services):
    def load_provisioning(kind, key):
        (path,) = ROOT.glob(f"deploy/grafana/provisioning/{kind}/*.yml")
        return yaml.safe_load(path.read_text())[key][0]

    mounts = {mount["target"]: Path(mount["source"]) for mount in services["grafana"]["volumes"]}
    assert mounts[load_provisioning("dashboards", "providers")["options"]["path"]] == ROOT / "deploy/grafana/dashboards"
    port = services["prometheus"]["ports"][0]["target"]
    assert load_provisioning("datasources", "datasources")["url"] == f"http://prometheus:{port}"


def test_prometheus_and_alertmanager_accept_their_configs(services, run_program, tmp_path):
    for mount in services["prometheus"]["volumes"]:
        if mount["type"] == "bind":
            shutil.copy(mount["source"], tmp_path / Path(mount["target"]).name)
    run_promtool("check", "config", tmp_path / "prometheus.yml")
    run_program("amtool", "check-config", COMPOSE_DIRECTORY / "alertmanager.yml")


def test_both_routes_of_the_compose_stack_produce_one_critical_alert(services, run_program, postgres, tmp_path):
    url = postgres.create_database()
    *feed_arguments, compose_url = services["history"]["command"]
    (variable,) = (name for name, value in services["recall-monitor"]["environment"].items() if value == compose_url)
    run_program(sys.executable, "-m", "monitor", *feed_arguments, url, cwd=ROOT)

    with Webhook() as webhook, Alertmanager(webhook.url) as alertmanager:
        config = (COMPOSE_DIRECTORY / "config.yaml").read_text()
        (tmp_path / "config.yaml").write_text(config.replace("http://alertmanager:9093", alertmanager.url))
        rules, alertmanagers = [ROOT / "deploy/prometheus/rules.yml"], [f"127.0.0.1:{alertmanager.port}"]
        with (
            DaemonProcess(tmp_path, "run", "-c", tmp_path / "config.yaml", env=os.environ | {variable: url}) as daemon,
            Prometheus([daemon.address], rules, alertmanagers) as prometheus,
        ):
            wait_until(lambda: daemon.get_gauge("deliveries_total"))
            wait_until(lambda: prometheus.run_query('count_over_time(ALERTS{severity="critical"}[1m]) > 3'))
            critical_labels = [
                alert["labels"]
                for alert in alertmanager.get_firing_alerts()
                if alert["labels"]["severity"] == "critical"
            ]
    assert [(labels["alertname"], labels["team"]) for labels in critical_labels] == [("RecallCollapse", "risk")]
