"""The sort orders and display strings that the text report and the HTML pages share."""

import math
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from monitor.alerts.definitions import ALERT_DEFINITIONS
from monitor.detection.parameters import REFERENCE_MIN_DAYS, REFERENCE_MIN_POSITIVES
from monitor.formatting import (
    format_count,
    format_datetime,
    format_duration,
    format_name,
    format_percent,
    format_period,
    format_slice_name,
    format_threshold,
)
from monitor.results import Alert, Evaluation, SliceMetrics, Snapshot, ThresholdMetrics, WindowMetrics
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.time_utils import HOUR, HOURS_PER_WEEK, Period, ceil_to_hour, floor_to_hour

UNDEFINED_TEXT = "–"
STATUSES_BY_URGENCY = ("critical", "failing", "warning", "blind", "starting", "learning", "healthy")
# Policy: a longer list of metric names would obscure the reason.
_MAX_METRICS_NAMED_IN_REASON = 3
_STATUS_HEADLINES = {
    "failing": "This model cannot be evaluated",
    "starting": "Reading the history for the first time",
    "learning": "Still learning what is normal",
    "blind": "No alert is firing, but recall cannot be measured",
    "healthy": "No alert is firing",
}
LEARNING_MESSAGE = (
    "While it is learning there is no reference, so a collapse cannot be detected. One is chosen once there are "
    f"{REFERENCE_MIN_DAYS} days and {REFERENCE_MIN_POSITIVES} labelled positives, unless the config sets `reference`."
)


class SliceRow(NamedTuple):
    value: str
    metrics: SliceMetrics
    class_name: str  # the minority class with the lowest upper bound of recall in this slice
    is_firing: bool


def sort_by_urgency(snapshots: Sequence[Snapshot]) -> list[Snapshot]:
    return sorted(snapshots, key=lambda snapshot: STATUSES_BY_URGENCY.index(snapshot.status))


def format_headline(snapshot: Snapshot) -> str:
    return _STATUS_HEADLINES.get(snapshot.status) or format_alert_title(snapshot.firing_alerts[0])


def format_recall_summary(snapshot: Snapshot, evaluation: Evaluation) -> str:
    """Describe the lowest recall in the main window, or why it is undefined, for a model with no firing alert."""
    name = select_main_window(evaluation)
    worst_class = rank_classes_by_urgency(snapshot, evaluation.windows[name])[0]
    recall = get_class_recall(evaluation.windows[name], worst_class)
    subject = f"Recall of {format_name(worst_class)}" if len(evaluation.minority_classes) > 1 else "Recall"
    if recall.value is None:
        return evaluation.windows[name].undefined.get("recall", f"{subject} is not known.")
    reference_recall = evaluation.reference.recall.get(worst_class, UNDEFINED) if evaluation.reference else UNDEFINED
    scope = "on mature labels" if name == "mature" else f"over the last {name}"
    comparison = (
        ""
        if reference_recall.value is None
        else f", against {format_estimate_percent(reference_recall)} in the reference"
    )
    return f"{subject} is {format_estimate_percent(recall)} {scope}{comparison}."


def format_alert_title(alert: Alert) -> str:
    scope = format_alert_scope(alert)
    return ALERT_DEFINITIONS[alert.key.name].title + (f" ({scope})" if scope else "")


def format_alert_scope(alert: Alert) -> str:
    """Return the alert's class and slice, if any. A binary model's class is omitted."""
    _, class_name, slice_key = alert.key
    parts = [format_name(class_name)] if class_name and class_name != "positive" else []
    return ", ".join([*parts, format_slice_name(*slice_key)] if slice_key else parts)


def format_alert_counts(episodes: Sequence[Alert]) -> str:
    critical_count = sum(alert.severity == "critical" for alert in episodes)
    return f"{format_count(critical_count, 'page')} and {format_count(len(episodes) - critical_count, 'warning')}"


def select_main_window(evaluation: Evaluation) -> str:
    """Return the name of the window to show first: of those with a defined recall, the closest to the last week."""

    def get_sort_key(name: str) -> tuple[bool, bool, float]:
        window = evaluation.windows[name]
        weeks = max(window.end - window.start, HOUR) / (HOURS_PER_WEEK * HOUR)
        has_recall = any(get_class_recall(window, key).value is not None for key in evaluation.minority_classes)
        return not has_recall, name == "mature", abs(math.log(weeks))

    return min(evaluation.windows, key=get_sort_key)


def get_class_recall(metrics: WindowMetrics | SliceMetrics, class_name: str) -> Estimate:
    return metrics.classes[class_name].recall if class_name in metrics.classes else UNDEFINED


def rank_classes_by_urgency(snapshot: Snapshot, window: WindowMetrics) -> list[str]:
    """Return the minority classes: those with a firing alert first, then by the upper bound of recall."""
    firing_keys = {alert.key.class_name for alert in snapshot.firing_alerts}
    names = snapshot.evaluation.minority_classes if snapshot.evaluation else ()
    return sorted(names, key=lambda name: (name not in firing_keys, _get_upper_bound(get_class_recall(window, name))))


def rank_slices(snapshot: Snapshot, window: WindowMetrics, column: str) -> list[SliceRow]:
    """Return the slices of `column`: those with a firing alert first, then by the upper bound of recall.

    The upper bound keeps a small slice with one false negative from ranking first.
    """
    firing_keys = {alert.key.slice for alert in snapshot.firing_alerts}
    names = rank_classes_by_urgency(snapshot, window)
    ranked = []
    for value, metrics in window.slices[column].items():
        upper_bound, name = min((_get_upper_bound(get_class_recall(metrics, name)), name) for name in names)
        row = SliceRow(value, metrics, name, (column, value) in firing_keys)
        ranked.append(((not row.is_firing, upper_bound, -metrics.row_count), row))
    return [row for _, row in sorted(ranked, key=lambda pair: pair[0])]


def _get_upper_bound(estimate: Estimate) -> float:
    return next((bound for bound in (estimate.high, estimate.value) if bound is not None), math.inf)


def format_undefined_reasons(window: WindowMetrics) -> list[str]:
    """Return the distinct reasons for undefined metrics. A reason that applies to only a few metrics names them."""
    names_by_reason: dict[str, list[str]] = {}
    for metric_name, reason in window.undefined.items():
        names_by_reason.setdefault(reason, []).append(metric_name.replace("_", " "))
    return [
        reason if len(names) > _MAX_METRICS_NAMED_IN_REASON else f"{reason} (No {', '.join(names)}.)"
        for reason, names in names_by_reason.items()
    ]


def format_infeasibility(threshold: ThresholdMetrics) -> str:
    """Explain why the recommended threshold does not meet the objective; empty if it does."""
    if threshold.is_feasible is not False:
        return ""
    if threshold.for_min_recall is None:
        return "No threshold is good enough."
    return f"The recommended one will not do; {format_threshold(threshold.for_min_recall)} reaches `min_recall`."


def generate_notes(evaluation: Evaluation) -> Iterator[str]:
    yield from evaluation.advice
    if evaluation.labelling.has_unobserved_tail:
        yield "Labels still arrive at the oldest age seen, so more misses may come than are allowed for."
    if issue_counts := format_reason_counts(evaluation.data_quality):
        yield f"Odd rows: {issue_counts}."


def format_reason_counts(by_reason: dict[str, int]) -> str:
    return ", ".join(
        f"{row_count:,} {reason.replace('_', ' ')}" for reason, row_count in by_reason.items() if row_count
    )


def format_estimate_percent(estimate: Estimate) -> str:
    return UNDEFINED_TEXT if estimate.value is None else format_percent(estimate.value)


def format_confidence_interval(estimate: Estimate) -> str:
    if estimate.low is None or estimate.high is None:
        return ""
    return f"{format_percent(estimate.low).removesuffix('%')}–{format_percent(estimate.high)}"


def format_date_range(start: datetime, end: datetime) -> str:
    return format_period(Period(floor_to_hour(start), ceil_to_hour(end)))


def format_elapsed_time(start: datetime, end: datetime) -> str:
    return format_duration(max(0, (end - start) / HOUR))


def format_episode_time(alert: Alert) -> str:
    duration = f"for {format_elapsed_time(alert.since, alert.until)}" if alert.until else "still firing"
    return f"{format_datetime(alert.since)}, {duration}"
