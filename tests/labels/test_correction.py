"""The correction of exact expected sums must return the matrix that they were derived from."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.labels.correction import ConfusionSums, LabelingParameters, estimate_confusion, redistribute_overflow
from monitor.stats.classification import make_zero_overdispersion

pytestmark = pytest.mark.filterwarnings("error")

TRUE_COUNTS = np.array([[90_000.0, 1000], [400, 1600]])  # [label, decision]; class 0 is the background
COMPLETE = np.ones(2)


def estimate_from_expected_sums(
    *, minority_fraction=COMPLETE, background_fraction=COMPLETE, label_rate=COMPLETE, is_positive_only=False, **changes
):
    """Each array is by decision. A row is labeled with probability `label_rate` times its arrived fraction."""
    background_fraction = np.multiply(background_fraction, not is_positive_only)
    labels = TRUE_COUNTS * np.array([background_fraction, minority_fraction]) * label_rate
    row_counts = TRUE_COUNTS.sum(axis=0)
    sums = ConfusionSums(
        label_count=labels,
        label_weight=labels,
        ipw_sum=labels,
        ipw_squared_sum=labels,
        row_count=row_counts,
        row_weight=row_counts,
        minority_exposure=row_counts * minority_fraction,
        background_exposure=row_counts * background_fraction,
        background_ipw_sum=labels[0],
        presumed_row_count=np.zeros(2),
        presumed_weight=np.zeros(2),
    )
    parameters = {
        "background": 0,
        "label_rate": np.array(label_rate),
        "missing_means_negative": np.full(2, is_positive_only),
        "is_stalled": np.full(2, False),
        "has_delay_curve": np.full(2, True),
        "curve_label_count": np.full(2, 1e12),
        "tail_relative_variance": np.zeros(2),
        "has_label_probabilities": False,
    }
    return estimate_confusion(sums, LabelingParameters(**parameters | changes), make_zero_overdispersion(2))


@pytest.mark.parametrize(
    "labeling",
    [
        {},
        {"minority_fraction": [0.25, 0.9], "background_fraction": [0.25, 0.9]},
        {"minority_fraction": [0.6, 0.9], "background_fraction": [0.1, 0.3]},
        {"label_rate": [0.1, 1]},
        {"label_rate": [0.2, 0.8], "minority_fraction": [0.5, 1], "background_fraction": [0.3, 0.7]},
        {"minority_fraction": [0.3, 0.8], "is_positive_only": True},
    ],
    ids=["complete", "delayed", "slow negatives", "sampled", "sampled and delayed", "positives only"],
)
def test_expected_sums_give_the_true_matrix(labeling):
    confusion = estimate_from_expected_sums(**labeling)
    assert confusion.counts == pytest.approx(TRUE_COUNTS)
    assert confusion.estimate_recall(1).value == pytest.approx(0.8)


def test_kish_weight_is_the_inverse_of_the_label_probability():
    confusion = estimate_from_expected_sums(label_rate=[0.1, 1], minority_fraction=[0.5, 1])
    assert confusion.kish_weights == pytest.approx(np.array([[10, 1], [20, 1]]))


def test_delay_curve_from_few_labels_adds_its_binomial_variance():
    confusion = estimate_from_expected_sums(minority_fraction=[0.5, 1], curve_label_count=np.full(2, 99))
    pending_count, relative_variance = 200, 0.5 * 0.5 / 100 / 0.5**2
    variance = confusion.kish_weights[1, 0] * confusion.counts[1, 0]
    assert variance == pytest.approx(2 * 400 + pending_count**2 * relative_variance)


@pytest.mark.parametrize(
    "labeling",
    [
        {"minority_fraction": [0.01, 1], "background_fraction": [0.01, 1]},
        {"label_rate": [0, 1]},
        {"minority_fraction": [0.5, 1], "has_delay_curve": np.array([False, True])},
    ],
    ids=["too recent", "never labeled", "no delay curve"],
)
def test_recall_is_undefined_if_the_unflagged_rows_are_not_estimable(labeling):
    confusion = estimate_from_expected_sums(**labeling)
    assert confusion.is_estimable.tolist() == [False, True]
    assert confusion.estimate_recall(1).value is None


def test_overflow_moves_equally_to_both_adjacent_bins():
    result = redistribute_overflow(np.array([0.0, 0, 9, 0, 0]), np.array([0.0, 0, 1, 0, 0]), np.full(5, 5.0))
    assert result.tolist() == [0, 2, 5, 2, 0]


@settings(max_examples=30)
@given(st.lists(st.lists(st.integers(0, 20), min_size=3, max_size=3), min_size=1, max_size=8))
def test_redistribution_keeps_the_total_within_the_bounds_of_each_bin(bins):
    observed, pending, capacity = np.array(bins, float).T
    result = redistribute_overflow(observed + pending, observed, observed + capacity)
    assert ((observed <= result) & (result <= observed + capacity)).all()
    assert result.sum() == pytest.approx(observed.sum() + min(pending.sum(), capacity.sum()))
