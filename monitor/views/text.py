"""The report and the backtest as plain text: the status and the next step first, then the metrics."""

import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from monitor.formatting import (
    escape_unprintable,
    format_count,
    format_datetime,
    format_duration,
    format_name,
    format_number,
    format_percent,
    format_slice_name,
    format_threshold,
)
from monitor.results import Alert, Evaluation, Snapshot, WindowMetrics
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.time_utils import HOURS_PER_DAY
from monitor.views import summary

# Policy: a fixed width makes the output the same in a terminal and in a pipe.
TERMINAL_WIDTH, _MAX_SLICES_PER_COLUMN = 100, 3
_Blocks = Iterator[RenderableType]


def render_report_text(snapshots: Sequence[Snapshot]) -> str:
    return render_blocks(
        block for snapshot in summary.sort_by_urgency(snapshots) for block in _generate_report_blocks(snapshot)
    )


def render_backtest_text(snapshots: Sequence[Snapshot]) -> str:
    return render_blocks(block for snapshot in snapshots for block in _generate_backtest_blocks(snapshot))


def _generate_report_blocks(snapshot: Snapshot) -> _Blocks:
    yield make_paragraph(
        f"{format_name(snapshot.name)}: {snapshot.status.upper()}. {summary.format_headline(snapshot)}.", 0
    )
    if snapshot.error:
        yield make_paragraph(f"Error: {snapshot.error}")
    evaluation = snapshot.evaluation
    if evaluation and not evaluation.reference:
        yield make_paragraph(summary.LEARNING_MESSAGE)
    # During a critical alert, warnings are mostly its side effects, so they are listed without their actions.
    secondary_alerts = [alert for alert in snapshot.firing_alerts if snapshot.status == "critical" != alert.severity]
    for alert in snapshot.firing_alerts:
        if alert not in secondary_alerts:
            yield from _generate_alert_blocks(alert, f"firing since {format_datetime(alert.since)}")
    yield from _generate_warning_list(secondary_alerts)
    if evaluation:
        yield from _generate_metric_blocks(snapshot, evaluation)
    yield ""


def _generate_backtest_blocks(snapshot: Snapshot) -> _Blocks:
    outcome = f"Error: {snapshot.error}" if snapshot.error else f"{summary.format_alert_counts(snapshot.episodes)}."
    yield make_paragraph(f"{format_name(snapshot.name)}: {outcome}", 0)
    if evaluation := snapshot.evaluation:
        yield make_paragraph(f"Replayed up to {format_datetime(evaluation.at)}. {_format_reference(evaluation)}")
        if not evaluation.reference:
            yield make_paragraph(summary.LEARNING_MESSAGE)
    for alert in snapshot.episodes:
        if alert.severity == "critical":
            yield from _generate_alert_blocks(alert, summary.format_episode_time(alert))
    yield from _generate_warning_list([alert for alert in snapshot.episodes if alert.severity != "critical"])
    yield ""


def _generate_alert_blocks(alert: Alert, time_text: str) -> _Blocks:
    scope, explanation = summary.format_alert_scope(alert), alert.explanation
    yield ""
    yield make_paragraph(f"[{alert.severity}] {alert.key.name}{f' ({scope})' if scope else ''}, {time_text}")
    yield make_paragraph(explanation.summary, 4)
    yield make_definition_list({"Cause": explanation.cause, "Next step": explanation.action}, 4)


def _generate_warning_list(alerts: Sequence[Alert]) -> _Blocks:
    if alerts:
        yield ""
        yield make_paragraph("Warnings (in full with --format html or json):")
        yield make_grid(
            [
                [alert.key.name, summary.format_episode_time(alert), summary.format_alert_title(alert)]
                for alert in alerts
            ],
            4,
        )


def _generate_metric_blocks(snapshot: Snapshot, evaluation: Evaluation) -> _Blocks:
    name = summary.select_main_window(evaluation)
    window = evaluation.windows[name]
    yield ""
    heading = "OLD FIGURES, from" if snapshot.error else "At"
    yield make_paragraph(f"{heading} {format_datetime(evaluation.at)}. {_format_reference(evaluation)}")
    yield _make_window_table(snapshot, evaluation)
    yield ""
    yield _make_class_table(snapshot, evaluation, name)
    yield ""
    definitions = {
        "Threshold": _format_threshold_summary(window),
        "Prior": _format_prior_summary(window),
        "Labels": _format_label_maturity(evaluation),
        "Slices": _format_lowest_slices(snapshot, window),
        "Excluded": summary.format_reason_counts(window.excluded),
        "Undefined": _format_undefined_by_window(evaluation),
        "Note": " ".join(summary.generate_notes(evaluation)),
    }
    yield make_definition_list(definitions, 2)


def _format_reference(evaluation: Evaluation) -> str:
    reference = evaluation.reference
    return f"Reference: {summary.format_date_range(reference.start, reference.end)}." if reference else ""


def _make_window_table(snapshot: Snapshot, evaluation: Evaluation) -> RenderableType:
    worst_class = summary.rank_classes_by_urgency(snapshot, evaluation.windows[summary.select_main_window(evaluation)])[
        0
    ]
    class_prefix = f"{format_name(worst_class)} " if len(evaluation.minority_classes) > 1 else ""
    rows = [
        [
            name,
            _format_estimate(summary.get_class_recall(window, worst_class)),
            summary.format_estimate_percent(window.accuracy),
            summary.format_estimate_percent(window.baseline_accuracy),
            f"{window.row_count:,}",
            f"{window.labelled_count:,}",
        ]
        for name, window in evaluation.windows.items()
    ]
    if reference := evaluation.reference:
        reference_recall = reference.recall.get(worst_class, UNDEFINED)
        rows.append(
            ["reference", _format_estimate(reference_recall), summary.format_estimate_percent(reference.accuracy)]
        )
    return make_table(
        ["window", f"{class_prefix}recall (95%)", "accuracy", "always-majority", "rows", "labelled"], rows
    )


def _make_class_table(snapshot: Snapshot, evaluation: Evaluation, name: str) -> RenderableType:
    window = evaluation.windows[name]
    class_names = dict.fromkeys([*summary.rank_classes_by_urgency(snapshot, window), *window.classes])
    rows = [
        [
            format_name(class_name),
            _format_estimate(metrics.recall),
            _format_estimate(metrics.precision),
            summary.format_estimate_percent(metrics.f1),
            format_number(metrics.support),
        ]
        for class_name in class_names
        if (metrics := window.classes.get(class_name))
    ]
    return make_table([f"class, {name}", "recall (95%)", "precision (95%)", "F1", "support"], rows)


def _format_threshold_summary(window: WindowMetrics) -> str:
    threshold = window.threshold
    parts = [] if threshold.live is None else [f"live {format_threshold(threshold.live)}"]
    if threshold.recommended is not None:
        parts.append(f"recommended {format_threshold(threshold.recommended)}")
    if (point := threshold.at_recommended) and point.recall is not None:
        alerts = format_count(point.alerts_per_day, "alert")
        parts[-1] += f" (recall {format_percent(point.recall)}, {alerts} a day)"
    if (saving := threshold.saving_per_day).low is not None and saving.low > 0:
        parts.append(f"saving {format_number(saving.value)} a day")
    return ". ".join(filter(None, [", ".join(parts), summary.format_infeasibility(threshold)]))


def _format_prior_summary(window: WindowMetrics) -> str:
    prior = window.prior
    estimates = {"from labels": prior.labelled, "from scores alone": prior.label_free}
    parts = [f"{_format_estimate(value)} {source}" for source, value in estimates.items() if value.value is not None]
    return ", ".join(parts) + ("; the two disagree" if prior.estimates_disagree else "")


def _format_label_maturity(evaluation: Evaluation) -> str:
    hours = evaluation.labelling.maturity_hours or 0
    return f"complete after {format_duration(hours)}; figures allow for those to come" if hours > HOURS_PER_DAY else ""


def _format_lowest_slices(snapshot: Snapshot, window: WindowMetrics) -> str:
    lowest_slices = [
        f"{format_slice_name(column, row.value)}: {summary.format_estimate_percent(recall)}"
        for column in window.slices
        for row in summary.rank_slices(snapshot, window, column)[:_MAX_SLICES_PER_COLUMN]
        if (recall := summary.get_class_recall(row.metrics, row.class_name)).value is not None
    ]
    return f"lowest recall in {'; '.join(lowest_slices)}" if lowest_slices else ""


def _format_undefined_by_window(evaluation: Evaluation) -> list[str]:
    windows: dict[str, list[str]] = {}
    for name, window in evaluation.windows.items():
        for reason in summary.format_undefined_reasons(window):
            windows.setdefault(reason, []).append(name)
    window_count = len(evaluation.windows)
    return [
        reason if len(names) == window_count else f"{', '.join(names)}: {reason}" for reason, names in windows.items()
    ]


def _format_estimate(estimate: Estimate) -> str:
    interval = summary.format_confidence_interval(estimate)
    return summary.format_estimate_percent(estimate) + (f" ({interval})" if interval else "")


def make_paragraph(text: str, indent: int = 2) -> RenderableType:
    return Padding.indent(_make_plain_text(text), indent)


def make_definition_list(definitions: Mapping[str, str | Sequence[str] | None], indent: int) -> RenderableType:
    """Return one `term: definition` row for each entry. Empty definitions are omitted."""
    rows = []
    for term, definition in definitions.items():
        if definition:
            lines = [definition] if isinstance(definition, str) else definition
            rows += [["" if index else f"{term}:", line] for index, line in enumerate(lines)]
    return make_grid(rows, indent)


def make_grid(rows: list[list[str]], indent: int) -> RenderableType:
    grid = Table.grid(padding=(0, 2))
    for row in rows:
        grid.add_row(*map(_make_plain_text, row))
    return Padding.indent(grid, indent)


def make_table(header: list[str], rows: list[list[str]]) -> RenderableType:
    grid = Table(box=None, pad_edge=False)
    for index, name in enumerate(header):
        grid.add_column(_make_plain_text(name), justify="right" if index else "left")
    for row in rows:
        grid.add_row(*map(_make_plain_text, row))
    return Padding.indent(grid, 2)


def render_blocks(blocks: Iterable[RenderableType]) -> str:
    output = io.StringIO()
    Console(file=output, width=TERMINAL_WIDTH, height=TERMINAL_WIDTH, color_system=None).print(*blocks, sep="\n")
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines()).rstrip()


def _make_plain_text(text: str) -> Text:
    """All output passes through here, so that no text is parsed as Rich markup or emitted as an escape sequence."""
    return Text(escape_unprintable(" ".join(text.split())), overflow="fold")
