"""The name, help text and accessor of every gauge about a model. tests/views/metric_names.txt pins the names.

The lines of the text exposition format are also written here, because prometheus-client takes over a second for the
100,000 series of 100 models.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Generic, NamedTuple, TypeVar

from monitor.results import ClassMetrics, CurvePoint, ReliabilityPoint, WindowMetrics
from monitor.stats.intervals import Estimate
from monitor.stats.thresholds import OperatingPoint

METRIC_PREFIX = "recall_monitor_"
Series = tuple[str, str, float | None]  # the family name without METRIC_PREFIX, the `format_labels` text, the value
Result = TypeVar("Result")
Value = TypeVar("Value")


class MetricDefinition(NamedTuple, Generic[Result, Value]):
    """A metric whose value is an `Estimate` also exports its bounds, as `<name>_low` and `<name>_high`."""

    name: str
    get_value: Callable[[Result], Value]
    help: str


CLASS_ESTIMATE_GAUGES: tuple[MetricDefinition[ClassMetrics, Estimate], ...] = (
    MetricDefinition("recall", lambda metrics: metrics.recall, "Share of the class's rows that the model caught."),
    MetricDefinition(
        "precision", lambda metrics: metrics.precision, "Share of the rows given this class that belong to it."
    ),
    MetricDefinition("f1", lambda metrics: metrics.f1, "Harmonic mean of the class's precision and recall."),
    MetricDefinition("class_brier", lambda metrics: metrics.brier, "Brier score over the rows of the class."),
    MetricDefinition("class_prior", lambda metrics: metrics.prior, "Share of all rows that belong to the class."),
    MetricDefinition("class_roc_auc", lambda metrics: metrics.roc_auc, "ROC-AUC of the class against the rest."),
    MetricDefinition(
        "class_average_precision", lambda metrics: metrics.average_precision, "Average precision against the rest."
    ),
)
WINDOW_ESTIMATE_GAUGES: tuple[MetricDefinition[WindowMetrics, Estimate], ...] = (
    MetricDefinition("accuracy", lambda window: window.accuracy, "Share of decisions that were right."),
    MetricDefinition("prior_labelled", lambda window: window.prior.labelled, "Share of positives, from labels."),
    MetricDefinition(
        "prior_label_free", lambda window: window.prior.label_free, "Share of positives, from scores alone."
    ),
    MetricDefinition(
        "recalibration_factor", lambda window: window.prior.recalibration_factor, "Live prior over the training prior."
    ),
    MetricDefinition(
        "odds_factor", lambda window: window.prior.odds_factor, "Factor on a score's odds that corrects for the prior."
    ),
    MetricDefinition(
        "saving_per_day",
        lambda window: window.threshold.saving_per_day,
        "Cost a day saved by the recommended threshold.",
    ),
    MetricDefinition("flag_rate", lambda window: window.flag_rate, "Share of rows flagged."),
    MetricDefinition(
        "baseline_accuracy", lambda window: window.baseline_accuracy, "Accuracy of always answering the majority class."
    ),
    MetricDefinition("balanced_accuracy", lambda window: window.balanced_accuracy, "Mean recall over the classes."),
    MetricDefinition("mcc", lambda window: window.mcc, "Matthews correlation coefficient."),
    MetricDefinition("macro_f1", lambda window: window.macro_f1, "Mean F1 over the classes."),
    MetricDefinition("micro_f1", lambda window: window.micro_f1, "F1 over all rows."),
    MetricDefinition("weighted_f1", lambda window: window.weighted_f1, "Mean F1, weighted by the size of each class."),
    MetricDefinition("roc_auc", lambda window: window.roc_auc, "Area under the ROC curve."),
    MetricDefinition(
        "average_precision", lambda window: window.average_precision, "Area under the precision-recall curve."
    ),
    MetricDefinition("best_f1", lambda window: window.best_f1, "F1 at the best threshold."),
    MetricDefinition("brier", lambda window: window.brier, "Mean squared error of the probabilities."),
    MetricDefinition(
        "calibration_error", lambda window: window.calibration.error, "Mean gap between scores and observed rates."
    ),
    MetricDefinition(
        "expected_precision", lambda window: window.expected.precision, "Precision expected from the scores alone."
    ),
    MetricDefinition(
        "expected_recall",
        lambda window: window.expected.recall,
        "Recall expected from the scores; blind to a collapse.",
    ),
)
WINDOW_SCALAR_GAUGES: tuple[MetricDefinition[WindowMetrics, float | None], ...] = (
    MetricDefinition(
        "predictions", lambda window: window.row_count, "Predictions in the window, less the excluded ones."
    ),
    MetricDefinition("labelled", lambda window: window.labelled_count, "Predictions that have a label."),
    MetricDefinition("label_coverage", lambda window: window.label_coverage, "Share of predictions that have a label."),
    MetricDefinition(
        "prior_misfit", lambda window: window.prior.misfit, "How badly the label-free prior explains the scores."
    ),
    MetricDefinition(
        "prior_disagree",
        lambda window: window.prior.estimates_disagree,
        "1 if the labelled and label-free priors disagree.",
    ),
    MetricDefinition("threshold_live", lambda window: window.threshold.live, "The threshold in use."),
    MetricDefinition(
        "threshold_bayes", lambda window: window.threshold.bayes, "The cheapest threshold on a true probability."
    ),
    MetricDefinition(
        "threshold_bayes_on_score", lambda window: window.threshold.bayes_on_score, "The same on the model's own score."
    ),
    MetricDefinition(
        "threshold_capacity", lambda window: window.threshold.capacity, "The lowest threshold within capacity."
    ),
    MetricDefinition("threshold_recommended", lambda window: window.threshold.recommended, "The threshold to use."),
    MetricDefinition(
        "threshold_for_min_recall",
        lambda window: window.threshold.for_min_recall,
        "The highest that reaches min_recall.",
    ),
    MetricDefinition(
        "threshold_feasible",
        lambda window: window.threshold.is_feasible,
        "1 if the recommended threshold meets the goals.",
    ),
    MetricDefinition(
        "false_alarms_per_day",
        lambda window: window.threshold.false_alarms_per_day,
        "False alarms at the live threshold.",
    ),
    MetricDefinition(
        "cost_per_day", lambda window: window.threshold.cost_per_day, "Cost of errors at the live threshold."
    ),
    MetricDefinition(
        "drift_psi", lambda window: window.drift.psi, "Population stability index of the scores against the reference."
    ),
    MetricDefinition(
        "drift_distance", lambda window: window.drift.distance, "Distance of the scores from those of the reference."
    ),
)
OPERATING_POINT_GAUGES: tuple[MetricDefinition[OperatingPoint, float | None], ...] = (
    MetricDefinition("operating_recall", lambda point: point.recall, "Recall at the live or recommended threshold."),
    MetricDefinition("operating_precision", lambda point: point.precision, "Precision at that threshold."),
    MetricDefinition(
        "operating_alerts_per_day", lambda point: point.alerts_per_day, "Rows flagged a day at that threshold."
    ),
    MetricDefinition(
        "operating_false_alarms_per_day",
        lambda point: point.false_alarms_per_day,
        "False alarms a day at that threshold.",
    ),
    MetricDefinition(
        "operating_cost_per_day", lambda point: point.cost_per_day, "Cost of errors a day at that threshold."
    ),
)
CURVE_POINT_GAUGES: tuple[MetricDefinition[CurvePoint, float | None], ...] = (
    MetricDefinition(
        "curve_threshold", lambda point: point.threshold, "Threshold at a point of the ROC and PR curves."
    ),
    MetricDefinition("curve_recall", lambda point: point.recall, "Recall at that point."),
    MetricDefinition("curve_precision", lambda point: point.precision, "Precision at that point."),
    MetricDefinition(
        "curve_false_positive_rate", lambda point: point.false_positive_rate, "False positive rate at that point."
    ),
)
RELIABILITY_POINT_GAUGES: tuple[MetricDefinition[ReliabilityPoint, float | None], ...] = (
    MetricDefinition("reliability_rows", lambda point: point.weight, "Rows behind a point of the reliability curve."),
    MetricDefinition("reliability_mean_score", lambda point: point.mean_score, "Mean score at that point."),
    MetricDefinition("reliability_rate", lambda point: point.rate.value, "Share of positives at that point."),
    MetricDefinition("reliability_rate_low", lambda point: point.rate.low, "Lower 95% bound of reliability_rate."),
    MetricDefinition("reliability_rate_high", lambda point: point.rate.high, "Upper 95% bound of reliability_rate."),
)

# The gauges that have no accessor here are generated by name in `model_metrics`.
_ESTIMATE_HELP = {
    **{gauge.name: gauge.help for gauge in CLASS_ESTIMATE_GAUGES + WINDOW_ESTIMATE_GAUGES},
    "reference_recall": "Recall in the reference period.",
    "reference_accuracy": "Accuracy in the reference period.",
}
HELP_TEXTS = {
    **{
        name + suffix: text
        for name, value_help in _ESTIMATE_HELP.items()
        for suffix, text in (
            ("", value_help),
            ("_low", f"Lower 95% bound of {name}."),
            ("_high", f"Upper 95% bound of {name}."),
        )
    },
    **{
        gauge.name: gauge.help
        for gauge in WINDOW_SCALAR_GAUGES + OPERATING_POINT_GAUGES + CURVE_POINT_GAUGES + RELIABILITY_POINT_GAUGES
    },
    "support": "Labelled rows of the class, with no correction.",
    "observed": "Labelled rows by outcome (tp, fp, fn, tn), with no correction.",
    "confusion": "Labelled rows by label and decision, for several classes.",
    "excluded": "Predictions left out, by reason.",
    "data_quality": "Oddities in the data that exclude no row, by kind.",
    "slice_recall": "Recall within one value of a slice column.",
    "slice_support": "Labelled rows of the class within that value.",
    "reference_start_timestamp_seconds": "Start of the reference period.",
    "reference_end_timestamp_seconds": "End of the reference period.",
    "maturity_seconds": "How long labels take to be final.",
    "maturity_still_rising": "1 if labels still come at the oldest age seen.",
    "label_rate": "Share of flagged or unflagged rows that ever get a label.",
    "label_lag_age_seconds": "Age of a prediction at a point of the lag curves.",
    "label_lag_known": "Share of a kind of label known by that age, of those that ever come.",
    "minority_class": "1 for each class that is watched for a collapse.",
    "series_truncated": "1 if figures were left out to keep within the limit on series.",
    "alert_firing": "1 while the alert fires, also when the source is down.",
    "alert_info": "1, with the cause, summary and action of a firing alert as labels.",
    "alert_since_timestamp_seconds": "When a firing alert began.",
    "last_success_timestamp_seconds": "When the model was last evaluated.",
    "evaluation_duration_seconds": "Length of the last tick, from first query to publishing.",
}


def format_labels(labels: Mapping[str, str]) -> str:
    """Return text such as `,a="x",b="y"`. The leading comma lets label sets be concatenated."""
    return "".join(f',{name}="{_escape_label_value(value)}"' for name, value in labels.items())


def filter_defined_series(all_series: Iterable[Series]) -> list[Series]:
    """Drop the series whose value is None, NaN or infinite: an undefined metric is absent."""
    return [(name, labels, value) for name, labels, value in all_series if value is not None and math.isfinite(value)]


def render_by_family(defined_series: Iterable[Series]) -> dict[str, bytes]:
    """Return the exposition lines of `defined_series` by family name."""
    lines_by_family: dict[str, list[str]] = {}
    for name, labels, value in defined_series:
        lines_by_family.setdefault(name, []).append(f"{METRIC_PREFIX}{name}{{{labels[1:]}}} {value:.15g}\n")
    return {name: "".join(lines).encode(errors="replace") for name, lines in lines_by_family.items()}


def _escape_label_value(value: str) -> str:
    return value.replace("\\", r"\\").replace("\n", r"\n").replace('"', r"\"")
