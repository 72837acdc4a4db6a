"""The overview dashboard of all models."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.panels import (
    DASHBOARD_TAG,
    PERCENT_UNIT,
    add_status_colours,
    add_zero_fallback,
    make_alerts_panel,
    make_dashboard,
    make_overrides,
    make_stat_panel,
    make_table_panel,
    make_time_series_panel,
    make_variable,
)

_WINDOW_SELECTOR = '{window="$window"}'
_MIN_RECALL_QUERY = f"min by (model) (rm_recall{_WINDOW_SELECTOR} and on (model, class) rm_minority_class)"


def _build_model_count_query(status_pattern: str) -> str:
    return add_zero_fallback(f'count(count by (model) (rm_model_status{{status=~"{status_pattern}"}}))')


def build_fleet_dashboard() -> Dashboard:
    model_table = make_table_panel(
        "Models",
        "With several rare classes, the recall shown is the lowest. A dash means undefined.",
        ["model", "status"],
        {
            "Last evaluated": "1000 * max by (model) (rm_last_success_timestamp_seconds)",
            "Recall": _MIN_RECALL_QUERY,
            "Reference recall": "min by (model) (rm_reference_recall)",
            "Accuracy": f"max by (model) (rm_accuracy{_WINDOW_SELECTOR})",
            "Labelled": f"max by (model) (rm_label_coverage{_WINDOW_SELECTOR})",
            "Predictions": f"max by (model) (rm_predictions{_WINDOW_SELECTOR})",
            "Daemons": "count by (model, status) (rm_model_status)",
        },
        sort_column="Recall",
    )
    shared_parameters = "${datasource:queryparam}&${window:queryparam}&${__url_time_range}"
    url = f"/d/{DASHBOARD_TAG}-model?var-model=${{__value.text:percentencode}}&{shared_parameters}"
    model_table.override_by_name("model", make_overrides({"links": [{"title": "Open this model", "url": url}]}))
    model_table.override_by_name("Last evaluated", make_overrides({"unit": "dateTimeFromNow"}))
    model_table.override_by_regexp("/^(Predictions|Daemons)$/", make_overrides({"unit": "short"}))
    panels = [
        make_stat_panel(
            "Paging", "Models with a critical alert.", _build_model_count_query("critical"), nonzero_colour="red"
        ).span(6),
        make_stat_panel(
            "Warning", "Models with only warnings.", _build_model_count_query("warning"), nonzero_colour="orange"
        ).span(6),
        make_stat_panel(
            "Not watched",
            "Models with no current figures: the source fails or hangs, or the first read is under way.",
            "count(max by (model) (rm_figures_fresh)) - sum(max by (model) (rm_figures_fresh))",
            nonzero_colour="purple",
        )
        .no_value("All: no daemon answers")
        .span(6),
        make_stat_panel(
            "Learning", "Models with no reference yet.", _build_model_count_query("learning"), nonzero_colour="blue"
        ).span(6),
        make_alerts_panel('model!=""'),
        add_status_colours(model_table, "status").unit(PERCENT_UNIT).span(24).height(10),
        make_time_series_panel(
            "Recall", "The lowest among each model's rare classes.", {"{{model}}": _MIN_RECALL_QUERY}, PERCENT_UNIT
        )
        .min(0)
        .max(1)
        .span(24),
    ]
    dashboard = make_dashboard("fleet", "Fleet").with_variable(make_variable("window", "rm_predictions", "7d"))
    for panel in panels:
        dashboard.with_panel(panel)
    return dashboard
