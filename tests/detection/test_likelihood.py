"""The log-likelihood ratios against scipy's binomial distribution, and against the CUSUM recursion."""

import numpy as np
import pytest
from scipy.stats import binom

from monitor.detection import parameters
from monitor.detection.baseline import SeriesHypotheses
from monitor.detection.expected_counts import BlockCounts
from monitor.detection.likelihood import (
    BinomialLikelihoodRatio,
    compute_drop_llr,
    compute_recovery_llr,
    compute_sudden_drop_llr,
    compute_threshold_correction,
    estimate_recent_recall,
)

pytestmark = pytest.mark.filterwarnings("error")

RECALL = 0.8
NULL_RECALL = parameters.MIN_HEALTHY_RECALL_RATIO * RECALL
HYPOTHESES = SeriesHypotheses.from_recall(
    np.array([RECALL]),
    np.zeros(1),
    class_index=np.zeros(1, int),
    is_ready=np.ones(1, bool),
    true_positives_per_row=np.zeros(1),
    false_negatives_per_row=np.zeros(1),
    true_positives_per_flag=np.zeros(1),
)


def make_counts(true_positives, false_negatives, *, expected_positives=10, observation_ratio=1, **changes):
    """Return independent, unweighted counts of one series at one hour. The lists are by day, newest first."""
    fields = {
        "true_positives": true_positives,
        "false_negatives": false_negatives,
        "imputed_true_positives": true_positives,
        "max_imputed_true_positives": true_positives,
        "expected_true_positives": expected_positives * RECALL,
        "expected_false_negatives": expected_positives * (1 - RECALL) * observation_ratio,
        "max_observation_ratio": observation_ratio,
        "min_observation_ratio": observation_ratio,
        "weight_inflation": 1,
        "cluster_size": 1,
        "intraday_correlation": 0,
    }
    return BlockCounts(
        **{name: np.full((1, 1, len(true_positives)), values, float) for name, values in (fields | changes).items()},
        case_duration_days=np.ones((1, 1, 1)),
    )


def compute_binomial_llr(true_positives, false_negatives, recall, null_recall, observation_ratio=1):
    """A false negative is observed with probability `observation_ratio`."""
    alternative, null = (
        binom.logpmf(
            true_positives, np.add(true_positives, false_negatives), each / (each + (1 - each) * observation_ratio)
        )
        for each in (recall, null_recall)
    )
    return alternative - null


def compute_block_llr(counts, recall):
    arguments = counts.true_positives, counts.false_negatives, counts.max_observation_ratio, NULL_RECALL
    return BinomialLikelihoodRatio(counts, *arguments).compute_llr(recall).ravel()


@pytest.mark.parametrize("observation_ratio", [1, 0.3, 0.01])
@pytest.mark.parametrize("recall", [0.1, 0.5, 0.95])
def test_llr_of_independent_outcomes_is_binomial(recall, observation_ratio):
    outcomes = [0, 1, 0, 8, 30], [0, 0, 5, 2, 40]
    expected = compute_binomial_llr(*outcomes, recall, NULL_RECALL, observation_ratio)
    assert compute_block_llr(make_counts(*outcomes, observation_ratio=observation_ratio), recall) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(("correlation", "weight_inflation"), [(0.1, 1), (0, 3), (0.05, 2)])
def test_llr_is_divided_by_the_design_effect(correlation, weight_inflation):
    counts = make_counts([30], [20], intraday_correlation=correlation, weight_inflation=weight_inflation)
    design_effect = weight_inflation + correlation * (50 - 1)
    assert compute_block_llr(counts, 0.4) == pytest.approx(
        compute_binomial_llr(30, 20, 0.4, NULL_RECALL) / design_effect
    )


@pytest.mark.parametrize("seed", range(5))
def test_drop_llr_is_a_cusum_statistic(seed, monkeypatch):
    monkeypatch.setattr(parameters, "MAX_TRUE_POSITIVE_LLR", 0)  # leaves only the binomial term
    false_negatives = np.random.default_rng(seed).binomial(1, np.repeat([0.6, 0.2], 15))  # too few to reach a cap
    true_positives = 1 - false_negatives
    statistics = []
    for ratio, penalty in zip(parameters.DROP_RECALL_RATIOS, (parameters.SMALL_DROP_LLR_PENALTY, 0, 0), strict=True):
        cusum = 0
        for llr in compute_binomial_llr(true_positives, false_negatives, ratio * NULL_RECALL, NULL_RECALL)[::-1]:
            cusum = max(cusum, 0) + llr
        statistics.append(cusum - penalty)
    llrs = compute_drop_llr(make_counts(true_positives, false_negatives, expected_positives=1), HYPOTHESES)
    assert llrs.max() == pytest.approx(max(statistics))


@pytest.mark.parametrize(
    ("true_positives", "daily_llr", "count_term_sign"),
    [(0, parameters.MAX_DAILY_LLR, 1), (800, parameters.MAX_BURST_DAILY_LLR, -1)],
    ids=["collapse", "burst"],
)
def test_each_day_adds_at_most_its_cap(true_positives, daily_llr, count_term_sign):
    counts = make_counts([true_positives, 800], [1000, 200], expected_positives=1000)
    llr = compute_drop_llr(counts, HYPOTHESES)[0, 0, 0]
    assert llr == pytest.approx(daily_llr + count_term_sign * parameters.MAX_TRUE_POSITIVE_LLR)


@pytest.mark.parametrize(
    ("true_positives", "false_negatives", "counted_false_negatives"),
    [(1, 9, 9), (8, 50, 2), (3, 50, 7), (1, 0, 0)],
    ids=["collapse", "burst", "both", "lower prior"],
)
def test_sudden_drop_counts_only_false_negatives_that_replace_true_positives(
    true_positives, false_negatives, counted_false_negatives
):
    llr = compute_sudden_drop_llr(make_counts([true_positives], [false_negatives]), HYPOTHESES, 1)
    recall = parameters.DROP_RECALL_RATIOS[-1] * NULL_RECALL
    assert llr.item() == pytest.approx(
        compute_binomial_llr(true_positives, counted_false_negatives, recall, NULL_RECALL)
    )


def test_recovery_llr_is_the_sum_of_the_capped_daily_llrs():
    outcomes = [4, 20, 2, 9], [1, 4, 3, 9]
    llrs, _ = compute_recovery_llr(make_counts(*outcomes), np.array([RECALL]), 0.4, 3)
    daily_llrs = compute_binomial_llr(*outcomes, RECALL, 0.4)[:3]
    assert daily_llrs.max() > parameters.MAX_DAILY_LLR
    assert llrs.ravel() == pytest.approx(np.minimum(daily_llrs, parameters.MAX_DAILY_LLR).cumsum())


@pytest.mark.parametrize(("true_positives", "expected_llr"), [(40, 0), (80, 14 * parameters.MAX_DAILY_LLR)])
def test_absent_false_negatives_are_evidence_only_if_true_positives_recover(true_positives, expected_llr):
    counts = make_counts([true_positives] * 14, [0] * 14, expected_positives=100)
    llrs, has_recovered = compute_recovery_llr(counts, np.array([RECALL]), 0.4, 14)
    assert (llrs.max(), has_recovered.any()) == (expected_llr, expected_llr > 0)


def test_recent_recall_is_corrected_for_unobserved_false_negatives():
    counts = make_counts([30, 30, 999], [5, 5, 0], observation_ratio=0.25)
    assert estimate_recent_recall(counts, 2).item() == pytest.approx(60 / (60 + 10 / 0.25))


def test_dividing_the_budget_raises_the_threshold_by_the_logarithm():
    assert compute_threshold_correction(1) == 0
    assert compute_threshold_correction(1 / 20) == pytest.approx(np.log(20))
    assert -np.log(20) < compute_threshold_correction(20) < 0
