"""Forecast of the detector's delay for a drop in recall, at a model's current volume and label delay."""

from datetime import datetime

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection import parameters
from monitor.detection.baseline import Baseline, BaselineEstimator
from monitor.detection.detector import compute_class_threshold_correction, get_lookback_days
from monitor.detection.expected_counts import (
    BlockCounts,
    BlockSums,
    LabelArrivalRatios,
    compute_block_counts,
    expand_series_axis,
)
from monitor.detection.likelihood import DailyTestStatistics
from monitor.labels.events import FALSE_NEGATIVE, TRUE_POSITIVE, Blocks, select_outcome
from monitor.labels.reference_delay import get_arrived_fractions, get_curve_indexes
from monitor.time_utils import HOURS_PER_DAY, Period, floor_to_hour


def forecast_detection_delay_hours(counts: Counts, model: ModelSpec, at: datetime, recall_after: float) -> float | None:
    """Return the hours from a drop to `recall_after` until the last class fires, if all counts equal their expectation.

    Returns None if the counts give no baseline, or if the detector would not fire within its lookback.
    """
    if counts.span is None:
        return None
    onset_day = floor_to_hour(at) // HOURS_PER_DAY
    end_day = min(onset_day, counts.span.day_range[-1] + 1)
    start_day = max(counts.span.day_range[0], end_day - get_lookback_days(model, parameters.FORECAST_BASELINE_DAYS))
    if start_day >= end_day:
        return None
    period = Period(HOURS_PER_DAY * start_day, HOURS_PER_DAY * end_day)
    estimator = BaselineEstimator(counts, model, period, with_slices=False)
    if (baseline := estimator.get_baseline(onset_day)) is None or not baseline.overall.is_ready.any():
        return None

    is_pending, rows_per_hour = baseline.overall.is_ready.copy(), estimator.total_row_weight / period.hour_count
    onset_hour = HOURS_PER_DAY * onset_day + parameters.FORECAST_ONSET_HOUR_OF_DAY
    correction = compute_class_threshold_correction(model, bool(model.slices))
    for elapsed_days in range(get_lookback_days(model, parameters.LOOKBACK_DAYS)):
        hours = HOURS_PER_DAY * (onset_day + elapsed_days) + np.arange(HOURS_PER_DAY)
        days = Blocks(hours, elapsed_days + 1)
        fires = DailyTestStatistics(
            series=np.arange(len(is_pending)),
            blocks=days,
            day_counts=_simulate_block_counts(days, baseline, rows_per_hour, onset_hour, recall_after),
            window_counts=_simulate_block_counts(Blocks(hours), baseline, rows_per_hour, onset_hour, recall_after),
            hypotheses=baseline.overall,
            threshold_correction=np.full((len(is_pending), HOURS_PER_DAY), correction),
        ).exceeds_threshold(onset_day)[is_pending]
        if fires.any(axis=1).all():
            return float(hours[fires.argmax(axis=1).max()] + 1 - onset_hour)
        is_pending[is_pending] = ~fires.any(axis=1)
    return None


def _simulate_block_counts(
    blocks: Blocks, baseline: Baseline, rows_per_hour: float, onset_hour: int, recall_after: float
) -> BlockCounts:
    """Return the expected counts if the recall of every class is `recall_after` from `onset_hour` on."""
    hypotheses, start_hours = baseline.overall, blocks.start_hours
    end_hours = np.minimum(blocks.hours[:, None] + 1, start_hours + HOURS_PER_DAY)
    row_weight, recall_before = rows_per_hour * (end_hours - start_hours), expand_series_axis(hypotheses.recall)
    fraction_after_onset = np.clip((end_hours - onset_hour) / (end_hours - start_hours), 0, 1)
    recalls = recall_before + (recall_after - recall_before) * fraction_after_onset
    positives = row_weight * expand_series_axis(hypotheses.true_positives_per_row / hypotheses.recall)
    arrived = get_arrived_fractions(baseline.delay_curves.typical, get_curve_indexes(blocks))
    true_positives, false_negatives = (
        eventual * select_outcome(arrived, outcome) * expand_series_axis(baseline.effective_unit[:, outcome])
        for outcome, eventual in (
            (TRUE_POSITIVE, positives * recalls),
            (FALSE_NEGATIVE, positives * (1 - recalls) * expand_series_axis(baseline.observation_ratio)),
        )
    )
    sums = BlockSums(
        true_positives=true_positives,
        false_negatives=false_negatives,
        flagged_weight=true_positives,
        row_weight=np.broadcast_to(row_weight, true_positives.shape),
    )
    zeros, ones = np.zeros(row_weight.shape), np.ones(row_weight.shape)
    on_schedule = LabelArrivalRatios(
        overdue_fraction=zeros,
        min_overdue_fraction=zeros,
        expected_true_positives=zeros,
        speedup_factor=ones,
        slowdown_factor=ones,
    )
    return compute_block_counts(sums, on_schedule, blocks, baseline, hypotheses)
