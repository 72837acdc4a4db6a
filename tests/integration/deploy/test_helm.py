import base64
import json
from pathlib import PurePosixPath

import pytest
import yaml

from monitor.config import load_config
from tests.support.daemon import ROOT

CHART = ROOT / "deploy/helm/recall-monitor"
CONFIG = """\
sources: {db: {url: "${DATABASE_URL}"}}
server: {tls: {cert_file: /tls/tls.crt, key_file: /tls/tls.key}}
models:
  "{{ fraud }}":
    source: db
    predictions: {table: scored, time: at, score: p}
    outcomes: {label: fraud, maturity: 0, positive: yes, negative: no}
"""
ALL_VALUES = {
    "config": CONFIG,
    "secretEnv": {"DATABASE_URL": "postgresql://user:hunter2@db/risk"},
    "existingSecret": "mine",
    "extraVolumes": [{"name": "tls", "secret": {"secretName": "tls"}}],
    "extraVolumeMounts": [{"name": "tls", "mountPath": "/tls"}],
    "replicas": 2,
    "persistence": {"storageClass": "fast"},
    "imagePullSecrets": [{"name": "registry"}],
    "serviceAccountName": "reader",
    "podAnnotations": {"team": "risk"},
    "nodeSelector": {"pool": "tools"},
    "tolerations": [{"operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "serviceMonitor": {
        "enabled": True,
        "labels": {"release": "p"},
        "endpoint": {"tlsConfig": {"serverName": "m"}},
    },
    "prometheusRule": {"enabled": True},
    "dashboards": {"enabled": True},
}


@pytest.fixture
def render_chart(run_program, tmp_path):
    def render_manifests(values, chart=CHART):
        path = tmp_path / "values.json"
        path.write_text(json.dumps(values))
        run_program("helm", "lint", "--strict", chart, "-f", path)
        documents = yaml.safe_load_all(run_program("helm", "template", "risk", chart, "-f", path).stdout)
        return {
            document["kind"] + document["metadata"]["name"].removeprefix("risk-recall-monitor"): document
            for document in documents
            if document
        }

    return render_manifests


@pytest.mark.parametrize("values", [{}, ALL_VALUES], ids=["defaults", "all values"])
def test_manifests_pass_the_strict_schema(render_chart, values):
    kubernetes = pytest.importorskip("kubernetes_validate")
    built_in = [document for document in render_chart(values).values() if "coreos" not in document["apiVersion"]]
    assert len(built_in) >= 3
    for manifest in built_in:
        kubernetes.validate(manifest, "1.33", strict=True)


def test_the_operators_resources_have_its_types(render_chart, type_check):
    manifests, package = render_chart(ALL_VALUES), "@kubernetes-models/prometheus-operator/monitoring.coreos.com/v1"
    type_check(
        "\n".join(
            f'import type {{ I{kind} }} from "{package}/{kind}";\n'
            f"const a{kind}: I{kind} = {json.dumps(manifests[kind])};"
            for kind in ("ServiceMonitor", "PrometheusRule")
        )
    )


@pytest.mark.parametrize("values", [{}, ALL_VALUES], ids=["defaults", "all values"])
def test_the_config_loads_and_the_state_store_is_in_the_volume(render_chart, values, tmp_path):
    manifests = render_chart(values)
    (tmp_path / "config.yaml").write_text(manifests["ConfigMap"]["data"]["config.yaml"])
    config = load_config(tmp_path / "config.yaml", ALL_VALUES["secretEnv"])
    (container,) = manifests["StatefulSet"]["spec"]["template"]["spec"]["containers"]
    mounts = {mount["name"]: PurePosixPath(mount["mountPath"]) for mount in container["volumeMounts"]}

    assert str(mounts["config"]) in container["args"]
    assert mounts["config"].parent == mounts["state"]
    assert PurePosixPath(config.state.resolved_url.database).parent == tmp_path
    for probe in "startupProbe", "livenessProbe", "readinessProbe":
        assert container[probe]["httpGet"]["scheme"] == ("HTTPS" if config.server.tls else "HTTP")


def test_a_packaged_chart_contains_the_config_rules_and_dashboards_unchanged(render_chart, run_program, tmp_path):
    run_program("helm", "package", CHART, "-d", tmp_path)
    manifests = render_chart(ALL_VALUES, next(tmp_path.glob("*.tgz")))
    dashboards = ROOT.glob("deploy/grafana/dashboards/*.json")

    assert manifests["ConfigMap"]["data"]["config.yaml"] == CONFIG
    assert manifests["PrometheusRule"]["spec"] == yaml.safe_load((ROOT / "deploy/prometheus/rules.yml").read_text())
    assert manifests["ConfigMap-dashboards"]["data"] == {f"recall-monitor-{p.name}": p.read_text() for p in dashboards}


def test_secrets_are_only_in_the_secret(render_chart):
    manifests = render_chart(ALL_VALUES)
    assert b"hunter2" in base64.b64decode(manifests["Secret"]["data"]["DATABASE_URL"])
    assert "hunter2" not in json.dumps(manifests)


def test_a_new_config_or_secret_restarts_the_pods(render_chart):
    changes = [{}, {"replicas": 3}, {"config": CONFIG + "# edited"}, {"secretEnv": {"DATABASE_URL": "other"}}]
    first, scaled, *edited = (
        render_chart(ALL_VALUES | change)["StatefulSet"]["spec"]["template"] for change in changes
    )
    assert scaled == first
    assert first not in edited


def test_a_misspelt_value_is_refused(render_chart):
    with pytest.raises(AssertionError, match="serviceMonitors"):
        render_chart({"serviceMonitors": {"enabled": True}})
