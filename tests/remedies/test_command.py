import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
from click.testing import CliRunner

from monitor.cli import main
from monitor.time_utils import format_iso
from tests.support.training_examples import COSTS, START, simulate_example_rows, write_config

ROWS = simulate_example_rows(1000, 0.1, 2)

# The released JSON keys. None of them may be renamed or removed.
ESTIMATE_KEYS = dict.fromkeys(["value", "low", "high"])
METRIC_KEYS = dict.fromkeys(["recall", "precision", "f1"], ESTIMATE_KEYS)
REMEDY_KEYS = {
    **dict.fromkeys(["effective_prior", "threshold", "best_f1_threshold"]),
    **dict.fromkeys(["alerts_per_day", "false_alarms_per_day", "capped", "feasible"]),
    **dict.fromkeys(["cost_per_day", "gain", "best_f1", "average_precision", "roc_auc"], ESTIMATE_KEYS),
    **METRIC_KEYS,
    "at_half": METRIC_KEYS,
    "brier": dict.fromkeys(["negative", "positive"], ESTIMATE_KEYS),
}
JSON_KEYS = {
    **dict.fromkeys(["learner", "objective", "rows_without_time"]),
    "verdict": dict.fromkeys(["challenger", "beats_threshold", "recommended", "summary"]),
    "remedies": {
        **dict.fromkeys(["plain", "moved_threshold", "class_weights", "under_sampling", "over_sampling"], REMEDY_KEYS),
        **dict.fromkeys(["smote", "borderline_smote", "svm_smote", "tomek_links"], REMEDY_KEYS),
    },
    "skipped": {},
    "smote": dict.fromkeys(["noisy_seeds", "new_among_negatives"], dict.fromkeys(["share", "warning"])),
    "parts": dict.fromkeys(
        ["train", "validation", "test"],
        dict.fromkeys(["first", "last", "days", "rows", "labelled", "positives", "rows_read"]),
    ),
    "features": dict.fromkeys(["x0", "x1"]),
}


@pytest.fixture
def run_remedies(sqlite, tmp_path):
    def run_remedies(*options, rows=ROWS, **settings):
        sqlite.create_table("examples", rows)
        config = write_config(tmp_path / "config.yaml", sqlite.url, rows, **settings)
        arguments = ["remedies", "-c", config, "--model", "fraud", *options]
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    return run_remedies


def get_key_tree(value):
    return {key: get_key_tree(inner) for key, inner in value.items()} if type(value) is dict else None


def collect_keys(value):
    return (
        {key for name, inner in value.items() for key in {name} | collect_keys(inner)} if type(value) is dict else set()
    )


def test_json_keys_are_pinned_and_documented(run_remedies):
    result = run_remedies("--format", "json", costs=COSTS)
    assert "Fitting 8 of 8" in result.stderr
    document = json.loads(result.stdout)["models"]["fraud"]
    manual = (Path(__file__).parents[2] / "docs" / "remedies.md").read_text()
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    assert collect_keys(document) - documented == {"x0", "x1"}
    assert get_key_tree(document) == JSON_KEYS
    assert document["parts"]["test"] == {
        "first": format_iso(datetime.fromtimestamp(ROWS["seen_at"][800], UTC)),
        "last": format_iso(datetime.fromtimestamp(ROWS["seen_at"][999], UTC)),
        "days": 10,
        "rows": 200,
        "labelled": 200,
        "positives": ROWS["label"][800:].sum(),
        "rows_read": 200,
    }


def test_text_output_escapes_feature_names(run_remedies):
    text = run_remedies(rows=ROWS.assign(**{"[red]\x1b": 1})).stdout
    assert text.startswith("fraud: Nothing beats moving the threshold")
    assert "[red]\\x1b: empty, constant" in text


def make_training_settings(**keys):
    return {"examples": {"table": "examples", "time": "seen_at", "label": "label", "features": ["x0"]} | keys}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rows": simulate_example_rows(1000, 0.01)}, "too few positives"),
        ({"rows": ROWS.assign(label=ROWS["label"].where(ROWS.index < 800, 0))}, "0 in test"),
        ({"rows": ROWS.assign(label=1 - ROWS["label"])}, "no imbalance"),
        ({"rows": ROWS[:0]}, "no row with a time"),
        ({"rows": ROWS.assign(label=None)}, "no row with a label"),
        ({"rows": ROWS.assign(label="")}, "cannot be split by time"),
        ({"rows": ROWS.assign(seen_at=START)}, "cannot be split by time"),
        ({"rows": ROWS.assign(seen_at="03/04/2026")}, "not a supported time format"),
        ({"rows": ROWS.assign(label=ROWS["label"].map({0: "ham", 1: "spam"}))}, "Set `outcomes.positive`"),
        ({"training": {}}, "Add `training.examples`"),
        ({"training": make_training_settings(features=["x00"])}, "Did you mean 'x0'"),
        ({"training": make_training_settings(features=["x0", "LABEL"])}, "contains the label column"),
        ({"predictions": {"table": "p", "time": "t", "scores": {"a": "a", "b": "b", "c": "c"}}}, "two classes"),
    ],
)
def test_invalid_config_or_data_exits_with_status_2(run_remedies, settings, message):
    result = run_remedies(**settings)
    assert (result.exit_code, result.stdout) == (2, "")
    assert message in result.stderr


@pytest.mark.parametrize("package", ["sklearn", "imblearn"])
def test_only_the_remedies_command_requires_the_extra(package):
    script = (
        f"import sys; sys.modules['{package}'] = None\n"
        "import monitor.cli, monitor.daemon.routes, monitor.pipeline\n"
        "monitor.cli.main(['remedies', '-c', 'config.yaml', '--model', 'fraud'])"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 2
    assert 'pip install ".[remedies]"' in result.stderr
    assert "Traceback" not in result.stderr
