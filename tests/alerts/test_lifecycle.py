"""Timelines, in days from the stream's start."""

from dataclasses import replace
from datetime import timedelta
from functools import cache

import numpy as np
import pytest

from monitor.alerts.lifecycle import (
    apply_rebaseline,
    evaluate_closed_hours,
    evaluate_open_hour,
    prune_episodes,
    record_source_failure,
    resolve_all_alerts,
)
from monitor.alerts.state import AlertState
from monitor.counts import Counts, Layout
from monitor.demo.stream import Incident, Stream
from monitor.results import AlertKey
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model
from tests.support.rule_runner import round_trip_alert_state

# Every rule runs in every test. Without scores the daily checks are much cheaper, so only some tests log them.
DECISIONS_ONLY = {"score": None, "decision": "flagged"}
MODEL, SCORED_MODEL = make_model(DECISIONS_ONLY), make_model()
START = floor_to_hour(Stream().start)
COLLAPSE = AlertKey("RecallCollapse", "positive")
MINUTE = timedelta(minutes=1)
pytestmark = pytest.mark.filterwarnings("error")


def get_hour(day):
    return START + round(24 * day)


def make_period(first, last):
    return Period(get_hour(first), get_hour(last))


def generate_rows(*incidents, **stream):
    return Stream(
        **{"rows_per_day": 400, "prior": 0.05, "separation": 3.4} | stream, incidents=incidents
    ).generate_rows()


@cache
def make_counts(*incidents, has_scores=False, **stream):
    return aggregate_rows(generate_rows(*incidents, **stream), SCORED_MODEL if has_scores else MODEL)


def evaluate_until(day, counts, state=None, model=None):
    model = model or (SCORED_MODEL if counts.layout.grid else MODEL)
    return evaluate_closed_hours(state or AlertState(), counts, model, get_hour(day))


def get_collapses(state):
    return [alert for alert in state.episodes if alert.key.name == "RecallCollapse"]


def make_configured_model(first, last):
    return make_model(
        DECISIONS_ONLY, reference={"from": hour_to_datetime(get_hour(first)), "to": hour_to_datetime(get_hour(last))}
    )


@pytest.mark.parametrize(
    ("day", "reference", "is_final"),
    [
        (13.9, None, False),
        (14, make_period(0, 14), False),
        (27.9, make_period(0, 14), False),
        (60, make_period(0, 28), True),
    ],
)
def test_reference_is_selected_then_extended_then_final(day, reference, is_final):
    state = evaluate_until(day, make_counts())
    assert (state.reference, state.is_reference_final) == (reference, is_final)


def test_reference_is_extended_to_thirty_labeled_positives():
    rows = generate_rows(rows_per_day=15, days=120, flagged_lag_hours=100, unflagged_lag_hours=200)
    thirtieth = rows.labelled_at[rows.label == 1].sort_values().iloc[29]
    end = (int(thirtieth) // 86400 + 1) * 24
    labeled = rows[(rows.label == 1) & (rows.labelled_at < 3600 * end)]
    last = (int(labeled.scored_at.iloc[29]) // 86400 + 1) * 24
    assert end > last > get_hour(28)
    assert evaluate_until(120, aggregate_rows(rows, MODEL)).reference == Period(START, last)


def test_early_trial_rows_do_not_start_reference():
    rows = generate_rows()
    rows.loc[:2, ["scored_at", "labelled_at"]] -= 86400 * 300
    assert evaluate_until(60, aggregate_rows(rows, MODEL)).reference == make_period(0, 28)


def test_very_rare_class_does_not_prevent_reference_selection():
    model = make_model(DECISIONS_ONLY, classes=["ok", "spam", "scam"])
    rows = generate_rows(days=100, rows_per_day=100)
    rows.loc[5, "label"] = 2
    multiclass_counts = aggregate_rows(rows, model)
    assert evaluate_until(14, multiclass_counts, model=model).reference == make_period(0, 14)
    state = evaluate_until(100, multiclass_counts, model=model)
    assert (state.reference, state.is_reference_final) == (make_period(0, 84), True)


@pytest.mark.parametrize("onset", [16, 27])
def test_drop_in_new_model_fires_and_is_excluded_from_reference(onset):
    state = evaluate_until(60, make_counts(Incident(onset, separation=1.5)))
    assert (state.reference, state.is_reference_final) == (make_period(0, 14), True)
    [alert] = get_collapses(state)
    assert get_hour(onset) < floor_to_hour(alert.since) < get_hour(onset + 3)
    assert alert.until is None


def test_late_false_negatives_neither_mask_nor_imitate_drop_at_extension():
    late = {"flagged_lag_hours": 3, "unflagged_lag_hours": 100}
    assert evaluate_until(28, make_counts(**late)).reference == make_period(0, 28)
    assert evaluate_until(28, make_counts(Incident(16, separation=2.4), **late)).reference == make_period(0, 14)


def test_drop_with_pending_false_negatives_is_excluded_from_reference():
    rows = generate_rows(Incident(16, separation=1.5), days=36)
    rows["labelled_at"] = rows.scored_at + 14 * 86400 * (rows.score <= 0.5)
    state = evaluate_until(36, aggregate_rows(rows, SCORED_MODEL))
    assert state.reference == make_period(0, 14)
    assert len(get_collapses(state)) == 1


@pytest.mark.parametrize(("lag_days", "onset", "reference_days"), [(12, 18, 14), (50, 32, 28)])
def test_days_waiting_for_labels_are_excluded_from_reference(lag_days, onset, reference_days):
    rows = generate_rows(Incident(onset, separation=1.5), days=onset + lag_days + 4)
    rows["labelled_at"] = rows.scored_at + lag_days * 86400
    late = aggregate_rows(rows, SCORED_MODEL)
    state = evaluate_until(onset + lag_days + 4, late)
    assert (state.reference, state.is_reference_final) == (make_period(0, reference_days), True)
    assert [alert.explanation.cause for alert in get_collapses(state)] == ["ranking_degraded"]
    assert evaluate_until(onset + lag_days + 4, late, evaluate_until(lag_days - 1, late)).episodes == state.episodes


@pytest.mark.parametrize("missing", ["unknown", "negative"])
def test_monthly_false_negative_batch_fires_only_for_drop(missing):
    rows, model = (
        generate_rows(Incident(110, separation=1.5), days=125),
        make_model(DECISIONS_ONLY, outcomes={"missing": missing}),
    )
    loaded = 3600 * get_hour(4) + np.ceil((rows.scored_at - 3600 * get_hour(4)) / (30 * 86400)) * 30 * 86400
    rows["labelled_at"] = np.where(rows.score > 0.5, rows.scored_at, loaded)
    rows.loc[(rows.label == 0) & (missing == "negative"), "label"] = np.nan
    [alert] = get_collapses(evaluate_until(125, aggregate_rows(rows, model), model=model))
    assert floor_to_hour(alert.since) == get_hour(124) + 1


def test_label_backfill_does_not_mask_drop():
    rows = generate_rows(Incident(45, separation=1.5), days=65)
    rows["labelled_at"] = rows.labelled_at.clip(lower=3600 * get_hour(60))
    assert len(get_collapses(evaluate_until(65, aggregate_rows(rows, MODEL)))) == 1


def test_rows_before_first_outcomes_do_not_start_reference():
    rows = generate_rows(Incident(72, separation=1.5), days=77)
    rows.loc[rows.scored_at < 3600 * get_hour(40), "label"] = np.nan
    state = evaluate_until(77, aggregate_rows(rows, MODEL))
    assert state.reference == make_period(40, 68)
    assert len(get_collapses(state)) == 1


def test_stalled_positive_labels_fire_only_labels_stalled():
    rows, model = generate_rows(unflagged_lag_hours=48), make_model(outcomes={"missing": "negative"})
    rows.loc[(rows.label == 0) | ((rows.score > 0.5) & (rows.scored_at > 3600 * get_hour(35))), "label"] = np.nan
    state = evaluate_until(60, aggregate_rows(rows, model), model=model)
    assert [alert.key.name for alert in state.episodes] == ["LabelsStalled"]


def test_extending_reference_neither_resolves_nor_reopens_alerts():
    shifted = make_counts(Incident(15, 45, prior_factor=3.5), has_scores=True, days=90, rows_per_day=1000, prior=0.02)
    before = evaluate_until(27.9, shifted)
    after = evaluate_until(90, shifted, before)
    assert after.reference == make_period(0, 28)
    assert {key.name for key in before.firing_alerts} == {"FlagRateShift", "PriorShift"}
    assert [alert.since for alert in after.episodes] == [alert.since for alert in before.episodes]
    assert all(floor_to_hour(alert.until) > get_hour(45) for alert in after.episodes)


def test_configured_reference_is_used_once_it_has_ended():
    model = make_configured_model(5, 20.5)
    assert evaluate_until(15, make_counts(), model=model).reference is None
    assert evaluate_until(60, make_counts(), model=model).reference == make_period(5, 21)


def test_empty_configured_reference_leaves_model_learning():
    assert evaluate_until(60, make_counts(), model=make_configured_model(-40, -10)).reference is None


def test_rebaseline_resolves_alerts_that_use_reference():
    drop_counts = make_counts(Incident(32, separation=2), has_scores=True)
    before, now = evaluate_until(55, drop_counts), hour_to_datetime(get_hour(55)) + MINUTE
    state = evaluate_until(60, drop_counts, apply_rebaseline(before, make_period(35, 55), now))
    assert state.reference == make_period(35, 55)
    assert get_collapses(state) == [replace(before.firing_alerts[COLLAPSE], until=now, resolution="rebaselined")]


def test_rebaseline_replays_later_hours_without_changing_past_episodes():
    two_drop_counts = make_counts(Incident(32, 38, separation=1), Incident(50, separation=1))
    before, now = evaluate_until(55, two_drop_counts), hour_to_datetime(get_hour(55)) + MINUTE
    past, firing = get_collapses(before)
    state = evaluate_until(
        55, two_drop_counts, round_trip_alert_state(apply_rebaseline(before, make_period(2, 30), now))
    )
    assert get_collapses(state)[:2] == [past, replace(firing, until=now, resolution="rebaselined")]
    assert [(alert.since, alert.until) for alert in get_collapses(state)[2:]] == [(now + MINUTE / 60, None)]


def test_later_of_config_and_rebaseline_takes_precedence():
    drop_counts, first, second = (
        make_counts(Incident(32, separation=2)),
        make_configured_model(0, 20),
        make_configured_model(34, 50),
    )
    state = evaluate_until(50, drop_counts, model=first)
    state = evaluate_until(
        52, drop_counts, apply_rebaseline(state, make_period(1, 21), hour_to_datetime(get_hour(50))), first
    )
    assert state.reference == make_period(1, 21)
    assert COLLAPSE in state.firing_alerts
    state = evaluate_until(54, drop_counts, state, second)
    assert state.reference == make_period(34, 50)
    assert COLLAPSE not in state.firing_alerts
    assert evaluate_until(56, drop_counts, state).reference == make_period(34, 50)


def test_configuring_current_reference_resolves_nothing():
    drop_counts = make_counts(Incident(32, separation=2))
    state = evaluate_until(50, drop_counts)
    assert evaluate_until(50, drop_counts, state, make_configured_model(0, 28)).episodes == state.episodes


def test_evaluation_does_not_modify_its_input():
    drop_counts = make_counts(Incident(32, separation=2), has_scores=True)
    state = evaluate_until(31, drop_counts)
    copy = round_trip_alert_state(state)
    assert evaluate_until(40, drop_counts, state) == evaluate_until(40, drop_counts, state)
    assert state == copy


def test_empty_counts_evaluate_and_resolve_nothing():
    empty_counts = Counts(Layout())
    assert evaluate_until(60, empty_counts) == AlertState()
    state = evaluate_until(40, make_counts(Incident(32, separation=2), has_scores=True))
    assert (
        evaluate_open_hour(
            evaluate_until(90, empty_counts, state), empty_counts, SCORED_MODEL, hour_to_datetime(get_hour(90))
        ).episodes
        == state.episodes
    )


def test_clock_jump_years_ahead_and_back_loses_no_alert():
    drop_counts = make_counts(Incident(45, separation=1), has_scores=True)
    partial_counts = aggregate_rows(
        generate_rows(Incident(45, separation=1)), SCORED_MODEL, hour_to_datetime(get_hour(40))
    )
    ahead = evaluate_until(365 * 30, partial_counts, evaluate_until(40, partial_counts))
    assert AlertKey("PredictionsStalled") in ahead.firing_alerts
    state = evaluate_until(50, drop_counts, evaluate_until(41, drop_counts, ahead))
    assert get_hour(45) < floor_to_hour(state.firing_alerts[COLLAPSE].since) < get_hour(47)
    assert AlertKey("PredictionsStalled") not in state.firing_alerts


def test_reference_extended_under_wrong_clock_is_selected_again():
    short_counts = make_counts(days=16)
    state = evaluate_until(16, short_counts, evaluate_until(400, short_counts))
    assert (state.reference, state.is_reference_final) == (make_period(0, 14), False)


def test_hours_evaluated_twice_repeat_no_episode():
    recovered_counts = make_counts(Incident(32, 38, separation=1))
    state = evaluate_until(60, recovered_counts)
    assert get_collapses(
        evaluate_until(60, recovered_counts, evaluate_until(30, recovered_counts, state))
    ) == get_collapses(state)


def test_purged_reference_is_selected_again_except_during_collapse():
    def make_purged_counts(*incidents):
        return aggregate_rows(generate_rows(*incidents).query(f"scored_at >= {3600 * get_hour(30)}"), MODEL)

    assert evaluate_until(60, make_purged_counts(), evaluate_until(59, make_counts())).reference == make_period(30, 58)
    drop = Incident(32, separation=2)
    state = evaluate_until(60, make_purged_counts(drop), evaluate_until(59, make_counts(drop)))
    assert state.reference == make_period(0, 28)
    assert COLLAPSE in state.firing_alerts


def test_removing_slice_column_resolves_its_alerts():
    sliced = make_model(DECISIONS_ONLY, slices=["region"])
    rows = generate_rows(Incident(32, separation=0, region="north"), days=40, rows_per_day=1000)
    state = evaluate_until(39, aggregate_rows(rows, sliced), model=sliced)
    assert any(key.slice for key in state.firing_alerts)
    assert not any(key.slice for key in evaluate_until(40, aggregate_rows(rows, MODEL), state).firing_alerts)


@pytest.mark.parametrize("day", [2, 40])
def test_broken_scores_fire_in_open_hour(day):
    rows, now = generate_rows(days=day + 1, rows_per_day=3000), hour_to_datetime(get_hour(day)) + 20 * MINUTE
    rows.loc[rows.scored_at >= 3600 * get_hour(day), "score"] = 1.7
    live = aggregate_rows(rows, SCORED_MODEL, now)
    state = evaluate_open_hour(evaluate_until(day, live), live, SCORED_MODEL, now)
    alert = state.firing_alerts[AlertKey("ScoresBroken")]
    assert alert.since == now
    assert "100% of the latest" in alert.explanation.summary
    assert "out of range" in alert.explanation.summary
    assert evaluate_until(day + 1, aggregate_rows(rows, SCORED_MODEL), state).firing_alerts[alert.key] == alert


def test_source_failing_needs_consecutive_failures_and_resolves_nothing_else():
    drop_counts, now = make_counts(Incident(32, separation=2)), hour_to_datetime(get_hour(40))
    state = before = evaluate_until(40, drop_counts)
    for minute in range(6):
        state = record_source_failure(state, "refused", now + minute * MINUTE)
        state = evaluate_open_hour(state, drop_counts, MODEL, now + minute * MINUTE) if minute % 2 else state
    assert state.episodes == before.episodes

    for minute in range(6, 9):
        state = round_trip_alert_state(record_source_failure(state, "refused", now + minute * MINUTE))
    assert state.episodes[:-1] == before.episodes
    assert "refused" in state.firing_alerts[AlertKey("SourceFailing")].explanation.summary
    assert (
        evaluate_open_hour(state, drop_counts, MODEL, now).firing_alerts == before.firing_alerts
    )  # though the clock went back


def test_only_resolved_episodes_are_pruned():
    state, now = evaluate_until(40, make_counts(Incident(32, separation=2))), hour_to_datetime(get_hour(40))
    assert prune_episodes(state, now + MINUTE).firing_alerts == state.firing_alerts != {}
    resolved = resolve_all_alerts(state, now)
    assert (len(resolved.episodes), resolved.firing_alerts) == (len(state.episodes), {})
    assert prune_episodes(resolved, now + MINUTE).episodes == ()
