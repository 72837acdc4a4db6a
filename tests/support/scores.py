"""Fully labelled scores, including distributions that are hard to bin, and oracles for their metrics."""

from datetime import UTC, datetime

import numpy as np
import pandas as pd
from scipy.special import expit
from sklearn import metrics

from monitor.counts import Grid
from monitor.evaluation.evaluate import evaluate_model
from monitor.stats.ranking import Histogram
from tests.support.rows import aggregate_rows, make_model

AT = datetime(2026, 3, 8, tzinfo=UTC)
LEAVES = np.sort(np.random.default_rng(0).normal(1, 1.5, 60))
SCORES = {
    "calibrated": lambda signal: expit(2 * signal - 5),
    "very sharp": lambda signal: expit(14 * signal - 25),
    "saturated": lambda signal: expit(40 * signal - 60).astype(np.float32).astype(float),
    "narrow band": lambda signal: 0.5 + 0.002 * (signal - 1.5),
    "deciles": lambda signal: expit(2 * signal - 3).round(1),
    "forest votes": lambda signal: expit(2 * signal - 4).round(2),
    "tree leaves": lambda signal: expit(2 * LEAVES[LEAVES.searchsorted(signal).clip(max=len(LEAVES) - 1)] - 4),
    "tiny margin": lambda signal: 1e-7 * (signal - 1.5),
    "huge margin": lambda signal: 1e6 * np.sinh(signal - 1.5),
}


def make_week_rows(size, **columns):
    time = AT.timestamp() - np.random.default_rng(0).uniform(1, 7 * 86400, size)
    return pd.DataFrame({"scored_at": time, "labelled_at": time, **columns})


def simulate_binary_rows(kind="calibrated", size=10_000, seed=1):
    random = np.random.default_rng(seed)
    label = (random.random(size) < 0.05) * 1
    score = SCORES[kind](random.normal(size=size) + 2 * label)
    weight = np.where(label, 1, 10) * random.uniform(0.5, 2, size)
    return make_week_rows(size, label=label, score=score, weight=weight, region=random.choice(["a", "b", "<c>"], size))


def evaluate_window(rows, predictions=None, outcomes=None, **settings):
    model = make_model(predictions, outcomes, windows=["7d"], **settings)
    return evaluate_model(aggregate_rows(rows, model, AT), model, AT, None).windows["7d"]


def compute_sklearn_ranking_metrics(label, score, weight=None):
    """Return scikit-learn's ROC-AUC, average precision and best F1."""
    precision, recall, _ = metrics.precision_recall_curve(label, score, sample_weight=weight)
    return (
        metrics.roc_auc_score(label, score, sample_weight=weight),
        metrics.average_precision_score(label, score, sample_weight=weight),
        (2 * precision * recall / np.maximum(precision + recall, 1e-12)).max(),
    )


def make_histogram(scores, labels, grid=None):
    """Bin fully labelled rows directly, to test the statistics without `Counts`."""
    scores, labels = np.asarray(scores, float), np.asarray(labels, float)
    order = np.argsort(scores)
    scores, labels = scores[order], labels[order]
    bins, starts, rows = np.unique(
        (grid or Grid("probability")).assign_bins(scores), return_index=True, return_counts=True
    )
    rows, positives = rows.astype(float), np.add.reduceat(labels, starts)
    min_scores, max_scores = scores[starts], np.maximum.reduceat(scores, starts)
    return Histogram(
        bins=bins,
        min_scores=min_scores,
        max_scores=max_scores,
        mean_scores=np.clip(np.add.reduceat(scores, starts) / rows, min_scores, max_scores),
        weights=rows,
        row_counts=rows,
        positives=positives,
        negatives=rows - positives,
        effective_positives=labels.sum(),
        effective_negatives=len(labels) - labels.sum(),
    )
