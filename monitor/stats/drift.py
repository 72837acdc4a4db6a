"""Distances between the current and the reference score distribution. They need no labels."""

from dataclasses import dataclass, replace

import numpy as np

from monitor.stats.grid import MAX_BIN, MIN_BIN
from monitor.stats.intervals import Floats
from monitor.stats.ranking import Histogram, group_bins_by_mass

# Policy: PSI is conventionally computed over deciles.
_PSI_GROUP_COUNT = 10
# Policy: the approximate resolution of the reported score distribution.
_BAND_COUNT = 32


@dataclass(frozen=True)
class ScoreBand:
    """The fractions of current and reference rows whose score is in `[low, high]`."""

    low: float
    high: float
    fraction: float
    reference_fraction: float | None


def align_histograms(first: Histogram, second: Histogram) -> tuple[Histogram, Histogram]:
    """Return both histograms on the union of their bins, with common `min_scores` and `max_scores`.

    Both must be on the same `Grid`. A bin that one histogram lacks has weight 0 in it.
    """
    bins = np.union1d(first.bins, second.bins)

    def reindex_values(histogram: Histogram, values: Floats, fill_value: float = 0.0) -> Floats:
        result = np.full(len(bins), fill_value)
        result[np.searchsorted(bins, histogram.bins)] = values
        return result

    min_scores = np.minimum(
        reindex_values(first, first.min_scores, np.inf), reindex_values(second, second.min_scores, np.inf)
    )
    max_scores = np.maximum(
        reindex_values(first, first.max_scores, -np.inf), reindex_values(second, second.max_scores, -np.inf)
    )

    def align_histogram(histogram: Histogram) -> Histogram:
        weights = reindex_values(histogram, histogram.weights)
        return replace(
            histogram,
            bins=bins,
            min_scores=min_scores,
            max_scores=max_scores,
            mean_scores=np.where(weights > 0, reindex_values(histogram, histogram.mean_scores), min_scores),
            weights=weights,
            row_counts=reindex_values(histogram, histogram.row_counts),
            positives=None if histogram.positives is None else reindex_values(histogram, histogram.positives),
            negatives=None if histogram.negatives is None else reindex_values(histogram, histogram.negatives),
        )

    return align_histogram(first), align_histogram(second)


def compute_psi(current: Histogram, reference: Histogram) -> float:
    """Return the population stability index, sum((a - b) * log(a / b)), of two aligned, non-empty histograms.

    a and b are the current and reference fractions of rows in each reference decile. Each is at least half a row, so
    the result is finite. If ties leave fewer than five deciles, the deciles of the pooled distribution are used, so
    that scores absent from the reference get groups of their own.
    """
    starts = group_bins_by_mass(reference.weights, _PSI_GROUP_COUNT)
    if len(starts) < _PSI_GROUP_COUNT / 2:
        starts = group_bins_by_mass(_normalize_weights(current) + _normalize_weights(reference), _PSI_GROUP_COUNT)
    current_fractions, reference_fractions = (
        np.maximum(
            np.add.reduceat(histogram.weights, starts) / histogram.weights.sum(), 0.5 / histogram.row_counts.sum()
        )
        for histogram in (current, reference)
    )
    return float((current_fractions - reference_fractions) @ np.log(current_fractions / reference_fractions))


def compute_ks_statistic(current: Histogram, reference: Histogram) -> float:
    """Return the two-sample Kolmogorov-Smirnov statistic, in [0, 1], of two aligned, non-empty histograms.

    It is the largest change in the flag rate of any threshold at a bin edge, so it never exceeds the unbinned value.
    """
    cdf_difference = np.cumsum(_normalize_weights(current) - _normalize_weights(reference))
    return min(1.0, float(np.abs(cdf_difference).max()))


def compute_score_bands(current: Histogram, reference: Histogram | None) -> tuple[ScoreBand, ...]:
    """Merge the bins of aligned, non-empty histograms into about 32 bands of equal width on the grid.

    Probabilities of exactly 0 and 1 do not count towards the width. Bands that are empty in both are omitted.
    """
    bins = current.bins.astype(np.int64)
    finite_bins = bins[(bins > MIN_BIN) & (bins < MAX_BIN)]
    width = np.ptp(finite_bins) // _BAND_COUNT + 1 if len(finite_bins) else 1
    starts = np.unique(bins // width, return_index=True)[1]
    fractions = (
        (np.add.reduceat(histogram.weights, starts) / histogram.weights.sum()).tolist()
        if histogram
        else [None] * len(starts)
        for histogram in (current, reference)
    )
    lows, highs = current.min_scores[starts].tolist(), np.maximum.reduceat(current.max_scores, starts).tolist()
    return tuple(ScoreBand(*band) for band in zip(lows, highs, *fractions, strict=True))


def _normalize_weights(histogram: Histogram) -> Floats:
    return np.asarray(histogram.weights / histogram.weights.sum())
