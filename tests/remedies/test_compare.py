from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit, ndtr
from sklearn import metrics
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from monitor.remedies.compare import ScoredSplit, compare_remedies
from monitor.remedies.examples import Split
from monitor.remedies.result import REMEDY_TITLES
from monitor.stats.thresholds import ThresholdObjective
from tests.support.training_examples import read_stored_examples, simulate_example_rows

OBJECTIVE = ThresholdObjective(false_negative_cost=100, false_positive_cost=5)


def run_comparison(store, rows, objective=OBJECTIVE, learner="logistic", **settings):
    return compare_remedies(read_stored_examples(store, rows, **settings), objective, learner, lambda _: None)


def get_selections(comparison):
    thresholds = {n: (r.threshold, r.best_f1_threshold, r.effective_prior) for n, r in comparison.remedies.items()}
    return (
        thresholds,
        comparison.verdict.challenger,
        comparison.smote_checks,
        comparison.feature_kinds,
        comparison.skip_reasons,
    )


@pytest.mark.parametrize(("learner", "max_rows"), [("logistic", 2000), ("logistic", 700), ("boosting", 2000)])
def test_selection_does_not_depend_on_test_labels(sqlite, learner, max_rows):
    rows = simulate_example_rows(1500, 0.1, 2)
    rows["shop"] = "s" + (rows.index % 40).astype(str)
    changed = rows.assign(label=np.where(rows.index > 1210, rows.index % 3 == 0, rows["label"]))
    objective = replace(OBJECTIVE, max_false_positives_per_day=4)
    first, second = (
        run_comparison(sqlite, examples, objective, learner, max_rows=max_rows) for examples in (rows, changed)
    )
    assert get_selections(first) == get_selections(second)
    assert first.remedies["smote"].roc_auc.low > second.remedies["smote"].roc_auc.high


def test_metrics_match_scikit_learn(sqlite):
    rows = simulate_example_rows(separation=2)
    result = run_comparison(sqlite, rows)
    assert list(result.remedies) == list(REMEDY_TITLES)
    points, labels = rows[["x0", "x1"]], rows["label"][2400:]
    for name, weight in (("plain", None), ("moved_threshold", None), ("class_weights", "balanced")):
        model = make_pipeline(StandardScaler(), LogisticRegression(class_weight=weight))
        scores = model.fit(points[:1800], rows["label"][:1800]).predict_proba(points[2400:])[:, 1]
        remedy = result.remedies[name]
        flags = scores > remedy.threshold
        _, false_positives, false_negatives, _ = metrics.confusion_matrix(labels, flags).ravel()
        pairs = [
            (remedy.cost_per_day, (100 * false_negatives + 5 * false_positives) / 10),
            (remedy.metrics.recall, metrics.recall_score(labels, flags)),
            (remedy.metrics.precision, metrics.precision_score(labels, flags)),
            (remedy.default_threshold_metrics.f1, metrics.f1_score(labels, scores > 0.5)),
            (remedy.best_f1, metrics.f1_score(labels, scores > remedy.best_f1_threshold)),
            (remedy.average_precision, metrics.average_precision_score(labels, scores)),
            (remedy.roc_auc, metrics.roc_auc_score(labels, scores)),
            (remedy.brier_scores["positive"], np.mean((1 - scores[labels == 1]) ** 2)),
            (remedy.brier_scores["negative"], np.mean(scores[labels == 0] ** 2)),
        ]
        assert [actual.value for actual, _ in pairs] == pytest.approx([expected for _, expected in pairs], rel=1e-6)
        assert remedy.effective_prior == pytest.approx(0.5 if weight else rows["label"][:1800].mean())
    assert result.verdict.recommended == "moved_threshold"
    assert result.verdict.summary.startswith("Nothing beats moving the threshold by more than noise.")


def test_a_significantly_better_remedy_is_recommended(sqlite):
    # Negative outliers beyond the positives reduce the slope of an unweighted fit, but not that of a balanced fit.
    rows = simulate_example_rows(6000, 0.03)
    rows["x0"] = rows["x0"].where((rows.index % 50 > 0) | (rows["label"] == 1), 40)
    rows["x1"] += rows["label"]
    verdict = run_comparison(sqlite, rows).verdict
    assert verdict.beats_threshold
    assert verdict.recommended == verdict.challenger
    assert "training.effective_prior: 0.5" in verdict.summary


def test_sampled_metrics_approximate_the_unsampled_metrics(sqlite):
    rows, objective = simulate_example_rows(15_000, 0.02, 2.5), replace(OBJECTIVE, max_flagged_per_day=15)
    unsampled, sample = (
        run_comparison(sqlite, rows, objective, max_rows=max_rows).remedies for max_rows in (15_000, 4000)
    )
    for name in ("plain", "moved_threshold", "smote"):
        assert sample[name].cost_per_day.value == pytest.approx(unsampled[name].cost_per_day.value, rel=0.2)
        assert sample[name].effective_prior == pytest.approx(unsampled[name].effective_prior, rel=0.02)
        assert sample[name].flagged_per_day <= 15


@pytest.mark.parametrize(
    ("objective", "metric"), [(ThresholdObjective(max_flagged_per_day=2), "recall"), (ThresholdObjective(), "f1")]
)
def test_objective_without_costs_is_recall_or_f1(sqlite, objective, metric):
    result = run_comparison(sqlite, simulate_example_rows(1500, 0.1, 2), objective)
    moved = result.remedies.pop("moved_threshold")
    assert result.objective == metric
    for remedy in result.remedies.values():
        assert remedy.cost_per_day.value is None
        assert remedy.gain.value == pytest.approx(
            getattr(remedy.metrics, metric).value - getattr(moved.metrics, metric).value
        )
        assert remedy.flagged_per_day <= (objective.max_flagged_per_day or np.inf)


def test_uninformative_features_are_reported(sqlite):
    verdict = run_comparison(sqlite, simulate_example_rows(1500, separation=0)).verdict
    assert not verdict.beats_threshold
    assert "no better than chance" in verdict.summary


def test_a_smote_variant_without_seeds_is_skipped(sqlite):
    result = run_comparison(sqlite, simulate_example_rows(1500, separation=20))
    assert list(result.skip_reasons) == ["borderline_smote"]
    assert result.remedies["moved_threshold"].cost_per_day.value == 0


def test_cost_and_gain_intervals_have_nominal_coverage():
    random, size, prior = np.random.default_rng(0), 4000, 0.01
    cost = size * (100 * prior * ndtr(2 - 2.5) + 5 * (1 - prior) * ndtr(-2))
    covered = []
    for _ in range(300):
        labels = random.random(size) < prior
        split = Split(None, labels, np.ones(size), SimpleNamespace(days=1.0))
        first, second = (
            ScoredSplit(expit(random.normal(size=size) + 2.5 * labels), split, OBJECTIVE) for _ in range(2)
        )
        actual, gain = (
            first.estimate_cost_per_day(expit(2)),
            first.estimate_objective(expit(2)) - second.estimate_objective(expit(2)),
        )
        covered.append((actual.low <= cost <= actual.high, abs(gain.value) <= gain.margin_of_error))
    assert np.mean(covered, axis=0) == pytest.approx([0.965, 0.965], abs=0.03)
