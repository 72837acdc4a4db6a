"""The series of one model, in order of priority, so that the series limit drops the least important."""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from monitor.formatting import truncate_text
from monitor.results import Evaluation, Snapshot, WindowMetrics
from monitor.stats.intervals import Estimate
from monitor.time_utils import SECONDS_PER_HOUR
from monitor.views.prometheus import families
from monitor.views.prometheus.families import MetricDefinition, Result, Series, format_labels

# Policy: with the daemon's own series about it, a model has at most 1,000 series.
_MAX_SERIES_PER_MODEL, _MAX_CURVE_POINTS, _MAX_SLICE_VALUES_PER_COLUMN = 990, 25, 20
# Policy: in characters; hosted Prometheus services reject very long label values.
_MAX_LABEL_VALUE_LENGTH = 600

_SliceKey = tuple[str, str]  # column, value
_SeriesGroup = Iterable[Series]  # exported completely or not at all


class RenderedSeries(NamedTuple):
    """The exposition lines of `snapshot`, by family name."""

    snapshot: Snapshot
    status: dict[str, bytes]  # exported whatever the age of `snapshot`
    metrics: dict[str, bytes]  # exported only while `snapshot` is fresh


def render_model_series(snapshot: Snapshot) -> RenderedSeries:
    """Render `snapshot`. The daemon does so once per tick and keeps the result, so a scrape only concatenates."""
    status_series = families.filter_defined_series(_generate_status_series(snapshot))
    metric_series = _select_metric_series(snapshot, _MAX_SERIES_PER_MODEL - len(status_series))
    return RenderedSeries(snapshot, families.render_by_family(status_series), families.render_by_family(metric_series))


def _generate_status_series(snapshot: Snapshot) -> Iterator[Series]:
    model_labels = format_labels({"model": snapshot.name})
    if snapshot.last_success_time:
        yield "last_success_timestamp_seconds", model_labels, snapshot.last_success_time.timestamp()
    yield "evaluation_duration_seconds", model_labels, snapshot.duration_seconds
    for name in snapshot.evaluation.minority_classes if snapshot.evaluation else ():
        yield "minority_class", model_labels + format_labels({"class": name}), 1
    for alert in snapshot.firing_alerts:
        labels = model_labels + format_labels({"alert": alert.key.name, "severity": alert.severity})
        if alert.key.class_name is not None:
            labels += format_labels({"class": alert.key.class_name})
        if alert.slice_labels:
            labels += format_labels({"slice": alert.slice_labels[0], "slice_value": alert.slice_labels[1]})
        texts = {
            "cause": alert.explanation.cause,
            "summary": alert.explanation.summary,
            "action": alert.explanation.action,
        }
        yield "alert_firing", labels + format_labels(dict(snapshot.routing_labels)), 1
        yield (
            "alert_info",
            labels
            + format_labels({key: truncate_text(text, _MAX_LABEL_VALUE_LENGTH) for key, text in texts.items() if text}),
            1,
        )
        yield "alert_since_timestamp_seconds", labels, alert.since.timestamp()


def _select_metric_series(snapshot: Snapshot, max_count: int) -> list[Series]:
    """Return the leading groups that have at most `max_count` series in all, and `series_truncated`."""
    if snapshot.evaluation is None or snapshot.error:
        return []
    firing_slices = [alert.key.slice for alert in snapshot.firing_alerts if alert.key.slice]
    groups = _EvaluationSeries(snapshot.name, snapshot.evaluation, firing_slices).generate_groups()
    selected: list[Series] = []
    is_truncated = False
    for group in map(families.filter_defined_series, groups):
        if is_truncated := len(selected) + len(group) > max_count:
            break
        selected += group
    return [*selected, ("series_truncated", format_labels({"model": snapshot.name}), is_truncated)]


class _EvaluationSeries:
    """Generates the series of one evaluation. Each result is paired with its `format_labels` text."""

    def __init__(self, model_name: str, evaluation: Evaluation, firing_slices: Sequence[_SliceKey]) -> None:
        self._evaluation, self._firing_slices = evaluation, dict.fromkeys(firing_slices)
        self._model_labels = format_labels({"model": model_name})
        # The longest window first, because it has the most labels; `mature` last, because it lacks recent rows.
        self._windows = sorted(
            (
                (self._model_labels + format_labels({"window": name}), window)
                for name, window in evaluation.windows.items()
            ),
            key=lambda item: (-item[1].end.timestamp(), item[1].start),
        )

    def generate_groups(self) -> Iterator[_SeriesGroup]:
        """Yield all groups in descending order of priority."""
        recall, precision, f1, *other_class_gauges = families.CLASS_ESTIMATE_GAUGES
        windows, largest_slices = self._windows, self._select_largest_slices()
        classes = [
            (labels + format_labels({"class": name}), metrics)
            for labels, window in windows
            for name, metrics in window.classes.items()
        ]
        yield from (_build_value_series([recall], *item) for item in classes)
        yield from (
            _build_scalar_series(families.WINDOW_SCALAR_GAUGES, *item)
            + _build_value_series(families.WINDOW_ESTIMATE_GAUGES, *item)
            for item in windows
        )
        yield from self._generate_slice_groups(windows, self._firing_slices)
        yield from self._generate_reference_groups()
        yield self._generate_label_series()
        yield from (
            [("support", labels, metrics.support), *_build_value_series([precision, f1], labels, metrics)]
            for labels, metrics in classes
        )
        yield from _generate_bound_groups([recall], classes)
        yield from (_generate_detail_series(*item) for item in windows)
        yield from self._generate_slice_groups(windows[:1], largest_slices)
        yield from (_build_value_series(other_class_gauges, *item) for item in classes)
        yield _build_curve_series(families.CURVE_POINT_GAUGES, [(labels, window.curve) for labels, window in windows])
        yield _build_curve_series(
            families.RELIABILITY_POINT_GAUGES, [(labels, window.reliability) for labels, window in windows]
        )
        yield self._generate_label_delay_series()
        yield from self._generate_slice_groups(windows[1:], largest_slices)
        yield from _generate_bound_groups([precision, f1], classes)
        yield from _generate_bound_groups(families.WINDOW_ESTIMATE_GAUGES, windows)
        yield from _generate_bound_groups(other_class_gauges, classes)
        yield from (_build_confusion_series(*item) for item in windows)

    def _generate_reference_groups(self) -> Iterator[_SeriesGroup]:
        if reference := self._evaluation.reference:
            yield [
                ("reference_start_timestamp_seconds", self._model_labels, reference.start.timestamp()),
                ("reference_end_timestamp_seconds", self._model_labels, reference.end.timestamp()),
                ("reference_accuracy", self._model_labels, reference.accuracy.value),
                *_build_bound_series("reference_accuracy", self._model_labels, reference.accuracy),
            ]
            for name, recall in reference.recall.items():
                labels = self._model_labels + format_labels({"class": name})
                yield [
                    ("reference_recall", labels, recall.value),
                    *_build_bound_series("reference_recall", labels, recall),
                ]

    def _generate_label_series(self) -> _SeriesGroup:
        labels, labelling = self._model_labels, self._evaluation.labelling
        if labelling.maturity_hours is not None:
            yield "maturity_seconds", labels, labelling.maturity_hours * SECONDS_PER_HOUR
            yield "maturity_still_rising", labels, labelling.has_unobserved_tail
        yield "label_rate", labels + format_labels({"side": "flagged"}), labelling.flagged_rate
        yield "label_rate", labels + format_labels({"side": "unflagged"}), labelling.unflagged_rate
        for kind, row_count in self._evaluation.data_quality.items():
            yield "data_quality", labels + format_labels({"kind": kind}), row_count

    def _generate_label_delay_series(self) -> _SeriesGroup:
        for labels, point in _downsample_curve(self._model_labels, self._evaluation.labelling.delay_curve):
            yield from [
                ("label_lag_age_seconds", labels, point.age_hours * SECONDS_PER_HOUR),
                ("label_lag_known", f'{labels},kind="caught"', point.true_positive),
                ("label_lag_known", f'{labels},kind="missed"', point.false_negative),
                ("label_lag_known", f'{labels},kind="flagged_negative"', point.false_positive),
                ("label_lag_known", f'{labels},kind="unflagged_negative"', point.true_negative),
            ]

    def _select_largest_slices(self) -> list[_SliceKey]:
        """Return the first window's largest slices that are not firing, in round-robin order over the columns."""
        ranked = sorted(
            (rank, column, value)
            for _, window in self._windows[:1]
            for column, values in window.slices.items()
            for rank, (_, value) in enumerate(
                heapq.nsmallest(
                    _MAX_SLICE_VALUES_PER_COLUMN, ((-metrics.row_count, value) for value, metrics in values.items())
                )
            )
        )
        return [(column, value) for _, column, value in ranked if (column, value) not in self._firing_slices]

    def _generate_slice_groups(
        self, windows: list[tuple[str, WindowMetrics]], slice_keys: Iterable[_SliceKey]
    ) -> Iterator[_SeriesGroup]:
        class_labels = {name: format_labels({"class": name}) for name in self._evaluation.minority_classes}
        for column, value in slice_keys:
            slice_labels = format_labels({"slice": column, "slice_value": value})
            for window_labels, window in windows:
                slice_metrics = window.slices.get(column, {}).get(value)
                for name, metrics in slice_metrics.classes.items() if slice_metrics else ():
                    if name in class_labels:
                        labels = window_labels + class_labels[name] + slice_labels
                        yield ("slice_recall", labels, metrics.recall.value), ("slice_support", labels, metrics.support)


def _generate_detail_series(labels: str, window: WindowMetrics) -> _SeriesGroup:
    if observed := window.observed:
        for outcome, count in {"tp": observed.tp, "fp": observed.fp, "fn": observed.fn, "tn": observed.tn}.items():
            yield "observed", labels + format_labels({"outcome": outcome}), count
    for reason, row_count in window.excluded.items():
        yield "excluded", labels + format_labels({"reason": reason}), row_count
    for name, point in ("live", window.threshold.at_live), ("recommended", window.threshold.at_recommended):
        if point:
            yield from _build_scalar_series(
                families.OPERATING_POINT_GAUGES, labels + format_labels({"threshold": name}), point
            )


def _build_confusion_series(labels: str, window: WindowMetrics) -> list[Series]:
    """Empty for a binary model, whose matrix is exported as `observed`."""
    return [
        ("confusion", labels + format_labels({"label": label, "decision": decision}), count)
        for label, counts in (() if window.observed else window.confusion.items())
        for decision, count in counts.items()
    ]


def _build_scalar_series(
    gauges: Iterable[MetricDefinition[Result, float | None]], labels: str, result: Result
) -> list[Series]:
    return [(gauge.name, labels, gauge.get_value(result)) for gauge in gauges]


def _build_value_series(
    gauges: Iterable[MetricDefinition[Result, Estimate]], labels: str, result: Result
) -> list[Series]:
    return [(gauge.name, labels, gauge.get_value(result).value) for gauge in gauges]


def _build_bound_series(name: str, labels: str, estimate: Estimate) -> list[Series]:
    return [(f"{name}_low", labels, estimate.low), (f"{name}_high", labels, estimate.high)]


def _generate_bound_groups(
    gauges: Iterable[MetricDefinition[Result, Estimate]], results: Collection[tuple[str, Result]]
) -> Iterator[_SeriesGroup]:
    return (
        _build_bound_series(gauge.name, labels, gauge.get_value(result))
        for gauge in gauges
        for labels, result in results
    )


def _build_curve_series(
    gauges: Sequence[MetricDefinition[Result, float | None]], curves: Iterable[tuple[str, Sequence[Result]]]
) -> list[Series]:
    """Return the series of the first of `curves` that has points."""
    points = next((_downsample_curve(labels, curve) for labels, curve in curves if curve), [])
    return [series for labels, point in points for series in _build_scalar_series(gauges, labels, point)]


def _downsample_curve(labels: str, curve: Sequence[Result]) -> list[tuple[str, Result]]:
    """Return evenly spaced points, including both ends. Each is labelled by index, which limits series churn."""
    point_count = min(len(curve), _MAX_CURVE_POINTS)
    step = (len(curve) - 1) / max(point_count - 1, 1)
    return [(f'{labels},point="{index}"', curve[round(index * step)]) for index in range(point_count)]
