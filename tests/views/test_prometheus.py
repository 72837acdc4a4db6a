import re
from collections import Counter
from dataclasses import asdict, replace
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from sklearn.metrics import accuracy_score, precision_recall_fscore_support

from monitor.demo.stream import Stream
from monitor.evaluation.evaluate import evaluate_model
from monitor.notify.outbox import ReceiverStatus
from monitor.results import Alert, AlertKey, ClassMetrics, Evaluation, Explanation, Snapshot, WindowMetrics
from monitor.stats.intervals import Estimate
from monitor.views.prometheus import render_exposition, render_model_series
from monitor.views.prometheus.daemon_metrics import DaemonHealth, ModelHealth
from tests.support.evaluations import NOW, make_full_evaluation
from tests.support.rows import aggregate_rows, make_model

HEALTH = DaemonHealth(
    {"m": ModelHealth(60, 7, 2, 30)},
    {"hook": ReceiverStatus(name="hook", pending_count=3, oldest_created_at=NOW - timedelta(seconds=90))},
)
JSON_ONLY_PATHS = re.compile(
    r"timeline|sweep|distribution|platt|isotonic|classes/\w+/curve|at_\w+/threshold|confusion|_hours$"
)


def make_collapse_alert(slice_key=None, name="positive"):
    explanation = Explanation("Recall fell.", "Move the threshold.", "scores_shifted")
    return Alert(
        AlertKey("RecallCollapse", name, slice_key), explanation, NOW - timedelta(hours=5), severity="critical"
    )


def make_snapshot(evaluation, *alerts, name="m", **fields):
    return Snapshot(name, evaluation, alerts, **{"last_success_time": NOW, "duration_seconds": 0.1} | fields)


class Scrape:
    def __init__(self, *snapshots, health=HEALTH, now=NOW):
        self.text = render_exposition([*map(render_model_series, snapshots)], health, now).decode()
        self.samples = [sample for family in text_string_to_metric_families(self.text) for sample in family.samples]
        assert max(Counter((sample.name, *sorted(sample.labels.items())) for sample in self.samples).values()) == 1

    def find_samples(self, name, **labels):
        samples = (sample for sample in self.samples if sample.name == f"recall_monitor_{name}")
        return [sample for sample in samples if labels.items() <= sample.labels.items()]

    def get_value(self, name, **labels):
        (sample,) = self.find_samples(name, **labels)
        return sample.value


def generate_numbers(tree, path=""):
    if isinstance(tree, dict | tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from generate_numbers(value, f"{path}/{key}")
    elif type(tree) in (int, float):
        yield path, tree


def test_gauges_equal_scikit_learn():
    rows, model = Stream(days=10, prior=0.05).generate_rows(), make_model(windows=["28d"], slices=["region"])
    at = Stream.start + timedelta(days=10)
    scrape = Scrape(make_snapshot(evaluate_model(aggregate_rows(rows, model, at), model, at, None)))
    metrics = precision_recall_fscore_support(rows.label, rows.flagged)
    for name, expected in zip(("precision", "recall", "f1", "support"), metrics, strict=True):
        actual = [
            scrape.get_value(name, window="28d", **{"class": class_name}) for class_name in ("negative", "positive")
        ]
        assert actual == pytest.approx(expected)
    assert scrape.get_value("accuracy", window="28d") == pytest.approx(accuracy_score(rows.label, rows.flagged))
    assert scrape.get_value("predictions", window="28d") == len(rows)
    east_recall = rows[(rows.region == "east") & (rows.label == 1)].flagged.mean()
    assert scrape.get_value("slice_recall", window="28d", slice_value="east") == pytest.approx(east_recall)


def test_every_metric_is_exported_once():
    evaluation = make_full_evaluation(days=[7])
    exported = Counter(round(sample.value) for sample in Scrape(make_snapshot(evaluation)).samples)
    metrics = {path: value for path, value in generate_numbers(asdict(evaluation)) if not JSON_ONLY_PATHS.search(path)}
    assert len(metrics) > 200
    assert [path for path, value in metrics.items() if exported[round(value)] != 1] == []


def test_an_undefined_metric_is_absent_and_zero_is_exported():
    metrics = ClassMetrics(support=0, recall=Estimate(0.0), f1=Estimate(float("nan")), brier=Estimate(float("inf")))
    window = WindowMetrics(start=NOW, end=NOW, classes={"positive": metrics})
    scrape = Scrape(
        make_snapshot(Evaluation(at=NOW, minority_classes=("positive",), reference=None, windows={"1d": window}))
    )
    actual = {
        sample.name.removeprefix("recall_monitor_"): sample.value
        for sample in scrape.samples
        if "window" in sample.labels
    }
    assert actual == {"recall": 0, "support": 0, "predictions": 0, "labelled": 0}
    assert scrape.get_value("model_status", status="learning") == 1


def test_every_family_is_declared_without_models():
    full, empty = Scrape(make_snapshot(make_full_evaluation(), make_collapse_alert())), Scrape(health=DaemonHealth())
    declared = re.findall(r"^# TYPE (\S+)", empty.text, re.M)
    assert declared == re.findall(r"^# TYPE (\S+)", full.text, re.M)
    assert {sample.name for sample in full.samples} <= set(declared)


def test_alert_firing_has_no_cause_label_and_omits_resolved_alerts():
    resolved_alert = replace(make_collapse_alert(), until=NOW)
    scrape = Scrape(
        make_snapshot(None, resolved_alert, make_collapse_alert(("region", "east")), routing_labels=(("team", "risk"),))
    )
    key_labels = {"model": "m", "alert": "RecallCollapse", "severity": "critical", "class": "positive"}
    key_labels |= {"slice": "region", "slice_value": "east"}
    explanation_labels = {"cause": "scores_shifted", "summary": "Recall fell.", "action": "Move the threshold."}
    assert [(sample.labels, sample.value) for sample in scrape.find_samples("alert_firing")] == [
        (key_labels | {"team": "risk"}, 1)
    ]
    assert [sample.labels for sample in scrape.find_samples("alert_info")] == [key_labels | explanation_labels]
    assert scrape.get_value("alert_since_timestamp_seconds") == NOW.timestamp() - 5 * 3600


@pytest.mark.parametrize(
    ("error", "interval", "age", "status"),
    [
        (None, 60, 299, "healthy"),
        ("no route to the database", 60, 0, "failing"),
        (None, 60, 302, "stale"),
        (None, 900, 2000, "healthy"),
        (None, 900, 2800, "stale"),
    ],
)
def test_a_stale_snapshot_exports_alerts_but_no_metrics(error, interval, age, status):
    evaluation, health = make_full_evaluation(days=[7]), DaemonHealth({"m": ModelHealth(interval)})
    without_alert, with_alert = (
        Scrape(make_snapshot(evaluation, *alerts, error=error), health=health, now=NOW + timedelta(seconds=age))
        for alerts in ([], [make_collapse_alert()])
    )
    assert without_alert.get_value("model_status", status=status) == 1
    assert (
        without_alert.get_value("figures_fresh")
        == any("window" in sample.labels for sample in without_alert.samples)
        == (status == "healthy")
    )
    assert with_alert.get_value("alert_firing") == with_alert.get_value("model_status", status="critical") == 1
    assert with_alert.get_value("last_success_timestamp_seconds") == NOW.timestamp()


def test_the_20_largest_slices_and_firing_slices_are_exported():
    evaluation = make_full_evaluation(slices={"shop": [str(n) for n in range(30)]})
    scrape = Scrape(
        make_snapshot(
            evaluation,
            make_collapse_alert(("shop", "0")),
            make_collapse_alert(("shop", "29")),
            make_collapse_alert(("shop", "gone")),
        )
    )
    for window in evaluation.windows:
        actual = {sample.labels["slice_value"] for sample in scrape.find_samples("slice_recall", window=window)}
        assert actual == {"0", *map(str, range(10, 30))}
    assert len(scrape.find_samples("recall")) == 6
    assert scrape.get_value("series_truncated") == 0


def test_a_new_slice_value_is_exported_when_the_mature_window_is_longest():
    live = make_full_evaluation(days=[7], slices={"version": ["new"]})
    old = make_full_evaluation(days=[60], slices={"version": ["old"]}).windows["60d"]
    both = replace(live, windows=live.windows | {"mature": replace(old, end=NOW - timedelta(days=30))})
    assert Scrape(make_snapshot(both)).find_samples("slice_recall", window="7d", slice_value="new")


def test_a_downsampled_curve_keeps_its_endpoints():
    evaluation = make_full_evaluation(days=[1, 7], points=101)
    curve, actual = evaluation.windows["7d"].curve, Scrape(make_snapshot(evaluation)).find_samples("curve_recall")
    assert len(actual) == 25
    assert [actual[0].value, actual[-1].value] == pytest.approx([curve[0].recall, curve[-1].recall])


@pytest.mark.parametrize(("classes", "columns"), [(2, 10), (10, 2), (50, 1)])
def test_the_series_limit_drops_no_recall_series(classes, columns):
    names, slices = (
        [f"c{n}" for n in range(classes)],
        {f"s{n}": list("abcdefghijklmnopqrstu") for n in range(columns)},
    )
    evaluation = make_full_evaluation(names, range(1, 8), slices)
    scrape = Scrape(make_snapshot(evaluation, *(make_collapse_alert(("s0", "a"), name) for name in names[1:])))
    assert 850 < sum("model" in sample.labels for sample in scrape.samples) <= 1000
    assert scrape.get_value("series_truncated") == 1
    assert (len(scrape.find_samples("recall")), len(scrape.find_samples("predictions"))) == (classes * 7, 7)
    assert len(scrape.find_samples("alert_firing")) == classes - 1
    assert len(scrape.find_samples("slice_recall", slice_value="a", window="7d")) == classes - 1


@settings(max_examples=25)
@given(st.text(st.sampled_from('\\"\n{},=#n é<') | st.characters(categories=["L", "N", "P", "S"]), min_size=1))
def test_label_values_are_escaped(text):
    evaluation = make_full_evaluation(["background", text], [1], {text: [text]}, points=1)
    scrape = Scrape(
        make_snapshot(evaluation, make_collapse_alert((text, text), text), name=text, routing_labels=(("team", text),))
    )
    labels = {"model": text, "class": text, "slice": text, "slice_value": text}
    assert scrape.find_samples("slice_recall", **labels)
    assert scrape.find_samples("alert_firing", team=text, **labels)


def test_daemon_health_is_exported():
    scrape = Scrape(
        health=replace(
            HEALTH, is_reload_successful=False, config_load_time=NOW, is_state_store_up=False, state_error_count=4
        )
    )
    expected = {
        "ticks_total": 7,
        "tick_errors_total": 2,
        "evaluation_interval_seconds": 60,
        "audit_age_seconds": 30,
    }
    expected |= {"outbox_pending": 3, "outbox_oldest_age_seconds": 90, "receiver_failing": 0}
    expected |= {"config_last_reload_successful": 0, "state_store_up": 0, "state_store_errors_total": 4}
    assert {name: scrape.get_value(name) for name in expected} == expected


def list_exported_metrics():
    """Return the type and the label names of each metric, by its name without the prefix."""
    binary = make_snapshot(
        make_full_evaluation(days=[1], slices={"region": ["east"]}), make_collapse_alert(("region", "east"))
    )
    multi_class = make_snapshot(make_full_evaluation("abc", [1]), name="several")
    scrape = Scrape(
        binary, multi_class, health=replace(HEALTH, config_load_time=NOW, status_page_url="http://localhost:9788")
    )
    return {
        name: [metric_type, *sorted(scrape.find_samples(name)[0].labels)]
        for name, metric_type in re.findall(r"TYPE recall_monitor_(\w+) (\w+)", scrape.text)
    }


def test_metric_names_types_and_labels_equal_the_pinned_list():
    """A line of metric_names.txt is a public interface: add lines, but never change or remove one."""
    lines = Path(__file__).with_name("metric_names.txt").read_text().splitlines()
    assert list_exported_metrics() == {name: fields for name, *fields in map(str.split, lines)}


def test_label_delay_kinds_and_outcomes_are_exported_under_their_published_names():
    evaluation = make_full_evaluation(days=[7], points=1)
    scrape, (point,) = Scrape(make_snapshot(evaluation)), evaluation.labelling.delay_curve
    assert {sample.labels["kind"]: sample.value for sample in scrape.find_samples("label_lag_known")} == pytest.approx(
        {
            "caught": point.true_positive,
            "missed": point.false_negative,
            "flagged_negative": point.false_positive,
            "unflagged_negative": point.true_negative,
        }
    )
    assert [sample.labels["outcome"] for sample in scrape.find_samples("observed")] == ["tp", "fp", "fn", "tn"]


def test_the_manual_lists_every_metric_with_its_labels():
    documented = {}
    for line in (Path(__file__).parents[2] / "docs/metrics.md").read_text().splitlines():
        if line.startswith("| `"):
            names, labels = line.split("|")[1:3]
            for name, has_bounds in re.findall(r"`(\w+)`( ±)?", names):
                for suffix in ("", "_low", "_high") if has_bounds else ("",):
                    documented[name + suffix] = set(re.findall(r"\w+", labels))
    exported = {name: set(labels) - {"model"} for name, (_, *labels) in list_exported_metrics().items()}
    assert documented == exported
