import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit
from sklearn.metrics import f1_score, precision_recall_curve

from monitor.counts import Grid
from monitor.stats import thresholds
from monitor.stats.thresholds import ThresholdObjective
from tests.support.scores import make_histogram

COSTS = {"false_negative_cost": 1000, "false_positive_cost": 50}


def simulate_rows(seed=0, size=20_000, decimals=None):
    random = np.random.default_rng(seed)
    scores = expit(random.normal(-4, 2, size))
    return scores if decimals is None else scores.round(decimals), random.random(size) < scores


def test_costs_give_the_bayes_threshold():
    assert round(ThresholdObjective(**COSTS).bayes_threshold, 4) == 0.0476
    assert ThresholdObjective().bayes_threshold is None


@settings(max_examples=40)
@given(
    seed=st.integers(0, 1000),
    decimals=st.sampled_from([None, 1, 2]),
    false_positives=st.integers(0, 400),
    max_flagged=st.none() | st.integers(0, 400),
    is_inclusive=st.booleans(),
)
def test_capacity_is_never_exceeded_and_within_a_bin_of_brute_force(
    seed, decimals, false_positives, max_flagged, is_inclusive
):
    scores, labels = simulate_rows(seed, 1500, decimals)
    objective = ThresholdObjective(
        max_false_positives_per_day=false_positives,
        max_flagged_per_day=max_flagged,
        is_threshold_inclusive=is_inclusive,
    )
    threshold = thresholds.find_capacity_threshold(make_histogram(scores, labels), 2, objective)

    def is_within_capacity(flagged):
        return (flagged & ~labels).sum() / 2 <= false_positives and (
            max_flagged is None or flagged.sum() / 2 <= max_flagged
        )

    flagged = scores >= threshold if is_inclusive else scores > threshold
    assert is_within_capacity(flagged)
    bins = Grid("probability").assign_bins(scores)
    assert not is_within_capacity(bins >= bins[~flagged].max())


@pytest.mark.parametrize("decimals", [None, 1])
def test_sweep_matches_row_level_counts(decimals):
    scores, labels = simulate_rows(decimals=decimals)
    points = thresholds.sweep_thresholds(make_histogram(scores, labels), 4, ThresholdObjective(**COSTS))
    assert (points[0].recall, points[0].precision, points[-1].recall) == (0, None, 1)
    for point in points[1:]:
        flagged = scores >= point.threshold
        false_negatives, false_positives = (labels & ~flagged).sum(), (flagged & ~labels).sum()
        assert point.recall == pytest.approx(flagged[labels].mean())
        assert point.precision == pytest.approx(labels[flagged].mean())
        assert point.alerts_per_day == flagged.sum() / 4
        assert point.cost_per_day == (1000 * false_negatives + 50 * false_positives) / 4


@pytest.mark.parametrize("is_inclusive", [False, True])
def test_a_score_equal_to_the_threshold_is_flagged_only_if_inclusive(is_inclusive):
    scores, labels = simulate_rows(decimals=1)
    point = thresholds.compute_operating_point(
        make_histogram(scores, labels), 0.3, 1, ThresholdObjective(is_threshold_inclusive=is_inclusive)
    )
    assert point.alerts_per_day == (scores >= 0.3 if is_inclusive else scores > 0.3).sum()


def test_capacity_can_only_raise_the_threshold():
    histogram = make_histogram(*simulate_rows())
    unconstrained = thresholds.select_threshold(
        histogram, 1, ThresholdObjective(**COSTS, max_flagged_per_day=15_000), 0.0476
    )
    constrained = thresholds.select_threshold(
        histogram, 1, ThresholdObjective(**COSTS, max_flagged_per_day=100), 0.0476
    )
    assert unconstrained.capacity_threshold < unconstrained.recommended_threshold == 0.0476
    assert constrained.capacity_threshold == constrained.recommended_threshold > 0.0476
    assert unconstrained.is_feasible
    assert constrained.is_feasible


def test_min_recall_beyond_capacity_is_not_feasible():
    histogram = make_histogram(*simulate_rows())
    constrained = thresholds.select_threshold(
        histogram, 1, ThresholdObjective(**COSTS, max_flagged_per_day=100, min_recall=0.9), 0.0476
    )
    unconstrained = thresholds.select_threshold(histogram, 1, ThresholdObjective(**COSTS, min_recall=0.9), 0.0476)
    assert (constrained.is_feasible, constrained.min_recall_threshold) == (False, None)
    assert thresholds.compute_operating_point(
        histogram, unconstrained.min_recall_threshold, 1, ThresholdObjective()
    ).recall == pytest.approx(0.91, abs=0.01)


def test_uninformative_scores_are_not_feasible():
    scores, _ = simulate_rows()
    labels = np.random.default_rng(1).random(len(scores)) < 0.01
    assert (
        thresholds.select_threshold(make_histogram(scores, labels), 1, ThresholdObjective(**COSTS), 0.0476).is_feasible
        is False
    )


@pytest.mark.parametrize("live_threshold", [0.5, None])
def test_the_saving_is_the_difference_in_cost(live_threshold):
    scores, labels = simulate_rows(decimals=2)
    histogram, objective = make_histogram(scores, labels), ThresholdObjective(**COSTS)
    before, after = (
        thresholds.compute_operating_point(histogram, threshold, 2, objective) for threshold in (0.5, 0.045)
    )
    before = thresholds.OperatingPoint(**vars(before) | {"threshold": live_threshold})
    saving = thresholds.estimate_cost_saving(histogram, before, 0.045, 2, objective)
    assert saving.value == pytest.approx(before.cost_per_day - after.cost_per_day)
    assert 0 < saving.low < saving.value < saving.high


def test_the_best_f1_threshold_matches_scikit_learn():
    scores, labels = simulate_rows()
    precision, recall, _ = precision_recall_curve(labels, scores)
    best = np.max(2 * precision * recall / np.maximum(precision + recall, 1e-12))
    threshold = thresholds.find_best_f1_threshold(make_histogram(scores, labels))
    assert f1_score(labels, scores > threshold) == pytest.approx(best, abs=0.005)
