"""The dashboard of the daemon's own health."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from deploy.grafana.panels import (
    add_zero_fallback,
    make_dashboard,
    make_stat_panel,
    make_time_series_panel,
    make_variable,
)

_JOB_SELECTOR = '{job="$job"}'


def _group_by_label(label: str, query: str) -> dict[str, str]:
    return {f"{{{{{label}}}}}": f"max by ({label}) ({query})"}


def _group_by_receiver(query: str) -> dict[str, str]:
    return {legend: add_zero_fallback(expression) for legend, expression in _group_by_label("receiver", query).items()}


def _build_per_minute_query(counter: str) -> str:
    return f"60 * rate(rm_{counter}{_JOB_SELECTOR}[$__rate_interval])"


def build_daemon_dashboard() -> Dashboard:
    failure_stats = {
        "Daemons down": ("Targets that cannot be scraped.", f"sum(1 - up{_JOB_SELECTOR})"),
        "Models not watched": ("With no current figures.", f"sum(1 - rm_figures_fresh{_JOB_SELECTOR})"),
        "Receivers failing": (
            "Their latest delivery failed.",
            add_zero_fallback(f"sum(rm_receiver_failing{_JOB_SELECTOR})"),
        ),
        "State stores failing": ("Their latest write failed.", f"sum(1 - rm_state_store_up{_JOB_SELECTOR})"),
        "Reloads refused": ("The old config still runs.", f"sum(1 - rm_config_last_reload_successful{_JOB_SELECTOR})"),
    }
    evaluation_age = f"time() - rm_last_success_timestamp_seconds{_JOB_SELECTOR}"
    charts = [
        make_time_series_panel(
            "Time since the last evaluation", "Should stay near `every`.", _group_by_label("model", evaluation_age), "s"
        ),
        make_time_series_panel(
            "Tick duration",
            "From first query to publishing.",
            _group_by_label("model", f"rm_evaluation_duration_seconds{_JOB_SELECTOR}"),
            "s",
        ),
        make_time_series_panel(
            "Failed ticks a minute",
            "The log gives the reason.",
            _group_by_label("model", _build_per_minute_query("tick_errors_total")),
        ),
        make_time_series_panel(
            "Audit age",
            "How long an edit of old rows may go unseen.",
            _group_by_label("model", f"rm_audit_age_seconds{_JOB_SELECTOR}"),
            "s",
        ),
        make_time_series_panel(
            "Outbox", "Messages that wait for each receiver.", _group_by_receiver(f"rm_outbox_pending{_JOB_SELECTOR}")
        ),
        make_time_series_panel(
            "Failed deliveries a minute",
            "Each is retried.",
            _group_by_receiver(_build_per_minute_query("delivery_failures_total")),
        ),
        make_time_series_panel(
            "Memory", "Resident.", _group_by_label("instance", f"process_resident_memory_bytes{_JOB_SELECTOR}"), "bytes"
        ),
        make_time_series_panel(
            "CPU",
            "In cores.",
            _group_by_label("instance", f"rate(process_cpu_seconds_total{_JOB_SELECTOR}[$__rate_interval])"),
        ),
        make_time_series_panel(
            "Open files", "Sockets count too.", _group_by_label("instance", f"process_open_fds{_JOB_SELECTOR}")
        ),
    ]
    dashboard = make_dashboard("daemon", "Daemon").with_variable(make_variable("job", "rm_state_store_up"))
    for title, (description, query) in failure_stats.items():
        dashboard.with_panel(make_stat_panel(title, description, query, nonzero_colour="red"))
    dashboard.with_panel(
        make_stat_panel("Uptime", "Of the youngest.", f"time() - max(process_start_time_seconds{_JOB_SELECTOR})", "s")
    )
    for panel in charts:
        dashboard.with_panel(panel.min(0))
    return dashboard
