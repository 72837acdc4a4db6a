"""The charts of the status page. A builder returns None if there is nothing to draw."""

from collections.abc import Sequence

from monitor import formatting
from monitor.results import Alert, CurvePoint, Evaluation, ThresholdMetrics, TimelinePoint, WindowMetrics
from monitor.stats.intervals import UNDEFINED
from monitor.time_utils import HOURS_PER_DAY
from monitor.views import summary
from monitor.views.html import svg
from monitor.views.html.svg import CLASS_COLOURS, Chart

_AGE_TICK_LABELS: dict[float, str] = {1: "1 h", 6: "6 h", 24: "1 d", 72: "3 d", 168: "7 d", 720: "30 d", 2160: "90 d"}
_PERCENT_TICK_LABELS = {10.0**-power: formatting.format_percent(10.0**-power) for power in range(7)}
# Policy: a threshold axis covers the thresholds with a recall in this range. Outside it there is no real trade-off,
# and a model with extreme scores has most of its score range there.
_MIN_CHARTED_RECALL, _MAX_CHARTED_RECALL = 0.02, 0.998
# Policy: the top of a y axis, as a multiple of the highest relevant value.
_PRIOR_AXIS_MARGIN, _COST_AXIS_MARGIN = 1.4, 1.5
# Policy: a logarithmic or log-odds axis of fractions by default extends this close to 0 and to 1.
_DEFAULT_AXIS_TAIL = 0.01
# Policy: enough for the ROC diagonal to look smooth on a log axis.
_DIAGONAL_SEGMENTS = 30


def build_recall_chart(evaluation: Evaluation, episodes: Sequence[Alert], classes: Sequence[str]) -> Chart | None:
    """Plot recall, accuracy and alerts over time. Only `classes[0]` gets its interval and its reference recall."""
    points, reference = _fill_timeline_gaps(evaluation), evaluation.reference
    if not points:
        return None
    chart, times = _make_timeline_chart(evaluation, points, svg.make_percent_axis())
    for name, colour in zip(classes, CLASS_COLOURS, strict=False):
        recalls = [point.recall.get(name, UNDEFINED) for point in points]
        label = f"Recall of {formatting.format_name(name)}" if len(classes) > 1 else "Recall"
        if name == classes[0]:
            chart.add_estimates(times, recalls, f"{colour} bold", label)
        else:
            chart.add_line(times, [recall.value for recall in recalls], f"{colour} thin", label)
    chart.add_line(times, [point.accuracy.value for point in points], "grey", "Accuracy")
    if reference:
        reference_recall = reference.recall.get(classes[0], UNDEFINED).value
        limits = [chart.x_axis.low, chart.x_axis.high]
        chart.add_line(
            limits,
            [reference_recall, reference_recall],
            "blue dashed thin",
            f"Reference recall, {formatting.format_percent(reference_recall)}",
        )
        chart.add_span(reference.start.timestamp(), reference.end.timestamp(), "grey low-opacity", "Reference period")
    for alert in sorted(episodes, key=lambda alert: alert.severity):
        start, end = alert.since.timestamp(), (alert.until or evaluation.at).timestamp()
        tooltip = f"{summary.format_alert_title(alert)}, from {formatting.format_datetime(alert.since)}"
        chart.add_lane_bar(alert.key.name, start, end, alert.severity, tooltip)
        if alert.severity == "critical":
            chart.add_span(start, end, "critical", "Paged", tooltip)
    for point in points:
        chart.add_span(
            point.start.timestamp(), point.end.timestamp(), "hover", tooltip=_format_timeline_tooltip(point, classes[0])
        )
    return chart if chart.paths or chart.lanes else None


def build_recall_sparkline(evaluation: Evaluation, class_name: str) -> Chart:
    points = evaluation.timeline
    chart = Chart(svg.Axis("", 0, max(1, len(points) - 1), {}), svg.Axis("", 0, 1, {}))
    chart.add_line(range(len(points)), [point.recall.get(class_name, UNDEFINED).value for point in points], "thin")
    return chart


def build_prior_chart(evaluation: Evaluation) -> Chart | None:
    points = _fill_timeline_gaps(evaluation)
    priors = [point.prior for point in points]
    max_prior = max(svg.filter_finite(prior.value for prior in priors), default=0)
    if not max_prior:
        return None
    chart, times = _make_timeline_chart(
        evaluation, points, svg.make_percent_axis(high=min(1, _PRIOR_AXIS_MARGIN * max_prior))
    )
    chart.add_estimates(times, priors, "blue", "From labels, with its 95% interval")
    return chart


def build_label_delay_chart(evaluation: Evaluation) -> Chart | None:
    curve = evaluation.labelling.delay_curve
    if not curve:
        return None
    # The fraction at age n is reached at the end of hour n. The last fraction is extended to at least one day.
    ages = [*(point.age_hours + 1 for point in curve), max(HOURS_PER_DAY, curve[-1].age_hours + 1)]
    curve += curve[-1:]
    chart = Chart(svg.make_log_axis("age of the prediction", 1, ages[-1], _AGE_TICK_LABELS), svg.make_percent_axis())
    chart.add_line(ages, [point.true_positive for point in curve], "blue bold", "Catches")
    chart.add_line(ages, [point.false_negative for point in curve], "orange bold", "Misses")
    chart.add_line(ages, [point.false_positive for point in curve], "blue dashed thin", "False alarms")
    chart.add_line(ages, [point.true_negative for point in curve], "orange dashed thin", "True negatives")
    return chart if chart.paths else None


def _fill_timeline_gaps(evaluation: Evaluation) -> list[TimelinePoint]:
    """Return the timeline with an undefined point in each gap, so that no line is drawn across it."""
    points: list[TimelinePoint] = []
    for point in evaluation.timeline:
        if points and points[-1].end < point.start:
            points.append(
                TimelinePoint(
                    start=points[-1].end, end=point.start, row_count=0, recall={}, accuracy=UNDEFINED, prior=UNDEFINED
                )
            )
        points.append(point)
    return points


def _make_timeline_chart(
    evaluation: Evaluation, points: list[TimelinePoint], y_axis: svg.Axis
) -> tuple[Chart, list[float]]:
    midpoints = [(point.start.timestamp() + point.end.timestamp()) / 2 for point in points]
    return Chart(svg.make_time_axis(points[0].start, evaluation.at), y_axis), midpoints


def _format_timeline_tooltip(point: TimelinePoint, class_name: str) -> str:
    recall, accuracy = (
        summary.format_estimate_percent(point.recall.get(class_name, UNDEFINED)),
        summary.format_estimate_percent(point.accuracy),
    )
    return (
        f"{summary.format_date_range(point.start, point.end)}: "
        f"recall {recall}, accuracy {accuracy}, {point.row_count:,} rows"
    )


def build_cost_chart(window: WindowMetrics, score_type: str | None) -> Chart | None:
    threshold = window.threshold
    costs = [point.cost_per_day for point in threshold.sweep]
    if not svg.filter_finite(costs):
        return None
    # The cost of flagging every row is left off the axis, because it would flatten the region of the minimum.
    max_cost = _COST_AXIS_MARGIN * max(
        svg.filter_finite([costs[0], threshold.cost_per_day, min(svg.filter_finite(costs))])
    )
    chart = _make_threshold_chart(threshold, score_type, svg.make_linear_axis("", 0, max_cost, _format_compact_number))
    if chart:
        chart.add_line(_get_visible_thresholds(chart.x_axis, threshold), costs, "blue bold")
    return chart


def build_trade_off_chart(window: WindowMetrics, score_type: str | None) -> Chart | None:
    sweep = window.threshold.sweep
    chart = _make_threshold_chart(window.threshold, score_type, svg.make_percent_axis())
    if not chart:
        return None
    thresholds = _get_visible_thresholds(chart.x_axis, window.threshold)
    chart.add_line(thresholds, [point.recall for point in sweep], "blue bold", "Recall")
    chart.add_line(thresholds, [point.precision for point in sweep], "orange bold", "Precision")
    return chart if chart.paths else None


def build_score_distribution_chart(window: WindowMetrics, score_type: str | None) -> Chart | None:
    bands, live = window.drift.distribution, window.threshold.live
    if not bands:
        return None
    fractions = svg.filter_finite(fraction for band in bands for fraction in (band.fraction, band.reference_fraction))
    scores = svg.filter_finite([live, *(edge for band in bands for edge in (band.low, band.high))])
    min_fraction = min(_DEFAULT_AXIS_TAIL, *(fraction / 2 for fraction in fractions if fraction), 1)
    chart = Chart(
        svg.make_score_axis("score", scores, score_type), svg.make_log_axis("", min_fraction, 1, _PERCENT_TICK_LABELS)
    )

    ranges = [band for band in bands if band.low < band.high]
    edges = [edge for band in ranges for edge in (band.low, band.high)]
    reference_fractions = [band.reference_fraction for band in ranges for _ in range(2)]
    chart.add_band(
        edges,
        [fraction and 0 for fraction in reference_fractions],
        reference_fractions,
        "grey high-opacity",
        "Reference",
    )
    chart.add_line(edges, [band.fraction for band in ranges for _ in range(2)], "blue bold", "This window")
    for band in bands:
        if band.low == band.high:  # a point mass, such as a vote or a fallback score
            chart.add_line([band.low] * 2, [0, band.reference_fraction], "grey stem")
            chart.add_marker(
                band.low, band.fraction or None, "blue", tooltip=f"Score {formatting.format_threshold(band.low)}"
            )
            chart.legend.setdefault("This window", "marker blue")
            if band.reference_fraction:
                chart.legend["Reference"] = "area grey"
    if live is not None:
        chart.add_vertical_line(live, "foreground", f"live {formatting.format_threshold(live)}")
    return chart


def build_reliability_chart(window: WindowMetrics, score_type: str | None) -> Chart | None:
    points = [point for point in window.reliability if point.rate.value is not None]
    if not points:
        return None
    scores = [point.mean_score for point in points]
    if score_type == "margin":
        chart = Chart(svg.make_score_axis("mean score", scores, score_type), svg.make_percent_axis())
    else:
        max_score = 100 if score_type == "percent" else 1
        rates = [*(score / max_score for score in scores), *svg.filter_finite(point.rate.value for point in points)]
        interior = [fraction for fraction in rates if 0 < fraction < 1] or [_DEFAULT_AXIS_TAIL, 1 - _DEFAULT_AXIS_TAIL]
        limits = [min(interior) / 2, (1 + max(interior)) / 2]
        x_axis = svg.make_score_axis("mean score", [limit * max_score for limit in limits], score_type)
        # A few dozen positives cannot distinguish 99% from 100%, so the y axis normally ends at 99%.
        max_rate = min(limits[1], max(1 - _DEFAULT_AXIS_TAIL, (1 + limits[0]) / 2))
        chart = Chart(x_axis, svg.make_log_odds_axis("", [limits[0], max_rate], formatting.format_percent))
        diagonal = [limits[0], max_rate, limits[1]]
        chart.add_line([fraction * max_score for fraction in diagonal], diagonal, "grey dashed thin", "Calibrated")
    for point in points:
        chart.add_line([point.mean_score] * 2, [point.rate.low, point.rate.high], "blue thin")
        tooltip = f"{formatting.format_count(point.weight, 'row')} near {formatting.format_threshold(point.mean_score)}"
        chart.add_marker(
            point.mean_score,
            point.rate.value,
            "blue",
            "Share positive",
            f"{tooltip}: {summary.format_estimate_percent(point.rate)} positive",
        )
    return chart


def build_precision_recall_chart(window: WindowMetrics, classes: Sequence[str]) -> Chart | None:
    chart = Chart(svg.make_percent_axis("recall"), svg.make_percent_axis())
    for name, colour, curve in _select_curves(window, classes):
        chart.add_line([point.recall for point in curve], [point.precision for point in curve], colour, name)
    if window.curve:
        threshold = window.threshold
        markers = {"Live": (threshold.at_live, "foreground"), "Recommended": (threshold.at_recommended, "healthy")}
        for name, (point, css_class) in markers.items():
            if point:
                chart.add_marker(point.recall, point.precision, f"{css_class} large", name)
    return chart if chart.paths else None


def build_roc_chart(window: WindowMetrics, classes: Sequence[str]) -> Chart | None:
    """Plot the ROC curve on a log x axis, because a rare class operates at a very low false-positive rate."""
    curves = _select_curves(window, classes)
    rates = [point.false_positive_rate for *_, curve in curves for point in curve if point.false_positive_rate]
    if not rates:
        return None
    chart = Chart(
        svg.make_log_axis("false-positive rate", min(_DEFAULT_AXIS_TAIL, *rates), 1, _PERCENT_TICK_LABELS),
        svg.make_percent_axis(),
    )
    for name, colour, curve in curves:
        chart.add_line([point.false_positive_rate for point in curve], [point.recall for point in curve], colour, name)
    chance = [chart.x_axis.low ** (step / _DIAGONAL_SEGMENTS) for step in range(_DIAGONAL_SEGMENTS + 1)]
    chart.add_line(chance, chance, "grey dashed thin", "Chance")
    return chart


def _select_curves(window: WindowMetrics, classes: Sequence[str]) -> list[tuple[str, str, tuple[CurvePoint, ...]]]:
    """Return (legend text, CSS class, curve) for a binary model's one curve, or for each of `classes`."""
    if window.curve:
        return [("", "blue bold", window.curve)]
    return [
        (formatting.format_name(name), colour, window.classes[name].curve)
        for name, colour in zip(classes, CLASS_COLOURS, strict=False)
        if name in window.classes
    ]


def _make_threshold_chart(threshold: ThresholdMetrics, score_type: str | None, y_axis: svg.Axis) -> Chart | None:
    markers = [
        ("live", threshold.live, "foreground"),
        ("recommended", threshold.recommended, "healthy"),
        ("τ* on the score", threshold.bayes_on_score, "purple dashed"),
        ("capacity", threshold.capacity, "warning dashed"),
    ]
    relevant_points = [
        point for point in threshold.sweep if point.recall and _MIN_CHARTED_RECALL < point.recall < _MAX_CHARTED_RECALL
    ]
    thresholds = svg.filter_finite(
        point.threshold for point in (relevant_points if relevant_points[1:] else threshold.sweep)
    )
    if not thresholds:
        return None
    chart = Chart(
        svg.make_score_axis("threshold", thresholds + svg.filter_finite(marker[1] for marker in markers), score_type),
        y_axis,
    )
    for name, value, css_class in markers:
        if value is not None:
            chart.add_vertical_line(value, css_class, f"{name} {formatting.format_threshold(value)}")
    return chart


def _get_visible_thresholds(axis: svg.Axis, threshold: ThresholdMetrics) -> list[float | None]:
    thresholds = (point.threshold for point in threshold.sweep)
    return [value if value is not None and axis.low <= value <= axis.high else None for value in thresholds]


def _format_compact_number(value: float) -> str:
    unit, suffix = next((pair for pair in ((1e9, "bn"), (1e6, "M"), (1e3, "k")) if value >= pair[0]), (1, ""))
    return f"{value / unit:g}{suffix}"
