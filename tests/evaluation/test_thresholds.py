from datetime import timedelta

import numpy as np
import pytest

from monitor.demo.stream import Stream
from monitor.evaluation.thresholds import infer_live_threshold
from monitor.time_utils import Period, floor_to_hour
from tests.support.rows import aggregate_rows, make_model

STREAM = Stream(days=8, rows_per_day=2000, prior=0.1, separation=2)
ROWS = STREAM.generate_rows()
PERIOD = Period(floor_to_hour(STREAM.start), floor_to_hour(STREAM.start) + 8 * 24)


def infer_from_decisions(flagged, score=ROWS.score, **settings):
    model = make_model({"decision": "flagged"}, **settings)
    return infer_live_threshold(aggregate_rows(ROWS.assign(flagged=flagged, score=score), model), model, PERIOD)


def test_a_schedule_gives_the_threshold_at_the_end():
    steps = [{"from": STREAM.start + timedelta(days=day), "value": day / 10} for day in (1, 4, 8)]
    model = make_model(threshold=steps)
    assert infer_live_threshold(aggregate_rows(ROWS, model), model, PERIOD) == 0.4


@pytest.mark.parametrize("threshold", [0.5, 0.37, 0.0476])
def test_logged_decisions_override_the_configured_threshold(threshold):
    assert infer_from_decisions(ROWS.score > threshold, threshold=0.9) == pytest.approx(threshold, abs=0.0001)


def test_a_threshold_is_inferred_from_margins():
    margin = np.log(ROWS.score / (1 - ROWS.score))
    assert [infer_from_decisions(margin > threshold, margin, score_type="margin") for threshold in (0, -1.5)] == [
        0,
        -1.5,
    ]


def test_tied_scores_follow_the_rule_for_ties():
    tenths = ROWS.score.round(1)
    assert (
        infer_from_decisions(tenths > 0.3, tenths)
        == infer_from_decisions(tenths >= 0.3, tenths, ties="positive")
        == 0.3
    )


def test_a_threshold_is_inferred_from_scores_rounded_after_the_decision():
    assert infer_from_decisions(ROWS.score > 0.3, ROWS.score.round(2)) == 0.3


def test_a_rare_override_is_ignored():
    assert infer_from_decisions((ROWS.score > 0.3) | (ROWS.id % 8000 == 7)) == 0.3


@pytest.mark.parametrize("day", [1, 4, 7])
def test_after_a_change_the_latest_threshold_is_returned(day):
    assert infer_from_decisions(ROWS.score > np.where(ROWS.id < day * 2000, 0.5, 0.2)) == 0.2


def test_decisions_that_fit_no_single_threshold_give_none():
    assert infer_from_decisions(ROWS.score > np.where(ROWS.region == "north", 0.2, 0.5)) is None
    assert infer_from_decisions((ROWS.score > 0.5) | (ROWS.id % 200 == 0)) is None


def test_without_flagged_rows_only_a_configured_threshold_is_returned():
    assert infer_from_decisions(0, ROWS.score / 2) is None
    assert infer_from_decisions(0, ROWS.score / 2, threshold=0.6) == 0.6


def test_earlier_rows_narrow_the_threshold_of_a_short_period():
    model = make_model({"decision": "flagged"})
    counts = aggregate_rows(ROWS.assign(flagged=ROWS.score > 0.517), model)
    assert infer_live_threshold(counts, model, Period(PERIOD.end - 1, PERIOD.end)) == 0.517
