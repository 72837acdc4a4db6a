"""The input of the daily checks, and a cheap test of whether they need to run at a midnight."""

from collections.abc import Iterator
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from monitor.alerts.tracker import Status
from monitor.counts import UNLABELLED, Counts, Layout, Table
from monitor.counts.history import split_period
from monitor.counts.tables import get_arrival_hours
from monitor.evaluation.period_analysis import POSITIVE_CLASS_INDEX, PeriodAnalysis, build_threshold_objective
from monitor.evaluation.thresholds import infer_live_threshold
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.labels.events import DecisionGroup
from monitor.results import Explanation
from monitor.stats.intervals import Floats
from monitor.time_utils import DAYS_PER_WEEK, HOURS_PER_DAY, Period, floor_to_hour

# Policy: the checks use the short window if it has this many effective positives, and otherwise the long one.
SHORT_WINDOW_DAYS, LONG_WINDOW_DAYS, SUFFICIENT_POSITIVES = 2 * DAYS_PER_WEEK, 4 * DAYS_PER_WEEK, 100
# Calibrated: the ratio and z-score at which a weekly count has changed, and the longest label delay that is counted.
_CHANGE_RATIO, _CHANGE_Z, _MAX_LAG_DAYS = 1.4, 2.5, 60

CheckResult = Explanation | Literal[Status.OK, Status.UNKNOWN]  # an explanation means FIRING


class DailyContext:
    """The recent days, with the labels that had arrived by one UTC midnight."""

    def __init__(
        self, corrected_counts: CorrectedCounts, reference: PeriodAnalysis | None, *, should_revise_text: bool
    ) -> None:
        self.should_revise_text = should_revise_text  # whether to recompute the expensive text of a firing alert
        self.corrected_counts, self.reference = corrected_counts, reference
        self.counts, self.model = corrected_counts.counts, corrected_counts.model
        self.end_hour, self.objective = floor_to_hour(corrected_counts.at), build_threshold_objective(self.model)
        self._analyses: dict[Period, PeriodAnalysis] = {}

    @cached_property
    def label_delay_days(self) -> int:
        """The age at which half of a day's false negatives are labeled, plus the length of any label stall."""
        delay_model = self.corrected_counts.delay_model
        ages = HOURS_PER_DAY * np.arange((delay_model.maturity_hours or 0) // HOURS_PER_DAY + 2) + HOURS_PER_DAY // 2
        stalled_days = (self.end_hour - min(delay_model.watermark_hours)) // HOURS_PER_DAY
        return stalled_days + int(
            np.argmax(delay_model.compute_arrived_fraction(True, DecisionGroup.UNFLAGGED, ages) >= 0.5)
        )

    @cached_property
    def live_threshold(self) -> float | None:
        return infer_live_threshold(self.counts, self.model, self.analyze_last_days(LONG_WINDOW_DAYS).period)

    def analyze_last_days(self, day_count: int, days_ago: int = 0) -> PeriodAnalysis:
        end = self.end_hour - HOURS_PER_DAY * days_ago
        if (period := Period(end - HOURS_PER_DAY * day_count, end)) not in self._analyses:
            self._analyses[period] = PeriodAnalysis(self.corrected_counts, period, self.reference)
        return self._analyses[period]

    def get_recent_labeled_period(self, class_index: int = POSITIVE_CLASS_INDEX) -> PeriodAnalysis:
        """Return the short or the long window that ends `label_delay_days` ago; empty if no label came this week."""
        if not self._has_labels_this_week:  # if a missing outcome means negative, the prior would appear to be 0
            return self.analyze_last_days(0)
        short = self.analyze_last_days(SHORT_WINDOW_DAYS, self.label_delay_days)
        is_sufficient = short.confusion.get_effective_count(class_index) >= SUFFICIENT_POSITIVES
        return short if is_sufficient else self.analyze_last_days(LONG_WINDOW_DAYS, self.label_delay_days)

    def has_rows(self, days_ago: int = 0) -> bool:
        tables = self.counts.days.get(self.end_hour // HOURS_PER_DAY - 1 - days_ago)
        return bool(tables and len(tables.labels))

    def confirm_recovery(self, is_healthy: bool) -> CheckResult:
        """Return OK only if the last day also had rows and an unflagged row's label: missing data is no recovery."""
        return Status.OK if is_healthy and self.has_rows() and self._has_unflagged_label_today else Status.UNKNOWN

    @cached_property
    def _has_labels_this_week(self) -> bool:
        return any(len(decisions) for decisions in self._iter_newly_labeled_decisions(DAYS_PER_WEEK))

    @cached_property
    def _has_unflagged_label_today(self) -> bool:
        return any(self.counts.layout.background in decisions for decisions in self._iter_newly_labeled_decisions(1))

    def _iter_newly_labeled_decisions(self, day_count: int) -> Iterator[NDArray[np.int8]]:
        """Yield the decisions whose labels arrived in the last `day_count` days, by day of scoring, newest first."""
        for days_ago in range(self.label_delay_days + LONG_WINDOW_DAYS):
            end = self.end_hour - HOURS_PER_DAY * days_ago
            labels = self.counts.get_labels(Period(end - HOURS_PER_DAY, end))
            age = self.end_hour - get_arrival_hours(labels)
            yield labels["decision"][(labels["label"] != UNLABELLED) & (age > 0) & (age <= HOURS_PER_DAY * day_count)]


def find_changed_midnights(counts: Counts, midnights: range) -> set[int]:
    """Return the midnights at which any of `_count_daily_events` differs between the last week and the four before.

    Every midnight of the first two weeks is included.
    """
    days = np.array(midnights) // HOURS_PER_DAY
    first_day, end_day = int(days[0]) - DAYS_PER_WEEK - LONG_WINDOW_DAYS, int(days[-1])
    chunks = split_period(counts, Period(HOURS_PER_DAY * (first_day - _MAX_LAG_DAYS), HOURS_PER_DAY * end_day))
    daily = sum(_count_daily_events(counts.get_labels(chunk), counts.layout, first_day, end_day) for chunk in chunks)
    cumulative, week_starts = np.pad(np.cumsum(daily, axis=0), ((1, 0), (0, 0))), days - first_day - DAYS_PER_WEEK
    observed = cumulative[week_starts + DAYS_PER_WEEK] - cumulative[week_starts]
    earlier = cumulative[week_starts] - cumulative[week_starts - LONG_WINDOW_DAYS]
    age_days = days - (counts.span.start // HOURS_PER_DAY if counts.span else 0)
    expected = earlier * DAYS_PER_WEEK / np.clip(age_days - DAYS_PER_WEEK, 1, LONG_WINDOW_DAYS)[:, None]
    larger, smaller = np.maximum(observed, expected), np.minimum(observed, expected)
    has_changed = ((larger > _CHANGE_RATIO * smaller) & (larger - smaller > _CHANGE_Z * np.sqrt(larger))).any(axis=1)
    return set(np.array(midnights)[has_changed | (age_days <= SHORT_WINDOW_DAYS)].tolist())


def _count_daily_events(labels: Table, layout: Layout, first_day: int, end_day: int) -> Floats:
    """Return row counts of shape (day, 3 * n_classes).

    The columns are each decision by day of scoring, then each class's false negatives and true positives by day of
    label arrival. Those of the background class are 0.
    """
    class_count, label, decision = len(layout.classes), labels["label"].astype(np.int64), labels["decision"]
    is_minority = (label != UNLABELLED) & (label != layout.background) & (labels["lag"] < HOURS_PER_DAY * _MAX_LAG_DAYS)
    day = np.append(labels["hour"], get_arrival_hours(labels)[is_minority]) // HOURS_PER_DAY - first_day
    column = np.append(decision, (class_count + 2 * label + (decision == label))[is_minority])
    row_counts = np.append(labels["row_count"], labels["row_count"][is_minority])
    mask, column_count = (day >= 0) & (day < end_day - first_day), 3 * class_count
    sums = np.bincount((day * column_count + column)[mask], row_counts[mask], (end_day - first_day) * column_count)
    return sums.astype(np.float64).reshape(-1, column_count)
