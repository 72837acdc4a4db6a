"""With complete labels, every metric equals scikit-learn's."""

from datetime import timedelta

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import binomtest
from sklearn import metrics

from monitor.counts import Grid
from monitor.evaluation.classification import LABEL_METRIC_NAMES
from monitor.evaluation.evaluate import evaluate_model
from tests.support.rows import aggregate_rows, make_model
from tests.support.scores import (
    AT,
    SCORES,
    compute_sklearn_ranking_metrics,
    evaluate_window,
    make_week_rows,
    simulate_binary_rows,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def assert_class_metrics_match(result, label, decision, weight=None):
    indexes = range(len(result.classes))
    expected = metrics.precision_recall_fscore_support(label, decision, labels=indexes, sample_weight=weight)
    actual = [
        (class_metrics.precision.value, class_metrics.recall.value, class_metrics.f1.value, class_metrics.support)
        for class_metrics in result.classes.values()
    ]
    assert np.transpose(actual) == pytest.approx(np.array(expected), abs=1e-6)
    assert result.accuracy.value == pytest.approx(metrics.accuracy_score(label, decision, sample_weight=weight))


def assert_confusion_metrics_match(window, label, decision, weight=None):
    assert_class_metrics_match(window, label, decision, weight)
    arguments = {"y_true": label, "y_pred": decision, "sample_weight": weight}
    matrix = metrics.confusion_matrix(**arguments)
    assert [list(row.values()) for row in window.confusion.values()] == pytest.approx(matrix)
    assert window.baseline_accuracy.value == pytest.approx(matrix.sum(axis=1).max() / matrix.sum())
    assert window.balanced_accuracy.value == pytest.approx(metrics.balanced_accuracy_score(**arguments))
    assert window.mcc.value == pytest.approx(metrics.matthews_corrcoef(**arguments))
    for average in ("macro", "micro", "weighted"):
        assert getattr(window, f"{average}_f1").value == pytest.approx(metrics.f1_score(**arguments, average=average))


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("kind", SCORES)
def test_binary_metrics_equal_scikit_learn(kind, weighted):
    rows, is_margin = simulate_binary_rows(kind), "margin" in kind
    weight = rows.weight if weighted else None
    window = evaluate_window(
        rows, {"weight": "weight" if weighted else None}, score_type="margin" if is_margin else "probability"
    )
    assert_confusion_metrics_match(window, rows.label, rows.score > (0 if is_margin else 0.5), weight)

    arguments = rows.label, rows.score
    roc_auc, average_precision, best_f1 = compute_sklearn_ranking_metrics(*arguments, weight)
    assert window.roc_auc.value == pytest.approx(roc_auc, abs=0.002)
    assert window.average_precision.value == pytest.approx(average_precision, abs=0.002)
    bins = Grid.from_scores("margin" if is_margin else "probability", rows.score[:5000]).assign_bins(rows.score)
    assert window.best_f1.value == pytest.approx(compute_sklearn_ranking_metrics(rows.label, bins, weight)[2], abs=1e-6)
    if not weighted:  # a few heavy rows within one bin can cause a larger error
        assert window.best_f1.value == pytest.approx(best_f1, abs=0.01)
    if is_margin:
        assert window.brier.value is None
        assert "probabilities" in window.undefined["brier"]
    else:
        assert window.brier.value == pytest.approx(metrics.brier_score_loss(*arguments, sample_weight=weight), abs=1e-6)
        assert not set(window.undefined) & set(LABEL_METRIC_NAMES)


def test_counts_curves_and_reliability_equal_row_level_results():
    rows = simulate_binary_rows()
    window = evaluate_window(rows)
    tn, fp, fn, tp = metrics.confusion_matrix(rows.label, rows.score > 0.5).ravel()
    assert vars(window.observed) == {"tp": tp, "fp": fp, "fn": fn, "tn": tn}
    assert {type(count) for count in (*vars(window.observed).values(), window.classes["positive"].support)} == {int}
    assert (window.row_count, window.labelled_count, window.label_coverage) == (len(rows), len(rows), 1)
    positives = rows[rows.label == 1]
    assert window.classes["positive"].brier.value == pytest.approx(((1 - positives.score) ** 2).mean())

    assert 50 < len(window.curve) <= 100
    assert window.curve[-1].recall == window.curve[-1].false_positive_rate == 1
    for point in window.curve:
        flagged_labels = rows.label[rows.score >= point.threshold]
        assert (point.precision, point.recall) == pytest.approx(
            (flagged_labels.mean(), flagged_labels.sum() / len(positives))
        )

    ranked, start = rows.sort_values("score"), 0
    for point in window.reliability:
        part = ranked.iloc[start : (start := start + int(point.weight))]
        assert (point.mean_score, point.rate.value) == pytest.approx((part.score.mean(), part.label.mean()), abs=1e-6)
        assert part.label.sum() >= 20
    assert start == len(rows)


def test_independent_labels_get_wilsons_interval():
    rows = make_week_rows(40, label=[1] * 30 + [0] * 10, score=[0.9] * 21 + [0.1] * 19)
    rows["scored_at"] = rows["labelled_at"] = AT.timestamp() - 60
    recall = evaluate_window(rows).classes["positive"].recall
    assert (recall.low, recall.high) == pytest.approx(binomtest(21, 30).proportion_ci(method="wilson"))


@pytest.mark.parametrize("weighted", [False, True])
def test_slice_metrics_equal_scikit_learn(weighted):
    rows = simulate_binary_rows()
    slices = evaluate_window(rows, {"weight": "weight" if weighted else None}, slices=["region"]).slices["region"]
    assert list(slices) == list(rows.region.value_counts().index)
    for value, part in rows.groupby("region"):
        assert slices[value].row_count == slices[value].labelled_count == len(part)
        assert_class_metrics_match(slices[value], part.label, part.score > 0.5, part.weight if weighted else None)


def simulate_multi_class_rows(size=12_000):
    random = np.random.default_rng(2)
    label = random.choice(4, size, p=[0.1, 0.78, 0.07, 0.05])
    scores = softmax(random.normal(size=(size, 4)) + 2 * np.eye(4)[label] + [0, 1, 0, 0], axis=1)
    rows = make_week_rows(size, label=label, decision=scores.argmax(axis=1), **dict(zip("abcd", scores.T, strict=True)))
    return rows, scores


def test_multi_class_metrics_equal_scikit_learn():
    rows, scores = simulate_multi_class_rows()
    window = evaluate_window(rows, {"score": None, "scores": {name: name for name in "abcd"}})
    assert_confusion_metrics_match(window, rows.label, rows.decision)
    assert window.observed is None
    assert window.brier.value == pytest.approx(metrics.brier_score_loss(rows.label, scores), abs=1e-6)
    assert window.roc_auc.value == pytest.approx(
        metrics.roc_auc_score(rows.label, scores, multi_class="ovr"), abs=0.002
    )
    for index, result in enumerate(window.classes.values()):
        expected = metrics.average_precision_score(rows.label == index, scores[:, index])
        assert result.average_precision.value == pytest.approx(expected, abs=0.002)


def test_multi_class_metrics_with_only_minority_outcomes():
    rows, scores = simulate_multi_class_rows()
    recorded = rows.assign(label=rows.label.where(rows.label != 1))
    predictions = {"score": None, "scores": {name: name for name in "abcd"}}
    window = evaluate_window(recorded, predictions, {"missing": "negative"}, background="b")
    assert_confusion_metrics_match(window, rows.label, rows.decision)
    assert window.brier.value == pytest.approx(metrics.brier_score_loss(rows.label, scores), abs=1e-6)
    assert window.roc_auc.value == pytest.approx(
        metrics.roc_auc_score(rows.label, scores, multi_class="ovr"), abs=0.002
    )


def test_an_absent_class_is_undefined_and_excluded_from_averages():
    rows, _ = simulate_multi_class_rows(2000)
    window = evaluate_window(rows, {"score": None, "decision": "decision"}, classes=[*"abcd", "never"])
    absent_class = window.classes["never"]
    assert (absent_class.support, absent_class.recall.value, absent_class.precision.value, absent_class.f1.value) == (
        0,
        None,
        None,
        None,
    )
    assert window.macro_f1.value == pytest.approx(metrics.f1_score(rows.label, rows.decision, average="macro"))
    assert "never" in window.undefined["recall"]
    assert window.undefined["roc_auc"] == "The model logs no scores."


@pytest.mark.parametrize("outcomes", [{}, {"time": None, "maturity": 0}])
def test_missing_outcomes_count_as_negative_if_configured(outcomes):
    rows = simulate_binary_rows()
    recorded = rows.assign(label=rows.label.where(rows.label == 1))
    window = evaluate_window(recorded, outcomes={"missing": "negative", **outcomes}, slices=["region"])
    assert_confusion_metrics_match(window, rows.label, rows.score > 0.5)
    assert window.labelled_count == len(rows)
    assert window.brier.value == pytest.approx(metrics.brier_score_loss(rows.label, rows.score), abs=1e-6)
    assert window.roc_auc.value == pytest.approx(metrics.roc_auc_score(rows.label, rows.score), abs=0.002)
    part = rows[rows.region == "a"]
    assert_class_metrics_match(window.slices["region"]["a"], part.label, part.score > 0.5)


def test_complete_labels_need_no_maturity():
    rows = simulate_binary_rows()
    assert_confusion_metrics_match(
        evaluate_window(rows, outcomes={"time": None, "maturity": "30d"}), rows.label, rows.score > 0.5
    )


def test_without_flagged_rows_recall_is_zero_and_precision_is_undefined():
    window = evaluate_window(make_week_rows(100, label=[1] * 10 + [0] * 90, score=0.1))
    positive = window.classes["positive"]
    assert (positive.recall.value, positive.f1.value, positive.precision.value) == (0, 0, None)
    assert window.undefined["precision"] == window.undefined["mcc"] == "Nothing was flagged in this window."


def test_without_positives_recall_is_undefined():
    window = evaluate_window(make_week_rows(100, label=0, score=np.linspace(0, 0.6, 100)))
    assert window.classes["positive"].recall.value is window.roc_auc.value is window.balanced_accuracy.value is None
    assert window.classes["positive"].precision.value == 0
    assert "labelled positive" in window.undefined["recall"]


def test_invalid_scores_are_counted_and_stay_in_the_matrix_only_with_a_logged_decision():
    rows = simulate_binary_rows(size=2000).assign(flagged=lambda rows: rows.score > 0.5)
    rows.loc[:9, "score"], rows.loc[10:12, "score"] = np.nan, 7
    derived, logged = evaluate_window(rows), evaluate_window(rows, {"decision": "flagged"})
    assert derived.excluded == logged.excluded == {"score_null": 10, "score_out_of_range": 3}
    assert (derived.row_count, logged.row_count) == (1987, 2000)
    assert_confusion_metrics_match(logged, rows.label, rows.flagged)
    assert logged.brier.value == pytest.approx(derived.brier.value)
    assert logged.roc_auc.value == pytest.approx(derived.roc_auc.value)


def test_a_live_window_includes_the_open_hour():
    at, model = AT + timedelta(minutes=20), make_model(windows=["1d"])
    times = AT.timestamp() + np.array([-86401, -86400, -1, 600])
    rows = pd.DataFrame({"scored_at": times, "labelled_at": times, "label": 1, "score": 0.9})
    window = evaluate_model(aggregate_rows(rows, model, at), model, at, None).windows["1d"]
    assert (window.row_count, window.start, window.end) == (3, AT - timedelta(days=1), at)


@pytest.mark.filterwarnings("error")
def test_a_slice_with_zero_weight_has_undefined_recall():
    rows = simulate_binary_rows()
    has_zero_weight = rows.region == rows.region.iloc[0]
    window = evaluate_window(
        rows.assign(weight=rows.weight * ~has_zero_weight), {"weight": "weight"}, slices=["region"]
    )
    assert window.slices["region"][rows.region.iloc[0]].classes["positive"].recall.value is None
