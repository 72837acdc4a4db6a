import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import binomtest

from monitor.stats.intervals import (
    WeightedCount,
    compute_proportion_bounds,
    compute_wilson_interval,
    estimate_overdispersion,
    estimate_proportion,
)


def make_weighted_count(label_count, kish_weight=1.0):
    return WeightedCount(label_count * kish_weight, np.full(np.shape(label_count), kish_weight))


@pytest.mark.parametrize(("successes", "total"), [(0, 5), (5, 5), (3, 1000), (70, 140)])
def test_wilson_interval_matches_scipy(successes, total):
    assert compute_wilson_interval(successes / total, total) == pytest.approx(
        binomtest(successes, total).proportion_ci(method="wilson"), abs=1e-7
    )


def test_a_proportion_of_zero_trials_is_undefined():
    assert estimate_proportion(0, 0).value is None


@pytest.mark.parametrize("audited_count", [2, 10, 100])
def test_interval_has_nominal_coverage_with_unequal_label_weights(audited_count):
    random = np.random.default_rng(0)
    true_positives, false_negatives = random.poisson(800 * audited_count, 4000), random.poisson(audited_count, 4000)
    _, low, high = compute_proportion_bounds(
        make_weighted_count(true_positives), make_weighted_count(false_negatives, 200.0)
    ).T
    assert 0.93 < ((low <= 0.8) & (high >= 0.8)).mean() < 0.97


@pytest.mark.parametrize(("deviation", "step"), [(0, 0), (0.3, 0), (0, -3)])
def test_overdispersion_measures_daily_variance_and_ignores_a_level_shift(deviation, step):
    random = np.random.default_rng(0)
    log_odds = random.normal(1, deviation, (60, 200)) + step * (np.arange(60) > 40)[:, None]
    successes = random.binomial(400, expit(log_odds))
    assert estimate_overdispersion(
        make_weighted_count(successes), make_weighted_count(400 - successes)
    ).mean() == pytest.approx(deviation**2, rel=0.25, abs=0.002)
