"""Renders a comparison as text and as JSON."""

from collections.abc import Iterator
from typing import Any

from rich.console import RenderableType

from monitor.formatting import format_count, format_date, format_name, format_number, format_threshold
from monitor.remedies.result import REMEDY_TITLES, Comparison, DecisionMetrics, ObjectiveName, RemedyResult
from monitor.remedies.training import UNUSED_FEATURE
from monitor.stats.intervals import Estimate
from monitor.views import summary, text
from monitor.views.json import dump_json, serialize_estimate

_OBJECTIVE_DESCRIPTIONS = {
    "cost": "Thresholds aim at the least cost within any capacity.",
    "recall": "With no `costs`, thresholds aim at the most recall within capacity.",
    "f1": "With no `costs` or `capacity`, thresholds aim at the best F1.",
}


def render_comparison_json(model_name: str, comparison: Comparison) -> str:
    """Return the document that docs/remedies.md describes. Its keys are a public interface."""
    verdict = comparison.verdict
    document = {
        "learner": comparison.learner,
        "objective": comparison.objective,
        "verdict": {
            "challenger": verdict.challenger,
            "beats_threshold": verdict.beats_threshold,
            "recommended": verdict.recommended,
            "summary": verdict.summary,
        },
        "remedies": {name: _serialize_remedy(remedy) for name, remedy in comparison.remedies.items()},
        "skipped": comparison.skip_reasons,
        "smote": {
            name: {"share": check.failed_fraction, "warning": check.warning}
            for name, check in comparison.smote_checks.items()
        },
        "parts": {
            name: {
                "first": split.first_time,
                "last": split.last_time,
                "days": split.days,
                "rows": split.row_count,
                "labelled": split.labelled_count,
                "positives": split.positive_count,
                "rows_read": split.sampled_count,
            }
            for name, split in comparison.splits.items()
        },
        "features": comparison.feature_kinds,
        "rows_without_time": comparison.rows_without_time,
    }
    return dump_json({"models": {model_name: document}})


def render_comparison_text(model_name: str, comparison: Comparison) -> str:
    return text.render_blocks(_generate_blocks(model_name, comparison))


def format_objective_estimate(estimate: Estimate, objective: ObjectiveName) -> str:
    """Return `value (low to high)`, with the number format of `objective`."""
    if estimate.value is None:
        return summary.UNDEFINED_TEXT
    value, low, high = map(
        format_number if objective == "cost" else _format_metric, (estimate.value, estimate.low, estimate.high)
    )
    return f"{value} ({low} to {high})"


def _serialize_remedy(remedy: RemedyResult) -> dict[str, Any]:
    return {
        "effective_prior": remedy.effective_prior,
        "threshold": remedy.threshold,
        "best_f1_threshold": remedy.best_f1_threshold,
        "cost_per_day": serialize_estimate(remedy.cost_per_day),
        "gain": serialize_estimate(remedy.gain),
        **_serialize_metrics(remedy.metrics),
        "alerts_per_day": remedy.flagged_per_day,
        "false_alarms_per_day": remedy.false_positives_per_day,
        "capped": remedy.is_capped,
        "feasible": remedy.is_feasible,
        "at_half": _serialize_metrics(remedy.default_threshold_metrics),
        "best_f1": serialize_estimate(remedy.best_f1),
        "average_precision": serialize_estimate(remedy.average_precision),
        "roc_auc": serialize_estimate(remedy.roc_auc),
        "brier": {name: serialize_estimate(score) for name, score in remedy.brier_scores.items()},
    }


def _serialize_metrics(metrics: DecisionMetrics) -> dict[str, Any]:
    return {
        "recall": serialize_estimate(metrics.recall),
        "precision": serialize_estimate(metrics.precision),
        "f1": serialize_estimate(metrics.f1),
    }


def _generate_blocks(model_name: str, comparison: Comparison) -> Iterator[RenderableType]:
    yield text.make_paragraph(f"{format_name(model_name)}: {comparison.verdict.summary}", 0)
    yield ""
    yield text.make_table(
        ["on the test rows", "threshold", "cost a day (95%)", "gain (95%)", "recall", "precision"],
        [
            [
                REMEDY_TITLES[name] + "*" * remedy.is_capped,
                format_threshold(remedy.threshold),
                format_objective_estimate(remedy.cost_per_day, "cost"),
                format_objective_estimate(remedy.gain, comparison.objective),
                summary.format_estimate_percent(remedy.metrics.recall),
                summary.format_estimate_percent(remedy.metrics.precision),
            ]
            for name, remedy in comparison.remedies.items()
        ],
    )
    yield ""
    yield text.make_table(
        ["", "F1 at 0.5", "best F1", "avg precision", "ROC-AUC", "Brier +", "Brier -", "effective_prior"],
        [
            [
                REMEDY_TITLES[name],
                _format_metric(remedy.default_threshold_metrics.f1.value),
                _format_metric(remedy.best_f1.value),
                _format_metric(remedy.average_precision.value),
                _format_metric(remedy.roc_auc.value),
                _format_metric(remedy.brier_scores["positive"].value),
                _format_metric(remedy.brier_scores["negative"].value),
                format_threshold(remedy.effective_prior),
            ]
            for name, remedy in comparison.remedies.items()
        ],
    )
    yield ""
    yield text.make_definition_list(_build_notes(comparison), 2)


def _build_notes(comparison: Comparison) -> dict[str, str | list[str]]:
    split_notes = {
        name.capitalize(): f"{format_count(split.row_count, 'row')}, {format_number(split.positive_count)} positive, "
        f"{format_date(split.first_time)} to {format_date(split.last_time)}, "
        f"{format_number(split.row_count / split.days)} a day"
        + f"; {split.row_count - split.labelled_count:,} have no label" * (split.labelled_count < split.row_count)
        + f"; a sample of {split.sampled_count:,} stands for them" * (split.sampled_count < split.labelled_count)
        for name, split in comparison.splits.items()
    }
    is_capped = any(remedy.is_capped for remedy in comparison.remedies.values())
    exclusions = [
        f"{format_name(name)}: empty, constant or hardly repeating in the training part"
        for name, kind in comparison.feature_kinds.items()
        if kind == UNUSED_FEATURE
    ] + [f"{REMEDY_TITLES[name]}: {reason}" for name, reason in comparison.skip_reasons.items()]
    if comparison.rows_without_time:
        exclusions.append(f"{format_count(comparison.rows_without_time, 'row')} with no usable time")
    return {
        "Warning": [check.warning for check in comparison.smote_checks.values() if check.warning],
        "Method": f"{_OBJECTIVE_DESCRIPTIONS[comparison.objective]} They belong to the "
        f"{comparison.learner} models fitted here; `report` gives the live model's. A gain is over the moved threshold."
        + (" * Over capacity on the test rows, so its lowest flags were dropped." if is_capped else ""),
        **split_notes,
        "Left out": exclusions,
    }


def _format_metric(value: float | None) -> str:
    return summary.UNDEFINED_TEXT if value is None else f"{value:z.3f}"
