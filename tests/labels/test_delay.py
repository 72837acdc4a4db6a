import numpy as np
import pytest

from monitor.labels.delay import fit_chain_ladder

LAGS = np.arange(0, 24 * 30, 24)
AGES = 24 * np.arange(150)[::-1]


def compute_exponential_cdf(mean_hours):
    return -np.expm1(-(LAGS + 1) / np.reshape(mean_hours, (-1, 1)))


def build_triangle(cohort_sizes, mean_hours):
    return np.rint(cohort_sizes[:, None] * compute_exponential_cdf(mean_hours)).astype(np.int32)[:, None]


def test_development_factors_equal_those_computed_by_hand():
    triangle = np.array([[10, 30, 40], [20, 50, -1], [7, -1, -1]], np.int32)[:, None]
    curves, support = fit_chain_ladder(triangle, np.array([2, 1, 0]), np.arange(3))
    first_factor, second_factor = (30 + 50 + 1) / (10 + 20 + 1), (40 + 1) / (30 + 1)  # with a pseudocount of 1
    assert curves[0] == pytest.approx([1 / (first_factor * second_factor), 1 / second_factor, 1])
    assert support[0].tolist() == [10 + 20 + 7, 30 + 50, 40]


def test_curve_is_one_without_labels_and_zero_before_the_first_label():
    triangle = np.array([[[0, 0, 0], [0, 5, 5]]], np.int32)
    curves, _ = fit_chain_ladder(triangle, np.array([2]), np.arange(3))
    assert curves.tolist() == [[1, 1, 1], [0, 1, 1]]


def test_large_recent_cohorts_do_not_bias_the_curve():
    curves, _ = fit_chain_ladder(build_triangle(np.where(AGES < 240, 50_000, 1000), 100), AGES, LAGS)
    assert curves == pytest.approx(compute_exponential_cdf(100), abs=0.003)


def test_lags_beyond_the_age_of_a_cohort_are_not_read():
    triangle = build_triangle(np.full(len(AGES), 100), 100)
    corrupted = np.where(AGES[:, None, None] < LAGS, 10**6, triangle)
    np.testing.assert_equal(fit_chain_ladder(triangle, AGES, LAGS), fit_chain_ladder(corrupted, AGES, LAGS))


def test_curve_follows_a_change_of_the_delay_distribution():
    triangle = build_triangle(np.full(len(AGES), 1000), np.where(AGES < 24 * 90, 20, 150))
    curves, _ = fit_chain_ladder(triangle, AGES, LAGS)
    assert curves == pytest.approx(compute_exponential_cdf(20), abs=0.003)
