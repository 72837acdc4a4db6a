"""Lazily computed estimates of one period's score and label distribution."""

from functools import cached_property

from monitor.config import ModelSpec
from monitor.counts import Grid
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.stats import calibration, drift, prior
from monitor.stats.classification import Confusion
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.stats.ranking import Histogram
from monitor.stats.thresholds import ThresholdObjective
from monitor.time_utils import DAY, HOURS_PER_DAY, Period, hour_to_datetime

# Derived: the classes of a binary model are (negative, positive).
POSITIVE_CLASS_INDEX = 1
# Policy: from this length a period is halved at midnight, which reuses the cached sums of whole days.
_MIN_HOURS_TO_HALVE_AT_MIDNIGHT = 4 * HOURS_PER_DAY


def build_threshold_objective(model: ModelSpec) -> ThresholdObjective:
    costs, capacity = model.costs, model.capacity
    return ThresholdObjective(
        false_negative_cost=costs.false_negative if costs else None,
        false_positive_cost=costs.false_positive if costs else None,
        max_false_positives_per_day=capacity.false_alarms_per_day if capacity else None,
        max_flagged_per_day=capacity.alerts_per_day if capacity else None,
        min_recall=model.alerts.min_recall,
        is_threshold_inclusive=model.ties == "positive",
    )


class PeriodAnalysis:
    """The confusion matrix, score histogram, prior and calibrators of `period`, each computed on first access.

    `reference` is the analysis of the reference period. `days_per_row`, if given, derives `duration_days` from the row
    weight in place of the elapsed time. `evaluation.thresholds` selects thresholds from these estimates.
    """

    def __init__(
        self,
        corrected_counts: CorrectedCounts,
        period: Period,
        reference: "PeriodAnalysis | None" = None,
        days_per_row: float | None = None,
    ) -> None:
        self.corrected_counts, self.period, self.reference = corrected_counts, period, reference
        self.model, self.layout = corrected_counts.model, corrected_counts.counts.layout
        self.objective = build_threshold_objective(self.model)
        self.grid = self.layout.grid or Grid(self.model.score_type)
        self._days_per_row = days_per_row

    @cached_property
    def confusion(self) -> Confusion:
        return self.corrected_counts.get_confusion(self.period)

    @cached_property
    def histogram(self) -> Histogram | None:
        """The positive class's histogram; None without valid scores, and for a multi-class model."""
        if not self.model.is_binary:
            return None
        histogram = self.corrected_counts.get_histogram(self.period, POSITIVE_CLASS_INDEX)
        return histogram if histogram.weights.any() else None

    @cached_property
    def aligned_histograms(self) -> tuple[Histogram, Histogram] | None:
        """This period's histogram and the reference's, on the same bins."""
        if not (self.reference and self.histogram and self.reference.histogram):
            return None
        return drift.align_histograms(self.histogram, self.reference.histogram)

    @cached_property
    def covered_period(self) -> Period:
        """`period` without the hours before the model's first row; at least one hour long."""
        span = self.corrected_counts.counts.span
        start = max(self.period.start, span.start) if span else self.period.start
        return Period(min(start, self.period.end - 1), self.period.end)

    @cached_property
    def duration_days(self) -> float:
        """The divisor that converts this period's totals to daily rates."""
        if self._days_per_row and self.histogram:
            return self._days_per_row * float(self.histogram.weights.sum())
        end = min(hour_to_datetime(self.period.end), self.corrected_counts.at)
        return max((end - hour_to_datetime(self.covered_period.start)) / DAY, 1 / HOURS_PER_DAY)

    @cached_property
    def halves(self) -> list["PeriodAnalysis"]:
        """The earlier and the later half. Durations are proportional to row weight, so weekends bias no daily rate."""
        middle = self.covered_period.start + self.covered_period.hour_count // 2
        if self.covered_period.hour_count >= _MIN_HOURS_TO_HALVE_AT_MIDNIGHT:
            middle = round(middle / HOURS_PER_DAY) * HOURS_PER_DAY
        days_per_row = self.duration_days / float(self.histogram.weights.sum()) if self.histogram else None
        parts = Period(self.period.start, middle), Period(middle, self.period.end)
        return [PeriodAnalysis(self.corrected_counts, part, self.reference, days_per_row) for part in parts]

    @cached_property
    def labelled_prior(self) -> Estimate:
        """The prior estimated from labels; for a multi-class model, that of all minority classes together."""
        if self.model.is_binary:
            return self.confusion.estimate_prior(POSITIVE_CLASS_INDEX)
        background = self.confusion.estimate_prior(self.layout.background)
        bounds = background.value, background.high, background.low
        return Estimate(*(None if bound is None else 1 - bound for bound in bounds))

    @cached_property
    def mixture_fit(self) -> prior.MixtureFit:
        histograms = self.aligned_histograms
        return prior.estimate_label_free_prior(*histograms, self.grid) if histograms else prior.MixtureFit()

    @property
    def current_prior(self) -> Estimate:
        """`labelled_prior` if defined: the label-free estimate confounds a recall collapse with a lower prior."""
        return self.mixture_fit.prior if self.labelled_prior.value is None else self.labelled_prior

    @property
    def training_prior(self) -> Estimate:
        """`training.prior` from the config, or else the reference's `labelled_prior`."""
        if self.model.training.prior:
            return Estimate(self.model.training.prior)
        return self.reference.labelled_prior if self.reference else UNDEFINED

    @property
    def odds_factor(self) -> Estimate:
        """The odds of `current_prior` over the odds of the prior that the scores were trained on."""
        if not self.model.is_binary:
            return UNDEFINED
        effective_prior = self.model.training.effective_prior
        return prior.estimate_odds_ratio(
            self.current_prior, Estimate(effective_prior) if effective_prior else self.training_prior
        )

    @cached_property
    def platt_calibrator(self) -> calibration.PlattCalibrator | None:
        return calibration.fit_platt(self.histogram, self.grid) if self.histogram else None

    @cached_property
    def isotonic_calibrator(self) -> calibration.IsotonicCalibrator | None:
        return calibration.fit_isotonic(self.histogram) if self.histogram else None

    @property
    def most_flexible_calibrator(self) -> calibration.Calibrator | None:
        return self.isotonic_calibrator or self.platt_calibrator

    @cached_property
    def preferred_calibrator(self) -> calibration.Calibrator | None:
        """Platt scaling, unless isotonic regression fitted on the earlier half has a lower log loss on the later."""
        if not self.isotonic_calibrator:
            return self.platt_calibrator
        earlier, later = self.halves
        if not (earlier.isotonic_calibrator and earlier.platt_calibrator and later.histogram):
            return self.platt_calibrator
        is_better = calibration.has_lower_log_loss(
            earlier.isotonic_calibrator, earlier.platt_calibrator, later.histogram, self.grid
        )
        return self.isotonic_calibrator if is_better else self.platt_calibrator
