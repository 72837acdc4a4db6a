import numpy as np
import pytest

from monitor.labels.events import Blocks, DecisionGroup, Events, LabelKind
from monitor.labels.reference_delay import (
    EmpiricalDelayCurves,
    LabelArrivalModel,
    correct_truncation,
    get_arrived_fractions,
    get_curve_indexes,
)
from tests.support.rows import make_model

HOUR_COUNT = 14 * 24
LAG_PROBABILITIES = {0: 0.5, 30: 0.3, 200: 0.2}


def make_events(weights_by_kind, hourly_weights=1.0):
    """Return each hour's expected labels, including those that arrive after HOUR_COUNT."""
    kind, hour, lag = (
        axis.ravel() for axis in np.meshgrid(list(weights_by_kind), np.arange(HOUR_COUNT), list(LAG_PROBABILITIES))
    )
    weight = np.array([weights_by_kind[each] for each in kind]) * [LAG_PROBABILITIES[each] for each in lag]
    weight *= np.broadcast_to(hourly_weights, HOUR_COUNT)[hour]
    return Events(kind, hour, lag, weight, weight)


def test_truncation_correction_restores_the_total_of_each_lag():
    hourly_weights = np.random.default_rng(0).uniform(1, 3, HOUR_COUNT)
    arrived = make_events({0: 1}, hourly_weights).select_arrived_before(HOUR_COUNT)
    corrected = correct_truncation(arrived, hourly_weights, HOUR_COUNT)
    assert arrived.weight.sum() < 0.9 * hourly_weights.sum()
    for lag, probability in LAG_PROBABILITIES.items():
        assert corrected.weight[corrected.lag == lag].sum() == pytest.approx(probability * hourly_weights.sum())


@pytest.mark.parametrize("day_count", [0, 20], ids=["windows", "days"])
def test_arrived_fraction_of_a_block_is_the_mean_over_its_hours(day_count):
    curves, blocks = (
        EmpiricalDelayCurves.from_events(make_events({0: 100}), 1),
        Blocks(np.array([990, 1000]), day_count),
    )
    expected = [
        [
            np.mean(
                [
                    sum(probability for lag, probability in LAG_PROBABILITIES.items() if scored + lag <= hour)
                    for scored in range(start, min(start + 24, hour + 1))
                ]
            )
            for start in start_hours
        ]
        for hour, start_hours in zip(blocks.hours, blocks.start_hours, strict=True)
    ]
    late, typical, early = (
        get_arrived_fractions(curve, get_curve_indexes(blocks))[0]
        for curve in (curves.late, curves.typical, curves.early)
    )
    assert np.broadcast_to(typical, blocks.start_hours.shape) == pytest.approx(np.array(expected), abs=1e-4)
    assert ((late <= typical) & (typical <= early)).all()


def test_sampling_rate_is_the_labeled_fraction_of_each_group():
    labels = make_events(
        {
            LabelKind.FALSE_NEGATIVE: 1,
            LabelKind.TRUE_NEGATIVE: 99,
            LabelKind.TRUE_POSITIVE: 6,
            LabelKind.FALSE_POSITIVE: 2,
        }
    )
    arrival = LabelArrivalModel.from_events(labels, HOUR_COUNT * np.array([1000, 10]), make_model(), HOUR_COUNT)
    assert arrival.sampling_rate[DecisionGroup.UNFLAGGED] == pytest.approx(0.1)
    assert arrival.sampling_rate[DecisionGroup.FLAGGED] == pytest.approx(0.8)
    assert arrival.label_rate[LabelKind.TRUE_POSITIVE] == pytest.approx(0.6)
