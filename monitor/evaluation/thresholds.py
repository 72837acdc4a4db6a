"""The live threshold, the recommended threshold, and their operating points in one period."""

import math
from datetime import timedelta
from typing import NamedTuple

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.evaluation.period_analysis import PeriodAnalysis
from monitor.results import ThresholdMetrics
from monitor.stats import calibration, prior, thresholds
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.stats.thresholds import OperatingPoint, ThresholdSelection
from monitor.time_utils import HOURS_PER_WEEK, Period, hour_to_datetime

# Policy: this fraction of the smaller decision group may contradict the inferred threshold, as manual overrides do.
_MAX_OVERRIDE_FRACTION = 0.005
# Policy: the rows that each decision group needs, before and after, to establish a threshold change.
_MIN_ROWS_FOR_THRESHOLD_CHANGE = 20
# Policy: the history that narrows the threshold interval of a shorter period.
_THRESHOLD_LOOKBACK_HOURS = 4 * HOURS_PER_WEEK
# Derived: 17 significant digits identify any float64.
_MAX_SIGNIFICANT_DIGITS = 17


def compute_threshold_metrics(analysis: PeriodAnalysis) -> ThresholdMetrics:
    histogram, objective = analysis.histogram, analysis.objective
    live_threshold = infer_live_threshold(analysis.corrected_counts.counts, analysis.model, analysis.period)
    live_point, selection = compute_observed_point(analysis, live_threshold), recommend_threshold(analysis)
    has_recommendation = selection.recommended_threshold is not None
    return ThresholdMetrics(
        live=live_threshold,
        bayes=objective.bayes_threshold if analysis.model.is_binary else None,
        bayes_on_score=_find_bayes_score_threshold(analysis),
        capacity=selection.capacity_threshold,
        recommended=selection.recommended_threshold,
        is_feasible=selection.is_feasible,
        for_min_recall=selection.min_recall_threshold,
        false_alarms_per_day=live_point.false_alarms_per_day if live_point else None,
        cost_per_day=live_point.cost_per_day if live_point else None,
        saving_per_day=estimate_holdout_saving(analysis, live_threshold) if has_recommendation else UNDEFINED,
        at_live=live_point,
        at_recommended=selection.recommended_point,
        sweep=thresholds.sweep_thresholds(histogram, analysis.duration_days, objective) if histogram else (),
    )


def compute_observed_point(analysis: PeriodAnalysis, threshold: float | None = None) -> OperatingPoint | None:
    """Return the operating point of the actual decisions, or None without rows.

    `threshold` is only copied to the result. In a multi-class model, any minority decision counts as flagged.
    """
    confusion, minorities, background = analysis.confusion, analysis.layout.minority_indexes, analysis.layout.background
    if not confusion.decision_weights.any():
        return None
    is_known = confusion.is_estimable | (confusion.decision_weights == 0)
    true_positives = false_positives = false_negatives = None
    if is_known[minorities].all():
        flagged_by_label = np.nansum(confusion.counts[:, minorities], axis=1)
        true_positives, false_positives = float(flagged_by_label[minorities].sum()), float(flagged_by_label[background])
    if is_known[background]:
        false_negatives = float(np.nansum(confusion.counts[minorities, background]))
    flagged = float(confusion.decision_weights[minorities].sum())
    return thresholds.make_operating_point(
        threshold,
        analysis.duration_days,
        analysis.objective,
        flagged=flagged,
        true_positives=true_positives,
        false_positives=false_positives,
        false_negatives=false_negatives,
    )


def compute_threshold_point(analysis: PeriodAnalysis, threshold: float | None) -> OperatingPoint | None:
    """Return the operating point of `threshold`; that of the actual decisions if it or the histogram is None."""
    if threshold is None or not analysis.histogram:
        return compute_observed_point(analysis)
    return thresholds.compute_operating_point(analysis.histogram, threshold, analysis.duration_days, analysis.objective)


def recommend_threshold(analysis: PeriodAnalysis) -> ThresholdSelection:
    """Select the threshold for the model's costs and capacity. Every field is None without a histogram."""
    if not analysis.histogram:
        return ThresholdSelection()
    return thresholds.select_threshold(
        analysis.histogram, analysis.duration_days, analysis.objective, _find_bayes_score_threshold(analysis)
    )


def estimate_holdout_saving(analysis: PeriodAnalysis, live_threshold: float | None) -> Estimate:
    """Estimate the daily cost saved against `live_threshold`; undefined without costs.

    The threshold is selected on the earlier half of the period and evaluated on the later, which avoids selection bias.
    """
    if analysis.objective.bayes_threshold is None:
        return UNDEFINED
    earlier, later = analysis.halves
    candidate = recommend_threshold(earlier).recommended_threshold
    live_point = compute_threshold_point(later, live_threshold)
    if candidate is None or live_point is None or not later.histogram:
        return UNDEFINED
    return thresholds.estimate_cost_saving(later.histogram, live_point, candidate, later.duration_days, later.objective)


def _find_bayes_score_threshold(analysis: PeriodAnalysis) -> float | None:
    """Return the score whose calibrated probability equals the Bayes threshold.

    Uses the first that is available: the period's calibrator; the reference's, adjusted to the current prior; the raw
    score, adjusted by `odds_factor`.
    """
    probability, histogram, grid = analysis.objective.bayes_threshold, analysis.histogram, analysis.grid
    if probability is None or not histogram:
        return None
    if analysis.preferred_calibrator:
        return calibration.invert_calibrator(analysis.preferred_calibrator, probability, histogram, grid)
    if (reference := analysis.reference) and (calibrator := reference.most_flexible_calibrator):
        odds_ratio = prior.estimate_odds_ratio(analysis.current_prior, reference.labelled_prior).value
        if odds_ratio:
            reference_probability = float(calibration.scale_odds(probability, 1 / odds_ratio))
            return calibration.invert_calibrator(calibrator, reference_probability, histogram, grid)
    if grid.max_score and analysis.odds_factor.value:
        return grid.max_score * float(calibration.scale_odds(probability, 1 / analysis.odds_factor.value))
    return None


class _ThresholdInterval(NamedTuple):
    """The thresholds that reproduce the decisions: from the highest unflagged score to the lowest flagged score."""

    low: float
    high: float
    row_count: float  # of the smaller of the flagged and unflagged groups


def infer_live_threshold(counts: Counts, model: ModelSpec, period: Period) -> float | None:
    """Return the threshold at the end of `period`: inferred from the decisions if they are logged, else as configured.

    None for a multi-class model, without scores, or if no single threshold reproduces the logged decisions.
    """
    if not model.is_binary or counts.layout.grid is None:
        return None
    configured_threshold = model.get_threshold_at(hour_to_datetime(period.end) - timedelta(microseconds=1))
    if not model.predictions.decision:
        return configured_threshold
    interval = _find_threshold_interval(counts, period) or _find_interval_after_change(counts, period)
    if interval is None:
        return None
    # A short period gives a wide interval. Earlier rows narrow it, unless the threshold has changed since.
    if period.hour_count < _THRESHOLD_LOOKBACK_HOURS and (
        lookback := _find_threshold_interval(counts, Period(period.end - _THRESHOLD_LOOKBACK_HOURS, period.end))
    ):
        intersection = _ThresholdInterval(
            max(interval.low, lookback.low), min(interval.high, lookback.high), lookback.row_count
        )
        interval = intersection if intersection.low <= intersection.high else interval
    if (model.threshold is not None or model.threshold_steps) and interval.low <= configured_threshold <= interval.high:
        return configured_threshold
    return _find_shortest_decimal(interval, is_inclusive=model.ties == "positive") if interval.row_count else None


def _find_threshold_interval(counts: Counts, period: Period) -> _ThresholdInterval | None:
    cells = counts.sum_scores(period)
    bins, bin_indexes = np.unique(cells["bin"], return_inverse=True)
    is_flagged = cells["flagged"] == 1
    flagged, unflagged = (np.bincount(bin_indexes, cells["row_count"] * mask) for mask in (is_flagged, ~is_flagged))
    if not flagged.any():
        return _ThresholdInterval(float(cells["high"].max(initial=-np.inf)), math.inf, 0)
    # For each bin, the rows in other bins whose decision contradicts a threshold inside it.
    error_counts = np.cumsum(flagged) - flagged + unflagged.sum() - np.cumsum(unflagged)
    best_index = int(np.argmin(error_counts))
    low = float(cells["high"][~is_flagged & (cells["bin"] <= bins[best_index])].max(initial=-np.inf))
    high = float(cells["low"][is_flagged & (cells["bin"] >= bins[best_index])].min(initial=np.inf))
    error_count = error_counts[best_index] + (min(flagged[best_index], unflagged[best_index]) if low > high else 0)
    row_count = min(flagged.sum(), unflagged.sum())
    if error_count > _MAX_OVERRIDE_FRACTION * row_count:
        return None
    return _ThresholdInterval(min(low, high), max(low, high), float(row_count))


def _find_interval_after_change(counts: Counts, period: Period) -> _ThresholdInterval | None:
    """Return the interval at the end of `period`, if a disjoint one fits its start.

    Business rules and per-segment thresholds leave no interval at either end, so they give None.
    """
    start = max(period.start, counts.span.start if counts.span else period.start)
    lengths = [(period.end - start) >> halvings for halvings in range(1, (period.end - start).bit_length())]

    def find_first_interval(periods: list[Period]) -> _ThresholdInterval | None:
        interval = next(filter(None, (_find_threshold_interval(counts, part) for part in periods)), None)
        return interval if interval and interval.row_count >= _MIN_ROWS_FOR_THRESHOLD_CHANGE else None

    latest = find_first_interval([Period(period.end - hours, period.end) for hours in lengths])
    earliest = latest and find_first_interval([Period(start, start + hours) for hours in lengths])
    return latest if latest and earliest and (earliest.high < latest.low or latest.high < earliest.low) else None


def _find_shortest_decimal(interval: _ThresholdInterval, is_inclusive: bool) -> float:
    """Return the number in `interval` with the fewest significant digits, because configured thresholds are round."""
    if interval.low < 0 < interval.high:
        return 0.0
    # If both ends have equally few digits, as with scores in tenths, the `ties` setting selects one.
    preferred_end, other_end = (interval.high, interval.low) if is_inclusive else (interval.low, interval.high)
    for digits in range(_MAX_SIGNIFICANT_DIGITS):
        middle, *ends = (
            float(f"{score:.{digits}e}") for score in (preferred_end / 2 + other_end / 2, preferred_end, other_end)
        )
        if interval.low < middle < interval.high:
            return middle
        if ends[0] == preferred_end or ends[1] == other_end:
            return preferred_end if ends[0] == preferred_end else other_end
    return preferred_end
