from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest

from monitor.alerts.rules import daily
from monitor.alerts.state import AlertState
from monitor.counts import Counts
from monitor.demo.stream import Incident, Stream
from monitor.results import AlertKey
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model
from tests.support.rule_runner import run_daily_rules, run_rule_step
from tests.support.simulation import MONDAY, OverdispersedStream, Shift, Simulation

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

COSTS = {"false_negative": 1000, "false_positive": 50}


def filter_by_name(name, alerts):
    return [alert for alert in alerts if alert.key.name == name]


def get_episode_bounds(alert):
    return tuple(time and (floor_to_hour(time) - MONDAY) / 24 for time in (alert.since, alert.until))


@pytest.mark.parametrize(("per_day", "lag"), [(2, 0), (200, 168)])
def test_healthy_stream_fires_nothing(per_day, lag):
    model = make_model(costs={"false_negative": 1, "false_positive": 1}, capacity={"alerts_per_day": 1.5 * per_day})
    assert run_daily_rules(OverdispersedStream(80, per_day, unflagged_lag_hours=lag).generate_counts(), model) == ()


def test_recall_low_fires_from_first_week():
    (alert,) = run_daily_rules(OverdispersedStream(10, separation=1.7).generate_counts(), make_model())
    assert alert.key == AlertKey("RecallLow", "positive")
    assert get_episode_bounds(alert)[0] <= 7
    assert alert.until is None
    assert "live threshold of 0.5" in alert.explanation.summary
    assert "Set the threshold to 0." in alert.explanation.action


def test_random_scores_fire_model_unfit_and_not_recall_low():
    counts = OverdispersedStream(20, separation=2, incidents=(Incident(0, separation=0),)).generate_counts()
    alerts = run_daily_rules(counts, make_model(costs=COSTS))
    assert [alert.key.name for alert in alerts] == ["ModelUnfit"]
    assert "beats flagging nothing" in alerts[0].explanation.summary


def test_floor_beyond_capacity_fires_model_unfit():
    counts = OverdispersedStream(10).generate_counts()
    for alerts_per_day, expected in (20, 1), (100, 0):
        model = make_model(capacity={"alerts_per_day": alerts_per_day}, alerts={"min_recall": 0.7})
        assert len(filter_by_name("ModelUnfit", run_daily_rules(counts, model))) == expected


def test_recommended_threshold_resolves_alerts():
    stream = Stream(start=hour_to_datetime(MONDAY), days=26, rows_per_day=5000, separation=2)
    rows = stream.generate_rows()
    alerts = run_daily_rules(aggregate_rows(rows[:70_000], make_model()), make_model(costs=COSTS))
    recommended_threshold = float(
        filter_by_name("ThresholdCostly", alerts)[0].explanation.action.split()[4].rstrip(":")
    )
    rows["flagged"] = rows.score > np.where(rows.id < 70_000, 0.5, recommended_threshold)
    model = make_model({"decision": "flagged"}, costs=COSTS)
    alerts = run_daily_rules(aggregate_rows(rows, model), model)
    assert sorted(alert.key.name for alert in alerts) == ["RecallLow", "ThresholdCostly"]
    assert all(14 < get_episode_bounds(alert)[1] <= 20 for alert in alerts)


@pytest.mark.parametrize("capacity", [{"alerts_per_day": 55}, {"false_alarms_per_day": 10}])
def test_overload_is_one_episode(capacity):
    counts = OverdispersedStream(50, incidents=(Incident(15, 30, shift=3),)).generate_counts()
    (alert,) = filter_by_name("CapacityExceeded", run_daily_rules(counts, make_model(capacity=capacity)))
    assert 15 < get_episode_bounds(alert)[0] <= 22
    assert 30 < get_episode_bounds(alert)[1] <= 42
    assert "Set the threshold to" in alert.explanation.action


def test_one_day_burst_is_not_an_overload():
    counts = OverdispersedStream(30, incidents=(Incident(20, 21, prior_factor=20),)).generate_counts()
    assert not filter_by_name("CapacityExceeded", run_daily_rules(counts, make_model(capacity={"alerts_per_day": 70})))


@pytest.mark.parametrize("factor", [3, 0.3])
def test_prior_shift_does_not_fire_calibration_drift(factor):
    (alert,) = run_daily_rules(
        OverdispersedStream(95, incidents=(Incident(35, 65, prior_factor=factor),)).generate_counts(), make_model()
    )
    assert alert.key == AlertKey("PriorShift", "positive")
    assert 35 < get_episode_bounds(alert)[0] <= 50
    assert get_episode_bounds(alert)[1] > 65


def test_training_prior_needs_no_reference():
    (alert,) = run_daily_rules(OverdispersedStream(10).generate_counts(), make_model(training={"prior": 0.002}))
    assert "0.2% in training" in alert.explanation.summary


@pytest.mark.parametrize(
    ("incident", "expected"),
    [(Incident(32, prior_factor=4), 1), *((Incident(32, shift=shift), 0) for shift in (0.5, 2, -2))],
)
def test_without_labels_only_higher_prior_fires_prior_shift(incident, expected):
    counts = OverdispersedStream(55, 200, labels_end_day=30, incidents=(incident,)).generate_counts()
    assert len(filter_by_name("PriorShift", run_daily_rules(counts, make_model()))) == expected


def test_shifted_scores_fire_calibration_drift():
    (alert,) = run_daily_rules(
        OverdispersedStream(95, incidents=(Incident(35, 60, shift=-2),)).generate_counts(), make_model()
    )
    assert alert.key.name == "CalibrationDrift"
    assert 35 < get_episode_bounds(alert)[0] <= 49
    assert get_episode_bounds(alert)[1] > 60


@pytest.mark.parametrize("first_day", [36, 40, 44])
def test_calibration_drift_neither_opens_nor_persists_long_after_recovery(first_day):
    recovery_day = first_day + 10
    counts = OverdispersedStream(
        85, 60, incidents=(Incident(first_day, recovery_day, separation=0.5),)
    ).generate_counts()
    for alert in filter_by_name("CalibrationDrift", run_daily_rules(counts, make_model())):
        since, until = get_episode_bounds(alert)
        assert since < recovery_day + 7
        assert until <= recovery_day + 21


def test_multiclass_model_gets_prior_and_capacity_alerts():
    shift = Shift(35, prior_factor=4, of_class=2)
    simulation = Simulation(days=55, positives_per_day=(40, 30), shifts=(shift,))
    alerts = run_daily_rules(simulation.generate_counts(), simulation.make_model(capacity={"alerts_per_day": 130}))
    assert {alert.key for alert in alerts} == {AlertKey("PriorShift", "c2"), AlertKey("CapacityExceeded")}


FAULTY_STREAM = {"separation": 2, "incidents": (Incident(30, prior_factor=4, shift=-2),)}
STRICT_SETTINGS = {"costs": COSTS, "capacity": {"alerts_per_day": 0.2}, "alerts": {"min_recall": 0.9}}


@pytest.mark.parametrize("missing", ["unknown", "negative"])
def test_missing_data_resolves_nothing(missing):
    model = make_model(outcomes={"missing": missing}, costs=COSTS)
    for stream in OverdispersedStream(50, **FAULTY_STREAM), OverdispersedStream(75, labels_end_day=50, **FAULTY_STREAM):
        alerts = run_daily_rules(stream.generate_counts(), model, until=hour_to_datetime(MONDAY + 75 * 24))
        assert len(alerts) == 4
        assert all(alert.until is None for alert in alerts)


def test_outage_does_not_resolve_overload():
    complete = OverdispersedStream(45).generate_counts()
    counts = Counts(
        complete.layout, {day: cells for day, cells in complete.days.items() if not 15 < day - MONDAY // 24 < 30}
    )
    (alert,) = run_daily_rules(counts, make_model(capacity={"alerts_per_day": 25}))
    assert alert.until is None


def test_incremental_evaluation_equals_single_evaluation():
    counts, model = (
        OverdispersedStream(45, unflagged_lag_hours=48, **FAULTY_STREAM).generate_counts(),
        make_model(**STRICT_SETTINGS),
    )
    alerts = run_daily_rules(counts, model)
    assert len(alerts) >= 3
    assert all(alert.since.hour == 0 for alert in alerts)
    assert run_daily_rules(counts, model, step=17) == alerts


def test_labels_after_evaluation_time_are_ignored():
    stream = Stream(start=hour_to_datetime(MONDAY), days=20, separation=2, unflagged_lag_hours=48)
    model, at = make_model(costs=COSTS), stream.start + timedelta(days=18)
    expected = run_daily_rules(aggregate_rows(stream.generate_rows(), model, at), model, until=at)
    assert expected
    assert run_daily_rules(aggregate_rows(stream.generate_rows(), model), model, until=at) == expected


def test_removing_setting_resolves_its_alert():
    counts = OverdispersedStream(10).generate_counts()
    (alert,) = run_daily_rules(counts, make_model(capacity={"alerts_per_day": 10}))
    state, hours = AlertState(episodes=(alert,)), Period(MONDAY + 241, MONDAY + 242)
    state = run_rule_step(daily.evaluate_daily_checks, state, counts, make_model(), None, hours)
    assert state.episodes == (replace(alert, until=hour_to_datetime(hours.end), resolution="config_changed"),)


def test_recurring_overload_does_not_flap():
    incidents = tuple(Incident(day, day + 4, prior_factor=6) for day in range(7, 75, 16))
    alerts = run_daily_rules(
        OverdispersedStream(80, incidents=incidents).generate_counts(), make_model(capacity={"alerts_per_day": 70})
    )
    assert [alert.until is None for alert in filter_by_name("CapacityExceeded", alerts)] == [False, True]
