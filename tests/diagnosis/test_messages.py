"""The cause and the text of a RecallCollapse, on rows with one simulated fault."""

import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import accuracy_score, recall_score

from monitor import formatting
from monitor.results import CAUSES
from monitor.time_utils import hour_to_datetime
from tests.support.rows import make_model
from tests.support.rule_runner import explain_fault, make_rule_context
from tests.support.simulation import (
    ONSET,
    convert_to_three_classes,
    make_three_class_model,
    make_two_class_model,
    simulate_fault,
)

pytestmark = pytest.mark.filterwarnings("error")


def simulate_rows(cause, **settings):
    return simulate_fault(cause, np.random.default_rng(0), **{"positives": 300, "prior": 0.05} | settings)


def explain_rows(rows, model=None, **options):
    return explain_fault(make_rule_context(rows, model or make_two_class_model()), **options)


def select_since_onset(rows):
    return rows[rows.scored_at >= 3600 * ONSET]


@pytest.mark.parametrize(
    "labels", [{}, {"unflagged_lag_days": 5, "days": 14, "positives": 500}], ids=["immediate", "delayed"]
)
@pytest.mark.parametrize("cause", CAUSES[:-1])
def test_each_cause_is_diagnosed(cause, labels):
    assert explain_rows(simulate_rows(cause, **labels)).cause == cause


@pytest.mark.parametrize("cause", ["scores_broken", "one_slice", "scores_shifted", "ranking_degraded"])
def test_causes_are_diagnosed_with_several_classes(cause):
    explanation = explain_rows(
        convert_to_three_classes(simulate_rows(cause), np.random.default_rng(0)), make_three_class_model()
    )
    assert explanation.cause == cause
    assert explanation.summary.startswith("Recall of scam has fallen")
    assert "taken for ok" in explanation.summary


def test_metrics_in_the_summary_equal_those_of_the_rows():
    rows = simulate_rows("ranking_degraded", prior=0.02)
    summary = explain_rows(rows).summary
    onset_hour = next(
        hour for hour in range(ONSET - 24, ONSET + 24) if formatting.format_datetime(hour_to_datetime(hour)) in summary
    )
    reference, current = rows[rows.scored_at < 3600 * (ONSET - 24)], rows[rows.scored_at >= 3600 * onset_hour]
    recall, accuracy = (
        [
            formatting.format_percent(metric(period_rows.label, period_rows.flagged))
            for period_rows in (reference, current)
        ]
        for metric in (recall_score, accuracy_score)
    )
    assert "from {} to {}".format(*recall) in summary
    assert "Accuracy hides the fall: it went from {} to {}.".format(*accuracy) in summary
    assert f"caught {(current.label & current.flagged).sum()} of {current.label.sum()} known cases" in summary


def test_recall_is_corrected_for_label_delay_and_for_an_early_onset():
    rows = simulate_rows("ranking_degraded", unflagged_lag_days=7, positives=2000, prior=0.1)
    summary = explain_rows(rows, onset=ONSET - 24).summary
    assert int(re.search(r"to about (\d+)%", summary)[1]) == pytest.approx(40, abs=6)
    assert "More misses are not labelled yet" in summary


@pytest.mark.parametrize("lag", [0, 5])
def test_recommended_threshold_restores_recall(lag):
    rows = simulate_rows("scores_shifted", unflagged_lag_days=lag, positives=800)
    threshold = float(re.search(r"Set the threshold to ([\d.]+)", explain_rows(rows).action)[1])
    current = select_since_onset(rows)
    assert recall_score(current.label, current.score > threshold) == pytest.approx(0.8, abs=0.07)
    assert (current.score[current.label == 0] > threshold).mean() == pytest.approx(0.015, abs=0.008)


def test_scheduled_threshold_is_diagnosed_without_logged_decisions():
    steps = [{"from": "2026-01-01", "value": 0.5}, {"from": hour_to_datetime(ONSET), "value": 0.9}]
    explanation = explain_rows(simulate_rows("threshold_changed"), make_model(threshold=steps))
    assert explanation.cause == "threshold_changed"
    assert "it was 0.5 and is now 0.9" in explanation.summary


def test_a_threshold_above_every_score_is_a_changed_threshold():
    rows = simulate_rows("none")
    rows.loc[select_since_onset(rows).index, "flagged"] = 0
    assert explain_rows(rows).cause == "threshold_changed"


def test_scores_below_an_unchanged_threshold_are_not_a_changed_threshold():
    rows = simulate_rows("none")
    affected = select_since_onset(rows).index
    rows.loc[affected, "score"] /= 100
    rows.loc[affected, "flagged"] = 0
    assert explain_rows(rows).cause != "threshold_changed"


def test_overridden_decisions_are_not_attributed_to_the_scores():
    rows = simulate_rows("none")
    rows.loc[select_since_onset(rows).index[::2], "flagged"] = 0
    explanation = explain_rows(rows)
    assert explanation.cause == "unclear"
    assert "decisions follow them less" in explanation.summary


@pytest.mark.parametrize(("fault", "cause"), [("one_slice", "one_slice"), ("ranking_degraded", "unclear")])
def test_without_scores_only_a_slice_can_be_diagnosed(fault, cause):
    model = make_model({"score": None, "decision": "flagged"}, slices=["region"])
    assert explain_rows(simulate_rows(fault), model).cause == cause


def test_slice_alert_has_the_recall_and_the_escaped_name_of_its_slice():
    rows = simulate_rows("one_slice").replace({"region": {"north": "<b>\nx"}})
    explanation = explain_rows(rows, slice_key=("region", "<b>\nx"))
    assert explanation.cause == "one_slice"
    assert re.match(r'Recall in region = "<b>\\nx" has fallen from [78]\d% to [\d.]{1,3}% ', explanation.summary)


def test_overall_drop_is_not_attributed_to_a_slice():
    assert explain_rows(simulate_rows("scores_shifted"), slice_key=("region", "north")).cause == "scores_shifted"


def test_a_new_version_that_has_all_the_rows_is_named():
    rows = simulate_rows("ranking_degraded")
    rows["region"] = np.where(rows.scored_at < 3600 * ONSET, "v1", "v2")
    explanation = explain_rows(rows)
    assert explanation.cause == "ranking_degraded"
    assert "region = v2 is new" in explanation.summary
    assert "roll it back" in explanation.action


def test_action_for_an_inactive_slice_is_to_rebaseline():
    rows, healthy = simulate_rows("one_slice"), simulate_rows("none", days=21, positives=900)
    affected_region = (
        rows[(rows.scored_at >= 3600 * ONSET) & (rows.label == 1)].groupby("region").flagged.mean().idxmin()
    )
    later = healthy[(healthy.scored_at > rows.scored_at.max()) & (healthy.region != affected_region)]
    assert "no rows since" not in explain_rows(rows, slice_key=("region", affected_region)).action
    action = explain_rows(pd.concat([rows, later]), slice_key=("region", affected_region)).action
    assert f"no rows since {formatting.format_date(hour_to_datetime(int(rows.scored_at.max() // 3600)))}" in action
    assert "rebaseline" in action


def test_sampled_false_negatives_are_not_described_as_delayed():
    rows = simulate_rows("ranking_degraded", positives=2000, prior=0.1)
    rows.loc[(rows.flagged == 0) & (np.arange(len(rows)) % 5 > 0), "label"] = np.nan
    assert "Only a sample of the misses is known" in explain_rows(rows).summary


def test_recovery_does_not_change_the_cause():
    rows, healthy = simulate_rows("scores_shifted"), simulate_rows("none", days=21, positives=900)
    explanation = explain_rows(pd.concat([rows, healthy[healthy.scored_at >= 3600 * (ONSET + 7 * 24)]]))
    assert explanation.cause == "scores_shifted"
    assert re.search(r"fell from .* to [34]\d% between .* better since, at about [78]\d%", explanation.summary)


def test_cause_is_unclear_with_few_positives():
    assert explain_rows(simulate_rows("scores_shifted", positives=15, days=1)).cause == "unclear"


def test_no_recall_is_stated_without_labels_since_the_onset():
    rows = simulate_rows("ranking_degraded")
    rows.loc[rows.scored_at >= 3600 * (ONSET - 24), "labelled_at"] = np.nan
    explanation = explain_rows(rows)
    assert explanation.cause == "unclear"
    assert "too early to say" in explanation.summary
