"""Metrics from corrected counts, against those of the labels that eventually arrive."""

from dataclasses import fields, is_dataclass, replace
from datetime import timedelta
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from monitor.demo.stream import Incident, Stream
from monitor.evaluation.evaluate import evaluate_model
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.stats.intervals import Estimate
from monitor.time_utils import SECONDS_PER_DAY, Period, floor_to_hour
from tests.support.rows import aggregate_rows, make_model

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

DELAYED_STREAM = Stream(
    days=70, rows_per_day=1200, prior=0.2, separation=1.2, flagged_lag_hours=6, unflagged_lag_hours=168
)
IMMEDIATE_STREAM = replace(DELAYED_STREAM, flagged_lag_hours=0, unflagged_lag_hours=0, days=30)
POSITIVES_ONLY = {"missing": "negative"}


@cache
def generate_cached_rows(stream):
    return stream.generate_rows()


def make_rows(stream, outcomes=None):
    rows = generate_cached_rows(stream).copy()
    if outcomes == POSITIVES_ONLY:
        rows.loc[rows.label == 0, "labelled_at"] = np.nan
    return rows


def get_day_start(day_number):
    return DELAYED_STREAM.start + timedelta(days=day_number)


def evaluate_rows(rows, at, predictions=None, outcomes=None, reference=None, **model_settings):
    model = make_model(predictions, outcomes, **model_settings)
    return evaluate_model(aggregate_rows(rows, model, at), model, at, reference)


def select_window(rows, window):
    return rows[(window.start.timestamp() <= rows.scored_at) & (rows.scored_at < window.end.timestamp())]


def compute_true_recall(rows):
    return rows.flagged[rows.label == 1].mean()


@pytest.mark.parametrize("outcomes", [None, POSITIVES_ONLY])
@pytest.mark.parametrize("at", [get_day_start(70), get_day_start(69.52)])
def test_delayed_false_negatives_do_not_bias_the_metrics(outcomes, at):
    rows = make_rows(DELAYED_STREAM, outcomes)
    evaluation = evaluate_rows(rows, at, outcomes=outcomes, slices=["region"])
    week, month = evaluation.windows["7d"], evaluation.windows["28d"]
    recall, true_recall = week.classes["positive"].recall, compute_true_recall(select_window(rows, week))
    assert week.observed.tp / (week.observed.tp + week.observed.fn) > true_recall + 0.3
    assert recall.low < true_recall < recall.high < recall.low + 0.15
    assert evaluation.windows["1d"].classes["positive"].recall.value is None
    assert "Too few labels" in evaluation.windows["1d"].undefined["recall"]

    eventual = select_window(rows, month)
    assert month.classes["positive"].recall.value == pytest.approx(compute_true_recall(eventual), abs=0.01)
    assert month.accuracy.value == pytest.approx((eventual.label == eventual.flagged).mean(), abs=0.005)
    assert month.brier.value == pytest.approx(metrics.brier_score_loss(eventual.label, eventual.score), abs=0.005)
    assert month.roc_auc.value == pytest.approx(metrics.roc_auc_score(eventual.label, eventual.score), abs=0.01)
    expected = metrics.average_precision_score(eventual.label, eventual.score)
    assert month.average_precision.value == pytest.approx(expected, abs=0.01)
    for value, subset in eventual.groupby("region", observed=True):
        assert month.slices["region"][value].classes["positive"].recall.value == pytest.approx(
            compute_true_recall(subset), abs=0.02
        )


def test_maturity_and_delay_curves_are_estimated():
    rows = make_rows(DELAYED_STREAM)
    evaluation = evaluate_rows(rows, get_day_start(70))
    labelling, lags = evaluation.labelling, (rows.labelled_at - rows.scored_at)[rows.flagged == 0] / 3600
    assert lags.quantile(0.98) < labelling.maturity_hours < lags.quantile(0.998)
    assert not labelling.has_unobserved_tail
    assert (labelling.flagged_rate, labelling.unflagged_rate) == pytest.approx((1, 1), abs=0.02)
    for point in labelling.delay_curve:
        assert point.false_negative == pytest.approx((lags <= point.age_hours).mean(), abs=0.025)
    mature = evaluation.windows["mature"]
    assert (
        mature.end == get_day_start(70) - timedelta(hours=labelling.maturity_hours) == mature.start + timedelta(days=28)
    )
    assert mature.label_coverage > 0.99


def test_immediate_labels_add_no_mature_window():
    assert list(evaluate_rows(make_rows(IMMEDIATE_STREAM), get_day_start(30)).windows) == ["1d", "7d", "28d"]


def test_a_fixed_delay_is_corrected_without_interpolation_error():
    rows = make_rows(IMMEDIATE_STREAM)
    rows["labelled_at"] += np.where(rows.flagged, 0, np.where(rows.label, 2 * SECONDS_PER_DAY, 5 * SECONDS_PER_DAY))
    week = evaluate_rows(rows, get_day_start(30)).windows["7d"]
    assert week.classes["positive"].recall.value == pytest.approx(
        compute_true_recall(select_window(rows, week)), abs=0.012
    )


def test_an_audit_is_weighted_by_its_rate():
    rows = make_rows(replace(IMMEDIATE_STREAM, unflagged_label_rate=0.05))
    evaluation = evaluate_rows(rows, get_day_start(30))
    eventual = select_window(rows, month := evaluation.windows["28d"])
    audited = eventual[eventual.labelled_at.notna()]
    weight = np.where(audited.flagged, 1, (eventual.flagged == 0).sum() / (audited.flagged == 0).sum())
    recall = month.classes["positive"].recall
    assert recall.value == pytest.approx(metrics.recall_score(audited.label, audited.flagged, sample_weight=weight))
    assert recall.low < compute_true_recall(eventual) < recall.high
    assert recall.high - recall.low > 0.04  # weights taken as counts would give 0.02
    assert evaluation.labelling.unflagged_rate == pytest.approx(0.05, abs=0.005)


def test_label_probabilities_replace_the_estimated_rate():
    rows = make_rows(IMMEDIATE_STREAM)
    rows["probability"] = np.clip(rows.score, 0.02, 1)
    rows.loc[np.random.default_rng(0).random(len(rows)) > rows.probability, "labelled_at"] = np.nan
    month = evaluate_rows(rows, get_day_start(30), {"label_probability": "probability"}).windows["28d"]
    labeled = select_window(rows, month).dropna()
    weighting = {"sample_weight": 1 / labeled.probability}
    assert month.classes["positive"].recall.value == pytest.approx(
        metrics.recall_score(labeled.label, labeled.flagged, **weighting)
    )
    assert month.brier.value == pytest.approx(metrics.brier_score_loss(labeled.label, labeled.score, **weighting))
    assert month.roc_auc.value == pytest.approx(
        metrics.roc_auc_score(labeled.label, labeled.score, **weighting), abs=0.002
    )


@pytest.mark.parametrize(("group", "message"), [(1, "No flagged row"), (0, "No unflagged row")])
def test_group_without_outcomes_leaves_dependent_metrics_undefined(group, message):
    rows = make_rows(IMMEDIATE_STREAM)
    rows.loc[rows.flagged == group, "labelled_at"] = np.nan
    week = evaluate_rows(rows, get_day_start(30)).windows["7d"]
    assert week.classes["positive"].recall.value is week.accuracy.value is week.roc_auc.value is None
    assert (week.classes["positive"].precision.value is None) == group
    assert message in week.undefined["recall"]


def test_one_unlabeled_flagged_row_leaves_recall_defined():
    rows = make_rows(replace(IMMEDIATE_STREAM, incidents=(Incident(20, shift=-20),)))
    rows.loc[rows.index[-1], ["score", "labelled_at"]] = 0.9, np.nan
    positive = evaluate_rows(rows, get_day_start(30)).windows["7d"].classes["positive"]
    assert positive.recall.high < 0.01
    assert positive.precision.value is None


def test_without_label_times_only_mature_rows_are_used():
    rows = make_rows(replace(DELAYED_STREAM, unflagged_lag_hours=24))
    rows.loc[rows.labelled_at >= get_day_start(70).timestamp(), "label"] = np.nan
    windows = evaluate_rows(rows, get_day_start(70), outcomes={"time": None, "maturity": "20d"}).windows
    assert windows["7d"].classes["positive"].recall.value is None
    assert "`outcomes.time`" in windows["7d"].undefined["recall"]
    assert windows["7d"].labelled_count == select_window(rows, windows["7d"]).label.notna().sum()
    for window in (windows["28d"], windows["mature"]):
        mature = select_window(rows, replace(window, end=get_day_start(50)))
        assert window.classes["positive"].recall.value == pytest.approx(compute_true_recall(mature))
        assert window.roc_auc.value == pytest.approx(metrics.roc_auc_score(mature.label, mature.score), abs=0.002)


@pytest.mark.parametrize("outcomes", [None, POSITIVES_ONLY])
@pytest.mark.parametrize("groups", [[0], [0, 1]])
def test_stalled_labels_do_not_increase_recall(outcomes, groups):
    rows = make_rows(DELAYED_STREAM, outcomes)
    rows.loc[rows.flagged.isin(groups) & (rows.labelled_at > get_day_start(60).timestamp()), "labelled_at"] = np.nan
    windows = evaluate_rows(rows, get_day_start(70), outcomes=outcomes).windows
    assert "stopped" in windows["7d"].undefined["recall"]
    true_recall = compute_true_recall(select_window(rows, windows["28d"]))
    assert windows["28d"].classes["positive"].recall.value == pytest.approx(true_recall, abs=0.02)


def test_stalled_labels_of_flagged_rows_do_not_decrease_recall():
    rows = make_rows(DELAYED_STREAM)
    rows.loc[(rows.flagged == 1) & (rows.labelled_at > get_day_start(65).timestamp()), "labelled_at"] = np.nan
    week = evaluate_rows(rows, get_day_start(70)).windows["7d"]
    assert week.classes["positive"].recall.value == pytest.approx(
        compute_true_recall(select_window(rows, week)), abs=0.04
    )


@pytest.mark.parametrize("days", [0.5, 3, 8])
def test_history_shorter_than_the_label_delay_leaves_recall_undefined(days):
    evaluation = evaluate_rows(make_rows(DELAYED_STREAM, POSITIVES_ONLY), get_day_start(days), outcomes=POSITIVES_ONLY)
    assert evaluation.windows["28d"].classes["positive"].recall.value is None
    assert "too short" in evaluation.windows["28d"].undefined["recall"]


def test_unobserved_tail_is_extrapolated_and_reported():
    rows = make_rows(DELAYED_STREAM, POSITIVES_ONLY)
    evaluation = evaluate_rows(rows, get_day_start(20), outcomes=POSITIVES_ONLY)
    month = evaluation.windows["28d"]
    assert evaluation.labelling.has_unobserved_tail
    assert (
        month.classes["positive"].recall.low
        < compute_true_recall(select_window(rows, month))
        < month.classes["positive"].recall.high
    )


def test_clustered_positives_widen_the_interval():
    cases = make_rows(replace(IMMEDIATE_STREAM, rows_per_day=60))
    repeated = cases.loc[cases.index.repeat(20)]
    single, clustered = (
        evaluate_rows(rows, get_day_start(30)).windows["28d"].classes["positive"].recall for rows in (cases, repeated)
    )
    assert clustered.value == pytest.approx(single.value)
    assert clustered.high - clustered.low > 0.6 * (single.high - single.low)  # as independent rows: 0.22


@pytest.mark.parametrize("outcomes", [None, POSITIVES_ONLY, {"time": None, "maturity": "5d"}])
def test_replay_ignores_later_labels(outcomes):
    rows, model = make_rows(replace(DELAYED_STREAM, rows_per_day=200), outcomes), make_model(outcomes=outcomes)
    eventual = aggregate_rows(rows, model)
    for at in (get_day_start(2.25), get_day_start(30), get_day_start(55.5)):
        period = Period(floor_to_hour(at) - 500, floor_to_hour(at))
        censored, complete = (
            CorrectedCounts(counts, model, at, replay=True)
            for counts in (aggregate_rows(rows, model, at, eventual.layout), eventual)
        )
        np.testing.assert_equal(vars(censored.get_confusion(period)), vars(complete.get_confusion(period)))
        np.testing.assert_equal(
            censored.get_histogram(period, 1).positives, complete.get_histogram(period, 1).positives
        )
        np.testing.assert_equal(
            censored.get_histogram(period, 1).negatives, complete.get_histogram(period, 1).negatives
        )
    assert complete.get_confusion(period).estimate_recall(1).value == pytest.approx(compute_true_recall(rows), abs=0.05)


@pytest.mark.parametrize(
    "stream", [replace(IMMEDIATE_STREAM, days=70, rows_per_day=15), replace(DELAYED_STREAM, rows_per_day=300)]
)
def test_timeline_shows_a_collapse_and_no_spurious_recovery(stream):
    rows = replace(stream, separation=3.5, incidents=(Incident(45, shift=-7),)).generate_rows()
    points = evaluate_rows(rows, get_day_start(69.9)).timeline
    assert sum(point.row_count for point in points) == (rows.scored_at < get_day_start(69.9).timestamp()).sum()
    before = [point.recall["positive"].value for point in points if point.end <= get_day_start(45)]
    after = [point.recall["positive"] for point in points if point.start >= get_day_start(45)]
    assert min(before) > 0.7
    assert sum(recall.value is not None for recall in after) >= 2
    assert all(recall.value is None or recall.value < 0.6 for recall in after)


def test_a_long_timeline_is_bounded_and_skips_days_without_rows():
    rows = make_rows(replace(IMMEDIATE_STREAM, days=500, rows_per_day=120))
    rows = rows[~rows.scored_at.between(get_day_start(100).timestamp(), get_day_start(130).timestamp())]
    points = evaluate_rows(rows, get_day_start(500)).timeline
    assert 50 < len(points) <= 100
    assert not any(point.start < get_day_start(115) < point.end for point in points)
    assert points[-1].end == get_day_start(500)


@pytest.mark.parametrize(("separation", "is_advised"), [(None, False), (3, True)])
def test_rebaseline_is_advised_if_recall_improves(separation, is_advised):
    rows = replace(
        IMMEDIATE_STREAM, days=60, rows_per_day=300, incidents=(Incident(28, separation=separation),)
    ).generate_rows()
    advice = evaluate_rows(
        rows, get_day_start(60), reference=Period.from_covering_days(get_day_start(0), get_day_start(28))
    ).advice
    assert any("rebaseline` with `--from 2026-02-02 --to 2026-03-02" in line for line in advice) == is_advised


def iter_numbers(value):
    if isinstance(value, Estimate) and value.low is not None:
        assert value.low <= value.value <= value.high
    if is_dataclass(value):
        value = [getattr(value, field.name) for field in fields(value)]
    if isinstance(value, dict | list | tuple):
        for subset in value.values() if isinstance(value, dict) else value:
            yield from iter_numbers(subset)
    elif isinstance(value, float):
        yield value


@settings(max_examples=40)
@given(st.randoms(use_true_random=True))
def test_any_small_history_gives_finite_metrics_and_counts_every_label(random):
    choose = random.choice
    days, lags = choose([0.1, 2, 9, 40]), [0, 2, 100]
    stream = Stream(days=days, rows_per_day=choose([10, 80]), prior=choose([0.001, 0.3]), separation=1.5)
    rows = replace(stream, flagged_lag_hours=choose(lags), unflagged_lag_hours=choose(lags), seed=random.randrange(99))
    rows = replace(rows, unflagged_label_rate=choose([0, 0.3, 1])).generate_rows()
    rows = rows.assign(weight=choose([0.001, 40]) * (1 + rows.id % 3), probability=1 / (1 + rows.id % 2))
    rows.loc[rows.labelled_at.isna(), "label"] = np.nan
    rows.loc[rows.id % choose([1, 7, 999, 999]) == 0, "score"] = np.nan
    predictions = {"weight": choose([None, "weight"]), "label_probability": choose([None, "probability"])}
    outcomes = choose([{}, {"maturity": "3d"}, {"time": None, "maturity": choose([0, "3d"])}])
    outcomes["missing"] = {group: choose(["unknown", "negative"]) for group in ("flagged", "unflagged")}
    model = make_model(predictions | {"decision": choose([None, "flagged"])}, outcomes, slices=["region"])
    at = get_day_start(days * choose([0, 0.77, 1, 3]))
    counts = aggregate_rows(rows, model, at)

    evaluation = evaluate_model(
        counts, model, at, choose([None, Period.from_covering_days(get_day_start(0), get_day_start(2))])
    )
    assert np.isfinite(list(iter_numbers(evaluation))).all()
    for window in evaluation.windows.values():
        assert (window.accuracy.value is None) == ("accuracy" in window.undefined)
    confusion = CorrectedCounts(counts, model, at).get_confusion(Period(floor_to_hour(at) - 168, floor_to_hour(at)))
    if model.outcomes.time:
        assert (confusion.counts[1] >= confusion.observed_weights[1]).all()
    if not model.predictions.label_probability and confusion.is_complete:
        assert confusion.counts.sum() == pytest.approx(confusion.decision_weights.sum())


@pytest.mark.parametrize("maturity", ["0d", "3d"])
@pytest.mark.parametrize("are_flags_reviewed", [False, True])
def test_positive_only_outcomes_without_times_are_not_treated_as_a_sample(maturity, are_flags_reviewed):
    rows = make_rows(IMMEDIATE_STREAM)
    rows.loc[(rows.label == 0) & ~(rows.flagged.astype(bool) & are_flags_reviewed), "label"] = np.nan
    window = evaluate_rows(rows, get_day_start(30), outcomes={"time": None, "maturity": maturity}).windows["28d"]
    assert window.classes["positive"].recall.value is None
    assert "outcomes.missing" in window.undefined["recall"]


def test_backfilled_labels_give_the_uncorrected_metrics():
    rows = make_rows(IMMEDIATE_STREAM)
    rows["labelled_at"] = rows.labelled_at.clip(lower=get_day_start(25).timestamp())
    window = evaluate_rows(rows, get_day_start(30)).windows["28d"]
    rows = select_window(rows, window)
    assert window.classes["positive"].recall.value == pytest.approx(metrics.recall_score(rows.label, rows.flagged))


def test_mostly_positive_outcomes_are_not_treated_as_an_audit():
    rows = make_rows(IMMEDIATE_STREAM)
    rows.loc[(rows.label == 0) & (rows.flagged == 0) & (rows.id % 100 > 0), "label"] = np.nan
    window = evaluate_rows(rows, get_day_start(30)).windows["28d"]
    assert window.classes["positive"].recall.value is None
    assert "outcomes.missing" in window.undefined["recall"]


@pytest.mark.parametrize(("interval_days", "window_name", "day_number"), [(7, "7d", 60), (30, "28d", 69)])
def test_batch_of_labels_is_not_scaled_by_the_delay_curve(interval_days, window_name, day_number):
    rows = make_rows(DELAYED_STREAM)
    batch_times = (
        get_day_start(0).timestamp()
        + np.ceil((rows.scored_at - get_day_start(0).timestamp()) / (interval_days * SECONDS_PER_DAY))
        * interval_days
        * SECONDS_PER_DAY
    )
    rows["labelled_at"] = np.where(rows.flagged, rows.scored_at, batch_times)
    true_recall = metrics.recall_score(rows.label, rows.flagged)
    recall = evaluate_rows(rows, get_day_start(day_number)).windows[window_name].classes["positive"].recall
    assert recall.value == pytest.approx(true_recall, abs=0.03)


def test_cached_daily_aggregates_follow_late_labels():
    rows, model, at = make_rows(DELAYED_STREAM), make_model(), get_day_start(60.4)
    is_late = rows.labelled_at.between(get_day_start(60).timestamp(), at.timestamp()) & (
        rows.scored_at < get_day_start(50).timestamp()
    )
    fresh = aggregate_rows(rows, model, at)
    before = aggregate_rows(rows.assign(labelled_at=rows.labelled_at.mask(is_late)), model, at, fresh.layout)
    stale = evaluate_model(before, model, at, None)
    changed_days = set((rows.scored_at[is_late] // SECONDS_PER_DAY).astype(int).tolist())
    after = replace(before, days=before.days | {index: replace(fresh.days[index]) for index in changed_days})
    assert changed_days < set(before.days)
    assert evaluate_model(after, model, at, None) == evaluate_model(fresh, model, at, None) != stale
