"""The dashboard of one model: its status and alerts first, then its metrics."""

from typing import Any

from grafana_foundation_sdk.builders.dashboard import Dashboard, Row

from deploy.grafana.panels import (
    PERCENT_UNIT,
    add_interval_band,
    make_alerts_panel,
    make_annotation,
    make_curve_panel,
    make_dashboard,
    make_overrides,
    make_stat_panel,
    make_status_panel,
    make_table_panel,
    make_time_series_panel,
    make_variable,
)

_MODEL_SELECTOR = 'model="$model"'
_WINDOW_SELECTOR = f'{_MODEL_SELECTOR}, window="$window"'
_CLASS_SELECTOR = f'{_WINDOW_SELECTOR}, class="$class"'
_REFERENCE_SELECTOR = f'{_MODEL_SELECTOR}, class="$class"'


def _build_query(name: str, selector: str = _WINDOW_SELECTOR, by: str = "") -> str:
    return f"max by ({by}) (rm_{name}{{{selector}}})" if by else f"max(rm_{name}{{{selector}}})"


def _build_interval_queries(legend: str, name: str, selector: str = _WINDOW_SELECTOR) -> dict[str, str]:
    bounds = {f"{legend}, {bound}": _build_query(f"{name}_{bound}", selector) for bound in ("low", "high")}
    return {legend: _build_query(name, selector)} | bounds


def _build_labelled_query(label: str, value: str, name: str) -> str:
    """Return the query for metric `name` with `label` set to `value`, so that `or` can combine it with another."""
    return f'label_replace({_build_query(name)}, "{label}", "{value}", "", "")'


def _build_curve_query(name: str, selector: str = _MODEL_SELECTOR) -> str:
    return _build_query(name, selector, by="point")


def _build_status_panels() -> list[Any]:
    age = f"time() - {_build_query('last_success_timestamp_seconds', _MODEL_SELECTOR)}"
    recall = make_time_series_panel(
        "Recall against accuracy",
        "Accuracy stays high while a rare class is missed. The band is recall's 95% interval.",
        _build_interval_queries("Recall", "recall", _CLASS_SELECTOR)
        | {
            "Accuracy": _build_query("accuracy"),
            "Reference recall": _build_query("reference_recall", _REFERENCE_SELECTOR),
        },
        PERCENT_UNIT,
    )
    recall.override_by_name("Reference recall", make_overrides({"custom.lineStyle": {"fill": "dash", "dash": [8, 8]}}))
    return [
        make_status_panel(
            "Status", "The worst thing known.", _build_query("model_status", _MODEL_SELECTOR, by="status")
        ),
        make_stat_panel(
            "Recall", "The share of the class that is caught.", _build_query("recall", _CLASS_SELECTOR), PERCENT_UNIT
        ),
        make_stat_panel(
            "Reference recall",
            "What counts as normal.",
            _build_query("reference_recall", _REFERENCE_SELECTOR),
            PERCENT_UNIT,
        ),
        make_stat_panel(
            "Precision", "The share of flags that are right.", _build_query("precision", _CLASS_SELECTOR), PERCENT_UNIT
        ),
        make_stat_panel("Accuracy", "Says little of a rare class.", _build_query("accuracy"), PERCENT_UNIT),
        make_stat_panel("Last evaluated", "Figures are withdrawn when this grows.", age, "s"),
        make_alerts_panel(_MODEL_SELECTOR).height(7),
        add_interval_band(recall, "Recall", "blue").min(0).max(1).span(24).height(10),
    ]


def _build_class_panels() -> list[Any]:
    names = {"Recall": "recall", "Low": "recall_low", "High": "recall_high", "Precision": "precision"}
    names |= {"F1": "f1", "Labelled": "support"}
    slice_labels = ["slice", "slice_value"]
    tables = [
        make_table_panel(
            "Classes",
            "Low and High bound the recall at 95%.",
            ["class"],
            {title: _build_query(name, by="class") for title, name in names.items()},
            sort_column="Recall",
        ),
        make_table_panel(
            "Slices",
            "The 20 largest values of each column, and any that fire. Few labels make a noisy recall.",
            slice_labels,
            {
                "Recall": _build_query("slice_recall", _CLASS_SELECTOR, ", ".join(slice_labels)),
                "Labelled": _build_query("slice_support", _CLASS_SELECTOR, ", ".join(slice_labels)),
            },
            sort_column="Recall",
        ),
    ]
    return [
        table.unit(PERCENT_UNIT).override_by_name("Labelled", make_overrides({"unit": "short"})) for table in tables
    ]


def _build_threshold_panels() -> list[Any]:
    names = {"Live": "live", "τ*": "bayes", "τ* on the score": "bayes_on_score", "Capacity": "capacity"}
    names["Recommended"] = "recommended"
    operating_metrics = {"Recall": "recall", "Precision": "precision", "Flagged a day": "alerts_per_day"}
    operating_metrics |= {"False alarms a day": "false_alarms_per_day", "Cost a day": "cost_per_day"}
    prior = make_time_series_panel(
        "Prior",
        "The share of positives. The line from scores alone is withheld while the scores have drifted.",
        {
            "From {{source}}": f"{_build_labelled_query('source', 'labels', 'prior_labelled')} "
            f"or {_build_labelled_query('source', 'scores', 'prior_label_free')}",
            "From labels, low": _build_query("prior_labelled_low"),
            "From labels, high": _build_query("prior_labelled_high"),
        },
        PERCENT_UNIT,
    )
    factor = make_time_series_panel(
        "Recalibration factor",
        "The live prior over the training prior; 1 means no shift.",
        _build_interval_queries("Factor", "recalibration_factor"),
    )
    return [
        make_time_series_panel(
            "Thresholds",
            "τ* is the cheapest threshold and needs `costs`. The capacity threshold needs `capacity`.",
            {legend: _build_query(f"threshold_{name}") for legend, name in names.items()},
            "none",
        ).span(12),
        make_table_panel(
            "Live against recommended",
            "What each threshold gives on this window's rows.",
            ["threshold"],
            {title: _build_query(f"operating_{name}", by="threshold") for title, name in operating_metrics.items()},
            sort_column="threshold",
        )
        .unit("short")
        .override_by_regexp("/^(Recall|Precision)$/", make_overrides({"unit": PERCENT_UNIT})),
        add_interval_band(prior, "From labels", "blue").min(0),
        add_interval_band(factor, "Factor", "blue").min(0),
        make_time_series_panel(
            "Score drift",
            "The scores against the reference; needs no labels.",
            {"PSI": _build_query("drift_psi"), "Distance": _build_query("drift_distance")},
        ).min(0),
    ]


def _build_curve_panels() -> list[Any]:
    score = _build_curve_query("reliability_mean_score")
    kinds = {"Catches": "caught", "Misses": "missed"}
    delay_queries = {
        legend: _build_curve_query("label_lag_known", f'{_MODEL_SELECTOR}, kind="{kind}"')
        for legend, kind in kinds.items()
    }
    return [
        make_curve_panel(
            "Precision against recall",
            "What each threshold would give, over the longest window.",
            {"Recall": _build_curve_query("curve_recall"), "Precision": _build_curve_query("curve_precision")},
        ),
        make_curve_panel(
            "Reliability",
            "A calibrated model follows the diagonal. Over the longest window.",
            {"Mean score": score, "Share of positives": _build_curve_query("reliability_rate"), "Calibrated": score},
        ),
        make_curve_panel(
            "Label lag",
            "The share of labels known by each age. Misses come last.",
            {"Age": _build_curve_query("label_lag_age_seconds")} | delay_queries,
        ).override_by_name("Age", make_overrides({"unit": "s"})),
    ]


def _build_traffic_panels() -> list[Any]:
    return [
        make_time_series_panel(
            "Label coverage", "Predictions with a label.", {"Labelled": _build_query("label_coverage")}, PERCENT_UNIT
        ).min(0),
        make_time_series_panel(
            "Flag rate", "Needs no labels, so it moves first.", {"Flagged": _build_query("flag_rate")}, PERCENT_UNIT
        ).min(0),
        make_time_series_panel(
            "Predictions",
            "Rows in the window. Excluded rows appear by reason.",
            {
                "{{reason}}": f"{_build_labelled_query('reason', 'counted', 'predictions')} "
                f"or {_build_query('excluded', by='reason')}"
            },
        ).min(0),
    ]


def build_model_dashboard() -> Dashboard:
    dashboard = (
        make_dashboard("model", "Model")
        .with_variable(make_variable("model", "rm_model_status"))
        .with_variable(make_variable("class", f"rm_minority_class{{{_MODEL_SELECTOR}}}"))
        .with_variable(make_variable("window", f"rm_predictions{{{_MODEL_SELECTOR}}}", "7d"))
        .annotation(make_annotation("Pages", "red", f'{_MODEL_SELECTOR}, severity="critical"'))
        .annotation(make_annotation("All alerts", "orange", _MODEL_SELECTOR).enable(False))
    )
    sections = {
        "Verdict": _build_status_panels(),
        "Classes and slices": _build_class_panels(),
        "Threshold and prior": _build_threshold_panels(),
        "Curves": _build_curve_panels(),
        "Traffic and labels": _build_traffic_panels(),
    }
    for title, panels in sections.items():
        dashboard.with_row(Row(title))
        for panel in panels:
            dashboard.with_panel(panel)
    return dashboard
