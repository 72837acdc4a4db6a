"""The peers of the speed benchmark. Each runs in its own virtualenv: PEER URL END CASE.

All read the joined rows with pandas. The script computes the report's windows and reference with scikit-learn;
the two libraries compute their standard classification metrics.
"""

import sys

import numpy as np
import pandas as pd
from sqlalchemy import create_engine

DAY = 86400
SLICES = ["region", "channel", "version"]
CLASSES = [f"p{index}" for index in range(10)]


def read_rows(url, end, case):
    columns = {"plain": ["score"], "slices": ["score", *SLICES], "classes": CLASSES}[case]
    rows = pd.read_sql(
        f"SELECT p.scored_at, {', '.join(columns)}, o.label FROM predictions p "
        f"LEFT JOIN outcomes o ON o.prediction_id = p.id AND o.labelled_at < {end} WHERE p.scored_at < {end}",
        create_engine(url.replace("postgresql:", "postgresql+psycopg:")),
    ).dropna()
    decision = rows[CLASSES].to_numpy().argmax(axis=1) if case == "classes" else (rows["score"] > 0.5).astype(int)
    return rows.assign(label=rows["label"].astype(int), decision=decision)


def select_windows(rows, end):
    """1d, 7d, 28d, and the mature 28 days."""
    for start_days_ago, end_days_ago in [(1, 0), (7, 0), (28, 0), (35, 7)]:
        yield rows[rows["scored_at"].between(end - start_days_ago * DAY, end - end_days_ago * DAY, inclusive="left")]


def is_reference(rows):
    return rows["scored_at"] < rows["scored_at"].min() + 28 * DAY


def run_script(rows, end, case):
    from sklearn import metrics
    from sklearn.calibration import calibration_curve

    reference = rows[is_reference(rows)]
    metrics.recall_score(reference["label"], reference["decision"], average=None)
    for window in select_windows(rows, end):
        label, decision = window["label"].to_numpy(), window["decision"].to_numpy()
        metrics.confusion_matrix(label, decision)
        metrics.classification_report(label, decision, zero_division=np.nan)
        metrics.matthews_corrcoef(label, decision)
        for index, column in enumerate(CLASSES) if case == "classes" else [(1, "score")]:
            truth, score = label == index, window[column].to_numpy()
            metrics.auc(*metrics.roc_curve(truth, score)[:2])
            precision, recall, _ = metrics.precision_recall_curve(truth, score)
            np.dot(-np.diff(recall), precision[:-1])
            metrics.brier_score_loss(truth, score)
        if case != "classes":
            calibration_curve(label, score, n_bins=20)
        for column in SLICES if case == "slices" else ():
            for _, slice_rows in window.groupby(column):
                metrics.confusion_matrix(slice_rows["label"], slice_rows["decision"])
                metrics.precision_recall_fscore_support(
                    slice_rows["label"], slice_rows["decision"], zero_division=np.nan
                )


def run_nannyml(rows, end, case):
    import nannyml

    rows = rows.assign(time=pd.to_datetime(rows["scored_at"], unit="s"))
    calculator = nannyml.PerformanceCalculator(
        metrics=["roc_auc", "average_precision", "f1", "precision", "recall", "accuracy"],
        y_true="label",
        y_pred="decision",
        y_pred_proba="score",
        timestamp_column_name="time",
        problem_type="classification_binary",
        chunk_period="D",
    )
    calculator.fit(rows[is_reference(rows)]).calculate(rows[~is_reference(rows)])


def run_evidently(rows, end, case):
    from evidently import BinaryClassification, DataDefinition, Dataset, Report
    from evidently.presets import ClassificationPreset

    definition = DataDefinition(classification=[BinaryClassification(target="label", prediction_probas="score")])
    for window in select_windows(rows, end):
        Report([ClassificationPreset()]).run(Dataset.from_pandas(window[["label", "score"]], definition))


if __name__ == "__main__":
    peer, url, end, case = sys.argv[1:]
    globals()[f"run_{peer}"](read_rows(url, int(end), case), int(end), case)
