from datetime import UTC, datetime

import pytest
from click.testing import CliRunner

from monitor.cli import main
from monitor.config import load_config
from monitor.demo.stream import Stream
from monitor.pipeline import load_saved_model, run_rebaseline
from monitor.state.store import StateStore
from monitor.time_utils import Period
from tests.support.alerting import write_config
from tests.support.stores import Store

ROWS = Stream(days=20, rows_per_day=200, prior=0.05).generate_rows()


def get_time(day_of_month, hour=0):
    return datetime(2026, 1, day_of_month, hour, tzinfo=UTC)


@pytest.fixture
def config_file(tmp_path):
    Store(f"sqlite:///{tmp_path}/source.db").load_stream(ROWS, joined=False)
    return write_config(tmp_path)


def invoke_rebaseline(config_file, start, end):
    return CliRunner().invoke(main, ["rebaseline", "-c", config_file, "--model", "fraud", "--from", start, "--to", end])


def test_rebaseline_runs_while_a_daemon_holds_the_store_and_prints_the_counts(config_file):
    state = load_config(config_file).state
    with StateStore(state):
        result = invoke_rebaseline(config_file, "2026-01-05", "2026-01-15")
    period_rows = ROWS[ROWS["scored_at"].between(get_time(5).timestamp(), get_time(15).timestamp(), inclusive="left")]
    positives = period_rows[period_rows["label"] == 1]
    assert "5 Jan to 14 Jan 2026" in result.stdout, result.output
    assert f"{(positives['score'] > 0.5).sum()} of {len(positives)} known cases caught" in result.stdout
    assert load_saved_model(state, "fraud").alerts.reference == Period.from_covering_days(get_time(5), get_time(15))


def test_the_current_day_is_excluded(config_file):
    result = run_rebaseline(load_config(config_file), "fraud", get_time(5, 7), get_time(15, 9), now=get_time(15, 10))
    assert result.period == Period.from_covering_days(get_time(5), get_time(15))


@pytest.mark.parametrize(
    ("start", "end", "reason"),
    [
        ("2026-01-05", "2026-01-06", "needs 30"),
        ("2025-01-05", "2025-03-06", "0 labelled positives among 0 rows"),
        ("2026-01-05", "2199-01-01", "in the future"),
        ("2026-01-15", "2026-01-05", "later than --from"),
    ],
)
def test_a_period_that_cannot_be_a_reference_changes_nothing(config_file, start, end, reason):
    result = invoke_rebaseline(config_file, start, end)
    assert (result.exit_code, reason in result.stderr) == (2, True), result.output
    assert not (config_file.parent / "state.db").exists()
