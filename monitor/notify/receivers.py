"""The configured receivers with their senders, and the test alert that probes them."""

import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from monitor import formatting
from monitor.config import Config
from monitor.config.daemon import Apprise, HttpReceiver, Notify, Receiver, Webhook
from monitor.errors import ConfigError
from monitor.notify.apprise import AppriseSender
from monitor.notify.http import AlertmanagerSender, WebhookSender
from monitor.notify.notification import Notification
from monitor.notify.sender import DeliveryAttempt, Sender, format_delivery_error, hash_secret


@dataclass(frozen=True, kw_only=True)
class Route:
    key: str  # the receiver's ID in the state store; independent of its index in the config
    name: str
    receiver: Receiver
    sender: Sender

    def matches_labels(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(name, "") in values for name, values in self.receiver.match.items())


def build_routes(notify: Notify) -> list[Route]:
    """Raise ConfigError for an invalid or duplicate receiver. No request is sent."""
    routes: dict[str, Route] = {}
    for kind, name, receiver in notify.receivers:
        try:
            route = Route(
                key=_compute_route_key(kind, receiver),
                name=name,
                receiver=receiver,
                sender=_create_sender(receiver, name),
            )
        except ConfigError as error:
            raise ConfigError(f"notify.{kind} ({name}): {error}") from None
        if route.key in routes:
            raise ConfigError(f"notify.{kind}: {name} repeats {routes[route.key].name}; keep one")
        routes[route.key] = route
    return list(routes.values())


class ProbeResult(NamedTuple):
    receiver: str
    description: str
    has_failed: bool = False


def send_test_alert(
    config: Config, model_name: str | None, severity: str, receiver: str | None, now: datetime
) -> list[ProbeResult]:
    """Send a TestAlert directly to each receiver, or only to `receiver`. Needs no daemon and no state store."""
    name, model = next(iter(config.select_models(model_name).items()))
    routes = build_routes(config.notify)
    if not routes:
        raise ConfigError("The config has no receiver. Add `alertmanager`, `webhook` or `apprise` under `notify`.")
    names = [route.name for route in routes]
    if receiver is not None and receiver not in names:
        raise ConfigError(f"The config has no receiver {receiver!r}. It has: {', '.join(names)}.")
    routes = [route for route in routes if receiver in (None, route.name)]
    notification = Notification(
        labels={**model.labels, "alertname": "TestAlert", "severity": severity, "model": name},
        summary=f"This is a test of the alerts for {formatting.format_name(name)}. Nothing is wrong.",
        action="If this opened an incident, close it.",
        cause=None,
        since=now,
        until=None,
        created_at=now,
        base_url=config.server.base_url,
    )
    if not any(route.matches_labels(notification.labels) for route in routes):
        raise ConfigError("No receiver's `match` selects this test alert. Try another --severity or --model.")

    def probe_route(route: Route) -> ProbeResult:
        if not route.matches_labels(notification.labels):
            return ProbeResult(route.name, "skipped, as its `match` does not take this alert")
        try:
            route.sender.send_notification(notification, DeliveryAttempt())
        except Exception as error:
            return ProbeResult(route.name, f"failed: {format_delivery_error(error)}", has_failed=True)
        return ProbeResult(route.name, "sent")

    with ThreadPoolExecutor(len(routes)) as executor:
        return list(executor.map(probe_route, routes))


def _create_sender(receiver: Receiver, name: str) -> Sender:
    if isinstance(receiver, Apprise):
        return AppriseSender(receiver)
    if isinstance(receiver, Webhook):
        return WebhookSender(receiver, name)
    assert isinstance(receiver, HttpReceiver)
    return AlertmanagerSender(receiver)


def _compute_route_key(kind: str, receiver: Receiver) -> str:
    identity = json.dumps([receiver.plaintext_url, receiver.match, receiver.name], sort_keys=True)
    return hash_secret(identity, salt=kind)
