"""Per-class metrics and Brier scores from the corrected confusion matrix, and the reasons for undefined metrics."""

from collections.abc import Callable
from typing import Any

import numpy as np

from monitor import formatting
from monitor.counts import UNLABELLED, Counts, CountTables, Layout, Table
from monitor.counts.tables import SCORE_FAULTS, cache_per_day, filter_table
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.results import ClassMetrics, ObservedCounts, WindowMetrics
from monitor.stats.classification import Confusion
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

# The metrics that need labels, by their published name in `WindowMetrics.undefined`.
_CLASS_METRICS: dict[str, Callable[[ClassMetrics], Estimate]] = {
    "recall": lambda metrics: metrics.recall,
    "precision": lambda metrics: metrics.precision,
    "f1": lambda metrics: metrics.f1,
}
_SCORE_METRICS: dict[str, Callable[[WindowMetrics], Estimate]] = {
    "roc_auc": lambda window: window.roc_auc,
    "average_precision": lambda window: window.average_precision,
    "best_f1": lambda window: window.best_f1,
    "brier": lambda window: window.brier,
}
_WINDOW_METRICS: dict[str, Callable[[WindowMetrics], Estimate]] = {
    "accuracy": lambda window: window.accuracy,
    "balanced_accuracy": lambda window: window.balanced_accuracy,
    "mcc": lambda window: window.mcc,
    "macro_f1": lambda window: window.macro_f1,
    "weighted_f1": lambda window: window.weighted_f1,
    **_SCORE_METRICS,
}
LABEL_METRIC_NAMES = (*_CLASS_METRICS, *_WINDOW_METRICS)
_BRIER_SUM_COLUMNS = ("ipw_sum", "scored", "loss", "brier")


def compute_class_metrics(confusion: Confusion, corrected_counts: CorrectedCounts) -> list[dict[str, ClassMetrics]]:
    """Return support, precision, recall, F1 and prior by class name, for each matrix in `confusion`.

    The list has one entry if `confusion` has no leading axis.
    """
    class_names = corrected_counts.counts.layout.classes
    all_bounds = confusion.precision_bounds, confusion.recall_bounds, confusion.f1_bounds, confusion.prior_bounds
    metrics = [
        ClassMetrics(support=support, precision=precision, recall=recall, f1=f1, prior=prior)
        for support, precision, recall, f1, prior in zip(
            convert_weights_to_list(confusion.observed_weights.sum(axis=-1).ravel(), corrected_counts),
            *(make_estimates(bounds.reshape(-1, bounds.shape[-1])) for bounds in all_bounds),
            strict=True,
        )
    ]
    return [
        dict(zip(class_names, metrics[start : start + len(class_names)], strict=True))
        for start in range(0, len(metrics), len(class_names))
    ]


def get_observed_counts(confusion: Confusion, corrected_counts: CorrectedCounts) -> list[ObservedCounts | None]:
    """Return the uncorrected counts of each matrix in `confusion`; each is None for a multi-class model."""
    layout = corrected_counts.counts.layout
    matrices = confusion.observed_weights.reshape(-1, len(layout.classes), len(layout.classes))
    if len(layout.classes) > 2:
        return [None] * len(matrices)
    positive, negative = layout.minority_indexes[0], layout.background
    return [
        ObservedCounts(
            tp=matrix[positive][positive],
            fp=matrix[negative][positive],
            fn=matrix[positive][negative],
            tn=matrix[negative][negative],
        )
        for matrix in convert_weights_to_list(matrices, corrected_counts)
    ]


def convert_weights_to_list(weights: Floats, corrected_counts: CorrectedCounts) -> Any:
    """Return nested lists of floats if the model has `predictions.weight`, and otherwise of integers."""
    return (weights if corrected_counts.model.predictions.weight else weights.astype(np.int64)).tolist()


def compute_brier_scores(corrected_counts: CorrectedCounts, period: Period) -> tuple[list[Estimate], Estimate]:
    """Return the Brier score (Brier, 1950) of each class over its own rows, and the score over all rows.

    A class's score is the mean of (1 - its probability)². The overall score follows scikit-learn's `brier_score_loss`:
    its range is [0, 1] with two classes and [0, 2] with more. Intervals are those of a proportion, which has the
    largest variance of any mean of terms in [0, 1]. Undefined for margins, without scores, and with too few labels.
    """
    counts, confusion = corrected_counts.counts, corrected_counts.get_confusion(period)
    layout, class_count = counts.layout, len(counts.layout.classes)
    if layout.grid is None or layout.grid.max_score is None:
        return [UNDEFINED] * class_count, UNDEFINED

    days = corrected_counts.split_by_day(corrected_counts.clip_to_usable_labels(period))
    ipw_sums, *sums = sum(
        (_get_brier_sums(counts, *day) for day in days), np.zeros((len(_BRIER_SUM_COLUMNS), class_count, class_count))
    )
    # Scale each (label, decision) cell to its corrected count, then sum over decisions.
    weights, losses, brier_sums = (np.array(sums) * safe_divide(confusion.counts, ipw_sums, 0.0)).sum(axis=-1)
    brier_sum = brier_sums.sum()
    if confusion.is_background_residual.any():
        # Unlabelled background rows have no sums in `labels`, so theirs come from the score histograms.
        weights[layout.background], losses[layout.background], brier_sum = _compute_background_brier_sums(
            corrected_counts, period, losses[layout.minority_indexes].sum()
        )

    class_scores = [
        estimate_proportion(losses[index], weights[index], confusion.get_effective_count(index))
        if confusion.has_sufficient_labels[index]
        else UNDEFINED
        for index in range(class_count)
    ]
    if not (confusion.has_sufficient_labels_for_all_classes and weights.sum() > 0):
        return class_scores, UNDEFINED
    max_brier = 1 if class_count == 2 else 2
    scaled = estimate_proportion(brier_sum / max_brier, weights.sum(), confusion.compute_total_effective_count())
    return class_scores, make_estimate(*max_brier * np.array([scaled.value, scaled.low, scaled.high], np.float64))


def explain_undefined_metrics(window: WindowMetrics, layout: Layout, label_reason: str | None) -> dict[str, str]:
    """Return the reason for each undefined metric in LABEL_METRIC_NAMES; per-class metrics of minority classes only.

    `label_reason` says why the window has too few labels, or is None if it has enough.
    """
    minorities = [layout.classes[index] for index in layout.minority_indexes]
    affected_classes = {
        metric_name: [name for name in minorities if get_estimate(window.classes[name]).value is None]
        for metric_name, get_estimate in _CLASS_METRICS.items()
    } | {name: minorities for name, get_estimate in _WINDOW_METRICS.items() if get_estimate(window).value is None}
    return {
        metric_name: _explain_undefined_metric(metric_name, class_names, window, layout, label_reason)
        for metric_name, class_names in affected_classes.items()
        if class_names
    }


def _explain_undefined_metric(
    metric_name: str, class_names: list[str], window: WindowMetrics, layout: Layout, label_reason: str | None
) -> str:
    if metric_name in _SCORE_METRICS and layout.grid is None:
        return "The model logs no scores."
    if metric_name == "brier" and layout.grid and layout.grid.max_score is None:
        return "Margins are not probabilities."
    if metric_name in ("precision", "mcc") and window.flag_rate.value == 0:
        return "Nothing was flagged in this window."
    if label_reason:
        return label_reason
    if len(layout.classes) > 2 and metric_name in _CLASS_METRICS:
        names = ", ".join(map(formatting.format_name, class_names))
        return f"No row in this window {'was predicted as' if metric_name == 'precision' else 'is labelled'} {names}."
    if not any(window.classes[name].support for name in class_names):
        return "No row in this window is labelled positive."
    if metric_name in _SCORE_METRICS and any(reason in SCORE_FAULTS for reason in window.excluded):
        return "Too few labelled rows in this window have a usable score."
    return "This window's rows all have the same label, or the same decision."


def _get_brier_sums(counts: Counts, start_hour: int, end_hour: int) -> Floats:
    """Return `_sum_brier_columns` for the hours `[start_hour, end_hour)`, which lie within one day."""
    if end_hour - start_hour < HOURS_PER_DAY:
        return _sum_brier_columns(counts.get_labels(Period(start_hour, end_hour)), len(counts.layout.classes))
    return _get_whole_day_brier_sums(counts.days[start_hour // HOURS_PER_DAY], len(counts.layout.classes))


@cache_per_day
def _get_whole_day_brier_sums(tables: CountTables, class_count: int) -> Floats:
    return _sum_brier_columns(tables.labels, class_count)


def _sum_brier_columns(labels: Table, class_count: int) -> Floats:
    """Sum _BRIER_SUM_COLUMNS over the labelled cells. Shape (column, label, decision)."""
    labels = filter_table(labels, labels["label"] != UNLABELLED)
    flat_index = labels["label"].astype(np.int64) * class_count + labels["decision"]
    sums = [np.bincount(flat_index, labels[name], class_count**2) for name in _BRIER_SUM_COLUMNS]
    return np.array(sums, float).reshape(-1, class_count, class_count)


def _compute_background_brier_sums(
    corrected_counts: CorrectedCounts, period: Period, minority_loss: float
) -> tuple[float, float, float]:
    """Return the background class's weight and loss, and the sum of the Brier terms of all rows."""
    layout = corrected_counts.counts.layout
    if len(layout.classes) == 2:
        weight, loss = _sum_squared_errors(corrected_counts, period, layout.minority_indexes[0], truth=0)
        return weight, loss, loss + minority_loss
    weight, loss = _sum_squared_errors(corrected_counts, period, layout.background, truth=1)
    other_class_loss = sum(
        _sum_squared_errors(corrected_counts, period, index, truth=0)[1] for index in range(len(layout.classes))
    )
    return weight, loss, loss + minority_loss + other_class_loss


def _sum_squared_errors(
    corrected_counts: CorrectedCounts, period: Period, class_index: int, *, truth: int
) -> tuple[float, float]:
    """Return the weight of the rows in the class (`truth` 1) or outside it (0), and their sum of (score - truth)²."""
    histogram, layout = corrected_counts.get_histogram(period, class_index), corrected_counts.counts.layout
    weights = histogram.positives if truth else histogram.negatives
    if weights is None or layout.grid is None or (max_score := layout.grid.max_score) is None:
        return np.nan, np.nan
    cells = corrected_counts.get_class_scores(corrected_counts.clip_to_usable_labels(period), class_index)
    truths = np.where(cells["truth"] == UNLABELLED, class_index == layout.background, cells["truth"])
    cells = filter_table(cells, truths == truth)
    row_counts, weight_sums, score_sums = (
        np.bincount(histogram.bins.searchsorted(cells["bin"]), cells[name], len(weights))
        for name in ("row_count", "weight", "score")
    )
    means = np.where(weight_sums > 0, safe_divide(score_sums, weight_sums), histogram.mean_scores)
    # Of a bin's n scores, one lies at each end and the others are taken as uniform, which gives a variance of
    # width² (n + 4) / (12 (n - 1)). The selected rows are a sample of them, hence (row_count - 1) / row_count.
    variances = (histogram.max_scores - histogram.min_scores) ** 2 * (
        safe_divide(histogram.row_counts + 4, 12 * (histogram.row_counts - 1), 0.0)
        * safe_divide(row_counts - 1, row_counts, 0.0)
    )
    return weights.sum(), float(weights @ ((means / max_score - truth) ** 2 + variances / max_score**2))
