"""The recommended threshold, the label-free prior and expected metrics against simulated truth.

python -m tests.benchmarks.tuning [RUNS] [CSV]

CSV is a real stream with the columns scored_at, score and label. Its first 28 days are the reference.
"""

import sys

import numpy as np
import pandas as pd
from sklearn.isotonic import IsotonicRegression

from monitor.counts import Grid
from monitor.evaluation.score_metrics import compute_score_metrics
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.stats.drift import align_histograms
from monitor.stats.prior import estimate_label_free_prior
from monitor.stats.ranking import Histogram
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model
from tests.support.simulation import COSTS, SCORE_KINDS, SEPARATION, TRAINED_PRIOR, Binormal, compute_bin_probabilities


def measure_threshold_cost(run_count):
    print("recommended threshold: true cost above the best, median and worst, at priors of 1% and 3%")
    for kind in SCORE_KINDS:
        cells = []
        for prior in (0.01, 0.03):
            samples = (Binormal(kind, prior, seed=seed) for seed in range(run_count))
            excess = [
                sample.compute_excess_cost(sample.compute_window_metrics(costs=COSTS).threshold.recommended)
                for sample in samples
            ]
            cells.append(f"{np.median(excess):7.2%} {max(excess):7.2%}")
        print(f"{kind:15}", *cells)


def _sample_histogram(random, prior, shift):
    """Sample a week of `Binormal` by bin, because distinguishing 90% from 95% coverage takes hundreds of runs."""
    signals = np.arange(-6, 9, 0.1 / SEPARATION)
    edges = Binormal().compute_score(signals)
    negatives, positives = (
        random.poisson(Binormal.size * fraction * compute_bin_probabilities(signals, mean + shift)).astype(float)
        for fraction, mean in ((1 - prior, 0), (prior, SEPARATION))
    )
    rows = negatives + positives
    columns = {
        "bins": np.arange(len(rows)),
        "min_scores": edges[:-1],
        "max_scores": edges[1:],
        "mean_scores": (edges[:-1] + edges[1:]) / 2,
        "weights": rows,
        "row_counts": rows,
        "positives": positives,
        "negatives": negatives,
    }
    return Histogram(
        **{name: column[rows > 0] for name, column in columns.items()},
        effective_positives=positives.sum(),
        effective_negatives=negatives.sum(),
    )


def measure_label_free_prior(run_count):
    print("label-free prior: true prior, drift in deviations, defined, median error, coverage, half width")
    for prior, shift in (0.01, 0), (0.03, 0), (0.01, 0.03), (0.01, 0.1), (0.01, 0.3):
        random = np.random.default_rng(0)
        pairs = (
            align_histograms(_sample_histogram(random, prior, shift), _sample_histogram(random, TRAINED_PRIOR, 0))
            for _ in range(run_count)
        )
        estimates = [estimate_label_free_prior(*pair, Grid("probability")).prior for pair in pairs]
        ratios = (
            np.array([[estimate.value, estimate.low, estimate.high] for estimate in estimates if estimate.value])
            / prior
        )
        line = f"{prior:.0%} {shift:5} {len(ratios):4}/{run_count}"
        if len(ratios):
            value, low, high = ratios.T
            covered = np.mean((low <= 1) & (high >= 1))
            line += f" {np.median(abs(value - 1)):6.1%} {covered:5.0%} {np.median(high - low) / 2:5.0%}"
        print(line)


def measure_expected_metrics(run_count):
    print("prior tripled, threshold 0.2: mean error of expected precision and recall")
    corrected, uncorrected = [], []
    for seed in range(run_count):
        sample = Binormal(prior=0.03, is_labelled=False, seed=seed)
        reference, window = sample.rows[: sample.size], sample.window_rows
        flagged = window.score > 0.2
        truth = np.array([window.label[flagged].mean(), flagged[window.label == 1].mean()])
        probabilities = (
            IsotonicRegression(out_of_bounds="clip").fit(reference.score, reference.label).predict(window.score)
        )
        uncorrected.append(
            abs([probabilities[flagged].mean(), probabilities[flagged].sum() / probabilities.sum()] - truth)
        )
        result = sample.compute_window_metrics(threshold=0.2).expected
        corrected.append(abs([result.precision.value, result.recall.value] - truth))
    print("corrected  ", np.mean(corrected, axis=0).round(3))
    print("CBPE's rule", np.mean(uncorrected, axis=0).round(3))


def compare_priors_by_month(path):
    print("month, labelled prior, label-free prior")
    rows = pd.read_csv(path)
    times = pd.to_datetime(rows.scored_at, utc=True)
    rows["scored_at"] = (times - hour_to_datetime(0)).dt.total_seconds()
    model = make_model(outcomes={"time": None, "maturity": 0})
    counts = aggregate_rows(rows, model)
    start = counts.span.start // 24 * 24
    months = [floor_to_hour(month) for month in pd.date_range(times.min(), times.max(), freq="MS", normalize=True)]
    for month in map(Period, months, months[1:]):
        prior = compute_score_metrics(
            CorrectedCounts(counts, model, hour_to_datetime(month.end)), month, Period(start, start + 28 * 24)
        ).prior
        label_free = "undefined" if prior.label_free.value is None else f"{prior.label_free.value:.1%}"
        print(f"{hour_to_datetime(month.start):%Y-%m} {prior.labelled.value:6.1%} {label_free:>9}")


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    measure_threshold_cost(run_count)
    measure_label_free_prior(50 * run_count)
    measure_expected_metrics(run_count)
    for file in sys.argv[2:]:
        compare_priors_by_month(file)
