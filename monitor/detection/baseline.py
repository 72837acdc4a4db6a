"""The baseline: the hypotheses, label delays and overdispersion that a reference period implies as of a given day.

The period need not be mature. Later rows are younger, so the lags at which they are evaluated have been observed.
An effective count is a weight divided by `Baseline.effective_unit`. A class index counts only the minority classes.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection import parameters
from monitor.detection.parameters import EPSILON
from monitor.detection.series import (
    SeriesEvents,
    read_overall_events,
    read_slice_events,
)
from monitor.labels.events import (
    FALSE_NEGATIVE,
    OUTCOMES,
    TRUE_POSITIVE,
    Blocks,
    BoolArray,
    DecisionGroup,
    Events,
    IntArray,
    sum_by_group,
    sum_by_index,
)
from monitor.labels.reference_delay import (
    EmpiricalDelayCurves,
    LabelArrivalModel,
    correct_truncation,
    fit_positive_delay_curves,
    get_arrived_fractions,
    get_curve_indexes,
)
from monitor.stats.intervals import Floats, safe_divide
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, Period


@dataclass(frozen=True, kw_only=True)
class SeriesHypotheses:
    """The hypotheses and the expected rates of each series, which is the first axis. Counts are effective counts."""

    class_index: IntArray
    is_ready: BoolArray  # whether the reference has enough labels to test the series
    recall: Floats
    standard_error: Floats  # of `recall`
    min_healthy_recall: Floats  # the null hypothesis of a drop
    drop_recalls: Floats  # [series, hypothesis]: the alternatives, in descending order
    recovery_recalls: Floats  # [series, hypothesis]: the alternatives of a recovery, in ascending order
    incident_recall_bounds: Floats  # [series, 2]: the lower and upper bound on the null hypothesis of a recovery
    true_positives_per_row: Floats
    false_negatives_per_row: Floats
    true_positives_per_flag: Floats

    @classmethod
    def from_recall(cls, recall: Floats, standard_error: Floats, **other_fields: Any) -> "SeriesHypotheses":
        min_healthy_recall = np.maximum(recall / 2, parameters.MIN_HEALTHY_RECALL_RATIO * recall - standard_error)
        recovery_recalls = np.maximum(min_healthy_recall, recall - standard_error / 2)[:, None]
        return cls(
            recall=recall,
            standard_error=standard_error,
            min_healthy_recall=min_healthy_recall,
            drop_recalls=min_healthy_recall[:, None] * parameters.DROP_RECALL_RATIOS,
            recovery_recalls=recovery_recalls,
            incident_recall_bounds=recovery_recalls * parameters.INCIDENT_RECALL_RATIOS,
            **other_fields,
        )

    def select_series(self, series: IntArray) -> "SeriesHypotheses":
        return SeriesHypotheses(**{name: values[series] for name, values in vars(self).items()})


@dataclass(frozen=True, kw_only=True)
class Baseline:
    label_arrival: LabelArrivalModel
    delay_curves: EmpiricalDelayCurves  # of the positives; kind: 2 * class + outcome
    effective_unit: Floats  # [class, outcome]: the weight of one independent positive; `kish_weight` * cluster size
    kish_weight: Floats  # [class, outcome]: sum(w ** 2) / sum(w) (Kish 1965, Survey Sampling)
    observation_ratio: Floats  # [class]: the expected effective count of a false negative over a true positive's
    intraday_correlation: Floats  # [class]: between the outcomes of two positives of the same day
    prior_cv: Floats  # [class]: the between-day coefficient of variation of the prior
    case_duration_days: Floats  # [class]: the number of days over which one case is logged
    overall: SeriesHypotheses
    slices: SeriesHypotheses | None = None


class BaselineEstimator:
    """Fits and caches the baselines of one period of whole days. It keeps no reference to `counts`."""

    def __init__(self, counts: Counts, model: ModelSpec, period: Period, *, with_slices: bool) -> None:
        self.model, self.period, self._class_count = model, period, len(counts.layout.minority_indexes)
        (self._positives, flagged, rows), self._labels = read_overall_events(counts, period)
        self._slice_count = len(counts.layout.slice_keys) if with_slices else 0
        self._slice_events = read_slice_events(counts, period) if self._slice_count else None
        self._flagged_weights = flagged.sum_by_kind(self._class_count)
        self._hourly_row_weights = sum_by_index(rows.hour - period.start, rows.weight, period.hour_count)
        self.total_row_weight = float(self._hourly_row_weights.sum())
        flagged_weight = sum_by_index(flagged.hour - period.start, flagged.weight, period.hour_count).sum()
        self._group_weights = np.array([self.total_row_weight - flagged_weight, flagged_weight])
        self._fits: dict[int, Baseline] = {}  # by the hour before which their labels arrived

    def get_baseline(self, day: int) -> Baseline | None:
        """Return the baseline from the labels that arrived before `day`, or None if the period has no rows.

        It is refitted daily in the week after the period, and weekly from then on.
        """
        if not self.total_row_weight:
            return None
        elapsed_days = day - self.period.end // HOURS_PER_DAY
        fit_days = elapsed_days if elapsed_days < DAYS_PER_WEEK else elapsed_days // DAYS_PER_WEEK * DAYS_PER_WEEK
        fit_hour = self.period.end + HOURS_PER_DAY * fit_days
        if fit_hour not in self._fits:
            # The fit no longer changes once every row is older than the longest observed lag.
            max_lag = int(self._labels.select_arrived_before(fit_hour).lag.max(initial=0))
            final_hour = min(fit_hour, self.period.end + HOURS_PER_DAY * -(-max_lag // HOURS_PER_DAY))
            fit_bytes = max((fit.delay_curves.typical.nbytes for fit in self._fits.values()), default=1)
            retained_hours = {final_hour, *sorted(self._fits)[: parameters.FIT_CACHE_BYTES // fit_bytes]}
            self._fits = {hour: fit for hour, fit in self._fits.items() if hour in retained_hours}
            self._fits[fit_hour] = self._fits[final_hour] = self._fits.get(final_hour) or self._fit_baseline(final_hour)
        return self._fits[fit_hour]

    def _fit_baseline(self, fit_hour: int) -> Baseline:
        kind_count, max_age = len(OUTCOMES) * self._class_count, fit_hour - self.period.start
        labels = correct_truncation(self._labels.select_arrived_before(fit_hour), self._hourly_row_weights, max_age)
        arrival = LabelArrivalModel.from_events(labels, self._group_weights, self.model, max_age)
        observed = self._positives.select_arrived_before(fit_hour)
        corrected = correct_truncation(observed, self._hourly_row_weights, max_age)
        kish_weight = self._compute_kish_weights(corrected, arrival)
        hour_indexes = observed.kind * self.period.hour_count + observed.hour - self.period.start
        hourly = sum_by_index(
            hour_indexes, observed.divide_by_kind(kish_weight.ravel()).weight, kind_count * self.period.hour_count
        ).reshape(self._class_count, len(OUTCOMES), -1, HOURS_PER_DAY)
        unit = kish_weight * estimate_cluster_size(hourly, self._hourly_row_weights)[:, None]
        case_duration_days = estimate_case_duration_days(hourly)
        curves, is_batch_pending = fit_positive_delay_curves(corrected.divide_by_kind(unit.ravel()), kind_count)
        if is_batch_pending:  # the unflagged rows without a label wait for that batch, and are not unsampled
            arrival.sampling_rate[DecisionGroup.UNFLAGGED] = 1
        sampling_ratio = arrival.sampling_rate[DecisionGroup.UNFLAGGED] / arrival.sampling_rate[DecisionGroup.FLAGGED]
        observation_ratio = sampling_ratio * unit[:, TRUE_POSITIVE] / unit[:, FALSE_NEGATIVE]

        # `daily` and `arrived` have axes [class, outcome, day], newest day first.
        days = self.period.day_range
        day_indexes = observed.kind * len(days) + days[-1] - observed.hour // HOURS_PER_DAY
        daily = sum_by_index(day_indexes, observed.divide_by_kind(unit.ravel()).weight, kind_count * len(days))
        daily = daily.reshape(self._class_count, len(OUTCOMES), len(days))
        blocks = Blocks(np.array([fit_hour - 1]), fit_hour // HOURS_PER_DAY - days[0])
        arrived = get_arrived_fractions(curves.typical, get_curve_indexes(blocks)[:, -len(days) :]).reshape(daily.shape)
        daily_ratios = observation_ratio[:, None] * arrived[:, FALSE_NEGATIVE] / arrived[:, TRUE_POSITIVE]
        dispersion = estimate_daily_dispersion(daily, daily_ratios, case_duration_days)
        totals = corrected.sum_by_kind(kind_count).reshape(unit.shape) / unit
        true_positives, false_negatives = (
            totals[:, TRUE_POSITIVE],
            totals[:, FALSE_NEGATIVE] * dispersion.trimming_factor,
        )

        recall = 1 / (1 + (false_negatives + 0.5) / (true_positives + 0.5) / observation_ratio)
        pair_correlation = dispersion.intraday_correlation * dispersion.same_day_probability
        has_unflagged_labels = sum_by_group(arrival.label_rate)[DecisionGroup.UNFLAGGED] != 0
        has_false_negative_source = has_unflagged_labels or self.model.outcomes.missing.is_assumed_negative(False)
        is_testable = has_false_negative_source and not is_batch_pending
        daily_row_weights = self._hourly_row_weights.reshape(-1, HOURS_PER_DAY).sum(axis=1)[::-1]
        baseline = Baseline(
            label_arrival=arrival,
            delay_curves=curves,
            effective_unit=unit,
            kish_weight=kish_weight,
            observation_ratio=observation_ratio,
            intraday_correlation=dispersion.intraday_correlation,
            prior_cv=estimate_excess_cv(daily[:, TRUE_POSITIVE], daily_row_weights * arrived[:, TRUE_POSITIVE]),
            case_duration_days=case_duration_days,
            overall=SeriesHypotheses.from_recall(
                recall,
                compute_recall_standard_error(recall, daily.sum(axis=2), pair_correlation),
                class_index=np.arange(self._class_count),
                is_ready=(true_positives >= parameters.BASELINE_MIN_TRUE_POSITIVES) & is_testable,
                true_positives_per_row=true_positives / self.total_row_weight,
                false_negatives_per_row=false_negatives / self.total_row_weight,
                true_positives_per_flag=safe_divide(true_positives, self._flagged_weights, 0.0),
            ),
        )
        slices = self._slice_events and self._fit_slices(self._slice_events, baseline, pair_correlation, fit_hour)
        return replace(baseline, slices=slices)

    def _compute_kish_weights(self, positives: Events, arrival: LabelArrivalModel) -> Floats:
        """Return `Baseline.kish_weight`. An outcome with no labels gets its group's weight, or the other outcome's."""
        kind_count = len(OUTCOMES) * self._class_count
        squared_weights = sum_by_index(positives.kind, positives.squared_weight, kind_count)
        weights = safe_divide(squared_weights, positives.sum_by_kind(kind_count), 0.0).reshape(-1, len(OUTCOMES))
        group_weights = arrival.kish_weight[
            [DecisionGroup.FLAGGED, DecisionGroup.UNFLAGGED]
        ]  # in the order of OUTCOMES
        defaults = group_weights if self.model.predictions.label_probability else weights.max(axis=1, keepdims=True)
        return np.where(weights > 0, weights, np.where(defaults > 0, defaults, 1))

    def _fit_slices(
        self, events: SeriesEvents, baseline: Baseline, pair_correlation: Floats, fit_hour: int
    ) -> SeriesHypotheses:
        """Shrink each slice's estimates to the overall ones. A slice with no rows gets the overall hypotheses."""
        series_count, prior_count = self._slice_count * self._class_count, parameters.SLICE_PRIOR_POSITIVES
        overall = baseline.overall.select_series(classes := np.arange(series_count) % self._class_count)
        observed = events.positives.select_arrived_before(fit_hour)
        corrected = correct_truncation(observed, self._hourly_row_weights, fit_hour - self.period.start)
        totals = corrected.sum_by_kind(len(OUTCOMES) * series_count).reshape(series_count, -1)
        totals /= baseline.effective_unit[classes]
        row_weights = events.rows.sum_by_kind(self._slice_count).repeat(self._class_count)

        prior_rows = prior_count / np.maximum(overall.true_positives_per_row + overall.false_negatives_per_row, EPSILON)
        true_positives = totals[:, TRUE_POSITIVE] + prior_rows * overall.true_positives_per_row
        false_negatives = totals[:, FALSE_NEGATIVE] + prior_rows * overall.false_negatives_per_row
        recall = 1 / (1 + (false_negatives + 0.25) / (true_positives + 0.25) / baseline.observation_ratio[classes])
        standard_error = compute_recall_standard_error(recall, totals, pair_correlation[classes])
        return SeriesHypotheses.from_recall(
            np.where(row_weights == 0, overall.recall, recall),
            np.where(row_weights == 0, overall.standard_error, parameters.SLICE_STANDARD_ERROR_FACTOR * standard_error),
            class_index=classes,
            is_ready=overall.is_ready,
            true_positives_per_row=true_positives / (row_weights + prior_rows),
            false_negatives_per_row=false_negatives / (row_weights + prior_rows),
            true_positives_per_flag=(totals[:, TRUE_POSITIVE] + prior_count * overall.true_positives_per_flag)
            / (events.flagged.sum_by_kind(series_count) + prior_count),
        )


class EstimatorCache:
    """Holds the last `BaselineEstimator`, so that the rules of one evaluation read and fit the reference once."""

    _entry: tuple[Counts, BaselineEstimator] | None = None

    def get_estimator(self, counts: Counts, model: ModelSpec, reference: Period) -> BaselineEstimator:
        cached_counts, estimator = self._entry or (None, None)
        if not (estimator and cached_counts is counts and estimator.model is model and estimator.period == reference):
            estimator = BaselineEstimator(counts, model, reference, with_slices=True)
            self._entry = counts, estimator
        return estimator


class DailyDispersion(NamedTuple):
    """Each array has shape (n_classes,)."""

    intraday_correlation: Floats
    same_day_probability: Floats  # that two different positives were scored on the same day
    trimming_factor: Floats  # the odds of a false negative without the trimmed days, over the odds with them


def estimate_daily_dispersion(daily: Floats, observation_ratios: Floats, case_duration_days: Floats) -> DailyDispersion:
    """Estimate the intraclass correlation of a day's outcomes by the method of moments, after trimming bursts.

    `daily` has effective counts with axes [class, outcome, day], and `observation_ratios` has axes [class, day].
    """
    true_positives, false_negatives, totals = daily[:, TRUE_POSITIVE], daily[:, FALSE_NEGATIVE], daily.sum(axis=1)

    def fit_odds(day_weights: Floats) -> tuple[Floats, Floats, Floats, Floats]:
        """Return the false-negative odds; and each day's residual, binomial variance and variance per correlation."""
        exposure = (day_weights * true_positives * observation_ratios).sum(axis=1) + 0.5 * observation_ratios.max(
            axis=1
        )
        odds = (((day_weights * false_negatives).sum(axis=1) + 0.5) / exposure)[:, None]
        probability = odds * observation_ratios / (1 + odds * observation_ratios)
        variance = totals * probability * (1 - probability)
        slope = variance * np.maximum(0, totals - 1) * probability * (1 - probability) * (1 + odds) ** 2 / odds
        return odds[:, 0], false_negatives - totals * probability, variance, slope

    untrimmed_odds, residuals, variance, slope = fit_odds(np.ones(totals.shape))
    z_scores = residuals / np.sqrt(variance + parameters.MIN_INTRADAY_CORRELATION * slope + 0.25)
    ranks = np.argsort(np.argsort(-z_scores, axis=1), axis=1)
    scale = np.maximum(1, parameters.MAD_TO_STANDARD_DEVIATION * np.median(np.abs(z_scores), axis=1, keepdims=True))
    max_trimmed_days = totals.shape[1] // parameters.DAYS_PER_TRIMMED_DAY
    day_weights = 1.0 - ((ranks < max_trimmed_days) & (z_scores > parameters.TRIMMED_DAY_Z * scale))

    odds, residuals, variance, slope = fit_odds(day_weights)
    residuals *= day_weights
    squares, lagged_products = (residuals**2).sum(axis=1), (residuals[:, 1:] * residuals[:, :-1]).sum(axis=1)
    squares += (case_duration_days - 1) * np.maximum(squares, 2 * lagged_products)
    correlation = (squares - (day_weights * variance).sum(axis=1)) / ((day_weights * slope).sum(axis=1) + EPSILON)
    return DailyDispersion(
        intraday_correlation=correlation.clip(parameters.MIN_INTRADAY_CORRELATION, parameters.MAX_INTRADAY_CORRELATION),
        same_day_probability=(totals * np.maximum(0, totals - 1)).sum(axis=1) / np.maximum(1, totals.sum(axis=1)) ** 2,
        trimming_factor=odds / untrimmed_odds,
    )


def estimate_cluster_size(hourly: Floats, hourly_row_weights: Floats) -> Floats:
    """Estimate for each class how many positives occur together, such as the repeated rows of one case; at least 1.

    `hourly` has axes [class, outcome, day, hour of day]. The result is the lower of two within-day indexes of
    dispersion: of the true positives given the rows, which a daily cycle also raises; and of the true positives given
    the positives, which a burst of false negatives also raises.
    """
    true_positives, totals = hourly[:, TRUE_POSITIVE], hourly.sum(axis=1)
    daily_true_positives, daily_totals = true_positives.sum(axis=2, keepdims=True), totals.sum(axis=2, keepdims=True)

    def compute_dispersion(exposure: Floats, variance: Floats) -> Floats:
        fractions = exposure / (exposure.sum(axis=-1, keepdims=True) + EPSILON)
        squares = ((true_positives - fractions * daily_true_positives) ** 2).sum(axis=(1, 2))
        expected = (variance * fractions * (1 - fractions)).sum(axis=(1, 2))
        return np.where(expected > 0.5, squares / (expected + EPSILON), np.inf)

    given_rows = compute_dispersion(hourly_row_weights.reshape(-1, HOURS_PER_DAY), daily_true_positives)
    binomial_variance = daily_true_positives * (1 - daily_true_positives / (daily_totals + EPSILON))
    given_positives = parameters.OUTCOME_CLUSTER_FACTOR * compute_dispersion(totals, binomial_variance)
    sizes = np.where(np.isfinite(given_rows), np.minimum(given_rows, given_positives), 1)
    return np.where(sizes > parameters.MIN_CLUSTER_SIZE, sizes, 1)


def estimate_case_duration_days(hourly: Floats) -> Floats:
    """Return 2 for a class whose cases are logged in consecutive hours, so that a case spans days; otherwise 1.

    `hourly` has axes [class, outcome, day, hour of day]. The test is von Neumann's ratio: the successive differences
    of such outcomes are much smaller than those of independent ones.
    """
    true_positives, totals = (counts.reshape(len(hourly), -1) for counts in (hourly[:, TRUE_POSITIVE], hourly.sum(1)))
    recall = true_positives.sum(axis=1, keepdims=True) / (totals.sum(axis=1, keepdims=True) + EPSILON)
    expected = 2 * (totals * recall * (1 - recall)).sum(axis=1)
    observed = (np.diff(true_positives - totals * recall) ** 2).sum(axis=1)
    is_long = (expected > parameters.LONG_CASE_MIN_VARIANCE) & (observed < parameters.LONG_CASE_MAX_RATIO * expected)
    return np.where(is_long, 2.0, 1.0)


def estimate_excess_cv(counts: Floats, exposure: Floats) -> Floats:
    """Estimate the coefficient of variation of `counts / exposure` beyond Poisson noise; at least MIN_PRIOR_CV.

    Both arrays have axes [class, day].
    """
    expected = exposure * counts.sum(axis=1, keepdims=True) / (exposure.sum(axis=1, keepdims=True) + EPSILON)
    variance = ((counts - expected) ** 2 - expected).sum(axis=1) / ((expected**2).sum(axis=1) + EPSILON)
    return np.asarray(np.sqrt(np.maximum(variance, parameters.MIN_PRIOR_CV**2)))


def compute_recall_standard_error(recall: Floats, counts: Floats, pair_correlation: Floats) -> Floats:
    """Return the standard error of `recall` by the delta method, from effective `counts` with axes [series, outcome].

    `pair_correlation` is the mean correlation between the outcomes of two positives.
    """
    variance = recall * (1 - recall)
    return np.asarray(np.sqrt(variance**2 * (1 / (counts + 0.5)).sum(axis=1) + variance * pair_correlation))
