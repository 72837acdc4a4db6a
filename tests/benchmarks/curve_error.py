"""The maximum error of the binned ranking metrics against scikit-learn, with about 500 positives.

Run as `python -m tests.benchmarks.curve_error [SAMPLES]`.
"""

import sys

import numpy as np

from tests.support.scores import SCORES, compute_sklearn_ranking_metrics, evaluate_window, simulate_binary_rows


def main(sample_count=20):
    print(f"{'':16}{'ROC-AUC':>9}{'AP':>9}{'best F1':>9}")
    for kind in SCORES:
        errors = []
        for seed in range(sample_count):
            rows = simulate_binary_rows(kind, seed=seed)
            window = evaluate_window(rows, score_type="margin" if "margin" in kind else "probability")
            actual = window.roc_auc.value, window.average_precision.value, window.best_f1.value
            errors.append(np.subtract(actual, compute_sklearn_ranking_metrics(rows.label, rows.score)))
        print(f"{kind:16}" + "".join(f"{error:9.4f}" for error in np.abs(errors).max(axis=0)), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
