"""`report` and `backtest` through the command line."""

import json
from datetime import timedelta

import pytest
import yaml
from click.testing import CliRunner
from sklearn.metrics import confusion_matrix

from monitor.cli import main
from monitor.demo.stream import Incident, Stream
from monitor.time_utils import SECONDS_PER_DAY, format_iso
from tests.support.stores import JOINED, Store

STREAM = Stream(
    days=60,
    rows_per_day=400,
    prior=0.05,
    flagged_lag_hours=1,
    unflagged_lag_hours=6,
    incidents=(Incident(40, 48, separation=1.5),),
)
ROWS = STREAM.generate_rows()


def format_day(number):
    return format_iso(STREAM.start + timedelta(days=number))


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    directory = tmp_path_factory.mktemp("report")
    Store(f"sqlite:///{directory}/rows.db").load_stream(ROWS)
    model = {
        "source": "db",
        "predictions": {"table": "predictions", "id": "id", "time": "scored_at", "score": "score"},
        "outcomes": JOINED | {"label": "label", "time": "labelled_at"},
    }
    path = directory / "monitor.yaml"
    path.write_text(yaml.safe_dump({"sources": {"db": {"url": "sqlite:///rows.db"}}, "models": {"fraud": model}}))
    return path


def run_command(*arguments, status=0):
    result = CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output if status in (1, 2) else result.stdout


def get_model_json(*arguments):
    return json.loads(run_command(*arguments, "--format", "json"))["models"]["fraud"]


def get_collapse_alerts(model):
    return [alert for alert in model["alerts"] if alert["name"] == "RecallCollapse"]


def test_at_is_rounded_down_and_hides_later_outcomes(config_file):
    at = (STREAM.start + timedelta(days=35, hours=5)).timestamp()
    window_rows = ROWS[ROWS.scored_at.between(at - 7 * SECONDS_PER_DAY, at, inclusive="left")]
    labelled_rows = window_rows[window_rows.labelled_at < at]
    window = get_model_json("report", "-c", config_file, "--at", format_day(35 + 5.9 / 24))["windows"]["7d"]
    assert (window["rows"], window["labelled"]) == (len(window_rows), len(labelled_rows))
    expected = confusion_matrix(labelled_rows.label, labelled_rows.flagged).ravel().tolist()
    assert [window["observed"][name] for name in ("tn", "fp", "fn", "tp")] == expected


def test_report_and_backtest_agree_on_the_page(config_file):
    (episode,) = get_collapse_alerts(get_model_json("backtest", "-c", config_file))
    assert format_day(40) < episode["since"] < format_day(43) < format_day(48) < episode["until"]
    assert episode["cause"] == "ranking_degraded"
    (firing,) = get_collapse_alerts(get_model_json("report", "-c", config_file, "--at", format_day(45)))
    assert (firing["since"], firing["until"]) == (episode["since"], None)


def test_a_backtest_of_a_period_takes_its_reference_from_earlier_rows(config_file):
    (episode,) = get_collapse_alerts(
        get_model_json("backtest", "-c", config_file, "--from", format_day(39), "--to", format_day(45))
    )
    assert episode["until"] is None
    assert not get_collapse_alerts(get_model_json("backtest", "-c", config_file, "--from", format_day(57)))


def test_exit_statuses_and_formats(config_file):
    assert "RecallCollapse" in run_command(
        "report", "-c", config_file, "--at", format_day(45), "--fail-on-alert", status=3
    )
    assert "<html" in run_command(
        "report", "-c", config_file, "--at", format_day(35), "--fail-on-alert", "--format", "html"
    )
    assert "RecallCollapse" in run_command("backtest", "-c", config_file, "--format", "html")
    assert "It has: fraud" in run_command("report", "-c", config_file, "--model", "frod", status=2)
    assert "year first" in run_command("report", "-c", config_file, "--at", "03/04/2026", status=2)
    assert "later than" in run_command(
        "backtest", "-c", config_file, "--from", format_day(9), "--to", format_day(2), status=2
    )
    assert "gone.yaml" in run_command("report", "-c", config_file.with_name("gone.yaml"), status=2)


def test_a_report_stores_nothing(config_file):
    before = {path: path.read_bytes() for path in config_file.parent.iterdir()}
    assert get_model_json("report", "-c", config_file)["windows"]["1d"]["accuracy"]["value"] is None
    assert {path: path.read_bytes() for path in config_file.parent.iterdir()} == before
