"""Builders for the panel types and variables that the dashboards use.

In a query, `rm_` is short for the metric prefix. Queries aggregate away `instance`, so that a pair of daemons
or a restarted pod still gives one series.
"""

import re
from collections.abc import Iterable, Mapping
from string import ascii_uppercase
from typing import Any, TypeVar

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries, xychart
from grafana_foundation_sdk.models import common as common_models
from grafana_foundation_sdk.models import dashboard as dashboard_models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

PERCENT_UNIT = "percentunit"
DASHBOARD_TAG = "recall-monitor"
STATUS_COLOURS = {
    "critical": "red",
    "failing": "purple",
    "stale": "purple",
    "warning": "orange",
    "blind": "orange",
    "starting": "blue",
    "learning": "blue",
    "healthy": "green",
}
_DATA_SOURCE = common_models.DataSourceRef(type_val="prometheus", uid="${datasource}")

Panel = TypeVar("Panel", stat.Panel, table.Panel, timeseries.Panel, xychart.Panel)


def expand_metric_prefix(text: str) -> str:
    return re.sub(r"\brm_", "recall_monitor_", text)


def add_zero_fallback(query: str) -> str:
    """Make an empty `query` return 0 while a daemon is up. With no daemon up it still returns no data."""
    return f"{query} or on () 0 * max(rm_state_store_up)"


def make_dashboard(name: str, title: str) -> dashboard.Dashboard:
    dashboards_link = (
        dashboard.DashboardLink("Dashboards").type(dashboard_models.DashboardLinkType.DASHBOARDS).tags([DASHBOARD_TAG])
    )
    return (
        dashboard.Dashboard(f"Recall monitor / {title}")
        .uid(f"{DASHBOARD_TAG}-{name}")
        .tags([DASHBOARD_TAG])
        .timezone("utc")
        .refresh("1m")
        .time("now-24h", "now")
        .tooltip(dashboard_models.DashboardCursorSync.CROSSHAIR)
        .link(dashboards_link.keep_time(True).include_vars(True))
        .with_variable(dashboard.DatasourceVariable("datasource").label("Prometheus").type("prometheus"))
    )


def make_variable(label: str, series: str, default: str | None = None) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(label)
        .label(label.capitalize())
        .datasource(_DATA_SOURCE)
        .query(expand_metric_prefix(f"label_values({series}, {label})"))
        .refresh(dashboard_models.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(dashboard_models.VariableSort.NUMERICAL_ASC)
    )
    return variable.current(dashboard_models.VariableOption(text=default, value=default)) if default else variable


def make_annotation(name: str, colour: str, selector: str) -> dashboard.AnnotationQuery:
    return (
        dashboard.AnnotationQuery()
        .name(name)
        .datasource(_DATA_SOURCE)
        .icon_color(colour)
        .expr(expand_metric_prefix(f"max by (alert, class, slice, slice_value, cause) (rm_alert_info{{{selector}}})"))
        .title_format("{{alert}}")
        .text_format("{{class}} {{slice}} {{slice_value}} {{cause}}")
    )


def make_stat_panel(
    title: str, description: str, query: str, unit: str = "short", nonzero_colour: str = "text"
) -> stat.Panel:
    """Return a stat panel with an instant query, so that a stale value is never shown as current."""
    steps = [dashboard_models.Threshold(color="text"), dashboard_models.Threshold(1, nonzero_colour)]
    return (
        _configure_panel(stat.Panel(), title, description, 4, 4)
        .with_target(_make_query(0, query).instant())
        .unit(unit)
        .graph_mode(common_models.BigValueGraphMode.NONE)
        .reduce_options(common.ReduceDataOptions().calcs(["last"]))
        .thresholds(dashboard.ThresholdsConfig().mode(dashboard_models.ThresholdsMode.ABSOLUTE).steps(steps))
    )


def make_status_panel(title: str, description: str, query: str) -> stat.Panel:
    panel = make_stat_panel(title, description, query).targets(
        [_make_query(0, query).instant().legend_format("{{status}}")]
    )
    for status, colour in STATUS_COLOURS.items():
        panel.override_by_name(status, make_overrides({"color": {"mode": "fixed", "fixedColor": colour}}))
    return panel.text_mode(common_models.BigValueTextMode.NAME).color_mode(common_models.BigValueColorMode.BACKGROUND)


def make_time_series_panel(
    title: str, description: str, queries_by_legend: Mapping[str, str], unit: str = "short"
) -> timeseries.Panel:
    queries = [
        _make_query(index, query).range().legend_format(name)
        for index, (name, query) in enumerate(queries_by_legend.items())
    ]
    return (
        _configure_panel(timeseries.Panel(), title, description, 8, 8)
        .targets([*queries])
        .unit(unit)
        .line_width(2)
        .legend(_make_legend())
        .tooltip(common.VizTooltipOptions().mode(common_models.TooltipDisplayMode.MULTI))
    )


def add_interval_band(panel: timeseries.Panel, series_name: str, colour: str) -> timeseries.Panel:
    """Fill the area between the series `<series_name>, low` and `<series_name>, high`."""
    colour_overrides = {"color": {"mode": "fixed", "fixedColor": colour}}
    bound_overrides = colour_overrides | {
        "custom.lineWidth": 0,
        "custom.hideFrom": {"legend": True, "tooltip": False, "viz": False},
    }
    fill_overrides = {"custom.fillBelowTo": f"{series_name}, low", "custom.fillOpacity": 20}
    return (
        panel.override_by_name(series_name, make_overrides(colour_overrides))
        .override_by_name(f"{series_name}, low", make_overrides(bound_overrides))
        .override_by_name(f"{series_name}, high", make_overrides(bound_overrides | fill_overrides))
    )


def make_table_panel(
    title: str, description: str, labels: Iterable[str], columns: Mapping[str, str], sort_column: str
) -> table.Panel:
    """Return a table with one row per combination of `labels` and one column per query in `columns`."""
    panel = _add_table_queries(
        _configure_panel(table.Panel(), title, description, 12, 8), list(labels), columns, sort_column
    )
    panel.build().options = {"showHeader": True}  # the SDK's defaults have a `footer`, which Grafana removed
    return panel.no_value("-").filterable(True)


def make_alerts_panel(selector: str) -> table.Panel:
    labels = ["severity", "model", "alert", "class", "slice", "slice_value", "cause", "summary", "action"]
    start_time_query = f"rm_alert_since_timestamp_seconds{{{selector}}}"
    key_labels = "model, alert, class, slice, slice_value"
    query = (
        f"1000 * max by ({', '.join(labels)}) (rm_alert_info{{{selector}}}) "
        f"* on ({key_labels}) group_left () min by ({key_labels}) ({start_time_query})"
    )
    panel = make_table_panel("Firing alerts", "What broke, why, and what to do.", labels, {"since": query}, "severity")
    for name in "summary", "action":
        panel.override_by_name(name, make_overrides({"custom.wrapText": True, "custom.minWidth": 400}))
    panel.override_by_name("since", make_overrides({"unit": "dateTimeFromNow"}))
    return add_status_colours(panel, "severity").min_width(90).span(24)


def add_status_colours(panel: table.Panel, column: str) -> table.Panel:
    colours = {status: {"color": colour} for status, colour in STATUS_COLOURS.items()}
    mappings = [{"type": "value", "options": colours}]
    return panel.override_by_name(
        column, make_overrides({"mappings": mappings, "custom.cellOptions": {"type": "color-text"}})
    )


def make_curve_panel(title: str, description: str, columns: Mapping[str, str]) -> xychart.Panel:
    """Return an XY chart of the other queries in `columns` against the first, joined on the label `point`."""
    panel = _add_table_queries(_configure_panel(xychart.Panel(), title, description, 8, 9), ["point"], columns, "point")
    panel.build().plugin_version = "12.4.0"  # without it Grafana rewrites the options as a legacy XY chart's
    x_column, *y_columns = columns
    series = [
        xychart.XYSeriesConfig()
        .frame(xychart.XychartXYSeriesConfigFrame().matcher(xychart.MatcherConfig().id("byIndex").options(0)))
        .x(xychart.XychartXYSeriesConfigX().matcher(xychart.MatcherConfig().id("byName").options(x_column)))
        .y(xychart.XychartXYSeriesConfigY().matcher(xychart.MatcherConfig().id("byName").options(y_column)))
        for y_column in y_columns
    ]
    panel.mapping(SeriesMapping.MANUAL).series([*series]).show(XYShowMode.POINTS_AND_LINES)
    return panel.unit(PERCENT_UNIT).min(0).axis_soft_max(1).legend(_make_legend())


def make_overrides(values: Mapping[str, Any]) -> list[dashboard_models.DynamicConfigValue]:
    return [dashboard_models.DynamicConfigValue(key, value) for key, value in values.items()]


def _configure_panel(panel: Panel, title: str, description: str, span: int, height: int) -> Panel:
    return panel.title(title).description(description).datasource(_DATA_SOURCE).span(span).height(height)


def _make_query(index: int, query: str) -> prometheus.Dataquery:
    return prometheus.Dataquery().ref_id(ascii_uppercase[index]).expr(expand_metric_prefix(query))


def _make_legend() -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).placement(common_models.LegendPlacement.BOTTOM)


def _add_table_queries(panel: Panel, labels: list[str], columns: Mapping[str, str], sort_column: str) -> Panel:
    queries = [
        _make_query(index, query).instant().format(PromQueryFormat.TABLE)
        for index, query in enumerate(columns.values())
    ]
    values = [f"Value #{letter}" for letter in ascii_uppercase[: len(columns)]] if queries[1:] else ["Value"]
    order = {name: index for index, name in enumerate([*labels, *values])}
    options_by_id: dict[str, Any] = {"merge": {}}
    if "point" in labels:
        options_by_id["convertFieldType"] = {"conversions": [{"targetField": "point", "destinationType": "number"}]}
    options_by_id["organize"] = {
        "excludeByName": {"Time": True},
        "indexByName": order,
        "renameByName": dict(zip(values, columns, strict=True)),
    }
    options_by_id["sortBy"] = {"sort": [{"field": sort_column}]}
    transformations = [
        dashboard_models.DataTransformerConfig(name, options=options) for name, options in options_by_id.items()
    ]
    return panel.targets([*queries]).transformations(transformations)
