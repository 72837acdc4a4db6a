import json
import re

from deploy.grafana.generate import OUTPUT_DIRECTORY, render_dashboards
from monitor.views.prometheus import render_exposition
from monitor.views.prometheus.daemon_metrics import DaemonHealth
from tests.support.evaluations import NOW


def test_the_committed_json_is_current():
    committed = {path.name: path.read_text() for path in OUTPUT_DIRECTORY.iterdir()}
    assert committed == render_dashboards(), "run `make dashboards`"


def test_panels_fill_the_grid_without_overlap():
    for text in render_dashboards().values():
        cells = [
            (x, y)
            for position in (panel["gridPos"] for panel in json.loads(text)["panels"])
            for x in range(position["x"], position["x"] + position["w"])
            for y in range(position["y"], position["y"] + position["h"])
        ]
        assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]


def test_overrides_name_lines_and_columns_that_exist():
    for text in render_dashboards().values():
        for panel in json.loads(text)["panels"]:
            if panel["type"] in ("timeseries", "table", "xychart"):
                names = re.findall(r'"([^"\\]+)', json.dumps([panel["targets"], panel.get("transformations")]))
                names += [f"From {source}" for source in names]  # the prior's legend is built from a label
                for matcher in (override["matcher"] for override in panel["fieldConfig"]["overrides"]):
                    assert matcher["id"] != "byName" or matcher["options"] in names


def test_every_metric_that_a_query_names_is_exported():
    declared = re.findall(r"TYPE (\w+)", render_exposition([], DaemonHealth(), NOW).decode())
    used = set(re.findall(r"recall_monitor_\w+", "".join(render_dashboards().values())))
    assert used
    assert used <= set(declared)
