"""The dashboards against Grafana's own types and transformations, and a Prometheus that scrapes the demo."""

import json
import os
import re
import time
from pathlib import Path

import pytest

from tests.support.daemon import ROOT, run_demo
from tests.support.prometheus import Prometheus
from tests.support.servers import wait_until

DASHBOARDS = {path.stem: json.loads(path.read_text()) for path in sorted(ROOT.glob("deploy/grafana/dashboards/*.json"))}
PLUGINS = {"stat": "Stat", "table": "Table", "timeseries": "TimeSeries", "xychart": "XYChart"}
TYPES = """
import type * as grafana from "@grafana/schema";
// JSON holds an enum's values, not its members.
type Json<T> = T extends string ? `${T}` : T extends number ? number
  : T extends object ? { [K in keyof T]: Json<T[K]> } : T;
// Keys that belong to the Prometheus data source, which @grafana/schema leaves out.
type Annotation = grafana.AnnotationQuery & { expr: string; titleFormat: string; textFormat: string };
"""


def list_panels(dashboard):
    return [panel for panel in dashboard["panels"] if panel["type"] != "row"]


def generate_typescript(dashboards):
    values = []
    for dashboard in dashboards:
        values.append(("grafana.Dashboard", dashboard | {"annotations": {}}))
        values += [("Annotation", entry) for entry in dashboard["annotations"].get("list", [])]
        for panel in list_panels(dashboard):
            plugin, fields = panel["type"], panel["fieldConfig"]
            custom_type = f"Partial<{plugin}.FieldConfig>" if plugin != "stat" else "Record<string, never>"
            values.append((f"Partial<{plugin}.Options>", panel.get("options", {})))
            values.append((custom_type, fields["defaults"].get("custom", {})))
            for setting in (entry for override in fields["overrides"] for entry in override["properties"]):
                type_name = custom_type if setting["id"].startswith("custom.") else "grafana.FieldConfig"
                values.append((type_name, {setting["id"].removeprefix("custom."): setting["value"]}))
    imports = [
        f'import type * as {plugin} from "@grafana/schema/dist/esm/raw/composable/{plugin}/panelcfg/x/'
        f'{name}PanelCfg_types.gen";'
        for plugin, name in PLUGINS.items()
    ]
    lines = [f"const v{n}: Json<{type_name}> = {json.dumps(value)};" for n, (type_name, value) in enumerate(values)]
    return "\n".join([TYPES, *imports, *lines])


def test_the_json_has_grafanas_types(type_check):
    type_check(generate_typescript(DASHBOARDS.values()))


def test_the_type_check_finds_misspelt_keys_and_values(type_check):
    text = json.dumps(DASHBOARDS["model"])
    for correct, misspelt in ("gridPos", "gridPost"), ("points+lines", "dots"), ("fillBelowTo", "fillBelow"):
        text = text.replace(correct, misspelt)
    with pytest.raises(AssertionError, match=r"(?s)(?=.*gridPost)(?=.*dots)(?=.*fillBelow\b)"):
        type_check(generate_typescript([json.loads(text)]))


@pytest.fixture(scope="module")
def prometheus():
    with run_demo() as demo, Prometheus([demo.address]) as server:
        wait_until(lambda: server.run_query("count_over_time(recall_monitor_audit_age_seconds[1m]) > 3"))
        yield server


def make_interpolator(dashboard, prometheus):
    """Return a function that replaces a query's variables with their initial values in `dashboard`."""
    variable_values = {"__rate_interval": "1m"}

    def interpolate_variables(query):
        return re.sub(r"\$(\w+)", lambda match: variable_values[match[1]], query)

    for variable in dashboard["templating"]["list"]:
        if variable["type"] == "query":
            series, label = re.fullmatch(
                r"label_values\((.+), (\w+)\)", interpolate_variables(variable["query"])
            ).groups()
            values = prometheus.call_api(f"label/{label}/values", **{"match[]": series})
            variable_values[variable["name"]] = variable.get("current", {}).get("value", values[0])
            assert variable_values[variable["name"]] in values
    return interpolate_variables


@pytest.mark.parametrize("name", ["daemon", "fleet", "model"])
def test_every_query_returns_data(name, prometheus):
    dashboard, now = DASHBOARDS[name], time.time()
    interpolate_variables = make_interpolator(dashboard, prometheus)
    targets = [target for panel in list_panels(dashboard) for target in panel["targets"]]
    empty_queries = []
    for target in targets + dashboard["annotations"].get("list", []):
        query = interpolate_variables(target["expr"])
        if target.get("instant"):
            response = prometheus.call_api("query", query=query)
        else:
            response = prometheus.call_api("query_range", query=query, start=now - 60, end=now, step=1)
        if not response["result"]:
            empty_queries.append(query)
    assert targets
    assert not empty_queries


def make_data_frame(target, series, is_only_target):
    """Return the data frame that the Prometheus data source passes to the transformations."""
    labels = sorted({name for series_labels, _ in series for name in series_labels})
    value = "Value" if is_only_target else f"Value #{target['refId']}"
    fields = [("Time", "time", [1000] * len(series))]
    fields += [(name, "string", [series_labels.get(name, "") for series_labels, _ in series]) for name in labels]
    fields += [(value, "number", [number for _, number in series])]
    keys = ("name", "type", "values")
    return {"refId": target["refId"], "fields": [dict(zip(keys, field, strict=True)) for field in fields]}


@pytest.mark.parametrize("first_is_undefined", [False, True])
def test_tables_and_curves_put_each_value_in_its_row(prometheus, run_program, node_modules, first_is_undefined):
    cases = []
    for dashboard in DASHBOARDS.values():
        interpolate_variables = make_interpolator(dashboard, prometheus)
        for panel in (panel for panel in list_panels(dashboard) if "transformations" in panel):
            query_results = [prometheus.run_query(interpolate_variables(target["expr"])) for target in panel["targets"]]
            if first_is_undefined and query_results[1:]:
                query_results[0] = []
            frames = [
                make_data_frame(*pair, not query_results[1:])
                for pair in zip(panel["targets"], query_results, strict=True)
            ]
            cases.append(panel | {"frames": frames, "query_results": query_results})
    script, environment = Path(__file__).with_name("transform.cjs"), os.environ | {"NODE_PATH": node_modules}
    results = json.loads(run_program("node", script, input=json.dumps(cases), env=environment).stdout)

    assert {case["type"] for case in cases} == {"table", "xychart"}
    for case, (table,) in zip(cases, results, strict=True):
        rows = [dict(zip(table, row, strict=True)) for row in zip(*table.values(), strict=True)]
        (organize,) = (step["options"] for step in case["transformations"] if step["id"] == "organize")
        for title, series in zip(organize["renameByName"].values(), case["query_results"], strict=True):
            for labels, value in series:
                (row,) = (row for row in rows if all(str(row[key]) == text for key, text in labels.items()))
                assert row[title] == value, case["title"]
        assert "Time" not in table
        if case["type"] == "xychart" and not first_is_undefined:
            assert table["point"] == sorted(set(map(int, table["point"])))
            for series in case["options"]["series"]:
                x, y = (table[series[axis]["matcher"]["options"]] for axis in "xy")
                assert sum(None not in point for point in zip(x, y, strict=True)) > 2, case["title"]
