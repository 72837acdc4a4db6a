import json
from dataclasses import asdict
from datetime import datetime, timedelta

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, logit

from monitor.demo.stream import Stream
from monitor.evaluation.score_metrics import compute_score_metrics
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.stats.intervals import UNDEFINED
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model
from tests.support.simulation import COSTS, REFERENCE, SCORE_KINDS, WINDOW, Binormal

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SMALL_SIMULATION = Binormal(size=30_000, prior=0.03)
CAPACITY = {"false_alarms_per_day": 50}


def evaluate_rows(rows, model, period=WINDOW, reference=REFERENCE, at=None):
    return compute_score_metrics(
        CorrectedCounts(aggregate_rows(rows, model, at), model, at or hour_to_datetime(period.end)), period, reference
    )


@pytest.mark.parametrize("kind", SCORE_KINDS)
def test_the_recommended_threshold_is_near_optimal(kind):
    simulation = Binormal(kind, prior=0.03, size=100_000)
    assert simulation.compute_excess_cost(simulation.compute_window_metrics(costs=COSTS).threshold.recommended) < 0.02


@pytest.mark.parametrize("kind", ["class-weighted", "margin"])
def test_without_labels_the_reference_calibrator_is_adjusted_to_the_new_prior(kind):
    simulation = Binormal(kind, prior=0.03, size=100_000, is_labelled=False)
    result = simulation.compute_window_metrics(costs=COSTS)
    assert result.prior.labelled == UNDEFINED
    assert result.prior.recalibration_factor.value == pytest.approx(3, rel=0.15)
    assert simulation.compute_excess_cost(result.threshold.recommended) < 0.02


def test_with_few_labels_the_training_priors_determine_the_threshold():
    training = {"prior": 0.01, "effective_prior": "balanced"}
    result = Binormal("class-weighted", size=500).compute_window_metrics(None, costs=COSTS, training=training)
    prior = result.prior.labelled.value
    assert result.prior.recalibration_factor.value == pytest.approx(prior / 0.01)
    assert result.prior.odds_factor.value == pytest.approx(prior / (1 - prior))
    assert result.threshold.bayes_on_score == pytest.approx(expit(logit(50 / 1050) - logit(prior)))


def test_expected_metrics_track_a_tripled_prior():
    simulation = Binormal(prior=0.03, is_labelled=False)
    expected, flagged = simulation.compute_window_metrics(threshold=0.2).expected, simulation.window_rows.score > 0.2
    assert expected.precision.value == pytest.approx(simulation.window_rows.label[flagged].mean(), abs=0.04)
    assert expected.recall.value == pytest.approx(flagged[simulation.window_rows.label == 1].mean(), abs=0.04)


def test_a_collapse_makes_the_two_priors_disagree():
    rows = SMALL_SIMULATION.rows.copy()
    assert evaluate_rows(rows, make_model()).prior.estimates_disagree is False
    rows.loc[SMALL_SIMULATION.size :, "label"] = np.random.default_rng(0).binomial(1, 0.08, SMALL_SIMULATION.size)
    assert evaluate_rows(rows, make_model()).prior.estimates_disagree is True


def test_live_threshold_metrics_equal_row_level_results():
    result, rows = (
        SMALL_SIMULATION.compute_window_metrics(costs=COSTS, threshold=0.3).threshold,
        SMALL_SIMULATION.window_rows,
    )
    flagged, positive = rows.score > 0.3, rows.label == 1
    assert result.live == 0.3
    assert result.false_alarms_per_day == pytest.approx((flagged & ~positive).sum() / 7)
    assert result.cost_per_day == pytest.approx(
        (1000 * (~flagged & positive).sum() + 50 * (flagged & ~positive).sum()) / 7
    )
    assert result.at_live.recall == pytest.approx(flagged[positive].mean())


def test_daily_rates_exclude_the_time_before_the_first_row():
    month = Period(WINDOW.end - 28 * 24, WINDOW.end)
    live = evaluate_rows(SMALL_SIMULATION.window_rows, make_model(), month, None).threshold.at_live
    assert live.alerts_per_day == pytest.approx((SMALL_SIMULATION.window_rows.score > 0.5).sum() / 7)


def test_daily_rates_include_the_elapsed_part_of_the_open_hour():
    at, period = hour_to_datetime(WINDOW.end - 1) + timedelta(minutes=15), Period(WINDOW.end - 2, WINDOW.end)
    rows = SMALL_SIMULATION.window_rows.query(f"{3600 * period.start} <= scored_at < {at.timestamp()}")
    live = evaluate_rows(SMALL_SIMULATION.window_rows, make_model(threshold=0), period, None, at).threshold.at_live
    assert live.alerts_per_day == pytest.approx(len(rows) / 1.25 * 24)


def test_the_saving_is_measured_on_later_rows():
    rows = SMALL_SIMULATION.rows.copy()
    assert evaluate_rows(rows, make_model(costs=COSTS)).threshold.saving_per_day.low > 0
    # In the later half, a lower threshold adds no true positives.
    rows.loc[(rows.scored_at >= 3600 * (WINDOW.start + 72)) & (rows.score <= 0.5), "label"] = 0
    assert evaluate_rows(rows, make_model(costs=COSTS)).threshold.saving_per_day.high < 0


def test_missing_settings_leave_only_their_metrics_undefined():
    def get_defined_fields(**model_settings):
        return {
            name
            for name, value in vars(SMALL_SIMULATION.compute_window_metrics(**model_settings).threshold).items()
            if value not in (None, UNDEFINED)
        }

    base_fields = {"live", "false_alarms_per_day", "at_live", "sweep"}
    recommendation_fields = {"recommended", "at_recommended"}
    cost_fields = {"bayes", "bayes_on_score", "is_feasible", "cost_per_day", "saving_per_day"}
    assert get_defined_fields() == base_fields
    assert get_defined_fields(capacity=CAPACITY) == base_fields | recommendation_fields | {"capacity"}
    assert get_defined_fields(costs=COSTS) == base_fields | recommendation_fields | cost_fields


def test_calibration_error_is_small_only_for_true_probabilities():
    errors = {kind: Binormal(kind, size=30_000).compute_window_metrics().calibration.error for kind in SCORE_KINDS[:4]}
    weighted = Binormal("class-weighted", size=30_000).window_rows
    assert errors["calibrated"].low == errors["percent"].low == 0
    assert errors["class-weighted"].value == pytest.approx((weighted.score - weighted.label).mean(), rel=0.01)
    assert errors["margin"] == UNDEFINED


def test_a_weighted_sample_gives_the_threshold_of_the_full_log():
    simulation = Binormal(prior=0.03, size=100_000)
    rows = simulation.rows.assign(w=np.where(simulation.rows.label == 1, 1, 10))
    rows = rows[(rows.label == 1) | (rows.index % 10 == 0)]
    result = evaluate_rows(rows, make_model({"weight": "w"}, costs=COSTS))
    assert simulation.compute_excess_cost(result.threshold.recommended) < 0.02
    assert result.prior.label_free.low < 0.03 < result.prior.label_free.high


def test_delayed_false_negatives_do_not_raise_the_threshold():
    stream = Stream(days=70, rows_per_day=3000, prior=0.02, flagged_lag_hours=2, unflagged_lag_hours=120)
    end = floor_to_hour(stream.start) + 70 * 24
    result = evaluate_rows(
        stream.generate_rows(), make_model(costs=COSTS), Period(end - 28 * 24, end), None, hour_to_datetime(end)
    )
    assert 0.03 < result.threshold.recommended < 0.075


def test_a_multi_class_model_has_a_false_positive_count_and_no_threshold():
    random = np.random.default_rng(0)
    rows = SMALL_SIMULATION.window_rows.assign(
        **{name: random.choice(3, SMALL_SIMULATION.size, p=[0.9, 0.07, 0.03]) for name in ("label", "decision")}
    )
    model = make_model({"score": None, "decision": "decision"}, classes=["ok", "spam", "scam"], capacity=CAPACITY)
    result = evaluate_rows(rows, model)
    assert result.threshold.false_alarms_per_day == pytest.approx(((rows.decision > 0) & (rows.label == 0)).sum() / 7)
    assert result.prior.labelled.value == pytest.approx((rows.label > 0).mean())
    assert (result.threshold.live, result.threshold.recommended, result.drift.psi) == (None, None, None)


SCORE_TRANSFORMS = {
    "plain": lambda scores: scores,
    "constant": lambda scores: 0 * scores + 0.2,
    "zero": lambda scores: 0 * scores,
    "zero or one": lambda scores: (scores > 0.1) * 1.0,
    "sharp": lambda scores: expit(60 * logit(scores) + 150),
    "narrow": lambda scores: 0.5 + logit(scores) / 1e4,
    "inverted": lambda scores: 1 - scores,
    "null": lambda scores: scores * np.nan,
}


@settings(max_examples=30)
@given(
    transform_name=st.sampled_from(list(SCORE_TRANSFORMS)),
    size=st.sampled_from([1, 30, 5000]),
    prior=st.sampled_from([0, 0.1, 1]),
    is_labelled=st.booleans(),
    is_logged=st.booleans(),
)
def test_any_window_gives_finite_metrics_or_none(transform_name, size, prior, is_labelled, is_logged):
    rows = Binormal(prior=prior, size=size, is_labelled=is_labelled).rows
    rows = rows.assign(score=SCORE_TRANSFORMS[transform_name](rows.score), flagged=rows.score > 0.3)
    predictions = {"decision": "flagged" if is_logged else None}
    result = evaluate_rows(rows, make_model(predictions, costs=COSTS, capacity=CAPACITY, alerts={"min_recall": 0.5}))
    assert json.dumps(asdict(result), allow_nan=False, default=datetime.isoformat)
    if result.threshold.at_recommended:
        assert result.threshold.at_recommended.false_alarms_per_day <= 50


def test_an_undefined_label_free_prior_has_a_reason():
    assert SMALL_SIMULATION.compute_window_metrics().undefined == {}
    assert "no reference" in SMALL_SIMULATION.compute_window_metrics(None).undefined["label_free_prior"]
    assert "drifted" in Binormal(size=30_000, shift=1).compute_window_metrics().undefined["expected_recall"]
