from dataclasses import replace

import pytest
from rich.cells import cell_len

from monitor import formatting
from monitor.results import Snapshot
from monitor.views.text import render_backtest_text, render_report_text
from tests.views import scenarios


def collapse_whitespace(text):
    return " ".join(text.split())


@pytest.mark.parametrize("render", [render_report_text, render_backtest_text])
@pytest.mark.parametrize("make_snapshot", scenarios.SNAPSHOT_FACTORIES)
def test_every_line_is_printable_and_fits_100_columns(render, make_snapshot):
    lines = render([make_snapshot()]).split("\n")
    assert lines[0].startswith(f"{make_snapshot().name}: ")
    assert all(line.isprintable() and cell_len(line) <= 100 and line == line.rstrip() for line in lines)


def test_the_status_and_the_action_precede_the_metrics():
    snapshot = scenarios.make_collapsed_snapshot()
    text = collapse_whitespace(render_report_text([scenarios.make_learning_snapshot(), snapshot]))
    recall = snapshot.evaluation.windows["7d"].classes["positive"].recall
    assert text.startswith("card-fraud: CRITICAL. Recall has collapsed.")
    assert text.index(snapshot.firing_alerts[0].explanation.action) < text.index(
        f"7d {formatting.format_percent(recall.value)} ("
    )


def test_the_learning_status_and_the_reasons_for_undefined_metrics_are_shown():
    assert "LEARNING" in render_report_text([scenarios.make_learning_snapshot()])
    snapshot = scenarios.make_flagged_labels_only_snapshot()
    text = collapse_whitespace(render_report_text([snapshot]))
    assert snapshot.evaluation.windows["7d"].undefined["recall"] in text
    assert "7d – " in text


def test_stale_metrics_are_marked():
    text = collapse_whitespace(render_report_text([scenarios.make_source_failure_snapshot()]))
    assert "Connection refused" in text
    assert "OLD FIGURES, from 19 Feb 2026 21:00 UTC" in text


@pytest.mark.parametrize("special_string", scenarios.SPECIAL_STRINGS[:4])
def test_markup_and_escape_sequences_are_not_interpreted(special_string):
    snapshot = Snapshot(special_string, None, error=special_string)
    text = render_report_text([snapshot])
    assert text.replace("\n", "").isprintable()
    assert text.count(formatting.escape_unprintable(special_string.split("\n")[0])) == 2


def test_a_backtest_lists_every_episode():
    snapshot = scenarios.make_recovered_snapshot()
    text = collapse_whitespace(render_backtest_text([snapshot]))
    assert text.startswith("loan-default: 2 pages and ")
    assert all(formatting.format_datetime(alert.since) in text for alert in snapshot.episodes)
    assert "still firing" in text


@pytest.mark.parametrize(
    ("min_recall_threshold", "expected_text"),
    [(None, "No threshold is good enough"), (0.01, "0.01 reaches `min_recall`")],
)
def test_an_infeasible_recommendation_names_the_threshold_for_min_recall_if_one_exists(
    min_recall_threshold, expected_text
):
    snapshot = scenarios.make_collapsed_snapshot()
    window = snapshot.evaluation.windows["7d"]
    window = replace(
        window, threshold=replace(window.threshold, is_feasible=False, for_min_recall=min_recall_threshold)
    )
    snapshot = replace(snapshot, evaluation=replace(snapshot.evaluation, windows={"7d": window}))
    assert expected_text in collapse_whitespace(render_report_text([snapshot]))
