import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import ks_2samp

from monitor.stats import drift
from tests.support.scores import make_histogram

RANDOM = np.random.default_rng(0)
REFERENCE, CURRENT = expit(RANDOM.normal(-4, 2, 30_000)), expit(RANDOM.normal(-3, 2, 20_000))


def make_aligned_histograms(current, reference):
    return drift.align_histograms(*(make_histogram(scores, np.zeros(len(scores))) for scores in (current, reference)))


def test_psi_and_ks_statistic_match_unbinned_values():
    deciles = np.quantile(REFERENCE, np.arange(1, 10) / 10)
    current, reference = (
        np.bincount(np.searchsorted(deciles, scores)) / len(scores) for scores in (CURRENT, REFERENCE)
    )
    assert drift.compute_psi(*make_aligned_histograms(CURRENT, REFERENCE)) == pytest.approx(
        (current - reference) @ np.log(current / reference), abs=0.01
    )
    assert drift.compute_ks_statistic(*make_aligned_histograms(CURRENT, REFERENCE)) == pytest.approx(
        ks_2samp(CURRENT, REFERENCE).statistic, abs=0.003
    )


def test_identical_scores_have_zero_drift():
    assert (
        drift.compute_psi(*make_aligned_histograms(REFERENCE, REFERENCE))
        == drift.compute_ks_statistic(*make_aligned_histograms(REFERENCE, REFERENCE))
        == 0
    )


def test_a_change_of_a_constant_score_is_drift():
    histograms = make_aligned_histograms(np.full(500, 0.4), np.full(500, 0.1))
    assert drift.compute_psi(*histograms) > 1
    assert drift.compute_ks_statistic(*histograms) == 1


def test_band_fractions_match_the_rows_within_their_bounds():
    current = np.append(CURRENT, [0, 1, 1])
    bands = drift.compute_score_bands(*make_aligned_histograms(current, REFERENCE))
    assert (bands[0].high, bands[-1].low) == (0, 1)
    assert 20 < len(bands) < 36
    for band in bands:
        assert band.fraction == pytest.approx(((band.low <= current) & (current <= band.high)).mean())
        assert band.reference_fraction == pytest.approx(((band.low <= REFERENCE) & (band.high >= REFERENCE)).mean())
