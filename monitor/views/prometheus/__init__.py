"""The body of `/metrics`. It is built from snapshots only, so a scrape never queries a database."""

from collections.abc import Sequence
from datetime import datetime

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest

from monitor.views.prometheus.daemon_metrics import DaemonCollector, DaemonHealth, is_snapshot_fresh
from monitor.views.prometheus.families import HELP_TEXTS, METRIC_PREFIX
from monitor.views.prometheus.model_metrics import RenderedSeries, render_model_series

__all__ = ["METRICS_CONTENT_TYPE", "RenderedSeries", "render_exposition", "render_model_series"]

METRICS_CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_FAMILY_HEADERS = {
    name: f"# HELP {METRIC_PREFIX}{name} {text}\n# TYPE {METRIC_PREFIX}{name} gauge\n".encode()
    for name, text in HELP_TEXTS.items()
}


def render_exposition(models: Sequence[RenderedSeries], health: DaemonHealth, now: datetime) -> bytes:
    families = {name: [header] for name, header in _FAMILY_HEADERS.items()}
    for snapshot, status, metrics in models:
        for name, lines in (status | metrics if is_snapshot_fresh(snapshot, health, now) else status).items():
            families[name].append(lines)
    registry = CollectorRegistry()
    registry.register(DaemonCollector([model.snapshot for model in models], health, now))
    ProcessCollector(registry=registry)
    return b"".join([*(lines for family in families.values() for lines in family), generate_latest(registry)])
