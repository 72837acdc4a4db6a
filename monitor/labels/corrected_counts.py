"""A model's counts as of one time, corrected for delayed and sampled labels. All label-based metrics use them."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from datetime import datetime
from functools import cached_property, wraps
from itertools import pairwise
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from monitor.config import ModelSpec
from monitor.counts import NO_BIN, Counts, Table
from monitor.counts.tables import aggregate_table, concatenate_tables, filter_table, select_arrived_before
from monitor.formatting import format_duration
from monitor.labels.correction import (
    ConfusionSums,
    LabelingParameters,
    estimate_confusion,
    extrapolate_confusion,
    redistribute_overflow,
)
from monitor.labels.daily_aggregates import LABEL_SUM_COLUMNS, get_daily_aggregates
from monitor.labels.delay import ChainLadderDelayModel
from monitor.labels.events import BoolArray, DecisionGroup, sum_by_index
from monitor.stats.classification import Confusion, compute_window_overdispersion, make_zero_overdispersion
from monitor.stats.intervals import Floats, WeightedCount, safe_divide
from monitor.stats.ranking import Histogram
from monitor.time_utils import HOURS_PER_DAY, Period, ceil_to_hour, floor_to_hour

# Policy: the length of the `mature` window.
MATURE_WINDOW_HOURS = 28 * HOURS_PER_DAY
# Policy: the number of days from which the overdispersion of the metrics is estimated.
_OVERDISPERSION_WINDOW_DAYS = 28
# Calibrated (by hand): in a group with a higher label rate, a day on which all rows or no rows are labeled
# is attributed to a batch if the delay curve predicts a number of labels that differs by more than the deviation.
_BATCH_MIN_LABEL_RATE, _BATCH_MIN_LABEL_DEVIATION = 0.25, 10
# Derived: the values of the `truth` column of the scores for a labeled row.
_OTHER_CLASS, _OWN_CLASS = _TRUTHS = (0, 1)

NO_ROWS_REASON = "No predictions were made in this window."
SHORT_HISTORY_REASON = "The history is too short to tell how long labels take."

_Interval = tuple[int, int]  # the hours [start, end), within one day
_Method = TypeVar("_Method", bound=Callable[..., Any])


def _memoize_method(method: _Method) -> _Method:
    """Cache by positional arguments in the instance. Unlike `functools.cache`, this does not keep it alive."""

    @wraps(method)
    def get_result(self: "CorrectedCounts", *arguments: Hashable) -> Any:
        if (key := (method, *arguments)) not in self._results:
            self._results[key] = method(self, *arguments)
        return self._results[key]

    return cast(_Method, get_result)


class CorrectedCounts:
    """The counts as of `at`. The `get_*` methods memoize their results, which callers must not modify.

    With `replay`, only the labels that arrived before the hour of `at` are read, even if `counts` has later ones.
    """

    def __init__(self, counts: Counts, model: ModelSpec, at: datetime, replay: bool = False) -> None:
        self.counts, self.model, self.at, self.is_replay = counts, model, at, replay
        self.current_hour = floor_to_hour(at)
        self.end_hour = self.current_hour if replay else ceil_to_hour(at)
        self._packed_sums: dict[_Interval, Floats] = {}
        self._results: dict[Hashable, Any] = {}

    @cached_property
    def delay_model(self) -> ChainLadderDelayModel:
        return ChainLadderDelayModel(self.counts, self.model, self.at, self.is_replay)

    @cached_property
    def labeling_parameters(self) -> LabelingParameters:
        return self.delay_model.labeling_parameters

    @_memoize_method
    def get_confusion(self, period: Period, /) -> Confusion:
        """Return the corrected confusion matrix of the elapsed part of `period`."""
        layout, period, usable = self.counts.layout, self.clip_to_elapsed(period), self.clip_to_usable_labels(period)
        days = self.get_daily_sums(usable)
        row_counts = days.row_count.sum(axis=1)
        label_counts = days.label_count[:, layout.minority_indexes].sum(axis=(1, 2)) + 0.5 * (row_counts > 0)
        flagged_exposure, unflagged_exposure = (
            row_counts
            * safe_divide(days.minority_exposure[:, decisions].sum(1), days.row_weight[:, decisions].sum(1), 1.0)
            for decisions in (layout.minority_indexes, [layout.background])
        )
        overdispersion = compute_window_overdispersion(
            self.get_overdispersion(usable.end), label_counts, flagged_exposure, unflagged_exposure
        )
        confusion = estimate_confusion(days.sum_all(), self.labeling_parameters, overdispersion)
        if usable != period:
            confusion = extrapolate_confusion(confusion, self.get_daily_sums(period).sum_all(), layout.background)
        return replace(confusion, unavailable_reason=self._explain_insufficient_labels(confusion, usable != period))

    @_memoize_method
    def get_histogram(self, period: Period, class_index: int, /) -> Histogram:
        """Return the one-versus-rest score histogram of a class, corrected to agree with `get_confusion`."""
        confusion, usable = self.get_confusion(period), self.clip_to_usable_labels(period)
        histogram = _build_score_histogram(self.get_class_scores(self.clip_to_elapsed(period), class_index))
        # A replay reads the bins from the `labels` table, which has them only for minority labels.
        has_no_label_bins = self.is_replay and class_index == self.counts.layout.background
        if not len(histogram.bins) or not confusion.has_sufficient_labels[class_index] or has_no_label_bins:
            return histogram

        scale = safe_divide(confusion.decision_weights.sum(), self.get_confusion(usable).decision_weights.sum(), 1.0)
        negatives, positives = self._correct_bins(usable, class_index, histogram.bins) * scale
        class_weights, effective_counts = confusion.counts.sum(axis=1), confusion.effective_counts
        classes = WeightedCount(class_weights, safe_divide(class_weights, effective_counts, 0.0))
        other_classes = classes.pool_cells(np.arange(len(class_weights)) != class_index, 0)
        scored_fraction = safe_divide(positives.sum(), class_weights[class_index], 0.0)
        return replace(
            histogram,
            positives=positives,
            negatives=negatives,
            effective_positives=float(effective_counts[class_index] * scored_fraction),
            effective_negatives=float(safe_divide(negatives.sum(), other_classes.kish_weight, 0.0)),
        )

    def get_mature_period(self) -> Period | None:
        """Return the latest MATURE_WINDOW_HOURS whose labels are final, or None if the maturity is not yet known."""
        delay_model = self.delay_model
        is_unreliable = self.model.maturity_hours is None and "short_history" in delay_model.unavailable_reasons
        if delay_model.maturity_hours is None or is_unreliable:
            return None
        end_hour = min(delay_model.watermark_hours) - delay_model.maturity_hours
        return Period(end_hour - MATURE_WINDOW_HOURS, end_hour)

    def clip_to_elapsed(self, period: Period) -> Period:
        return Period(period.start, max(period.start, min(period.end, self.end_hour)))

    def clip_to_usable_labels(self, period: Period) -> Period:
        """Return the part of `period` whose labels can be corrected.

        Without `outcomes.time`, the labels of immature rows are a biased sample, unless all of those rows have one.
        """
        period, maturity_hours = self.clip_to_elapsed(period), self.model.maturity_hours
        if self.model.outcomes.time or not maturity_hours:
            return period
        mature = Period(period.start, max(period.start, min(period.end, self.current_hour - maturity_hours)))
        immature_sums = self.get_daily_sums(Period(mature.end, period.end))
        return period if immature_sums.label_count.sum() >= immature_sums.row_count.sum() else mature

    def get_class_scores(self, period: Period, class_index: int) -> Table:
        cells = self.get_summed_scores(period)
        mask = cells["of_class"] == class_index
        return cells if mask.all() else filter_table(cells, mask)

    @_memoize_method
    def get_summed_scores(self, period: Period, /) -> Table:
        """Return `Counts.sum_scores(period)`. A partial day that several periods have in common is read once."""
        days = [
            self.counts.days[start // HOURS_PER_DAY].summed_scores
            if end - start == HOURS_PER_DAY
            else self._get_partial_day_scores(Period(start, end))
            for start, end in self.split_by_day(period)
        ]
        return aggregate_table(concatenate_tables(days)) if days else self.counts.sum_scores(period)

    def split_by_day(self, period: Period) -> list[_Interval]:
        """Return the intersection of `period` with each day that has counts."""
        midnights = (HOURS_PER_DAY * day for day in period.day_range if day in self.counts.days)
        return [(max(period.start, midnight), min(period.end, midnight + HOURS_PER_DAY)) for midnight in midnights]

    def get_interval_edges(self, period: Period) -> list[int]:
        """Return the ends of `period`, the midnights in it, and the hour from which no row is presumed negative."""
        midnights = range((period.start // HOURS_PER_DAY + 1) * HOURS_PER_DAY, period.end, HOURS_PER_DAY)
        inner_edges = {*midnights, self._get_presumed_end_hour(period)} - {period.start, period.end}
        return [period.start, *sorted(inner_edges), period.end]

    def is_presumed(self, edges: list[int]) -> BoolArray:
        """Return whether unlabeled rows are presumed negative, with axes [interval, decision]."""
        is_mature = np.array(edges[1:]) <= self._get_presumed_end_hour(Period(edges[0], edges[-1]))
        return is_mature[:, None] & self.labeling_parameters.missing_means_negative

    @_memoize_method
    def get_daily_sums(self, period: Period, /) -> ConfusionSums:
        return self.compute_interval_sums(self.get_interval_edges(period))

    def compute_interval_sums(self, edges: list[int]) -> ConfusionSums:
        """Return the sums of each interval between consecutive `edges`, which must include every midnight."""
        intervals = list(pairwise(edges))
        if uncached := [interval for interval in intervals if interval not in self._packed_sums]:
            self._packed_sums.update(zip(uncached, self._compute_packed_sums(uncached), strict=True))
        sums = _unpack_sums(np.array([self._packed_sums[interval] for interval in intervals]))
        is_presumed = self.is_presumed(edges)
        return sums._replace(
            presumed_row_count=np.maximum((sums.row_count - sums.label_count.sum(axis=1)) * is_presumed, 0),
            presumed_weight=np.maximum((sums.row_weight - sums.label_weight.sum(axis=1)) * is_presumed, 0),
        )

    def get_overdispersion(self, end_hour: int) -> Floats:
        """Return the between-day variance of the metrics in the _OVERDISPERSION_WINDOW_DAYS up to `end_hour`."""
        return self._estimate_overdispersion(min(-(-end_hour // HOURS_PER_DAY) * HOURS_PER_DAY, self.end_hour))

    @_memoize_method
    def _estimate_overdispersion(self, end_hour: int, /) -> Floats:
        window = Period((end_hour // HOURS_PER_DAY - _OVERDISPERSION_WINDOW_DAYS) * HOURS_PER_DAY, end_hour)
        return estimate_confusion(
            self.get_daily_sums(self.clip_to_usable_labels(window)),
            self.labeling_parameters,
            make_zero_overdispersion(len(self.counts.layout.classes)),
        ).estimate_daily_overdispersion()

    @_memoize_method
    def _get_partial_day_scores(self, period: Period, /) -> Table:
        return self.counts.sum_scores(period)

    def _compute_packed_sums(self, intervals: list[_Interval]) -> Floats:
        """Return an array for `_unpack_sums`. The `presumed_*` fields, which depend on the whole period, are 0."""
        class_count, background = len(self.counts.layout.classes), self.counts.layout.background
        packed_row_count = len(ConfusionSums._fields) + len(LABEL_SUM_COLUMNS) * (class_count - 1)
        sums = _unpack_sums(packed := np.zeros((len(intervals), packed_row_count, class_count)))
        # The hours of each interval's whole day, and a last entry that keeps all edges valid for `reduceat`.
        hourly_row_counts, hourly_weights = np.zeros((2, HOURS_PER_DAY * len(intervals) + 1, class_count))
        days = get_daily_aggregates(self.counts, Period(intervals[0][0], intervals[-1][1]))
        arrived_before = self.current_hour if self.is_replay or self.model.outcomes.time else None
        for index, (start, end) in enumerate(intervals):
            if start < end and (day := days.get(start // HOURS_PER_DAY)):
                day_slice = slice(HOURS_PER_DAY * index, HOURS_PER_DAY * (index + 1))
                hourly_row_counts[day_slice], hourly_weights[day_slice] = day.hourly_row_counts, day.hourly_weights
                arrived = day.sum_labels(Period(start, end), arrived_before)
                labels = arrived if self.is_replay else day.sum_labels(Period(start, end))
                sums.label_count[index], sums.label_weight[index] = labels.row_count, labels.weight
                sums.ipw_sum[index], sums.ipw_squared_sum[index] = labels.ipw_sum, labels.ipw_squared_sum
                sums.background_ipw_sum[index] = arrived.ipw_sum[background]

        bounds = np.array(intervals)
        midnights = bounds[:, :1] // HOURS_PER_DAY * HOURS_PER_DAY
        hours = np.append(midnights + np.arange(HOURS_PER_DAY), 0)
        groups = (np.arange(class_count) != background).astype(int)
        minority_fractions, background_fractions = (
            np.array([compute_fraction(group, hours) for group in DecisionGroup])[groups].T
            for compute_fraction in (
                self.delay_model.compute_minority_arrived_fraction,
                self.delay_model.compute_background_arrived_fraction,
            )
        )
        edges = (bounds - midnights + HOURS_PER_DAY * np.arange(len(intervals))[:, None]).ravel()
        for totals, hourly in (
            (sums.row_count, hourly_row_counts),
            (sums.row_weight, hourly_weights),
            (sums.minority_exposure, hourly_weights * minority_fractions),
            (sums.background_exposure, hourly_weights * background_fractions),
        ):
            totals[:] = np.add.reduceat(hourly, edges)[::2]
        if self.model.outcomes.time:
            self._adjust_for_batches(sums)
        return packed

    def _adjust_for_batches(self, sums: ConfusionSums) -> None:
        """Override the delay curves, in place, for the intervals of which a batch has labeled all rows or none."""
        parameters, row_count, label_count = self.labeling_parameters, sums.row_count, sums.label_count.sum(axis=1)
        fraction, rate = safe_divide(sums.background_exposure, sums.row_weight, 1.0), np.fmax(parameters.label_rate, 0)
        is_testable = (rate > _BATCH_MIN_LABEL_RATE) & ~parameters.missing_means_negative
        is_full = (label_count >= row_count) & (row_count * (1 - fraction * rate) > _BATCH_MIN_LABEL_DEVIATION)
        is_empty = (label_count == 0) & (row_count * fraction * rate > _BATCH_MIN_LABEL_DEVIATION)
        batch_exposure = safe_divide(sums.row_weight * is_full, rate, 0.0)
        for exposure in sums.minority_exposure, sums.background_exposure:
            np.copyto(exposure, batch_exposure, where=is_testable & (is_full | is_empty))
        np.copyto(sums.background_ipw_sum, sums.ipw_sum[:, parameters.background], where=is_testable & is_full)

    def _get_presumed_end_hour(self, period: Period) -> int:
        mature = self.get_mature_period() if self.labeling_parameters.missing_means_negative.any() else None
        if mature is None:
            return period.start
        return period.end if mature.end == self.current_hour else min(max(mature.end, period.start), period.end)

    def _correct_bins(self, period: Period, class_index: int, bins: NDArray[np.int16]) -> Floats:
        """Return corrected weights with axes [truth, bin]. Each group is scaled as in the confusion matrix."""
        layout, confusion = self.counts.layout, self.get_confusion(period)
        cells, sums = self.get_class_scores(period, class_index), self.get_daily_sums(period).sum_all()
        # UNLABELLED, which is -1, selects the last entry of the truth axis.
        weights, ipw_sums = _sum_by_bin(bins, cells, cells["truth"], cells["flagged"])
        row_weights = weights.sum(axis=0)
        if self.is_replay:
            labels = self.counts.get_labels(period)
            labels = filter_table(labels, (labels["label"] == class_index) & (labels["bin"] != NO_BIN))
            labels = select_arrived_before(labels, self.current_hour)
            weights, ipw_sums = _sum_by_bin(bins, labels, _OWN_CLASS, labels["decision"] != layout.background)

        classes = np.arange(len(layout.classes))
        by_truth = np.array([(classes == class_index) == truth for truth in _TRUTHS], float)
        is_in_group = np.array([(classes != layout.background) == group for group in DecisionGroup])
        by_group = is_in_group.astype(float).T
        factors = safe_divide(by_truth @ confusion.counts @ by_group, by_truth @ sums.ipw_sum @ by_group, 0.0)
        is_fully_labeled = sums.label_count.sum(axis=0) @ by_group >= sums.row_count @ by_group
        corrected = np.where(is_fully_labeled[:, None], weights[:-1], ipw_sums[:-1] * factors[..., None])
        # Where the background is a residual, so is the truth value that contains it.
        minority, residual = _TRUTHS if class_index == layout.background else _TRUTHS[::-1]
        for group in DecisionGroup:
            if self.is_replay or confusion.is_background_residual[is_in_group[group]].any():
                corrected[minority, group] = redistribute_overflow(
                    corrected[minority, group], weights[minority, group], row_weights[group]
                )
                corrected[residual, group] = np.maximum(row_weights[group] - corrected[minority, group], 0)
        return np.asarray(corrected.sum(axis=1))

    def _explain_insufficient_labels(self, confusion: Confusion, is_immature: bool) -> str | None:
        """Return the user-facing reason why `confusion` leaves a metric undefined, or None if it does not."""
        if not confusion.decision_row_counts.any():
            return NO_ROWS_REASON
        if confusion.is_estimable.all():
            reason = "Too few labels have come for this window: a single one would sway the figure."
            return None if confusion.has_sufficient_labels.all() else reason
        is_positive_only = "positive_only" in self.delay_model.unavailable_reasons
        if is_immature and not confusion.is_estimable.any() and not is_positive_only:
            return (
                f"These rows' labels are not final for {format_duration(self.model.maturity_hours or 0)}, and "
                "without `outcomes.time` the early ones cannot be corrected. See the `mature` window."
            )
        is_flagged = np.flatnonzero(~confusion.is_estimable) != self.counts.layout.background
        return " ".join(dict.fromkeys(self._explain_group_labels(DecisionGroup(int(flag))) for flag in is_flagged))

    def _explain_group_labels(self, group: DecisionGroup) -> str:
        group_name, delay_model = group.name.lower(), self.delay_model
        if delay_model.unavailable_reasons[group] == "short_history":
            return SHORT_HISTORY_REASON
        if delay_model.unavailable_reasons[group] == "positive_only":
            return (
                f"The outcomes recorded for {group_name} rows are all or mostly positive. "
                "If no outcome means negative there, set `outcomes.missing`."
            )
        if delay_model.is_stalled(group):
            return f"Labels for {group_name} rows have stopped coming."
        if not (
            delay_model.label_counts[:, group].any() or self.model.outcomes.missing.is_assumed_negative(bool(group))
        ):
            return f"No {group_name} row has had an outcome. Label a random sample of them to measure this."
        return f"Too few labels have come for this window's {group_name} rows."


def _unpack_sums(packed: Floats) -> ConfusionSums:
    """Return views of `packed`, which has axes [interval, row, decision]. Its rows are the fields, stacked in order."""
    matrix_row_count = len(LABEL_SUM_COLUMNS) * packed.shape[-1]
    matrices = packed[:, :matrix_row_count].reshape(len(packed), len(LABEL_SUM_COLUMNS), -1, packed.shape[-1])
    return ConfusionSums(*matrices.swapaxes(0, 1), *packed[:, matrix_row_count:].swapaxes(0, 1))


def _build_score_histogram(cells: Table) -> Histogram:
    """Return a histogram without labels. `cells` must be sorted by bin."""
    starts = np.flatnonzero(np.diff(cells["bin"], prepend=cells["bin"][:1] - 1))
    min_scores, max_scores = np.minimum.reduceat(cells["low"], starts), np.maximum.reduceat(cells["high"], starts)
    weights, row_counts, score_sums = (
        np.add.reduceat(cells[name], starts, dtype=np.float64) for name in ("weight", "row_count", "score")
    )
    return Histogram(
        bins=cells["bin"][starts],
        min_scores=min_scores,
        max_scores=max_scores,
        mean_scores=safe_divide(score_sums, weights, 0.0).clip(min_scores, max_scores),
        weights=weights,
        row_counts=row_counts,
    )


def _sum_by_bin(
    bins: NDArray[np.int16], cells: Table, truth: NDArray[np.int8] | int, group: NDArray[np.int8]
) -> list[Floats]:
    """Return the sums of `weight` and of `ipw_sum`, each with axes [truth, group, bin]."""
    shape = (len(_TRUTHS) + 1, len(DecisionGroup), len(bins))
    bin_indexes = np.minimum(bins.searchsorted(cells["bin"]), len(bins) - 1)
    indexes = np.ravel_multi_index((truth, group, bin_indexes), shape, mode="wrap")
    return [sum_by_index(indexes, cells[name], int(np.prod(shape))).reshape(shape) for name in ("weight", "ipw_sum")]
