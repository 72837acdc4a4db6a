"""Converts each change of a model's alert state into messages, and passes them to the receivers' outboxes."""

import itertools
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from readerwriterlock.rwlock import RWLockFair

from monitor.alerts import lifecycle
from monitor.alerts.state import AlertState
from monitor.config import Config
from monitor.errors import StateError
from monitor.notify.notification import NOTIFICATION_FORMAT, build_notifications, load_notification
from monitor.notify.outbox import Outbox, RateLimit, ReceiverStatus
from monitor.notify.receivers import Route, build_routes
from monitor.state.store import NotifiedReceivers, OutboxMessage, StateStore
from monitor.time_utils import Clock, get_system_time

log = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 1.0  # Policy: the outbox threads' part of the shutdown timeout


class MessageBatch(NamedTuple):
    """What must be committed together with the alert state that produced it."""

    notified_receivers: NotifiedReceivers
    messages: list[OutboxMessage]


class Notifier:
    """Thread-safe. Models prepare messages concurrently, but not while `apply_config` runs."""

    def __init__(
        self,
        store: StateStore,
        config: Config,
        clock: Clock = get_system_time,
        monotonic: Callable[[], float] = time.monotonic,
    ) -> None:
        self.store = store
        self._clock = clock
        self._monotonic = monotonic
        self._rate_limits: defaultdict[str, RateLimit] = defaultdict(RateLimit)  # by URL, to survive a rename
        self._outboxes: dict[str, Outbox] = {}
        self._last_notified_state = store.load_alert_states()
        self._config_lock = RWLockFair()
        messages = store.load_messages()
        self._message_ids = itertools.count(messages[-1].id + 1 if messages else 1)
        self.apply_config(config, messages)

    @contextmanager
    def prepare_messages(self, model_name: str, alerts: AlertState) -> Iterator[MessageBatch | None]:
        """Yield the messages for the change to `alerts`, or None if the model is no longer configured.

        The caller commits them inside the block. Delivery starts when it exits, even by an exception: an unwritable
        state store must not suppress a page.
        """
        with self._config_lock.gen_rlock():
            if model_name not in self._config.models:
                yield None
                return
            with self._prepare_batch(model_name, alerts) as batch:
                yield batch

    def apply_config(self, config: Config, stored_messages: Sequence[OutboxMessage] = ()) -> None:
        """Switch to `config` and enqueue `stored_messages`. An invalid receiver raises ConfigError first."""
        routes = build_routes(config.notify)
        with self._config_lock.gen_wlock():
            previous = self._outboxes
            self._config = config
            self._outboxes = {route.key: previous.get(route.key) or self._create_outbox(route) for route in routes}
            for route in routes:
                self._outboxes[route.key].set_route(route)
                self._outboxes[route.key].enqueue_messages(
                    (message.id, load_notification(message.content))
                    for message in stored_messages
                    if message.receiver == route.key
                )
            orphan_ids = [message.id for message in stored_messages if message.receiver not in self._outboxes]
            for key in previous.keys() - self._outboxes.keys():
                orphan_ids += previous[key].stop()
            if orphan_ids:
                log.warning("messages for removed receivers dropped", extra={"messages": len(orphan_ids)})
                self.store.finish_messages(orphan_ids)

            self.store.retain_models(config.models)
            self._reroute_firing_alerts()
            for key in self._outboxes.keys() - previous.keys():
                self._outboxes[key].thread.start()

    def get_receiver_statuses(self) -> list[ReceiverStatus]:
        return [outbox.get_status() for outbox in self._outboxes.values()]

    def close(self) -> None:
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for outbox in self._outboxes.values():
            outbox.stop()
        for outbox in self._outboxes.values():
            outbox.thread.join(max(0.0, deadline - time.monotonic()))

    def _create_outbox(self, route: Route) -> Outbox:
        return Outbox(route, self.store, self._monotonic, self._rate_limits[route.receiver.plaintext_url])

    def _reroute_firing_alerts(self) -> None:
        """Notify about firing alerts whose receivers or routing labels have changed, or whose model was removed."""
        states = {name: alerts for name, (alerts, _) in self._last_notified_state.items() if alerts.firing_alerts}
        with ExitStack() as batches:
            for model_name, alerts in states.items():
                if model_name not in self._config.models:
                    alerts = lifecycle.resolve_all_alerts(alerts, self._clock())
                self.store.stage_update(
                    model_name, alerts, *batches.enter_context(self._prepare_batch(model_name, alerts))
                )
            try:
                for name in [*states, None]:
                    self.store.commit(name)
            except StateError as error:
                log.warning("the state store failed", extra={"error": str(error)})

    @contextmanager
    def _prepare_batch(self, model_name: str, alerts: AlertState) -> Iterator[MessageBatch]:
        previous, notified = self._last_notified_state.get(model_name, (AlertState(), NotifiedReceivers()))
        model = self._config.models.get(model_name)
        changes, firing = build_notifications(
            previous,
            alerts,
            model_name=model_name,
            previous_labels=notified.labels,
            current_labels=model.labels if model else None,
            base_url=self._config.server.base_url,
            now=self._clock(),
        )
        # A receiver that was added while alerts were firing gets all of them, and no resolve.
        queued = {
            key: [
                (next(self._message_ids), notification)
                for notification in (changes if key in notified.receivers or not previous.firing_alerts else firing)
                if outbox.route.matches_labels(notification.labels)
            ]
            for key, outbox in self._outboxes.items()
        }
        messages = [
            OutboxMessage(message_id, key, NOTIFICATION_FORMAT.dump(notification))
            for key in queued
            for message_id, notification in queued[key]
        ]
        notified = NotifiedReceivers(model.labels if model else notified.labels, tuple(self._outboxes))
        self._last_notified_state[model_name] = alerts, notified
        try:
            yield MessageBatch(notified, messages)
        finally:
            for key, outbox in self._outboxes.items():
                outbox.update_model(model_name, queued[key], firing)
