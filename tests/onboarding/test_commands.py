"""`init` writes a config that runs unedited, and `validate` checks it."""

import json
import re
from datetime import timedelta

import numpy as np
import pytest
from click.testing import CliRunner

from monitor.cli import main
from monitor.demo.stream import Stream
from monitor.time_utils import get_system_time
from tests.sources.streams import add_class_scores, format_times
from tests.support.stores import extract_outcomes

START = get_system_time() - timedelta(days=21)
ROWS = Stream(start=START, days=20, rows_per_day=100, prior=0.1).generate_rows().astype({"region": str})
TRUE_POSITIVES = int((ROWS.label & ROWS.flagged).sum())
TEXT_TIMES = format_times(ROWS, lambda time: time.isoformat())


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output if status else result.stdout


@pytest.fixture
def report_windows(tmp_path):
    def report_windows(store):
        config = tmp_path / "monitor.yaml"
        config.write_text(run_command("init", store.url))
        assert "# guess" in config.read_text()
        run_command("validate", "-c", config)
        models = json.loads(run_command("report", "-c", config, "--format", "json"))["models"]
        return {name: model["windows"]["28d"] for name, model in models.items()}

    return report_windows


def test_init_joins_two_tables(store, report_windows):
    store.load_stream(ROWS.drop(columns="flagged"))
    store.create_table("users", ROWS[["id", "region"]][:50].assign(created_at=int(START.timestamp())))
    window = report_windows(store)["predictions"]
    assert (window["rows"], window["observed"]["tp"]) == (len(ROWS), TRUE_POSITIVES)


def test_init_with_text_labels_and_percent_scores(sqlite, report_windows):
    table = TEXT_TIMES.assign(
        label=np.where(ROWS.label, "Fraud", "legit"), score=100 * ROWS.score, amount=ROWS.id * 1.5
    )
    table.loc[(ROWS.label == 0) & (ROWS.id % 40 == 0), "label"] = "pending"
    names = {"scored_at": "Created At", "score": "riskScore", "label": "verdict", "labelled_at": "reviewed_at"}
    sqlite.create_table("Card Log", table.drop(columns="flagged").rename(columns=names))
    assert report_windows(sqlite)["Card Log"]["observed"]["tp"] == TRUE_POSITIVES


def test_init_with_a_decision_and_no_label_times(sqlite, report_windows):
    table = TEXT_TIMES.assign(flagged=np.where(ROWS.flagged, "block", "allow")).drop(columns="labelled_at")
    sqlite.create_table(
        "log", table.rename(columns={"scored_at": "ts", "flagged": "action", "label": "y_true", "score": "p"})
    )
    assert report_windows(sqlite)["log"]["observed"]["tp"] == TRUE_POSITIVES


def test_init_with_an_outcome_table_of_positives_only(sqlite, report_windows):
    sqlite.create_table("scores", ROWS[["id", "scored_at", "score"]].rename(columns={"id": "txn_id"}))
    chargebacks = (
        extract_outcomes(ROWS[ROWS.label == 1]).drop(columns="label").set_axis(["txn_id", "created_at"], axis=1)
    )
    sqlite.create_table("chargebacks", chargebacks.assign(id=range(len(chargebacks)))[["id", "txn_id", "created_at"]])
    window = report_windows(sqlite)["scores"]
    assert window["classes"]["positive"]["precision"]["value"] == pytest.approx(TRUE_POSITIVES / ROWS.flagged.sum())


def test_init_with_several_classes_and_models(sqlite, report_windows):
    names = ("ok", "spam", "scam")
    table = (
        add_class_scores(ROWS).drop(columns=["score", "flagged"]).rename(columns={name: f"p_{name}" for name in names})
    )
    sqlite.create_table(
        "log", table.assign(label=np.array(names)[table.label], model=np.where(ROWS.id % 2, "a's", "b"))
    )
    windows = report_windows(sqlite)
    assert {name: (window["rows"], set(window["classes"])) for name, window in windows.items()} == {
        "a's": (1000, set(names)),
        "b": (1000, set(names)),
    }


def test_init_errors_list_the_tables_and_omit_the_password(sqlite):
    sqlite.create_table("users", ROWS[["id", "region"]])
    assert "tables read: users" in run_command("init", sqlite.url, status=2)
    assert "hunter2" not in run_command("init", "postgresql://me:hunter2@x@127.0.0.1/db", status=2)


@pytest.mark.service
def test_init_replaces_the_password_with_a_variable(postgres):
    from tests.support.stores import Store

    store = Store(postgres.create_database())
    store.load_stream(ROWS)
    config = run_command("init", store.url.replace("postgres@", "postgres:hunter2@"))
    assert "hunter2" not in config
    assert "password: ${DATABASE_PASSWORD}" in config


def test_suggested_indexes_can_be_created_and_are_not_suggested_again(store, tmp_path):
    store.load_stream(ROWS, indexed=False)
    config = tmp_path / "monitor.yaml"
    config.write_text(run_command("init", store.url))
    output = run_command("validate", "-c", config)
    assert re.search(r"a fall to 0 would page in about \d+ (hour|day)", output)
    statements = re.findall("CREATE INDEX .*", output)
    assert len(statements) == (4 if store.has_indexes else 0)
    store.execute(*statements)
    assert "CREATE INDEX" not in run_command("validate", "-c", config)


def test_validate_exit_status_distinguishes_config_and_source_errors(sqlite, tmp_path):
    sqlite.load_stream(ROWS)
    config, text = tmp_path / "monitor.yaml", run_command("init", sqlite.url)
    for old, new, status, message in [
        ("score: score", "score: scor", 2, "Did you mean 'score'"),
        ("source: database", "source: database\n    reference: {from: 2020-01-01, to: 2020-02-01}", 2, "no labelled"),
        ("source.db", "missing.db", 1, "does not exist"),
    ]:
        config.write_text(text.replace(old, new))
        assert message in run_command("validate", "-c", config, status=status)


def test_validate_rejects_a_model_with_no_usable_row(sqlite, tmp_path):
    sqlite.load_stream(ROWS.drop(columns="flagged"))
    config = tmp_path / "monitor.yaml"
    config.write_text(run_command("init", sqlite.url).replace("score: score", "score: region"))
    assert "Every prediction is excluded: score_not_a_number 2,000" in run_command("validate", "-c", config, status=2)
