from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit, logit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from monitor.counts import Grid
from monitor.stats import calibration
from monitor.stats.drift import align_histograms
from tests.support.scores import make_histogram

GRID = Grid("probability")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def simulate_rows(seed=0, size=40_000, true_log_odds=lambda links: 0.7 * links - 1):
    random = np.random.default_rng(seed)
    links = random.normal(-3, 2, size)
    return links, random.random(size) < expit(true_log_odds(links))


@pytest.mark.parametrize(
    ("score_type", "unit"), [("probability", 1), ("percent", 1), ("margin", 1e-4), ("margin", 1e5)]
)
def test_platt_equals_logistic_regression(score_type, unit):
    links, labels = simulate_rows()
    scores = Grid(score_type).invert_link(links * unit)
    grid = Grid.from_scores(score_type, scores)
    platt = calibration.fit_platt(make_histogram(scores, labels, grid), grid)
    oracle = LogisticRegression(C=1e9, tol=1e-8).fit(links[:, None], labels)
    assert platt.input == ("score" if score_type == "margin" else "log_odds")
    assert (platt.slope * unit, platt.intercept) == pytest.approx((oracle.coef_[0, 0], oracle.intercept_[0]), abs=0.005)


def test_isotonic_equals_scikit_learn():
    links, labels = simulate_rows()
    scores = expit(links.round(0) + 0.01)
    isotonic = calibration.fit_isotonic(make_histogram(scores, labels))
    oracle = IsotonicRegression().fit(scores, labels)
    assert np.interp(scores, isotonic.scores, isotonic.probabilities) == pytest.approx(oracle.predict(scores))


@pytest.mark.parametrize(
    ("true_log_odds", "expected"),
    [(lambda links: 0.7 * links - 1, False), (lambda links: 3.0 * (links > -1) - 4, True)],
)
def test_holdout_log_loss_selects_the_calibrator(true_log_odds, expected):
    samples = (simulate_rows(seed, true_log_odds=true_log_odds) for seed in (1, 2))
    training, holdout = (make_histogram(expit(links), labels) for links, labels in samples)
    calibrators = calibration.fit_isotonic(training), calibration.fit_platt(training, GRID)
    assert calibration.has_lower_log_loss(*calibrators, holdout, GRID) is expected


def test_both_calibrators_invert_to_the_true_score():
    links, labels = simulate_rows(size=100_000)
    histogram = make_histogram(expit(links), labels)
    for calibrator in (calibration.fit_platt(histogram, GRID), calibration.fit_isotonic(histogram)):
        score = calibration.invert_calibrator(calibrator, 0.1, histogram, GRID)
        assert expit(0.7 * logit(score) - 1) == pytest.approx(0.1, abs=0.015)
        assert calibration.calibrate_scores(calibrator, score, GRID) == pytest.approx(0.1)


def test_insufficient_labels_give_no_calibrator():
    links, labels = simulate_rows(size=60)
    histogram = make_histogram(expit(links), labels)
    assert calibration.fit_platt(histogram, GRID) is None
    assert calibration.fit_isotonic(replace(histogram, positives=None)) is None


SCORES = st.sampled_from([0.0, 1.0, 1e-200, 1 - 1e-16, 0.5]) | st.floats(0, 1)


@given(st.lists(st.tuples(SCORES, st.integers(0, 300), st.integers(0, 300)), min_size=1, max_size=6))
def test_calibrators_are_finite_and_preserve_the_prior_for_any_scores(cells):
    values, positives, negatives = (np.array(column) for column in zip(*cells, strict=True))
    if min(positives.sum(), negatives.sum()) < calibration.MIN_CALIBRATION_LABELS:
        return
    scores = np.concatenate([values.repeat(positives), values.repeat(negatives)])
    labels = np.arange(len(scores)) < positives.sum()
    histogram = make_histogram(scores, labels)
    for calibrator in filter(None, [calibration.fit_platt(histogram, GRID), calibration.fit_isotonic(histogram)]):
        probabilities = calibration.calibrate_scores(calibrator, histogram.mean_scores, GRID)
        assert probabilities @ histogram.weights == pytest.approx(labels.sum(), rel=0.001)
        assert 0 <= calibration.invert_calibrator(calibrator, 0.3, histogram, GRID) <= np.nextafter(1, 2)


def simulate_histogram(seed, prior=0.02, transform=lambda links: links):
    random = np.random.default_rng(seed)
    labels = random.random(50_000) < prior
    links = 2.5 * (random.normal(size=len(labels)) + 2.5 * labels - 1.25) + np.log(0.02 / 0.98)
    return make_histogram(expit(transform(links)), labels)


def test_calibration_error_interval_contains_zero_for_calibrated_scores():
    assert (
        sum(
            calibration.estimate_calibration_error(simulate_histogram(seed), Grid("probability")).low == 0
            for seed in range(10)
        )
        >= 9
    )


def test_a_prior_shift_is_not_a_calibration_shift():
    shift = calibration.compute_calibration_shift(
        *align_histograms(simulate_histogram(1, prior=0.1), simulate_histogram(2)), tolerance=1.5
    )
    assert not shift.is_significant
    assert shift.odds_factor < 1.2
    assert shift.observed_rate == pytest.approx(shift.expected_rate, rel=0.25)


@pytest.mark.parametrize("transform", [lambda links: links + 1.5, lambda links: links / 2, lambda links: 3 * links])
def test_shifted_or_scaled_scores_are_a_calibration_shift(transform):
    shift = calibration.compute_calibration_shift(
        *align_histograms(simulate_histogram(1, transform=transform), simulate_histogram(2)), tolerance=1.5
    )
    assert shift.is_significant
    assert shift.odds_factor > 1.5
