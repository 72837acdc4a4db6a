import json
import re
from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest

from monitor.results import Alert, AlertKey, Explanation, Snapshot
from monitor.stats.intervals import Estimate
from monitor.views.json import render_backtest_json, render_report_json
from tests.support.evaluations import make_full_evaluation
from tests.views import scenarios
from tests.views.scenarios import NOW

ESTIMATE_KEYS = {"value", "low", "high"}
ALERT_KEYS = {"resolution", "name", "severity", "class", "slice", "since", "until", "cause", "summary", "action"}


def parse_strict_json(text):
    return json.loads(text, parse_constant=pytest.fail)


def render_model_report(snapshot):
    return parse_strict_json(render_report_json(NOW, [snapshot]))["models"][snapshot.name]


def test_the_report_has_the_documented_structure():
    snapshot = scenarios.make_collapsed_snapshot()
    assert parse_strict_json(render_report_json(NOW, [snapshot]))["at"] == "2026-02-20T00:00:00Z"
    model = render_model_report(snapshot)
    assert model["reference"] == {"from": "2026-01-01T00:00:00Z", "to": "2026-01-29T00:00:00Z"}
    assert (model["status"], model["error"]) == ("critical", None)
    window = model["windows"]["7d"]
    assert (window["from"], window["to"]) == ("2026-02-13T00:00:00Z", "2026-02-20T00:00:00Z")
    assert window["observed"].keys() == {"tp", "fp", "fn", "tn"}
    recall = window["classes"]["positive"]["recall"]
    assert recall == vars(snapshot.evaluation.windows["7d"].classes["positive"].recall)
    assert window["threshold"]["saving_per_day"].keys() == window["reliability"][0]["rate"].keys() == ESTIMATE_KEYS
    assert window["slices"]["region"]["north"].keys() >= {"rows", "labelled", "observed", "classes", "accuracy"}


def test_the_report_separates_firing_and_past_alerts_and_a_backtest_has_both():
    snapshot = scenarios.make_recovered_snapshot()
    model = render_model_report(snapshot)
    assert model["alerts"][0].keys() == ALERT_KEYS
    assert {alert["until"] for alert in model["alerts"]} == {None}
    assert model["past_alerts"]
    assert all(alert["until"] for alert in model["past_alerts"])
    explanation = snapshot.firing_alerts[0].explanation
    assert model["alerts"][0]["summary"] == f"{explanation.summary} {explanation.action}"
    episodes = parse_strict_json(render_backtest_json([snapshot]))["models"][snapshot.name]["alerts"]
    assert sorted(map(str, episodes)) == sorted(map(str, model["alerts"] + model["past_alerts"]))


@pytest.mark.parametrize("make_snapshot", scenarios.SNAPSHOT_FACTORIES)
def test_every_state_has_the_same_keys(make_snapshot):
    assert render_model_report(make_snapshot()).keys() == render_model_report(scenarios.make_healthy_snapshot()).keys()


def test_undefined_values_are_null():
    assert render_model_report(scenarios.make_learning_snapshot())["reference"] is None
    assert render_model_report(scenarios.make_starting_snapshot())["evaluated_at"] is None
    window = render_model_report(scenarios.make_stalled_snapshot())["windows"]["1d"]
    assert window["classes"]["positive"]["recall"] == dict.fromkeys(ESTIMATE_KEYS)


def test_numpy_scalars_are_serialized_and_non_finite_values_are_null():
    snapshot = scenarios.make_healthy_snapshot()
    estimate = Estimate(np.float32(0.5), np.float64("nan"), np.float32("inf"))
    window = replace(
        snapshot.evaluation.windows["1d"], row_count=np.int64(7), mcc=estimate, label_coverage=float("nan")
    )
    window = replace(window, prior=replace(window.prior, estimates_disagree=np.True_))
    snapshot = replace(snapshot, evaluation=replace(snapshot.evaluation, windows={"1d": window}))
    serialized = render_model_report(snapshot)["windows"]["1d"]
    assert serialized["mcc"] == {"value": 0.5, "low": None, "high": None}
    assert (serialized["rows"], serialized["label_coverage"], serialized["prior"]["disagree"]) == (7, None, True)


def test_slice_values_round_trip_unchanged():
    assert render_model_report(scenarios.make_slice_collapse_snapshot())["windows"]["7d"]["slices"][
        "region"
    ].keys() == set(scenarios.SPECIAL_STRINGS)


def generate_nodes(node, path=""):
    """Yield (path, node) for `node` and all of its descendants."""
    yield path, node
    if isinstance(node, dict):
        for key, child in node.items():
            yield from generate_nodes(child, f"{path}.{key}")
    elif isinstance(node, list | tuple):
        for child in node:
            yield from generate_nodes(child, f"{path}[]")


def list_keys_by_path():
    """Return the keys of every object in both documents. `*` stands for a name that comes from the data or config."""
    evaluation = make_full_evaluation(["*", "*"], days=[7], slices={"*": ["*"]}, points=1)
    evaluation = replace(evaluation, windows={"*": evaluation.windows["7d"]})
    alert = Alert(AlertKey("RecallCollapse", "*", ("*", "*")), Explanation("", ""), NOW, severity="critical")
    snapshot = Snapshot("*", evaluation, (alert, replace(alert, until=NOW)), (("*", "*"),))
    documents = {"report": render_report_json(NOW, [snapshot]), "backtest": render_backtest_json([snapshot])}
    return {
        path: sorted(node)
        for name, document in documents.items()
        for path, node in generate_nodes(parse_strict_json(document), name)
        if isinstance(node, dict)
    }


def test_keys_equal_the_pinned_list():
    """A key in json_keys.txt is a public interface: add keys, but never change or remove one."""
    lines = Path(__file__).with_name("json_keys.txt").read_text().splitlines()
    assert list_keys_by_path() == {path: keys for path, *keys in map(str.split, lines)}


def test_every_number_in_an_evaluation_is_serialized_once():
    def count_numbers(tree):
        return Counter(node for _, node in generate_nodes(tree) if type(node) in (int, float))

    evaluation = make_full_evaluation(days=[7], slices={"region": ["east"]}, points=2)
    expected = count_numbers(asdict(evaluation))
    assert len(expected) > 200
    assert count_numbers(render_model_report(Snapshot("model", evaluation))) == expected


def test_the_manual_lists_every_key_and_no_other():
    manual = (Path(__file__).parents[2] / "docs" / "report.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (.*?) \|", manual.partition("## The JSON")[2], re.MULTILINE)
    documented_keys = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    assert documented_keys == set().union(*list_keys_by_path().values()) - {"*"}
