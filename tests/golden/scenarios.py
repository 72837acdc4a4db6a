"""The demo and a spread of simulated streams, each run through `report` on SQLite.

`python -m tests.golden.scenarios` records their outputs. Run it only for a change that is meant to alter results.
"""

import json
import lzma
import sqlite3
import tempfile
from contextlib import closing
from dataclasses import replace
from datetime import timedelta
from importlib import resources
from pathlib import Path

import numpy as np
import yaml
from prometheus_client.parser import text_string_to_metric_families

from monitor.config import load_config
from monitor.demo.feed import DemoFeed
from monitor.demo.stream import Incident, Stream
from monitor.pipeline import build_report
from monitor.views import prometheus
from monitor.views.json import render_report_json
from monitor.views.text import render_report_text

STREAM = Stream(days=50, rows_per_day=400, prior=0.05, separation=3.4)
NOW = STREAM.start + timedelta(days=50, minutes=20)
COSTS = {"costs": {"false_negative": 1000, "false_positive": 50}, "capacity": {"alerts_per_day": 30}}


def simulate_rows(*incidents, **settings):
    rows = replace(STREAM, incidents=incidents, **settings).generate_rows().astype({"region": str})
    return rows.assign(day=(rows.scored_at - STREAM.start.timestamp()) / 86400)


def simulate_healthy():
    return simulate_rows(seed=1), {"slices": ["region"], "training": {"prior": 0.05}}


def simulate_shift_with_late_labels():
    rows = simulate_rows(Incident(36, shift=-5), seed=2, flagged_lag_hours=3, unflagged_lag_hours=60)
    return rows, COSTS | {"alerts": {"min_recall": 0.5}}


def simulate_slice_collapse_and_recovery():
    incident = Incident(32, 40, separation=0.5, region="north")
    return simulate_rows(incident, seed=3, prior=0.15, unflagged_lag_hours=5), {"slices": ["region"]}


def simulate_sampled_audit_with_weights():
    rows = simulate_rows(Incident(38, separation=1.5), seed=4, prior=0.1, unflagged_label_rate=0.3)
    rows = rows.assign(weight=1 + rows.id % 3, probability=np.where(rows.flagged, 1, 0.3))
    return rows, COSTS | {"predictions": {"weight": "weight", "label_probability": "probability"}}


def simulate_positive_labels_only():
    rows = simulate_rows(Incident(37, separation=1), seed=5, prior=0.1, flagged_lag_hours=4, unflagged_lag_hours=240)
    rows.loc[rows.label == 0, "labelled_at"] = np.nan
    return rows, {"outcomes": {"missing": "negative"}}


def simulate_outages():
    """NULL scores twice, a gap in the predictions, a prior shift, and a label feed that stops."""
    rows = simulate_rows(Incident(30, prior_factor=3), seed=6, flagged_lag_hours=2, unflagged_lag_hours=10)
    rows.loc[rows.day.between(8, 9) | rows.day.between(10, 10.3), "score"] = np.nan
    rows.loc[rows.day > 44, "labelled_at"] = np.nan
    return rows[~rows.day.between(18.2, 19.5)], COSTS | {"predictions": {"decision": "flagged"}}


def simulate_three_classes():
    rows, random = simulate_rows(seed=7), np.random.default_rng(7)
    label = random.choice(3, len(rows), p=[0.85, 0.1, 0.05])
    separation = np.where((label == 2) & (rows.day > 38), 0.5, 3.5)
    odds = np.exp(random.normal(size=(len(rows), 3)) + separation[:, None] * np.eye(3)[label] + [1, 0, 0])
    names = np.array(["ok", "spam", "scam"])
    rows = rows.assign(label=names[label], **dict(zip(names.tolist(), (odds.T / odds.sum(axis=1)), strict=True)))
    return rows, {"predictions": {"score": None, "scores": {name: name for name in names.tolist()}}}


def simulate_margins_without_label_times():
    rows = simulate_rows(seed=8, prior=0.1)
    rows["score"] = np.log(rows.score / (1 - rows.score))
    schedule = [{"from": "2026-01-01", "value": 0}, {"from": "2026-02-08", "value": 6}]
    return rows, {"score_type": "margin", "threshold": schedule, "outcomes": {"time": None, "maturity": "2d"}}


SCENARIOS = {
    name.removeprefix("simulate_"): simulate
    for name, simulate in list(globals().items())
    if name.startswith("simulate_") and simulate is not simulate_rows
}
NAMES = ["demo", *SCENARIOS]


def write_demo(url):
    DemoFeed(url).initialize_tables(NOW)
    return resources.files("monitor.demo").joinpath("config.yaml").read_text().replace("${DEMO_DATABASE_URL}", url)


def write_scenario(url, name):
    rows, settings = SCENARIOS[name]()
    with closing(sqlite3.connect(url.removeprefix("sqlite:///"))) as connection:
        rows.assign(label=rows.label.where(rows.labelled_at.notna())).to_sql("scored", connection, index=False)
    model = {"source": "db"} | settings
    for section, defaults in (
        ("predictions", {"table": "scored", "time": "scored_at", "score": "score"}),
        ("outcomes", {"label": "label", "time": "labelled_at"}),
    ):
        model[section] = {key: value for key, value in (defaults | settings.get(section, {})).items() if value}
    return yaml.safe_dump({"sources": {"db": {"url": url}}, "models": {name: model}}, sort_keys=False)


def compute_outputs(name, directory):
    """The JSON report, which has every alert episode; the gauges; and the text report."""
    url, config_path = f"sqlite:///{directory}/source.db", directory / "config.yaml"
    config_path.write_text(write_demo(url) if name == "demo" else write_scenario(url, name))
    (snapshot,) = build_report(load_config(config_path), clock=lambda: NOW)
    snapshot = replace(snapshot, duration_seconds=1.0)
    series = prometheus.render_model_series(snapshot)
    exposition = b"".join([*series.status.values(), *series.metrics.values()]).decode()
    return {
        "json": json.loads(render_report_json(NOW, [snapshot])),
        "gauges": {
            f"{sample.name}{json.dumps(sample.labels, sort_keys=True)}": sample.value
            for family in text_string_to_metric_families(exposition)
            for sample in family.samples
        },
        "text": render_report_text([snapshot]).splitlines(),
    }


def get_recording_path(name):
    return Path(__file__).parent / "recordings" / f"{name}.json.xz"


if __name__ == "__main__":
    for scenario_name in NAMES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            outputs = compute_outputs(scenario_name, Path(temporary_directory))
        get_recording_path(scenario_name).write_bytes(lzma.compress(json.dumps(outputs, indent=1).encode()))
