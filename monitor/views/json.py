"""The JSON report and backtest.

Every published key is a literal here, so renaming a result field changes no key. tests/views/json_keys.txt pins them.
"""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from pydantic_core import to_json

from monitor import results
from monitor.stats.intervals import Estimate
from monitor.stats.thresholds import OperatingPoint
from monitor.time_utils import EPOCH, format_iso

_JsonObject = dict[str, Any]


def render_report_json(at: datetime, snapshots: Sequence[results.Snapshot]) -> str:
    return dump_json(
        {"at": format_iso(at), "models": {snapshot.name: _serialize_snapshot(snapshot) for snapshot in snapshots}}
    )


def render_backtest_json(snapshots: Sequence[results.Snapshot]) -> str:
    models = {
        snapshot.name: {"alerts": [_serialize_alert(alert) for alert in snapshot.episodes], "error": snapshot.error}
        for snapshot in snapshots
    }
    return dump_json({"models": models})


def dump_json(document: _JsonObject) -> str:
    """Write strict JSON: NaN and infinity become null. Only NumPy scalars and arrays reach the fallback."""
    return to_json(document, inf_nan_mode="null", fallback=lambda value: value.tolist()).decode()


def _serialize_snapshot(snapshot: results.Snapshot) -> _JsonObject:
    # A model that has not been evaluated yet has the same keys, with empty values.
    empty_evaluation = results.Evaluation(at=EPOCH, minority_classes=(), reference=None, windows={})
    return {
        "status": snapshot.status,
        "error": snapshot.error,
        "last_success": format_iso(snapshot.last_success_time) if snapshot.last_success_time else None,
        "labels": dict(snapshot.routing_labels),
        "alerts": [_serialize_alert(alert) for alert in snapshot.firing_alerts],
        "past_alerts": [_serialize_alert(alert) for alert in snapshot.episodes if alert.until],
        "evaluated_at": format_iso(snapshot.evaluation.at) if snapshot.evaluation else None,
        **_serialize_evaluation(snapshot.evaluation or empty_evaluation),
    }


def _serialize_alert(alert: results.Alert) -> _JsonObject:
    return {
        "name": alert.key.name,
        "severity": alert.severity,
        "class": alert.key.class_name,
        "slice": dict([alert.key.slice]) if alert.key.slice else None,
        "since": format_iso(alert.since),
        "until": format_iso(alert.until) if alert.until else None,
        "resolution": alert.resolution,
        "cause": alert.explanation.cause,
        "summary": f"{alert.explanation.summary} {alert.explanation.action}".strip(),
        "action": alert.explanation.action,
    }


def _serialize_evaluation(evaluation: results.Evaluation) -> _JsonObject:
    reference, labelling = evaluation.reference, evaluation.labelling
    return {
        "minority_classes": evaluation.minority_classes,
        "reference": reference and {"from": format_iso(reference.start), "to": format_iso(reference.end)},
        "windows": {name: _serialize_window(window) for name, window in evaluation.windows.items()},
        "score_type": evaluation.score_type,
        "labelling": {
            "maturity_hours": labelling.maturity_hours,
            "still_rising": labelling.has_unobserved_tail,
            "flagged_rate": labelling.flagged_rate,
            "unflagged_rate": labelling.unflagged_rate,
            "lag_curve": [
                {
                    "age_hours": point.age_hours,
                    "caught": point.true_positive,
                    "missed": point.false_negative,
                    "flagged_negative": point.false_positive,
                    "unflagged_negative": point.true_negative,
                }
                for point in labelling.delay_curve
            ],
        },
        "timeline": [
            {
                "from": format_iso(point.start),
                "to": format_iso(point.end),
                "rows": point.row_count,
                "recall": {name: serialize_estimate(recall) for name, recall in point.recall.items()},
                "accuracy": serialize_estimate(point.accuracy),
                "prior": serialize_estimate(point.prior),
            }
            for point in evaluation.timeline
        ],
        "data_quality": evaluation.data_quality,
        "advice": evaluation.advice,
        "reference_figures": reference
        and {
            "recall": {name: serialize_estimate(recall) for name, recall in reference.recall.items()},
            "accuracy": serialize_estimate(reference.accuracy),
        },
    }


def _serialize_window(window: results.WindowMetrics) -> _JsonObject:
    return {
        "from": format_iso(window.start),
        "to": format_iso(window.end),
        "rows": window.row_count,
        "labelled": window.labelled_count,
        "label_coverage": window.label_coverage,
        "flag_rate": serialize_estimate(window.flag_rate),
        "excluded": window.excluded,
        "undefined": window.undefined,
        "observed": _serialize_observed_counts(window.observed),
        "confusion": window.confusion,
        "classes": _serialize_classes(window.classes),
        "accuracy": serialize_estimate(window.accuracy),
        "baseline_accuracy": serialize_estimate(window.baseline_accuracy),
        "balanced_accuracy": serialize_estimate(window.balanced_accuracy),
        "mcc": serialize_estimate(window.mcc),
        "macro_f1": serialize_estimate(window.macro_f1),
        "micro_f1": serialize_estimate(window.micro_f1),
        "weighted_f1": serialize_estimate(window.weighted_f1),
        "roc_auc": serialize_estimate(window.roc_auc),
        "average_precision": serialize_estimate(window.average_precision),
        "best_f1": serialize_estimate(window.best_f1),
        "brier": serialize_estimate(window.brier),
        "curve": _serialize_curve(window.curve),
        "reliability": [
            {"rows": point.weight, "mean_score": point.mean_score, "rate": serialize_estimate(point.rate)}
            for point in window.reliability
        ],
        "prior": {
            "labelled": serialize_estimate(window.prior.labelled),
            "label_free": serialize_estimate(window.prior.label_free),
            "recalibration_factor": serialize_estimate(window.prior.recalibration_factor),
            "odds_factor": serialize_estimate(window.prior.odds_factor),
            "misfit": window.prior.misfit,
            "disagree": window.prior.estimates_disagree,
        },
        "threshold": _serialize_threshold(window.threshold),
        "calibration": _serialize_calibration(window.calibration),
        "drift": {
            "psi": window.drift.psi,
            "distance": window.drift.distance,
            "distribution": [
                {"low": band.low, "high": band.high, "share": band.fraction, "reference_share": band.reference_fraction}
                for band in window.drift.distribution
            ],
        },
        "expected": {
            "precision": serialize_estimate(window.expected.precision),
            "recall": serialize_estimate(window.expected.recall),
        },
        "slices": {
            column: {value: _serialize_slice(metrics) for value, metrics in values.items()}
            for column, values in window.slices.items()
        },
    }


def _serialize_slice(metrics: results.SliceMetrics) -> _JsonObject:
    return {
        "rows": metrics.row_count,
        "labelled": metrics.labelled_count,
        "observed": _serialize_observed_counts(metrics.observed),
        "classes": _serialize_classes(metrics.classes),
        "accuracy": serialize_estimate(metrics.accuracy),
    }


def _serialize_classes(classes: dict[str, results.ClassMetrics]) -> _JsonObject:
    return {
        name: {
            "support": metrics.support,
            "precision": serialize_estimate(metrics.precision),
            "recall": serialize_estimate(metrics.recall),
            "f1": serialize_estimate(metrics.f1),
            "brier": serialize_estimate(metrics.brier),
            "prior": serialize_estimate(metrics.prior),
            "roc_auc": serialize_estimate(metrics.roc_auc),
            "average_precision": serialize_estimate(metrics.average_precision),
            "curve": _serialize_curve(metrics.curve),
        }
        for name, metrics in classes.items()
    }


def _serialize_observed_counts(counts: results.ObservedCounts | None) -> _JsonObject | None:
    return {"tp": counts.tp, "fp": counts.fp, "fn": counts.fn, "tn": counts.tn} if counts else None


def _serialize_curve(curve: Sequence[results.CurvePoint]) -> list[_JsonObject]:
    return [
        {
            "threshold": point.threshold,
            "recall": point.recall,
            "precision": point.precision,
            "false_positive_rate": point.false_positive_rate,
        }
        for point in curve
    ]


def _serialize_threshold(threshold: results.ThresholdMetrics) -> _JsonObject:
    return {
        "live": threshold.live,
        "bayes": threshold.bayes,
        "bayes_on_score": threshold.bayes_on_score,
        "capacity": threshold.capacity,
        "recommended": threshold.recommended,
        "feasible": threshold.is_feasible,
        "for_min_recall": threshold.for_min_recall,
        "false_alarms_per_day": threshold.false_alarms_per_day,
        "cost_per_day": threshold.cost_per_day,
        "saving_per_day": serialize_estimate(threshold.saving_per_day),
        "at_live": threshold.at_live and _serialize_operating_point(threshold.at_live),
        "at_recommended": threshold.at_recommended and _serialize_operating_point(threshold.at_recommended),
        "sweep": [_serialize_operating_point(point) for point in threshold.sweep],
    }


def _serialize_operating_point(point: OperatingPoint) -> _JsonObject:
    return {
        "threshold": point.threshold,
        "recall": point.recall,
        "precision": point.precision,
        "alerts_per_day": point.alerts_per_day,
        "false_alarms_per_day": point.false_alarms_per_day,
        "cost_per_day": point.cost_per_day,
    }


def _serialize_calibration(calibration: results.CalibrationMetrics) -> _JsonObject:
    platt, isotonic = calibration.platt, calibration.isotonic
    return {
        "error": serialize_estimate(calibration.error),
        "platt": platt
        and {
            "input": platt.input,
            "slope": platt.slope,
            "intercept": platt.intercept,
            "lowest": platt.lowest,
            "highest": platt.highest,
        },
        "isotonic": isotonic and {"scores": isotonic.scores, "probabilities": isotonic.probabilities},
        "preferred": calibration.preferred,
    }


def serialize_estimate(estimate: Estimate) -> _JsonObject:
    return {"value": estimate.value, "low": estimate.low, "high": estimate.high}
