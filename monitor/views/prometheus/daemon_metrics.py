"""The series that are computed at each scrape: the daemon's health, and the freshness of each model's metrics.

Counters start at 0 with the process.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from monitor.notify.outbox import ReceiverStatus
from monitor.results import Snapshot
from monitor.views.prometheus.families import METRIC_PREFIX, MetricDefinition, Result

# Policy: a snapshot is stale after this many evaluation intervals without a successful tick, but not sooner than this.
_STALE_AFTER_TICKS, _MIN_STALE_AFTER_SECONDS = 3, 300


@dataclass(frozen=True)
class ModelHealth:
    interval_seconds: float
    tick_count: int = 0  # successful and failed
    error_count: int = 0
    audit_age_seconds: float | None = None


@dataclass(frozen=True)
class DaemonHealth:
    models: Mapping[str, ModelHealth] = field(default_factory=dict)
    receivers: Mapping[str, ReceiverStatus] = field(default_factory=dict)  # by name, because a URL can contain a secret
    is_reload_successful: bool = True
    config_load_time: datetime | None = None
    is_state_store_up: bool = True  # the latest write to the state store succeeded
    state_error_count: int = 0
    status_page_url: str | None = None


_MODEL_METRICS: tuple[MetricDefinition[ModelHealth, float | None], ...] = (
    MetricDefinition("ticks_total", lambda model: model.tick_count, "Evaluations finished, well or not."),
    MetricDefinition("tick_errors_total", lambda model: model.error_count, "Evaluations that failed."),
    MetricDefinition(
        "evaluation_interval_seconds", lambda model: model.interval_seconds, "Configured time between evaluations."
    ),
    MetricDefinition(
        "audit_age_seconds",
        lambda model: model.audit_age_seconds,
        "Age of the oldest check of counts against the source.",
    ),
)
_RECEIVER_METRICS: tuple[MetricDefinition[ReceiverStatus, float | None], ...] = (
    MetricDefinition("outbox_pending", lambda receiver: receiver.pending_count, "Messages that wait for the receiver."),
    MetricDefinition(
        "deliveries_total", lambda receiver: receiver.delivered_count, "Deliveries that the receiver accepted."
    ),
    MetricDefinition(
        "delivery_failures_total", lambda receiver: receiver.failure_count, "Attempts at delivery that failed."
    ),
    MetricDefinition(
        "receiver_failing", lambda receiver: receiver.is_failing, "1 if the latest attempt at delivery failed."
    ),
)


def is_snapshot_fresh(snapshot: Snapshot, health: DaemonHealth, now: datetime) -> bool:
    """False after a failed tick, and when ticks stop finishing: a hung query reports no error until its timeout."""
    if snapshot.evaluation is None or snapshot.error:
        return False
    model = health.models.get(snapshot.name)
    max_age_seconds = max(_MIN_STALE_AFTER_SECONDS, _STALE_AFTER_TICKS * model.interval_seconds if model else 0)
    age = now - (snapshot.last_success_time or snapshot.evaluation.at)
    return age.total_seconds() <= max_age_seconds + (snapshot.duration_seconds or 0)


@dataclass(eq=False)
class DaemonCollector(Collector):
    snapshots: Sequence[Snapshot]
    health: DaemonHealth
    now: datetime

    def collect(self) -> Iterable[Metric]:
        return [*self._collect_model_metrics(), *self._collect_receiver_metrics(), *self._collect_global_metrics()]

    def _collect_model_metrics(self) -> Iterator[Metric]:
        is_fresh = {snapshot.name: is_snapshot_fresh(snapshot, self.health, self.now) for snapshot in self.snapshots}
        yield _build_family(
            "figures_fresh", "1 while the model's figures are current, and so exported.", "model", is_fresh
        )
        status_family = GaugeMetricFamily(
            METRIC_PREFIX + "model_status", "1, with the model's verdict as a label.", labels=["model", "status"]
        )
        for snapshot in self.snapshots:
            is_stale = snapshot.status in ("healthy", "blind", "learning") and not is_fresh[snapshot.name]
            status_family.add_metric([snapshot.name, "stale" if is_stale else snapshot.status], 1)
        yield from (status_family, *_build_families(_MODEL_METRICS, "model", self.health.models))

    def _collect_receiver_metrics(self) -> Iterator[Metric]:
        yield from _build_families(_RECEIVER_METRICS, "receiver", self.health.receivers)
        ages = {
            name: max(0, (self.now - (receiver.oldest_created_at or self.now)).total_seconds())
            for name, receiver in self.health.receivers.items()
        }
        yield _build_family("outbox_oldest_age_seconds", "Wait of the oldest message; 0 with none.", "receiver", ages)

    def _collect_global_metrics(self) -> Iterator[Metric]:
        health, url = self.health, self.health.status_page_url
        load_timestamp = health.config_load_time.timestamp() if health.config_load_time else None
        for name, value, help_text in (
            ("config_last_reload_successful", health.is_reload_successful, "0 if the latest reload was refused."),
            ("config_last_reload_success_timestamp_seconds", load_timestamp, "When the running config was loaded."),
            ("state_store_up", health.is_state_store_up, "0 if the latest write to the state store failed."),
            ("state_store_errors_total", health.state_error_count, "Writes to the state store that failed."),
        ):
            yield _get_family_type(name)(METRIC_PREFIX + name, help_text, value)
        yield _build_family("server_info", "1, with the status page's address.", "url", {url: 1} if url else {})


def _build_families(
    definitions: Iterable[MetricDefinition[Result, float | None]], label_name: str, results: Mapping[str, Result]
) -> list[Metric]:
    """Return one family per definition. The keys of `results` are the values of the label `label_name`."""
    return [
        _build_family(name, help_text, label_name, {key: get_value(result) for key, result in results.items()})
        for name, get_value, help_text in definitions
    ]


def _build_family(name: str, help_text: str, label_name: str, values: Mapping[str, float | None]) -> Metric:
    family = _get_family_type(name)(METRIC_PREFIX + name, help_text, labels=[label_name])
    for label_value, value in values.items():
        if value is not None:
            family.add_metric([label_value], value)
    return family


def _get_family_type(name: str) -> type[CounterMetricFamily] | type[GaugeMetricFamily]:
    return CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
