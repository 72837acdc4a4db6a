from dataclasses import replace

import numpy as np
import pytest

from monitor.alerts.rules import catch_rate, labels_stalled, recall
from monitor.alerts.state import AlertState
from monitor.counts import CountsChange
from monitor.demo.stream import Incident, Stream
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model
from tests.support.rule_runner import get_episode_days, run_rule, run_rule_step
from tests.support.simulation import (
    FLAGGED,
    UNFLAGGED,
    Shift,
    Simulation,
    delay_weekend_reviews,
    make_all_negative_feed,
    make_batch_feed,
    make_stalled_feed,
)

pytestmark = pytest.mark.filterwarnings("error")

HEALTHY_SIMULATION = Simulation(days=70, positives_per_day=50, rings_per_year=0, seed=1)
LATE_LABELS = {"flagged_lag_hours": 3, "unflagged_lag_hours": 7 * 24}


def run_collapse_rule(**changes):
    simulation = replace(HEALTHY_SIMULATION, **changes)
    return get_episode_days(run_rule(recall.evaluate_recall_collapse, simulation), simulation)


def get_firing_days(rows, model):
    counts = aggregate_rows(rows, model)
    reference = Period(counts.span.start, counts.span.start + 24 * 28)
    hours = Period(reference.end, counts.span.end)
    state = run_rule_step(recall.evaluate_recall_collapse, AlertState(), counts, model, reference, hours)
    return [(floor_to_hour(alert.since) - reference.start) / 24 for alert in state.episodes]


@pytest.mark.parametrize(
    ("stream", "days"),
    [
        ({}, 3),
        (LATE_LABELS, 12),
        ({"positives_only": True}, 3),
        ({"positives_per_day": 2000, "audit_rate": 0.005}, 4),
        ({"positives_per_day": 2000, "audit_rate": 0.005, "logs_audit_rate": True}, 4),
        ({"rows_per_case": 48}, 3),
        ({"feed": make_batch_feed([0, 1])}, 4),
    ],
)
def test_recall_drop_fires_once_and_resolves_after_recovery(stream, days):
    [(since, until)] = run_collapse_rule(shifts=(Shift(35, 52, recall=0.3),), **stream)
    assert 35 < since <= 35 + days
    assert 52 < until <= 53 + days


def test_total_collapse_fires_within_hours():
    [(since, _)] = run_collapse_rule(days=37, positives_per_day=200, shifts=(Shift(35.5, recall=0),))
    assert 0 < (since - 35.5) * 24 <= 3


@pytest.mark.parametrize(
    "stream",
    [
        {"shifts": (Shift(35, prior_factor=3),)},
        {"shifts": (Shift(35, prior_factor=0.3),)},
        {"shifts": (Shift(35, prior_factor=3),), **LATE_LABELS},
        {"rows_per_case": 48, "positives_per_day": 2},
        {"rows_per_case": 48, "hours_per_case": 48, "positives_per_day": 5},
        {"feed": make_batch_feed(FLAGGED)},
        {"feed": make_batch_feed(UNFLAGGED, every=168), "positives_only": True},
        {"feed": delay_weekend_reviews},
        {"feed": make_stalled_feed(FLAGGED, 35)},
        {"feed": make_stalled_feed(FLAGGED, 35), "positives_only": True},
        {"feed": make_stalled_feed(FLAGGED, 35), "slices": (3,), **LATE_LABELS},
        {"feed": make_stalled_feed(FLAGGED, 35), "precision": 0.99},
    ],
)
def test_collapse_does_not_fire_without_recall_drop(stream):
    assert run_collapse_rule(**stream) == []


@pytest.mark.parametrize("lags", [{}, LATE_LABELS])
@pytest.mark.parametrize(
    "feed",
    [
        make_stalled_feed(UNFLAGGED, 48),
        make_stalled_feed([0, 1], 48),
        make_all_negative_feed(48),
        make_all_negative_feed(48, 60),
    ],
)
def test_unreported_false_negatives_do_not_resolve_collapse(feed, lags):
    [(_, until)] = run_collapse_rule(shifts=(Shift(32, recall=0.35),), feed=feed, **lags)
    assert until is None


def test_recovery_to_zero_false_negatives_resolves_collapse():
    [(_, until)] = run_collapse_rule(shifts=(Shift(35, 45, recall=0.3), Shift(45, recall=1 - 1e-9)))
    assert 45 < until < 50


def test_deleted_rows_do_not_resolve_collapse():
    simulation = replace(HEALTHY_SIMULATION, shifts=(Shift(35, recall=0.2),))
    counts, model = simulation.generate_counts(), simulation.make_model()
    reference = Period(simulation.start, simulation.start + 24 * 28)
    before = Period(reference.end, simulation.start + 24 * 45)
    state = run_rule_step(recall.evaluate_recall_collapse, AlertState(), counts, model, reference, before)
    [alert] = state.firing_alerts.values()
    for deleted in (Period(reference.end, simulation.period.end), Period(simulation.start + 24, simulation.period.end)):
        remaining, after = (
            counts.apply_change(CountsChange(cleared_period=deleted)),
            Period(before.end, simulation.period.end),
        )
        episodes = run_rule_step(recall.evaluate_recall_collapse, state, remaining, model, reference, after).episodes
        assert [(episode.key, episode.since, episode.until) for episode in episodes] == [(alert.key, alert.since, None)]


def test_larger_budget_fires_sooner():
    simulation = replace(HEALTHY_SIMULATION, positives_per_day=10, shifts=(Shift(30, recall=0.45),))
    strict, default, loose = (
        run_rule(recall.evaluate_recall_collapse, simulation, alerts={"false_pages_per_year": budget})[0].since
        for budget in (0.01, 1, 20)
    )
    assert loose < default < strict


def test_class_with_few_reference_positives_fires_at_zero_recall():
    simulation = replace(
        HEALTHY_SIMULATION, days=110, positives_per_day=(50, 20, 0.4), shifts=(Shift(35, recall=0, of_class=3),)
    )
    assert [alert.key.class_name for alert in run_rule(recall.evaluate_recall_collapse, simulation)] == ["c3"]


def test_small_slice_fires_once():
    simulation = replace(
        HEALTHY_SIMULATION, positives_per_day=200, slices=(30, 2), shifts=(Shift(35, 50, recall=0, value=4),)
    )
    [alert] = run_rule(recall.evaluate_recall_collapse, simulation)
    assert alert.key.slice == ("s0", "v4")
    assert 50 < get_episode_days([alert], simulation)[0][1] < 58


@pytest.mark.parametrize("value", [None, 1])
def test_incident_in_several_slices_fires_once(value):
    shifts = (Shift(35, 55, recall=0.1, value=value),)
    [(since, until)] = run_collapse_rule(positives_per_day=200, slices=(4, 3, 10), shifts=shifts)
    assert 35 < since < 37 and 55 < until < 58


def test_firing_slice_does_not_suppress_later_overall_collapse():
    shifts = (Shift(32, recall=0, value=4), Shift(55, recall=0))
    simulation = replace(HEALTHY_SIMULATION, positives_per_day=200, slices=(30,), shifts=shifts)
    alerts = run_rule(recall.evaluate_recall_collapse, simulation)
    assert [alert.key.slice for alert in alerts] == [("s0", "v4"), None]
    assert 55 < get_episode_days(alerts, simulation)[1][0] <= 56


def test_new_slice_value_uses_overall_reference_and_existing_value_uses_its_own():
    rows = Stream(days=50, prior=0.05, incidents=(Incident(0, separation=1.5, region="west"),)).generate_rows()
    assert get_firing_days(rows, make_model(slices=["region"])) == []

    is_early = rows["scored_at"] < rows["scored_at"][0] + 40 * 86400
    is_kept = (rows["region"] != "west") | (~is_early & (rows["id"] % 4 == 0))
    [day] = get_firing_days(rows[is_kept], make_model(slices=["region"]))
    assert 40 < day < 49
    assert get_firing_days(rows[is_kept], make_model()) == []


def test_scaling_weights_does_not_change_firing_time():
    rows = Stream(days=60, incidents=(Incident(50, separation=2),)).generate_rows()
    unweighted = get_firing_days(rows, make_model())
    assert len(unweighted) == 1 and unweighted[0] > 50
    for weight in (0.001, 1000):
        assert get_firing_days(rows.assign(w=weight), make_model({"weight": "w"})) == unweighted


def test_switch_to_sampled_logging_does_not_fire():
    rows = Stream(days=60, prior=0.05).generate_rows()
    is_sampled = (rows["scored_at"] > rows["scored_at"][0] + 30 * 86400) & (rows["flagged"] == 0)
    rows = rows.assign(w=np.where(is_sampled, 50, 1))[~is_sampled | (rows["id"] % 50 == 0)]
    assert get_firing_days(rows, make_model({"weight": "w"})) == []


def test_increased_audit_rate_does_not_fire():
    rows = Stream(days=45, rows_per_day=4000, prior=0.1).generate_rows()
    is_early = rows["scored_at"] < rows["scored_at"][0] + 35 * 86400
    rows.loc[is_early & (rows["flagged"] == 0) & (rows["id"] % 10 > 0), "labelled_at"] = np.nan
    assert get_firing_days(rows, make_model()) == []


def test_without_label_times_drop_fires_once_rows_are_mature():
    rows = Stream(days=60, incidents=(Incident(40, separation=1),)).generate_rows()
    [day] = get_firing_days(rows, make_model(outcomes={"time": None, "maturity": "10d"}))
    assert 50 < day < 53


@pytest.mark.parametrize(
    "stream",
    [
        {"slices": (6, 2), "shifts": (Shift(16, 20, recall=0, value=1), Shift(24, 26, recall=0.1))},
        {"unflagged_lag_hours": 48, "flagged_lag_hours": 3, "shifts": (Shift(16, 22, recall=0.1),)},
        {
            "positives_per_day": (60, 30),
            "shifts": (Shift(16, 19, recall=0),),
            "feed": make_stalled_feed(FLAGGED, 24, 27),
        },
    ],
)
def test_incremental_evaluation_equals_single_evaluation(stream):
    simulation = replace(HEALTHY_SIMULATION, **{"days": 31, "positives_per_day": 100, "seed": 0} | stream)
    counts, options = simulation.generate_counts(), {"reference_days": 14, "alerts": {"min_recall": 0.5}}
    for rule in (
        recall.evaluate_recall_collapse,
        recall.evaluate_recall_floor,
        catch_rate.evaluate_catch_rate,
        labels_stalled.evaluate_labels_stalled,
    ):
        expected_episodes = run_rule(rule, simulation, counts=counts, **options)
        assert expected_episodes or rule is not recall.evaluate_recall_collapse
        # Each transition is evaluated in a step of one hour, and so are two random hours.
        changes = [
            round(24 * day) for episode in get_episode_days(expected_episodes, simulation) for day in episode if day
        ]
        ends = [*changes, *np.random.default_rng(0).integers(24 * 15, 24 * 31, 2).tolist()]
        boundaries = sorted({hour for end in ends for hour in (end - 1, end) if hour < 24 * 31})
        assert run_rule(rule, simulation, counts=counts, step_ends=boundaries, **options) == expected_episodes


def run_floor_rule(**changes):
    simulation = replace(HEALTHY_SIMULATION, seed=2, **changes)
    return get_episode_days(
        run_rule(recall.evaluate_recall_floor, simulation, reference_days=0, alerts={"min_recall": 0.6}), simulation
    )


@pytest.mark.parametrize("true_recall", [0.4, 1e-9])
def test_model_always_under_floor_fires_without_reference(true_recall):
    [(since, until)] = run_floor_rule(days=20, recall=true_recall)
    assert since < 5 and until is None


@pytest.mark.parametrize(
    "stream",
    [
        {"recall": 0.68},
        {"flagged_lag_hours": 72},
        {"flagged_lag_hours": 72, "positives_only": True},
        {"feed": make_stalled_feed(FLAGGED, 35)},
        {"rows_per_case": 48, "positives_per_day": 3},
    ],
)
def test_model_above_floor_does_not_fire(stream):
    assert run_floor_rule(**stream) == []


def test_sampled_audit_does_not_mask_floor_violation():
    assert len(run_floor_rule(days=20, recall=0.4, positives_per_day=500, audit_rate=0.02)) == 1


def test_floor_resolves_on_recovery_but_not_on_all_negative_labels():
    [(since, until)] = run_floor_rule(shifts=(Shift(30, 40, recall=0.3),))
    assert 30 < since < 33 and 40 < until < 50
    [(_, until)] = run_floor_rule(shifts=(Shift(30, recall=0.3),), feed=make_all_negative_feed(40))
    assert until is None


def test_floor_reports_its_value_and_resolves_when_removed_from_config():
    simulation = replace(HEALTHY_SIMULATION, seed=2, days=20, recall=0.3)
    [alert] = run_rule(recall.evaluate_recall_floor, simulation, reference_days=0, alerts={"min_recall": 0.6})
    assert "under the floor of 60%" in alert.explanation.summary
    end = simulation.period.end
    state, hours = AlertState(episodes=(alert,)), Period(end, end + 1)
    state = run_rule_step(
        recall.evaluate_recall_floor, state, simulation.generate_counts(), simulation.make_model(), None, hours
    )
    assert state.episodes == (replace(alert, until=hour_to_datetime(end + 1), resolution="config_changed"),)
