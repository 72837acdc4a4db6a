"""Log-likelihood ratios (LLRs) of a drop in recall and of a recovery, and the tests that are based on them.

The maximum of the cumulative LLR over the start day is a CUSUM statistic (Page 1954, Biometrika 41). Its maximum over
several alternatives is a generalized likelihood ratio (Lorden 1971, Annals of Mathematical Statistics 42).
Arrays have axes [series, hour, block] unless stated otherwise. Block 0 is the current day, so a cumulative sum along
the blocks gives each run of days that ends at the evaluated hour.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from monitor.detection import parameters
from monitor.detection.baseline import SeriesHypotheses
from monitor.detection.expected_counts import BlockCounts, expand_series_axis
from monitor.labels.events import Blocks, BoolArray, IntArray
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY


class ChangePoint(NamedTuple):
    onset_hour: int  # the first hour of the run or block with the largest margin
    llr_margin: float  # its LLR minus the firing threshold


@dataclass(frozen=True, kw_only=True)
class DailyTestStatistics:
    """The tests of some series at some hours of one UTC day. A `series_index` is an index into `series`."""

    series: IntArray
    blocks: Blocks  # the days
    day_counts: BlockCounts
    window_counts: BlockCounts | None = None
    hypotheses: SeriesHypotheses
    threshold_correction: Floats  # [series, hour]; infinite where the series must not fire

    def exceeds_threshold(self, first_day: int) -> BoolArray:
        """Return whether the rows from `first_day` on reach a firing threshold, with axes [series, hour]."""
        return np.asarray(self._get_margins_since(first_day).max(axis=2) > 0)

    def find_change_point(self, series_index: int, hour_index: int, first_day: int) -> ChangePoint:
        margins = self._get_margins_since(first_day)[series_index, hour_index]
        return ChangePoint(int(self._start_hours[hour_index, margins.argmax()]), float(margins.max()))

    def is_still_low(self, series_index: int, hour_index: int, first_day: int) -> bool:
        """Return True if the run of days from `first_day` has a positive LLR of a drop."""
        block_index = min(self.blocks.day_count - 1, self.blocks.current_day - first_day)
        margin = self._cumulative_margins[series_index, hour_index, block_index]
        return bool(margin + parameters.FIRING_LLR_THRESHOLD + self.threshold_correction[series_index, hour_index] > 0)

    def find_recovery_days(
        self, series_index: int, onset_day: int, fired_day: int, arrival_hours: IntArray, interval_hours: int
    ) -> IntArray:
        """Return for each hour the first day of the run that shows a recovery, or -1.

        `arrival_hours` are the sorted hours in which false negatives arrived. Unless the true positives alone show the
        recovery, one must be in the current interval of `interval_hours`, and the run must have no long gap in them.
        """
        current_day, hours = self.blocks.current_day, self.blocks.hours
        day_count = min(self.blocks.day_count, current_day - fired_day)
        if day_count < parameters.RECOVERY_MIN_DAYS:
            return np.full(len(hours), -1)
        counts, hypotheses = self.day_counts.select_series(series_index), self.hypotheses
        incident_recall = estimate_recent_recall(counts, current_day + 1 - onset_day)
        incident_recall = np.clip(incident_recall, *hypotheses.incident_recall_bounds[series_index])
        (llrs,), (has_recovered_true_positives,) = compute_recovery_llr(
            counts, hypotheses.recovery_recalls[series_index], incident_recall, day_count
        )
        max_gap_hours = parameters.MAX_FALSE_NEGATIVE_GAP_HOURS
        gap_ends = np.append(-1, arrival_hours[1:][np.diff(arrival_hours) > max_gap_hours])
        last_gap_ends = gap_ends[np.searchsorted(gap_ends, hours, side="right") - 1]
        expected_in_gap = counts.expected_false_negatives[0].max(axis=1) * max_gap_hours / HOURS_PER_DAY
        last_gap_ends[expected_in_gap < parameters.GAP_MIN_EXPECTED_FALSE_NEGATIVES] = -1
        has_arrivals = np.isin(hours // interval_hours, arrival_hours // interval_hours)
        is_uninterrupted = has_arrivals[:, None] & (self.blocks.start_hours > last_gap_ends[:, None])
        llrs = np.where(has_recovered_true_positives | is_uninterrupted[:, :day_count], llrs, 0)
        return np.where(llrs.max(axis=1) > parameters.RECOVERY_LLR_THRESHOLD, current_day - llrs.argmax(axis=1), -1)

    def estimate_recall_since(self, onset_hour: int, series_index: int, hour: int) -> float:
        """`blocks.hours` must be consecutive."""
        hour_index = hour - int(self.blocks.hours[0])
        counts = self.day_counts.select_series(series_index, slice(hour_index, hour_index + 1))
        return float(estimate_recent_recall(counts, self.blocks.current_day + 1 - onset_hour // HOURS_PER_DAY).item())

    def compute_excess_false_negatives(self, series_index: int, hour_index: int) -> Floats:
        """Return each day's false negatives above those at the reference recall, shape (n_blocks,)."""
        counts, index = self.day_counts, (series_index, hour_index)
        odds = (1 / self.hypotheses.recall[series_index] - 1) * counts.min_observation_ratio[index]
        return np.asarray(
            np.maximum(0, counts.false_negatives[index] - counts.true_positives[index] * odds) / (1 + odds)
        )

    def discount_false_negatives(self, excess: Floats, series_index: int, hour_index: int) -> "DailyTestStatistics":
        """Return the statistics of one series at one hour, with each day's `excess` counted as true positives."""
        series_indexes, hour_indexes = np.array([series_index]), slice(hour_index, hour_index + 1)
        counts = self.day_counts.select_series(series_index, hour_indexes)
        excess = np.minimum(excess, counts.false_negatives)
        return DailyTestStatistics(
            series=self.series[series_indexes],
            blocks=Blocks(self.blocks.hours[hour_indexes], self.blocks.day_count),
            day_counts=replace(
                counts,
                false_negatives=counts.false_negatives - excess,
                imputed_true_positives=counts.imputed_true_positives + excess,
                max_imputed_true_positives=counts.max_imputed_true_positives + excess,
            ),
            hypotheses=self.hypotheses.select_series(series_indexes),
            threshold_correction=self.threshold_correction[series_indexes, hour_indexes],
        )

    @cached_property
    def _cumulative_margins(self) -> Floats:
        llrs = compute_drop_llr(self.day_counts, self.hypotheses)
        return llrs - parameters.FIRING_LLR_THRESHOLD - self.threshold_correction[..., None]

    @cached_property
    def _margins(self) -> Floats:
        """The larger margin of the two tests. The blocks are the days, followed by the windows."""
        prior_ratio, correction = estimate_prior_ratio(self.day_counts), self.threshold_correction[..., None]
        block_counts = filter(None, (self.day_counts, self.window_counts))
        llrs = np.concatenate([compute_sudden_drop_llr(each, self.hypotheses, prior_ratio) for each in block_counts], 2)
        margins, days = llrs - parameters.SUDDEN_DROP_LLR_THRESHOLD - correction, slice(self.blocks.day_count)
        # A single day counts only while the run from that day on has a positive LLR.
        is_current = self._cumulative_margins > -parameters.FIRING_LLR_THRESHOLD - correction
        margins[..., days] = np.maximum(self._cumulative_margins, np.where(is_current, margins[..., days], -np.inf))
        return margins

    @cached_property
    def _start_hours(self) -> IntArray:
        """The first hour of each block of `_margins`, with axes [hour, block]."""
        window_starts = [Blocks(self.blocks.hours).start_hours] if self.window_counts else []
        return np.hstack([self.blocks.start_hours, *window_starts])

    def _get_margins_since(self, first_day: int) -> Floats:
        return np.where(self._start_hours >= HOURS_PER_DAY * first_day, self._margins, -np.inf)


def compute_threshold_correction(false_pages_per_year: float) -> float:
    """Return the increase of the LLR thresholds for a series with this budget; a Bonferroni correction below 1."""
    correction = -math.log(false_pages_per_year)
    return correction if correction > 0 else parameters.LARGE_BUDGET_SLOPE * correction


def compute_drop_llr(counts: BlockCounts, hypotheses: SeriesHypotheses) -> Floats:
    """Return for each run of days the LLR of the most likely drop, against the lowest healthy recall.

    It is the sum of the days' capped binomial LLRs, plus a bounded term for missing true positives.
    """
    null_recall, prior_ratios = expand_series_axis(hypotheses.min_healthy_recall), _estimate_daily_prior_ratios(counts)
    true_positives, false_negatives = counts.imputed_true_positives, counts.false_negatives
    ratio = BinomialLikelihoodRatio(counts, true_positives, false_negatives, counts.max_observation_ratio, null_recall)
    scale = np.maximum(1, counts.max_observation_ratio)
    # Both have a leading axis of (true positives, all positives).
    observed = np.array([true_positives, true_positives + false_negatives / scale])
    expected = np.array([counts.expected_true_positives] * 2)
    expected[-1] += counts.expected_false_negatives / scale

    retention = _compute_retention(observed, prior_ratios * expected, parameters.EPSILON)
    loss = np.clip((parameters.DAILY_CAP_RETENTION_START - retention) / parameters.DAILY_CAP_RETENTION_WIDTH, 0, 1)
    cap = parameters.MAX_BURST_DAILY_LLR + (parameters.MAX_DAILY_LLR - parameters.MAX_BURST_DAILY_LLR) * loss
    llrs = [
        np.minimum(cap / counts.case_duration_days, ratio.compute_llr(expand_series_axis(recall))).cumsum(axis=2)
        for recall in hypotheses.drop_recalls.T
    ]
    llrs[0] -= parameters.SMALL_DROP_LLR_PENALTY
    # Missing true positives count only with excess false negatives, and only a little, since the prior can change.
    retention = _compute_retention(observed.cumsum(axis=-1), prior_ratios * expected.cumsum(axis=-1), 1)
    excess = (false_negatives.cumsum(axis=2) + 1) / (counts.expected_false_negatives.cumsum(axis=2) + 1) - 1
    count_term = np.minimum(
        (parameters.RUN_RETENTION_START - retention) / parameters.RUN_RETENTION_WIDTH,
        excess / parameters.FALSE_NEGATIVE_EXCESS_WIDTH,
    )
    return np.asarray(np.maximum.reduce(llrs) + parameters.MAX_TRUE_POSITIVE_LLR * np.clip(count_term, -1, 1))


def compute_sudden_drop_llr(counts: BlockCounts, hypotheses: SeriesHypotheses, prior_ratio: Floats) -> Floats:
    """Return for each single block the LLR of the largest drop, from the false negatives that replaced true positives.

    A burst of new positives replaces none, and a decrease of the prior adds no false negatives.
    """
    true_positives, observation_ratio = counts.max_imputed_true_positives, counts.max_observation_ratio
    deficit = prior_ratio * counts.expected_true_positives - true_positives
    explained = prior_ratio * counts.expected_false_negatives + deficit * observation_ratio
    false_negatives, null_recall = np.clip(explained, 0, counts.false_negatives), hypotheses.min_healthy_recall
    ratio = BinomialLikelihoodRatio(
        counts, true_positives, false_negatives, observation_ratio, expand_series_axis(null_recall)
    )
    return ratio.compute_llr(expand_series_axis(hypotheses.drop_recalls[:, -1]))


def compute_recovery_llr(
    counts: BlockCounts, recovery_recalls: Floats, incident_recall: Floats, day_count: int
) -> tuple[Floats, BoolArray]:
    """Return the LLR of a recovery for each run of up to `day_count` days, and whether its true positives recovered.

    `counts` has one series, and `recovery_recalls` has shape (n_hypotheses,). False negatives also stop when their
    feed fails. Days with implausibly none are therefore ignored, unless the true positives have recovered.
    """
    days, min_recall = slice(day_count), recovery_recalls.min()
    observed, expected = counts.true_positives[..., days].cumsum(axis=2), counts.expected_true_positives[..., days]
    null_expected = expected * incident_recall / min_recall
    variance = null_expected * counts.weight_inflation[..., days] + (parameters.RECOVERY_PRIOR_CV * null_expected) ** 2
    limit = null_expected.cumsum(axis=2) + parameters.RECOVERY_TRUE_POSITIVE_Z * np.sqrt(variance.cumsum(axis=2))
    has_recovered = observed > np.maximum(limit, parameters.RECOVERY_TRUE_POSITIVE_FRACTION * expected.cumsum(axis=2))
    has_recovered[..., : parameters.RECOVERY_MIN_DAYS] = False

    ratio = BinomialLikelihoodRatio(
        counts, counts.true_positives, counts.false_negatives, counts.min_observation_ratio, incident_recall
    )
    healthy_false_negatives = counts.true_positives * counts.min_observation_ratio * (1 / min_recall - 1)
    missing = _sum_over_runs(healthy_false_negatives[..., days], counts.false_negatives[..., days] == 0)
    is_ignored, cap = (
        missing > parameters.MAX_MISSING_FALSE_NEGATIVES,
        parameters.MAX_DAILY_LLR / counts.case_duration_days,
    )
    daily_llrs = np.array([np.minimum(cap, ratio.compute_llr(recall)[..., days]) for recall in recovery_recalls])
    llrs = np.where(has_recovered, daily_llrs.cumsum(axis=-1), np.where(is_ignored, 0, daily_llrs).cumsum(axis=-1))
    return llrs.max(axis=0), has_recovered


def estimate_prior_ratio(day_counts: BlockCounts) -> Floats:
    """Return observed over expected true positives before the current day, at most 1; shape (n_series, n_hours, 1)."""
    observed, expected = (
        counts[..., 1 : 1 + parameters.PRIOR_WINDOW_DAYS].sum(axis=2, keepdims=True)
        for counts in (day_counts.imputed_true_positives, day_counts.expected_true_positives)
    )
    return np.asarray(np.minimum(1, (observed + 1) / (expected + 1)))


def estimate_recent_recall(counts: BlockCounts, day_count: int) -> Floats:
    """Return the recall of the latest `day_count` days, corrected for label delay; shape (n_series, n_hours, 1)."""
    true_positives, false_negatives = (
        values[..., :day_count].sum(axis=2, keepdims=True)
        for values in (counts.imputed_true_positives * counts.min_observation_ratio, counts.false_negatives)
    )
    return np.asarray(true_positives / (true_positives + false_negatives + parameters.EPSILON))


class BinomialLikelihoodRatio:
    """Quasi-binomial LLRs of a block's outcomes against `null_recall` (Wedderburn 1974, Biometrika 61).

    The odds of an observed false negative are `observation_ratio * (1 - recall) / recall`. The LLR is divided by the
    design effect of the weights and the intraday correlation in `counts`. It is 0 for a block without positives.
    """

    def __init__(
        self,
        counts: BlockCounts,
        true_positives: Floats,
        false_negatives: Floats,
        observation_ratio: Floats,
        null_recall: Floats,
    ) -> None:
        self._observation_ratio, self._null_odds = observation_ratio, 1 / null_recall - 1
        self._null_normalizer = 1 + self._null_odds * observation_ratio
        total = true_positives + false_negatives
        # Observing only a fraction of one outcome also reduces the correlation of the observed outcomes.
        correlation = counts.intraday_correlation * observation_ratio / (null_recall * self._null_normalizer) ** 2
        # A block with fewer positives than one cluster counts as one observation.
        design_effect = counts.weight_inflation * np.clip(total, 1 / counts.cluster_size, 1)
        design_effect += np.minimum(correlation, parameters.MAX_INTRADAY_CORRELATION) * np.maximum(0, total - 1)
        self._false_negatives, self._total = false_negatives / design_effect, total / design_effect

    def compute_llr(self, recall: Floats) -> Floats:
        odds = 1 / recall - 1
        log_normalizer_ratio = np.log((1 + odds * self._observation_ratio) / self._null_normalizer)
        return np.asarray(self._false_negatives * np.log(odds / self._null_odds) - self._total * log_normalizer_ratio)


def _compute_retention(observed: Floats, expected: Floats, pseudocount: float) -> Floats:
    """Return a ratio that is low only if true positives are missing and there is no excess of positives.

    A collapse turns true positives into false negatives, whereas a burst keeps the true positives and adds positives.
    """
    true_positive_ratio, positive_ratio = (observed + pseudocount) / (expected + pseudocount)
    return np.asarray(np.maximum(true_positive_ratio, positive_ratio - parameters.POSITIVE_RATIO_OFFSET))


def _estimate_daily_prior_ratios(day_counts: BlockCounts) -> Floats:
    """Return the equivalent of `estimate_prior_ratio` for each day, increased by one standard error."""
    window_ends = np.arange(day_counts.true_positives.shape[2]) + parameters.PRIOR_WINDOW_DAYS
    observed, expected = (
        sums.take(window_ends, axis=2, mode="clip") - sums
        for sums in (
            day_counts.imputed_true_positives.cumsum(axis=2),
            day_counts.expected_true_positives.cumsum(axis=2),
        )
    )
    return np.asarray(np.minimum(1, (observed + np.sqrt(expected) + 1) / (expected + 1)))


def _sum_over_runs(values: Floats, mask: BoolArray) -> Floats:
    """Return for each block the sum of `values` over the run of consecutive True in `mask` that contains it, or 0."""

    def sum_from_run_start(values: Floats, mask: BoolArray) -> Floats:
        sums = (values * mask).cumsum(axis=2)
        return np.asarray(sums - np.maximum.accumulate(sums * ~mask, axis=2))

    to_run_end = sum_from_run_start(values[..., ::-1], mask[..., ::-1])[..., ::-1]
    return sum_from_run_start(values, mask) + to_run_end - values * mask
