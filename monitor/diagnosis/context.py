"""The input of a diagnosis: the period of a drop, and its rows and the reference's as of the evaluated hour."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts, Table
from monitor.counts.history import select_labels_known_before
from monitor.counts.tables import filter_table, select_arrived_before
from monitor.evaluation.thresholds import infer_live_threshold
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.results import AlertKey
from monitor.stats.intervals import Estimate, Floats
from monitor.stats.special import xlogy
from monitor.time_utils import HOURS_PER_DAY, Period, hour_to_datetime

# Calibrated: the log-likelihood ratio that moves the onset past the detector's day, and the one that ends a drop
# more than _MIN_RECOVERY_HOURS before the evaluated hour.
_LATER_ONSET_LLR, _EARLIER_END_LLR, _MIN_RECOVERY_HOURS = 4.0, 8.0, HOURS_PER_DAY
# Policy: the diagnosed period begins at most this long before its last known false negative.
_MAX_INCIDENT_HOURS = 42 * HOURS_PER_DAY
# Policy: a slice is inactive after this long without rows.
_INACTIVE_SLICE_HOURS = 3 * HOURS_PER_DAY


@dataclass(frozen=True, eq=False, kw_only=True)
class DiagnosisContext:
    corrected_counts: CorrectedCounts
    key: AlertKey
    reference: Period
    onset_hour: int
    incident: Period  # the diagnosed hours of the drop; see _MAX_INCIDENT_HOURS

    @classmethod
    def from_onset(
        cls, counts: Counts, model: ModelSpec, key: AlertKey, *, reference: Period, onset_hour: int, hour: int
    ) -> "DiagnosisContext":
        """Refine the detector's `onset_hour`, which can be a day late, with the labels that arrived up to `hour`."""
        onset_hour = min(max(onset_hour, reference.end), hour)
        period = Period(min(max(onset_hour - HOURS_PER_DAY, reference.end), onset_hour), hour + 1)
        corrected = CorrectedCounts(counts, model, hour_to_datetime(hour + 1), replay=True)
        context = cls(corrected_counts=corrected, key=key, reference=reference, onset_hour=onset_hour, incident=period)
        positives, class_index = context.get_alert_positives(period), context.class_index
        drop = estimate_drop_period(context.get_positives(reference), positives, class_index, period, onset_hour)
        last_false_negative_hour = int(positives["hour"][positives["decision"] != class_index].max(initial=onset_hour))
        start_hour = max(drop.start, min(drop.end, last_false_negative_hour + 1) - _MAX_INCIDENT_HOURS)
        return replace(context, onset_hour=drop.start, incident=Period(start_hour, drop.end))

    @property
    def counts(self) -> Counts:
        return self.corrected_counts.counts

    @property
    def model(self) -> ModelSpec:
        return self.corrected_counts.model

    @property
    def periods(self) -> tuple[Period, Period]:
        return self.reference, self.incident

    @property
    def recovery_period(self) -> Period | None:
        """The hours after the drop, if recall has been significantly higher in them."""
        period = Period(self.incident.end, self.corrected_counts.current_hour)
        return period if period.hour_count > 0 else None

    @cached_property
    def class_index(self) -> int:
        layout, class_name = self.counts.layout, self.key.class_name
        return layout.minority_indexes[0] if class_name is None else layout.classes.index(class_name)

    @cached_property
    def stable_threshold(self) -> tuple[Period, float | None]:
        """The longest end of the incident, down to an eighth, whose decisions follow one threshold; and that threshold.

        If there is none, the second half of the incident and None.
        """
        end_hour, hour_count = self.incident.end, self.incident.hour_count
        for divisor in (1, 2, 4, 8):
            period = Period(end_hour - max(1, hour_count // divisor), end_hour)
            if (threshold := infer_live_threshold(self.counts, self.model, period)) is not None:
                return period, threshold
        return Period(end_hour - max(1, hour_count // 2), end_hour), None

    @cached_property
    def inactive_since_hour(self) -> int | None:
        """The hour of the last row of the alert's slice, if the slice is inactive while other slices have rows."""
        if self.key.slice is None:
            return None
        recent = Period(self.corrected_counts.current_hour - _INACTIVE_SLICE_HOURS, self.corrected_counts.current_hour)
        recent_cells = self.counts.get_slices(recent)
        if not len(recent_cells) or len(self.select_slice(recent_cells, self.key.slice)):
            return None
        earlier_cells = self.counts.get_slices(Period(min(self.onset_hour, recent.start), recent.start))
        return int(self.select_slice(earlier_cells, self.key.slice)["hour"].max(initial=self.onset_hour))

    def estimate_recall(self, period: Period) -> Estimate:
        """Return the class's corrected recall over all rows."""
        return self.corrected_counts.get_confusion(period).estimate_recall(self.class_index)

    def get_scores(self, period: Period) -> Table:
        return self.corrected_counts.get_class_scores(period, self.class_index)

    def get_positives(self, period: Period) -> Table:
        """Return the `labels` cells of the class's arrived labels."""
        return select_labels_known_before(self.counts, period, self.class_index, self.corrected_counts.current_hour)

    def get_sliced_positives(self, period: Period) -> Table:
        """Return the `slices` cells of the class's arrived labels."""
        cells = self.counts.get_slices(period)
        cells = filter_table(cells, cells["label"] == self.class_index)
        return select_arrived_before(cells, self.corrected_counts.current_hour)

    def get_alert_positives(self, period: Period) -> Table:
        """Return the cells of the class's arrived labels in the alert's slice, or in all rows if it has none."""
        if self.key.slice is None:
            return self.get_positives(period)
        return self.select_slice(self.get_sliced_positives(period), self.key.slice)

    def select_slice(self, cells: Table, slice_key: tuple[str, str]) -> Table:
        (column, value), slices = slice_key, self.counts.layout.slices
        value_index = slices[column].index(value) if value in slices[column] else -1
        return filter_table(cells, (cells["column"] == list(slices).index(column)) & (cells["value"] == value_index))


def estimate_drop_period(reference: Table, current: Table, class_index: int, period: Period, onset_hour: int) -> Period:
    """Return the part of `period` with the most significant excess of false negatives: a change-point estimate.

    `reference` and `current` are the arrived positives of the reference and of `period`, and are compared at equal
    ages. Healthy hours at either end would dilute the drop; earlier ones the most, since their labels arrive first.
    Without any excess, the result is the rest of `period` from `onset_hour`.
    """
    hour_count, is_false_negative = period.hour_count, reference["decision"] != class_index
    false_negatives_by_age, true_positives_by_age = (
        np.bincount(reference["lag"], reference["row_count"] * mask, hour_count).cumsum()[:hour_count][::-1] + 0.5
        for mask in (is_false_negative, ~is_false_negative)
    )
    positives, false_negatives = (
        np.bincount(current["hour"] - period.start, current["row_count"] * mask, hour_count)
        for mask in (True, current["decision"] != class_index)
    )
    expected = positives * false_negatives_by_age / (false_negatives_by_age + true_positives_by_age)
    hourly, onset_index = np.array([positives, false_negatives, expected], float), onset_hour - period.start

    llr_by_end = _compute_excess_llr(*hourly[:, onset_index:].cumsum(axis=1))
    best_end = int(llr_by_end.argmax())
    is_over = llr_by_end[best_end] > llr_by_end[-1] + _EARLIER_END_LLR
    end_index = (
        onset_index + best_end + 1 if is_over and len(llr_by_end) - best_end > _MIN_RECOVERY_HOURS else hour_count
    )

    # Latest start first, so that a tie selects the hour of a false negative and not an empty hour before it.
    llr_by_start = _compute_excess_llr(*hourly[:, :end_index][:, ::-1].cumsum(axis=1))
    if not llr_by_start.any():
        return Period(onset_hour, period.end)
    start_indexes = np.arange(end_index)[::-1]
    best_start = (llr_by_start - _LATER_ONSET_LLR * (start_indexes >= onset_index + HOURS_PER_DAY)).argmax()
    return Period(period.start + int(start_indexes[best_start]), period.start + end_index)


def _compute_excess_llr(positives: Floats, false_negatives: Floats, expected: Floats) -> Floats:
    """Return the binomial log-likelihood ratio of `false_negatives` against `expected`; 0 unless there are more."""
    true_positives, expected_true_positives = positives - false_negatives, (positives - expected).clip(1e-9)
    llr = xlogy(false_negatives, false_negatives / expected.clip(1e-9))
    llr += xlogy(true_positives, true_positives / expected_true_positives)
    return np.where(false_negatives > expected, llr, 0.0)
