"""One receiver's pending messages, their retry schedule, and the thread that delivers them.

The state store makes messages durable, but they are sent from memory: a full disk must not suppress a page. All times
are monotonic seconds, so a jump of the wall clock has no effect on retries.
"""

import logging
import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import partial
from typing import NamedTuple

from monitor.errors import StateError
from monitor.notify.http import AlertmanagerSender
from monitor.notify.notification import NOTIFICATION_FORMAT, Notification
from monitor.notify.receivers import Route
from monitor.notify.sender import (
    DeliveryAttempt,
    DeliveryError,
    MessageRejectedError,
    TargetError,
    UnknownOutcomeError,
    format_delivery_error,
)
from monitor.state.store import OutboxMessage, StateStore

log = logging.getLogger(__name__)

INITIAL_BACKOFF_SECONDS = 0.5  # Policy: doubles with each failure
MAX_PENDING_MESSAGES = 1000  # Policy: per receiver
MAX_UNKNOWN_OUTCOMES = 3  # Policy: attempts per message, since each may duplicate it at the working targets
RESEND_INTERVAL_SECONDS = 60.0  # Policy: Prometheus's default resend delay, and a quarter of ALERTMANAGER_TTL
RESEND_RESOLVED_SECONDS = 300.0  # Policy: how long a resolve is resent to Alertmanager


@dataclass
class Backoff:
    delay: float = 0.0
    deadline: float = -math.inf

    def increase_delay(self, now: float, max_delay: float, min_delay: float = 0.0) -> None:
        self.delay = min(max(2 * self.delay, INITIAL_BACKOFF_SECONDS, min_delay), max_delay)
        self.deadline = now + self.delay


@dataclass
class RateLimit:
    """The deadlines that `Retry-After` has set for one URL. Unlike a backoff, a reload does not reset them."""

    deadline: float = -math.inf
    target_deadlines: dict[str, float] = field(default_factory=dict)


class MessageSelection(NamedTuple):
    message_id: int
    ready_at: float
    blocked_targets: frozenset[str]  # an earlier message is waiting for them
    allowed_targets: frozenset[str] | None  # they have all earlier messages of this alert; None if there are none

    def allows_target(self, target: str) -> bool:
        return target not in self.blocked_targets and (self.allowed_targets is None or target in self.allowed_targets)


class DeliverySchedule:
    """Not thread-safe. A receiver without individual targets always gets the first pending message."""

    def __init__(self, rate_limit: RateLimit) -> None:
        self.rate_limit = rate_limit
        self.backoff = Backoff()  # of the whole receiver
        self.target_backoffs: defaultdict[str, Backoff] = defaultdict(Backoff)
        self.remaining_targets: dict[int, frozenset[str]] = {}  # by message ID, as of its latest attempt
        self.unknown_outcome_counts: Counter[int] = Counter()  # by message ID

    def select_message(self, pending: Mapping[int, Notification]) -> MessageSelection | None:
        """Return the first new message, or else the retry that is ready first."""
        receiver_deadline = max(self.backoff.deadline, self.rate_limit.deadline)
        blocked_targets: frozenset[str] = frozenset()
        allowed_targets: dict[str, frozenset[str]] = {}  # by fingerprint
        retries = []
        for message_id, notification in pending.items():
            allowed = allowed_targets.get(notification.fingerprint)
            selection = MessageSelection(message_id, receiver_deadline, blocked_targets, allowed)
            if remaining := self.remaining_targets.get(message_id):
                if deadlines := [
                    self.get_target_deadline(target) for target in remaining if selection.allows_target(target)
                ]:
                    retries.append(selection._replace(ready_at=max(receiver_deadline, min(deadlines))))
                blocked_targets |= remaining
            elif allowed is None or allowed:
                if not notification.delivered_targets:
                    return selection
                retries.append(selection)  # partly delivered before a restart
            delivered = notification.delivered_targets
            allowed_targets[notification.fingerprint] = delivered if allowed is None else allowed & delivered
        return min(retries, key=lambda retry: retry.ready_at, default=None)

    def get_target_deadline(self, target: str) -> float:
        backoff = self.target_backoffs.get(target, Backoff())
        return max(backoff.deadline, self.rate_limit.target_deadlines.get(target, -math.inf))

    def reset_backoff_deadlines(self) -> None:
        for backoff in (self.backoff, *self.target_backoffs.values()):
            backoff.deadline = -math.inf

    def remove_messages(self, message_ids: Collection[int]) -> None:
        for message_id in message_ids:
            self.remaining_targets.pop(message_id, None)
            self.unknown_outcome_counts.pop(message_id, None)


@dataclass(frozen=True, kw_only=True)
class ReceiverStatus:
    name: str
    pending_count: int = 0
    oldest_created_at: datetime | None = None  # of the pending messages
    delivered_count: int = 0
    failure_count: int = 0
    is_failing: bool = False  # the latest attempt failed


class Outbox:
    """Thread-safe. The owner starts `thread`, which runs until `stop` is called."""

    def __init__(self, route: Route, store: StateStore, monotonic: Callable[[], float], rate_limit: RateLimit) -> None:
        self.route = route
        self._store = store
        self._monotonic = monotonic
        self._condition = threading.Condition()
        self._pending: dict[int, Notification] = {}  # by message ID, in delivery order
        self._firing: dict[str, list[Notification]] = {}  # by model name
        self._resolved: dict[str, tuple[Notification, float]] = {}  # by fingerprint, with the resend deadline
        self._status = ReceiverStatus(name=route.name)
        self._schedule = DeliverySchedule(rate_limit)
        self._resend_at = 0.0
        self._is_stopped = False
        self._is_store_writable = True
        self.thread = threading.Thread(target=self._run_delivery_loop, name=f"notify-{route.name}", daemon=True)

    def enqueue_messages(self, notifications: Iterable[tuple[int, Notification]]) -> None:
        with self._condition:
            self._pending.update(notifications)
            self._drop_excess_messages()
            self._condition.notify()

    def update_model(
        self, model_name: str, notifications: Iterable[tuple[int, Notification]], firing: Iterable[Notification]
    ) -> None:
        """Enqueue `notifications` and replace the `firing` set atomically, so that no resend precedes a message."""
        with self._condition:
            self._firing[model_name] = [
                notification for notification in firing if self.route.matches_labels(notification.labels)
            ]
            self.enqueue_messages(notifications)

    def set_route(self, route: Route) -> None:
        """Reset the backoff, since the new settings may fix the failure. A `Retry-After` deadline still applies."""
        with self._condition:
            self.route = route
            self._schedule.reset_backoff_deadlines()
            self._condition.notify()

    def stop(self) -> Collection[int]:
        """Stop the delivery thread, and return the IDs of the pending messages."""
        with self._condition:
            self._is_stopped = True
            self._condition.notify()
            return list(self._pending)

    def get_status(self) -> ReceiverStatus:
        with self._condition:
            oldest_created_at = min((notification.created_at for notification in self._pending.values()), default=None)
            return replace(
                self._status,
                name=self.route.name,
                pending_count=len(self._pending),
                oldest_created_at=oldest_created_at,
                is_failing=self._status.is_failing or bool(self._schedule.remaining_targets),
            )

    def _run_delivery_loop(self) -> None:
        while attempt := self._wait_for_next_attempt():
            try:
                attempt()
            except Exception as error:  # no exception may end the delivery thread
                self._record_failure(error)

    def _wait_for_next_attempt(self) -> Callable[[], None] | None:
        with self._condition:
            while not self._is_stopped:
                now, sender = self._monotonic(), self.route.sender
                resend_at = max(self._resend_at, self._schedule.rate_limit.deadline)
                if isinstance(sender, AlertmanagerSender) and now >= resend_at:
                    self._resend_at = resend_at = now + RESEND_INTERVAL_SECONDS
                    if notifications := self._select_resends(now):
                        return partial(self._resend_alerts, sender, notifications)
                    if not self._pending:
                        self._status = replace(self._status, is_failing=False)
                selection = self._schedule.select_message(self._pending)
                if selection and now >= selection.ready_at:
                    return partial(self._deliver_message, selection, self._pending[selection.message_id])
                wake_times = [selection.ready_at] if selection else []
                wake_times += [resend_at] if isinstance(sender, AlertmanagerSender) else []
                self._condition.wait(min(wake_times) - now if wake_times else None)
        return None

    def _select_resends(self, now: float) -> list[Notification]:
        self._resolved = {key: entry for key, entry in self._resolved.items() if entry[1] > now}
        latest = {key: notification for key, (notification, _) in self._resolved.items()}
        latest |= {
            notification.fingerprint: notification
            for notifications in self._firing.values()
            for notification in notifications
        }
        queued = {notification.fingerprint for notification in self._pending.values()}
        return [notification for key, notification in latest.items() if key not in queued]

    def _resend_alerts(self, sender: AlertmanagerSender, notifications: list[Notification]) -> None:
        try:
            sender.send_batch(notifications)
        except DeliveryError as error:
            self._record_failure(error)
            self._resend_at = self._schedule.backoff.deadline
        else:
            self._record_success(delivered_count=0)

    def _deliver_message(self, selection: MessageSelection, notification: Notification) -> None:
        sender, message_id = self.route.sender, selection.message_id
        attempt = DeliveryAttempt(partial(self._is_target_ready, selection), partial(self._save_receipt, message_id))
        try:
            sender.send_notification(notification, attempt)
        except TargetError as error:
            self._record_target_failure(message_id, notification, attempt, error)
            return
        except MessageRejectedError:
            self._move_alert_to_end(notification)
            raise
        with self._condition:
            if attempt.deferred_targets:
                self._set_remaining_targets(message_id, attempt.deferred_targets)
                return
            for target in self._schedule.remaining_targets.get(message_id, ()):
                self._schedule.target_backoffs.pop(target, None)
            self._remove_messages([message_id])
            if notification.until and isinstance(sender, AlertmanagerSender):
                self._resolved[notification.fingerprint] = notification, self._monotonic() + RESEND_RESOLVED_SECONDS
            self._record_success(delivered_count=1)
        log.info("notified", extra=self._build_log_fields(notification))
        self._commit_outbox()

    def _is_target_ready(self, selection: MessageSelection, target: str) -> bool:
        with self._condition:
            return selection.allows_target(target) and self._monotonic() >= self._schedule.get_target_deadline(target)

    def _save_receipt(self, message_id: int, receipt: str) -> None:
        """Committed at once: the daemon may be stopped while the next target times out."""
        with self._condition:
            self._schedule.target_backoffs.pop(receipt, None)
            if not (notification := self._pending.get(message_id)):
                return
            notification = self._pending[message_id] = replace(notification, receipts=(*notification.receipts, receipt))
            self._store.update_message(
                OutboxMessage(message_id, self.route.key, NOTIFICATION_FORMAT.dump(notification))
            )
        self._commit_outbox()

    def _commit_outbox(self) -> None:
        """Called for each message, so that a crash duplicates at most one.

        After a failure, commits are skipped until the queue is empty: a locked store must not slow a backlog.
        """
        if self._is_store_writable or not self._pending:
            self._is_store_writable = False
            with suppress(StateError):  # the store retries, and the daemon's own writes report the failure
                self._store.commit()
                self._is_store_writable = True

    def _record_success(self, delivered_count: int) -> None:
        with self._condition:
            self._schedule.backoff = Backoff()
            delivered_count += self._status.delivered_count
            self._status = replace(self._status, delivered_count=delivered_count, is_failing=False)

    def _record_failure(self, error: Exception) -> None:
        """Delay every message: the receiver failed as a whole."""
        with self._condition:
            now, schedule = self._monotonic(), self._schedule
            schedule.backoff.increase_delay(now, self.route.sender.max_backoff_seconds)
            schedule.rate_limit.deadline = max(schedule.rate_limit.deadline, self._get_retry_deadline(error, now))
            self._status = replace(self._status, failure_count=self._status.failure_count + 1, is_failing=True)
            self._log_failure(error, max(schedule.backoff.deadline, schedule.rate_limit.deadline) - now)

    def _record_target_failure(
        self, message_id: int, notification: Notification, attempt: DeliveryAttempt, error: TargetError
    ) -> None:
        """Delay only the targets that failed."""
        with self._condition:
            now, schedule, max_delay = self._monotonic(), self._schedule, self.route.sender.max_backoff_seconds
            schedule.rate_limit.deadline = max(schedule.rate_limit.deadline, self._get_retry_deadline(error, now))
            remaining_targets = attempt.deferred_targets | error.errors.keys()
            for target, target_error in error.errors.items():
                is_unknown = isinstance(target_error, UnknownOutcomeError)
                schedule.target_backoffs[target].increase_delay(
                    now, max_delay, min_delay=max_delay if is_unknown else 0
                )
                if target_error.retry_after:
                    schedule.rate_limit.target_deadlines[target] = self._get_retry_deadline(target_error, now)
                schedule.unknown_outcome_counts[message_id] += is_unknown
            if any(isinstance(target_error, MessageRejectedError) for target_error in error.errors.values()):
                self._move_alert_to_end(notification)
            self._status = replace(self._status, failure_count=self._status.failure_count + 1)
            if schedule.unknown_outcome_counts[message_id] < MAX_UNKNOWN_OUTCOMES:
                self._set_remaining_targets(message_id, remaining_targets)
                self._log_failure(error, min(map(schedule.get_target_deadline, error.errors)) - now)
                return
            self._remove_messages([message_id])
            self._status = replace(self._status, is_failing=True)
        log.error("delivery abandoned", extra={**self._build_log_fields(notification), "error": str(error)})
        self._commit_outbox()

    def _get_retry_deadline(self, error: Exception, now: float) -> float:
        retry_after = error.retry_after if isinstance(error, DeliveryError) else None
        return now + min(retry_after or 0.0, self.route.sender.max_retry_after_seconds)

    def _set_remaining_targets(self, message_id: int, targets: Iterable[str]) -> None:
        self._schedule.backoff = Backoff()  # the attempt reached the targets, so the receiver as a whole is up
        if message_id in self._pending:
            self._schedule.remaining_targets[message_id] = frozenset(targets)

    def _move_alert_to_end(self, notification: Notification) -> None:
        """Move all messages of this alert to the end of the queue, in their current order."""
        with self._condition:
            for message_id in [key for key, other in self._pending.items() if other.labels == notification.labels]:
                self._pending[message_id] = self._pending.pop(message_id)

    def _remove_messages(self, message_ids: Collection[int]) -> None:
        for message_id in message_ids:
            self._pending.pop(message_id, None)
        self._schedule.remove_messages(message_ids)
        self._store.finish_messages(message_ids)

    def _log_failure(self, error: Exception, delay: float) -> None:
        fields = {"receiver": self.route.name, "error": format_delivery_error(error), "retry_in": round(delay, 3)}
        log.warning("delivery failed", extra=fields)

    def _build_log_fields(self, notification: Notification) -> dict[str, object]:
        model, alert = notification.labels["model"], notification.labels["alertname"]
        return {"receiver": self.route.name, "model": model, "alert": alert, "resolved": bool(notification.until)}

    def _drop_excess_messages(self) -> None:
        """Drop superseded messages first, then the oldest resolves. The latest message of a firing alert is kept."""
        excess_count = len(self._pending) - MAX_PENDING_MESSAGES
        if excess_count <= 0:
            return
        remaining = Counter(notification.fingerprint for notification in self._pending.values())
        superseded_ids, resolve_ids = [], []
        for message_id, notification in self._pending.items():
            remaining[notification.fingerprint] -= 1
            if remaining[notification.fingerprint]:
                superseded_ids.append(message_id)
            elif notification.until:
                resolve_ids.append(message_id)
        if dropped := (superseded_ids + resolve_ids)[:excess_count]:
            self._remove_messages(dropped)
            log.warning("outdated messages dropped", extra={"receiver": self.route.name, "messages": len(dropped)})
