"""The notification payload, and the notifications that a change of alert state produces."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from urllib.parse import quote

from monitor.alerts.state import AlertState
from monitor.errors import StateError
from monitor.results import Alert, Resolution
from monitor.state.serialization import DAMAGED_CONTENT_ERRORS, DocumentFormat, map_fields
from monitor.time_utils import floor_to_hour

UNOBSERVED_NOTE = "It began and ended while the monitor was not watching."
RELABELLED_NOTE = "The model's routing labels have changed. Look for this alert under the new ones."
MODEL_REMOVED_NOTE = "The model is no longer monitored. This does not mean that it has recovered."
REBASELINED_NOTE = "The reference has been moved."
RESOLUTION_NOTES: dict[Resolution | None, str] = {
    "retracted": "Retracted: the rows or labels that it rested on have been corrected.",
    "config_changed": "It does not hold under the changed config.",
}


@dataclass(frozen=True)
class Notification:
    """Stored in the outbox, in NOTIFICATION_FORMAT."""

    labels: dict[str, str]  # the alert's identity; equal on two daemons with one config
    summary: str
    action: str
    cause: str | None
    since: datetime
    until: datetime | None
    created_at: datetime
    base_url: str
    note: str | None = None  # why the alert was resolved, if not by recovery
    # What a receiver with several targets has already accepted: a target ID, or a message part, which contains "/".
    receipts: tuple[str, ...] = ()

    @cached_property
    def delivered_targets(self) -> frozenset[str]:
        return frozenset(receipt for receipt in self.receipts if "/" not in receipt)

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.labels, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def status_url(self) -> str:
        return f"{self.base_url}/?model={quote(self.labels['model'], safe='')}"

    @property
    def runbook_url(self) -> str:
        return f"{self.base_url}/runbook#{self.labels['alertname'].lower()}"

    @property
    def annotations(self) -> dict[str, str]:
        description = f"{self.summary} {self.action}"
        if self.until:
            description = " ".join(filter(None, ["Ended.", self.note, "While it fired:", self.summary]))
        annotations = {
            "summary": self.summary,
            "description": description,
            "cause": self.cause,
            "action": self.action,
            "note": self.note,
            "status_url": self.status_url,
            "runbook_url": self.runbook_url,
        }
        return {name: text for name, text in annotations.items() if text}


# The stored names must not change; `state.serialization` describes how to evolve a format.
map_fields(
    Notification,
    labels="labels",
    summary="summary",
    action="action",
    cause="cause",
    since="since",
    until="until",
    created_at="made_at",
    base_url="base_url",
    note="note",
    receipts="receipts",
)
NOTIFICATION_FORMAT = DocumentFormat("notice", Notification)


def load_notification(content: str) -> Notification:
    try:
        return NOTIFICATION_FORMAT.load(content)
    except DAMAGED_CONTENT_ERRORS:
        raise StateError(
            "An undelivered message in the state store is damaged. "
            "Restore a backup, or point `state.url` at a new store."
        ) from None


def build_notification(
    alert: Alert, model_name: str, routing_labels: Mapping[str, str], base_url: str, now: datetime
) -> Notification:
    column, value = alert.slice_labels or (None, None)
    labels = {
        **routing_labels,
        "alertname": alert.key.name,
        "severity": alert.severity,
        "model": model_name,
        "class": alert.key.class_name,
        "slice": column,
        "slice_value": value,
    }
    return Notification(
        labels={name: text for name, text in labels.items() if text},  # as in Prometheus, empty means absent
        summary=alert.explanation.summary,
        action=alert.explanation.action,
        cause=alert.explanation.cause,
        since=alert.since,
        until=alert.until,
        created_at=now,
        base_url=base_url,
    )


def build_notifications(
    before: AlertState,
    after: AlertState,
    *,
    model_name: str,
    previous_labels: Mapping[str, str],
    current_labels: Mapping[str, str] | None,
    base_url: str,
    now: datetime,
) -> tuple[list[Notification], list[Notification]]:
    """Return the notifications for the change from `before` to `after`, and one for each alert firing in `after`.

    `current_labels` are the model's routing labels, or None if the model was removed from the config. Labels are part
    of an alert's identity, so if they differ from `previous_labels`, firing alerts resolve and fire again.
    """

    def build_all(alerts: Iterable[Alert], labels: Mapping[str, str], note: str | None = None) -> list[Notification]:
        return [
            replace(
                build_notification(alert, model_name, labels, base_url, now),
                note=note or RESOLUTION_NOTES.get(alert.resolution),
            )
            for alert in alerts
        ]

    diff = _diff_alert_states(before, after, now)
    note = REBASELINED_NOTE if _has_reference_changed(before, after) else None
    if current_labels is None:
        current_labels, note = previous_labels, MODEL_REMOVED_NOTE
    firing = build_all(diff.continuing + diff.started, current_labels)
    changes = build_all(diff.resolved, previous_labels, note)
    changes += build_all(diff.unobserved, current_labels, UNOBSERVED_NOTE)
    if current_labels == previous_labels:
        return changes + build_all(diff.started, current_labels), firing
    relabelled = [replace(alert, until=max(now, alert.since)) for alert in diff.continuing]
    return changes + build_all(relabelled, previous_labels, RELABELLED_NOTE) + firing, firing


@dataclass(frozen=True, kw_only=True)
class _AlertStateDiff:
    resolved: list[Alert]
    unobserved: list[Alert]  # started and resolved between the two states
    continuing: list[Alert]
    started: list[Alert]


def _diff_alert_states(before: AlertState, after: AlertState, now: datetime) -> _AlertStateDiff:
    """An alert that resolved and fired again between the states is continuing, unless the reference has changed."""
    previous, current = before.firing_alerts, after.firing_alerts
    known_episodes = {(alert.key, alert.since) for alert in before.episodes}
    latest_episodes = {alert.key: alert for alert in after.episodes}
    resolved = {
        key: alert
        for key, alert in previous.items()
        if key not in current or (current[key].since != alert.since and _has_reference_changed(before, after))
    }
    return _AlertStateDiff(
        resolved=[
            replace(alert, until=max(now, alert.since))
            if key in current or key not in latest_episodes
            else replace(latest_episodes[key], since=alert.since)
            for key, alert in resolved.items()
        ],
        unobserved=[
            alert
            for alert in after.episodes
            if before.evaluated_until_hour is not None  # the history that a cold start replays is not notified
            and floor_to_hour(alert.since) >= before.evaluated_until_hour
            and (alert.key, alert.since) not in known_episodes
            and alert.key not in previous
            and alert.key not in current
        ],
        continuing=[alert for key, alert in current.items() if key in previous and key not in resolved],
        started=[alert for key, alert in current.items() if key not in previous or key in resolved],
    )


def _has_reference_changed(before: AlertState, after: AlertState) -> bool:
    return before.is_reference_final and before.reference != after.reference
