import numpy as np
import pytest
from scipy.special import expit, logit

from monitor.counts import Grid
from monitor.stats import prior
from monitor.stats.drift import align_histograms
from monitor.stats.intervals import UNDEFINED, Estimate
from tests.support.scores import make_histogram

SEPARATION = 2.326  # ROC-AUC 0.95
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def simulate_histogram(random, fraction, shift=0.0, size=100_000, decimals=17):
    labels = random.random(size) < fraction
    signal = random.normal(size=size) + SEPARATION * labels + shift
    return make_histogram(expit(SEPARATION * (signal - SEPARATION / 2) + logit(0.01)).round(decimals), labels)


def fit_mixture(current, reference):
    return prior.estimate_label_free_prior(*align_histograms(current, reference), Grid("probability"))


def test_a_tripled_prior_is_estimated_without_labels():
    random = np.random.default_rng(0)
    fits = [fit_mixture(simulate_histogram(random, 0.03), simulate_histogram(random, 0.01)) for _ in range(10)]
    assert np.median([abs(fit.prior.value / 0.03 - 1) for fit in fits]) < 0.1
    assert sum(fit.prior.low < 0.03 < fit.prior.high for fit in fits) >= 9


@pytest.mark.parametrize("decimals", [1, 2])
def test_prior_is_estimated_from_rounded_scores(decimals):
    random = np.random.default_rng(0)
    fits = [
        fit_mixture(*(simulate_histogram(random, fraction, decimals=decimals) for fraction in (0.03, 0.01)))
        for _ in range(10)
    ]
    assert np.median([fit.prior.value for fit in fits]) == pytest.approx(0.03, rel=0.2)  # ties carry less information
    assert sum(fit.prior.low < 0.03 < fit.prior.high for fit in fits) >= 8


def test_small_drift_widens_the_interval_and_large_drift_makes_it_undefined():
    random = np.random.default_rng(0)
    reference = simulate_histogram(random, 0.01)
    stable, drifted, far_drifted = (
        fit_mixture(simulate_histogram(random, 0.01, shift), reference) for shift in (0, 0.1, 1)
    )
    assert drifted.prior.low < 0.01 < drifted.prior.high
    assert drifted.prior.high - drifted.prior.low > 2 * (stable.prior.high - stable.prior.low)
    assert far_drifted.prior == UNDEFINED
    assert far_drifted.misfit > drifted.misfit > stable.misfit


def test_prior_is_undefined_for_constant_scores_or_a_small_reference():
    random = np.random.default_rng(0)
    constant = make_histogram(np.full(1000, 0.2), np.arange(1000) < 100)
    assert fit_mixture(constant, constant).prior == UNDEFINED
    assert (
        fit_mixture(simulate_histogram(random, 0.01, size=1000), simulate_histogram(random, 0.01, size=500)).prior
        == UNDEFINED
    )


def test_ratio_and_odds_ratio():
    fraction = Estimate(0.03, 0.02, 0.04)
    assert tuple(vars(prior.estimate_ratio(fraction, Estimate(0.01))).values()) == pytest.approx((3, 2, 4))
    assert prior.estimate_odds_ratio(fraction, Estimate(0.5)).value == pytest.approx(0.03 / 0.97)
    uncertain = prior.estimate_ratio(fraction, Estimate(0.01, 0.005, 0.015))
    assert uncertain.low < 2
    assert uncertain.high > 4
    assert (
        prior.estimate_ratio(fraction, Estimate(0.0, 0.0, 0.1))
        == prior.estimate_ratio(UNDEFINED, fraction)
        == UNDEFINED
    )


def test_prior_is_undefined_if_its_interval_contains_zero_and_the_reference_prior():
    random = np.random.default_rng(0)
    reference = simulate_histogram(random, 0.01)
    fits = [fit_mixture(simulate_histogram(random, 0.01, size=300), reference) for _ in range(30)]
    assert sum(fit.prior == UNDEFINED and not fit.has_drifted for fit in fits) >= 15
    assert all(fit.prior.low > 0 or fit.prior.high < 0.011 for fit in fits if fit.prior != UNDEFINED)
    assert (
        fit_mixture(simulate_histogram(random, 0), reference).prior.high < 0.005
    )  # a significantly lower prior is defined
