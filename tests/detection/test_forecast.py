import pytest

from monitor.counts import Counts
from monitor.detection.forecast import forecast_detection_delay_hours
from monitor.time_utils import hour_to_datetime
from tests.support.simulation import Simulation

pytestmark = pytest.mark.filterwarnings("error")


def forecast_delay_hours(recall_after, **settings):
    simulation = Simulation(days=56, rings_per_year=0, **settings)
    at = hour_to_datetime(simulation.period.end)
    return forecast_detection_delay_hours(simulation.generate_counts(), simulation.make_model(), at, recall_after)


def test_forecast_is_near_the_delays_of_the_benchmark():
    assert forecast_delay_hours(0, positives_per_day=200) <= 3
    assert 36 <= forecast_delay_hours(0.4) <= 72
    assert 7 * 24 <= forecast_delay_hours(0.4, unflagged_lag_hours=168) <= 12 * 24


def test_forecast_is_none_without_a_drop():
    assert forecast_delay_hours(0.79) is None


def test_forecast_is_none_without_rows():
    simulation = Simulation(days=1)
    counts, at = Counts(simulation.generate_counts().layout), hour_to_datetime(simulation.start)
    assert forecast_detection_delay_hours(counts, simulation.make_model(), at, 0) is None
