from dataclasses import replace

import numpy as np
import pytest

from monitor.detection.baseline import BaselineEstimator, EstimatorCache
from monitor.time_utils import Period
from tests.support.simulation import Simulation, censor_counts

pytestmark = pytest.mark.filterwarnings("error")


def fit_baseline(**settings):
    simulation = Simulation(**{"days": 28, "positives_per_day": 500, "rings_per_year": 0} | settings)
    estimator = BaselineEstimator(
        simulation.generate_counts(), simulation.make_model(), simulation.period, with_slices=False
    )
    return estimator.get_baseline(simulation.period.end // 24)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"unflagged_lag_hours": 100},
        {"audit_rate": 0.1},
        {"audit_rate": 0.1, "logs_audit_rate": True},
        {"audit_rate": 0.1, "unflagged_lag_hours": 100},
        {"positives_only": True, "unflagged_lag_hours": 100},
    ],
)
def test_immature_or_sampled_reference_gives_the_true_recall(settings):
    assert fit_baseline(**settings).overall.recall[0] == pytest.approx(0.8, abs=0.025)


def test_repeated_rows_of_a_case_count_as_one_positive():
    assert fit_baseline(positives_per_day=10).effective_unit[0, 0] == 1
    assert fit_baseline(positives_per_day=10, rows_per_case=48).effective_unit[0, 0] == pytest.approx(48, rel=0.2)
    assert fit_baseline(positives_per_day=10, rows_per_case=48, hours_per_case=48).case_duration_days[0] == 2


def test_cached_fits_equal_those_of_a_new_estimator_on_censored_counts():
    simulation = Simulation(days=60, flagged_lag_hours=3, unflagged_lag_hours=120, slices=(3,))
    counts, model = simulation.generate_counts(), simulation.make_model()
    period = Period(simulation.start, simulation.start + 24 * 14)
    estimator = BaselineEstimator(counts, model, period, with_slices=True)
    expected_by_day = {
        day: BaselineEstimator(censor_counts(counts, 24 * day), model, period, with_slices=True).get_baseline(day)
        for day in range(period.end // 24, period.end // 24 + 45, 3)
    }
    for day, expected in 2 * list(expected_by_day.items()):
        np.testing.assert_allclose(estimator.get_baseline(day).delay_curves.typical, expected.delay_curves.typical)
        np.testing.assert_allclose(estimator.get_baseline(day).slices.recall, expected.slices.recall)


@pytest.mark.parametrize("changed", ["counts", "model", "reference"])
def test_cached_estimator_is_reused_only_for_the_same_arguments(changed):
    simulation, cache = Simulation(days=2), EstimatorCache()
    arguments = {
        "counts": simulation.generate_counts(),
        "model": simulation.make_model(),
        "reference": simulation.period,
    }
    other_arguments = {
        "counts": replace(simulation, seed=1).generate_counts(),
        "model": replace(simulation, positives_only=True).make_model(),
        "reference": Period(simulation.start, simulation.start + 24),
    }
    estimator = cache.get_estimator(**arguments)
    assert cache.get_estimator(**arguments) is estimator
    assert cache.get_estimator(**arguments | {changed: other_arguments[changed]}) is not estimator
