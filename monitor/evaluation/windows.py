"""The metrics of one window and of each slice in it."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from monitor.counts import UNLABELLED, Counts, Table
from monitor.counts.tables import FAULT_REASONS, concatenate_tables, filter_table
from monitor.evaluation.classification import (
    compute_brier_scores,
    compute_class_metrics,
    convert_weights_to_list,
    explain_undefined_metrics,
    get_observed_counts,
)
from monitor.evaluation.score_metrics import compute_score_metrics
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.labels.correction import ConfusionSums, estimate_confusion, extrapolate_confusion
from monitor.labels.events import DecisionGroup
from monitor.results import CurvePoint, ReliabilityPoint, SliceMetrics, WindowMetrics
from monitor.stats import ranking
from monitor.stats.intervals import (
    UNDEFINED,
    Estimate,
    Floats,
    estimate_proportion,
    make_estimate,
    make_estimates,
    safe_divide,
)
from monitor.time_utils import HOURS_PER_DAY, Period

# The entries of `Counts.unassigned_row_counts` that are reported as excluded rows; the others as data quality issues.
EXCLUDED_UNASSIGNED_REASONS = ("future", "time_unreadable")
# Policy: bounds the size of a multi-class report, and the memory used for many slice values with many classes.
_CURVE_POINTS_PER_CLASS, _MAX_CELLS_PER_CHUNK = 40, 100_000


def compute_window_metrics(
    corrected_counts: CorrectedCounts, period: Period, reference: Period | None
) -> WindowMetrics:
    layout, confusion = corrected_counts.counts.layout, corrected_counts.get_confusion(period)
    row_count, labelled_count = int(confusion.decision_row_counts.sum()), int(confusion.observed_row_counts.sum())
    class_brier_scores, brier = compute_brier_scores(corrected_counts, period)
    (class_metrics,) = compute_class_metrics(confusion, corrected_counts)
    window = replace(
        compute_score_metrics(corrected_counts, period, reference),
        row_count=row_count,
        labelled_count=labelled_count,
        label_coverage=labelled_count / row_count if row_count else None,
        flag_rate=estimate_proportion(
            confusion.decision_weights[layout.minority_indexes].sum(), confusion.decision_weights.sum(), row_count
        ),
        excluded=_count_excluded_rows(corrected_counts.counts, period),
        observed=get_observed_counts(confusion, corrected_counts)[0],
        confusion={
            name: dict(zip(layout.classes, row, strict=True))
            for name, row in zip(
                layout.classes, convert_weights_to_list(confusion.observed_weights, corrected_counts), strict=True
            )
        },
        classes={
            name: replace(class_metrics[name], brier=score)
            for name, score in zip(layout.classes, class_brier_scores, strict=True)
        },
        accuracy=confusion.estimate_accuracy(),
        baseline_accuracy=confusion.estimate_baseline_accuracy(),
        balanced_accuracy=confusion.estimate_balanced_accuracy(),
        mcc=confusion.estimate_mcc(),
        macro_f1=confusion.estimate_macro_f1(),
        micro_f1=confusion.estimate_accuracy(),  # equal to accuracy in single-label classification
        weighted_f1=confusion.estimate_weighted_f1(),
        brier=brier,
        slices=_compute_slice_metrics(corrected_counts, period),
    )
    if layout.grid and len(layout.classes) == 2:
        window = _add_binary_ranking_metrics(window, corrected_counts.get_histogram(period, layout.minority_indexes[0]))
    elif layout.grid:
        histograms = [corrected_counts.get_histogram(period, index) for index in range(len(layout.classes))]
        window = _add_multiclass_ranking_metrics(window, histograms)
    return replace(
        window,
        undefined=explain_undefined_metrics(window, layout, confusion.unavailable_reason) | window.undefined,
    )


def count_faults_by_reason(counts: Counts, period: Period) -> dict[str, int]:
    """Return the number of faulty rows in `period` by reason, without zeros."""
    faults = counts.get_faults(period)
    row_counts = np.bincount(faults["reason"], faults["row_count"], len(FAULT_REASONS))
    return {reason: int(count) for reason, count in zip(FAULT_REASONS, row_counts, strict=True) if count}


def _count_excluded_rows(counts: Counts, period: Period) -> dict[str, int]:
    excluded = count_faults_by_reason(counts, period)
    excluded.pop("label_unrecognised", None)  # such a row is kept, as unlabelled
    return excluded | {
        reason: counts.unassigned_row_counts[reason]
        for reason in EXCLUDED_UNASSIGNED_REASONS
        if counts.unassigned_row_counts.get(reason)
    }


def _add_binary_ranking_metrics(window: WindowMetrics, histogram: ranking.Histogram) -> WindowMetrics:
    return replace(
        window,
        roc_auc=ranking.estimate_roc_auc(histogram),
        average_precision=ranking.estimate_average_precision(histogram),
        best_f1=ranking.estimate_best_f1(histogram),
        curve=_make_curve(ranking.compute_curve_points(histogram)),
        reliability=tuple(
            ReliabilityPoint(weight=weight, mean_score=mean_score, rate=rate)
            for weight, mean_score, rate in ranking.compute_reliability_curve(histogram)
        ),
    )


def _add_multiclass_ranking_metrics(window: WindowMetrics, histograms: list[ranking.Histogram]) -> WindowMetrics:
    """Add one-vs-rest metrics to each class, and their macro averages over the present classes to `window`."""
    classes = {
        name: replace(
            metrics,
            roc_auc=ranking.estimate_roc_auc(histogram),
            average_precision=ranking.estimate_average_precision(histogram),
            curve=_make_curve(ranking.compute_curve_points(histogram, _CURVE_POINTS_PER_CLASS)),
        )
        for (name, metrics), histogram in zip(window.classes.items(), histograms, strict=True)
    }
    if any(histogram.positives is None for histogram in histograms):
        return replace(window, classes=classes)
    return replace(
        window,
        classes=classes,
        roc_auc=_average_estimates([metrics.roc_auc for metrics in classes.values()]),
        average_precision=_average_estimates([metrics.average_precision for metrics in classes.values()]),
        best_f1=_average_estimates([ranking.estimate_best_f1(histogram) for histogram in histograms]),
    )


def _make_curve(points: Floats) -> tuple[CurvePoint, ...]:
    return tuple(
        CurvePoint(threshold=threshold, recall=recall, precision=precision, false_positive_rate=false_positive_rate)
        for threshold, recall, precision, false_positive_rate in points.tolist()
    )


def _average_estimates(estimates: list[Estimate]) -> Estimate:
    """Average the values and the bounds of the defined `estimates`."""
    bounds = [(estimate.value, estimate.low, estimate.high) for estimate in estimates if estimate.value is not None]
    return make_estimate(*np.array(bounds, np.float64).mean(axis=0)) if bounds else UNDEFINED


def _compute_slice_metrics(corrected_counts: CorrectedCounts, period: Period) -> dict[str, dict[str, SliceMetrics]]:
    """Return the metrics by slice column, then by value in descending order of row count.

    All slices use the model's label delay curves, but each has its own label rates.
    """
    layout, usable_period = corrected_counts.counts.layout, corrected_counts.clip_to_usable_labels(period)
    if not layout.slices:
        return {}
    slice_keys = layout.slice_keys
    all_sums = _SliceSums(corrected_counts, period)
    usable_sums = all_sums if usable_period == period else _SliceSums(corrected_counts, usable_period)
    metrics_by_key: dict[tuple[str, str], SliceMetrics] = {}
    chunk_size = max(1, _MAX_CELLS_PER_CHUNK // len(layout.classes) ** 2)
    for start in range(0, len(slice_keys), chunk_size):
        chunk = range(start, min(start + chunk_size, len(slice_keys)))
        confusion = estimate_confusion(
            usable_sums.get_confusion_sums(chunk),
            corrected_counts.labeling_parameters,
            corrected_counts.get_confusion(period).overdispersion,
        )
        if usable_sums is not all_sums:
            confusion = extrapolate_confusion(confusion, all_sums.get_confusion_sums(chunk), layout.background)
        nonempty_indexes = np.flatnonzero(confusion.decision_row_counts.sum(axis=-1))
        confusion = confusion.select_matrices(nonempty_indexes)
        metrics_by_key |= {
            slice_keys[start + index]: SliceMetrics(
                row_count=row_count,
                labelled_count=labelled_count,
                observed=observed,
                classes=classes,
                accuracy=accuracy,
            )
            for index, row_count, labelled_count, observed, classes, accuracy in zip(
                nonempty_indexes.tolist(),
                confusion.decision_row_counts.sum(axis=-1).astype(int).tolist(),
                confusion.observed_row_counts.sum(axis=(-2, -1)).astype(int).tolist(),
                get_observed_counts(confusion, corrected_counts),
                compute_class_metrics(confusion, corrected_counts),
                make_estimates(confusion.accuracy_bounds),
                strict=True,
            )
        }

    by_column: dict[str, dict[str, SliceMetrics]] = {column: {} for column in layout.slices}
    for column, value in sorted(metrics_by_key, key=lambda key: (-metrics_by_key[key].row_count, key)):
        by_column[column][value] = metrics_by_key[column, value]
    return by_column


class _SliceSums:
    """The daily slice cells of a period. Slices are indexed consecutively across the columns of `Layout.slices`."""

    def __init__(self, corrected_counts: CorrectedCounts, period: Period) -> None:
        edges, self._layout = corrected_counts.get_interval_edges(period), corrected_counts.counts.layout
        tables = [_get_summed_slices(corrected_counts.counts, Period(start, end)) for start, end in pairwise(edges)]
        self._cells = cells = concatenate_tables(tables)
        column_offsets = np.cumsum([0, *map(len, self._layout.slices.values())])
        self._slice_indexes = column_offsets[cells["column"]] + cells["value"]
        day_and_decision = np.repeat(np.arange(len(tables)), [len(table) for table in tables]), cells["decision"]
        self._is_presumed = corrected_counts.is_presumed(edges)[day_and_decision] & (cells["label"] == UNLABELLED)
        self._minority_exposure, self._background_exposure = (
            cells["weight"] * fractions[day_and_decision]
            for fractions in _compute_daily_label_fractions(corrected_counts, period)
        )

    def get_confusion_sums(self, slice_indexes: range) -> ConfusionSums:
        """Return the sums of the slices in `slice_indexes`, which form the leading axis."""
        class_count = len(self._layout.classes)
        mask = (slice_indexes.start <= self._slice_indexes) & (self._slice_indexes < slice_indexes.stop)
        cells, is_presumed = filter_table(self._cells, mask), self._is_presumed[mask]
        # The axes are (slice, label, decision). The extra last label holds the unlabelled rows.
        shape, label_axis = (len(slice_indexes), class_count + 1, class_count), 1
        labels = np.where(cells["label"] == UNLABELLED, class_count, cells["label"])
        flat_index = np.ravel_multi_index(
            (self._slice_indexes[mask] - slice_indexes.start, labels, cells["decision"]), shape
        )

        def sum_cells(values: Floats) -> Floats:
            return np.bincount(flat_index, values, math.prod(shape)).astype(np.float64, copy=False).reshape(shape)

        row_counts, weights, ipw_sums = (sum_cells(cells[name]) for name in ("row_count", "weight", "ipw_sum"))
        return ConfusionSums(
            label_count=row_counts[:, :class_count],
            label_weight=weights[:, :class_count],
            ipw_sum=ipw_sums[:, :class_count],
            ipw_squared_sum=sum_cells(cells["ipw_squared_sum"])[:, :class_count],
            row_count=row_counts.sum(label_axis),
            row_weight=weights.sum(label_axis),
            minority_exposure=sum_cells(self._minority_exposure[mask]).sum(label_axis),
            background_exposure=sum_cells(self._background_exposure[mask]).sum(label_axis),
            background_ipw_sum=ipw_sums[:, self._layout.background],
            presumed_row_count=sum_cells(cells["row_count"] * is_presumed).sum(label_axis),
            presumed_weight=sum_cells(cells["weight"] * is_presumed).sum(label_axis),
        )


def _get_summed_slices(counts: Counts, interval: Period) -> Table:
    """Return the slice cells of `interval`, which lies within one day, aggregated over hour and lag."""
    tables = counts.days.get(interval.start // HOURS_PER_DAY)
    return tables.summed_slices if tables and interval.hour_count == HOURS_PER_DAY else counts.sum_slices(interval)


def _compute_daily_label_fractions(corrected_counts: CorrectedCounts, period: Period) -> tuple[Floats, Floats]:
    """Return the arrived fractions of minority labels and of background labels, each of shape (day, decision)."""
    daily, layout = corrected_counts.get_daily_sums(period), corrected_counts.counts.layout
    edges = np.array(corrected_counts.get_interval_edges(period))
    ages = np.maximum(corrected_counts.current_hour - (edges[1:] + edges[:-1] + 1) / 2, 0)
    background = np.ones_like(daily.row_weight)
    if corrected_counts.model.outcomes.time:
        for decision in range(len(layout.classes)):
            background[:, decision] = corrected_counts.delay_model.compute_arrived_fraction(
                False, DecisionGroup(decision != layout.background), ages
            )
    # Slice cells have no lag for background labels, so these fractions are scaled to agree with the whole window.
    total = daily.sum_all()
    exposure = total.background_exposure * safe_divide(total.ipw_sum[layout.background], total.background_ipw_sum, 1.0)
    background *= safe_divide(exposure, (background * daily.row_weight).sum(axis=0), 0.0)
    return safe_divide(daily.minority_exposure, daily.row_weight, 0.0), background
