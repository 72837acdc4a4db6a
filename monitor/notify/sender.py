"""The sender interface, its errors, and the parsing of `Retry-After` (RFC 9110, section 10.2.3)."""

import hashlib
import logging
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http.client import responses

from monitor.notify.notification import Notification
from monitor.time_utils import get_system_time

_RETRY_AFTER_STATUS_CODES = (429, 503)  # Policy: the responses whose `Retry-After` is honoured
_REJECTED_STATUS_CODES = (400, 409, 413, 422)  # Policy: the responses that concern one message
_HASH_ITERATIONS = 10_000  # Policy: stored hashes depend on it, so it must not change


class DeliveryError(Exception):
    """Safe to log: the message contains no part of the URL or of the response body."""

    def __init__(self, reason: str, retry_after: float | None = None) -> None:
        super().__init__(reason)
        self.retry_after = retry_after  # seconds


class MessageRejectedError(DeliveryError):
    """The receiver is up, but has rejected this message."""


class UnknownOutcomeError(DeliveryError):
    """One request for several targets was accepted and reported a failure, so some of them may have the message."""


class TargetError(DeliveryError):
    """Individual targets of the receiver failed. `errors` is keyed by target ID."""

    def __init__(self, reason: str, errors: Mapping[str, DeliveryError], retry_after: float | None = None) -> None:
        super().__init__(reason, retry_after)
        self.errors = errors


@dataclass
class DeliveryAttempt:
    """One attempt at a receiver that may have several targets, such as mail recipients or chat channels."""

    is_target_ready: Callable[[str], bool] = lambda target: True
    save_receipt: Callable[[str], None] = lambda receipt: None  # see `Notification.receipts`
    deferred_targets: set[str] = field(default_factory=set)  # output: skipped because they were not ready


class Sender(ABC):
    max_backoff_seconds = 30.0
    max_retry_after_seconds = 3600.0

    @abstractmethod
    def send_notification(self, notification: Notification, attempt: DeliveryAttempt) -> None:
        """Raises DeliveryError."""


def build_response_error(status_code: int, headers: Mapping[str, str]) -> DeliveryError:
    reason = f"HTTP {status_code} {responses.get(status_code, '')}".strip()
    retry_after = parse_retry_after(status_code, headers)
    if retry_after is not None:
        reason += f" with a Retry-After of {retry_after:g} s"
    return (MessageRejectedError if status_code in _REJECTED_STATUS_CODES else DeliveryError)(reason, retry_after)


def format_delivery_error(error: Exception) -> str:
    """Return a text that is safe to log. The message of a library's exception may contain the URL."""
    return str(error) if isinstance(error, DeliveryError) else f"unexpected {type(error).__name__}"


def hash_secret(text: str, salt: str) -> str:
    """Return a short ID that may be stored. PBKDF2 is slow, because `text` may contain a guessable secret."""
    return hashlib.pbkdf2_hmac("sha256", text.encode(), salt.encode(), _HASH_ITERATIONS, dklen=6).hex()


def disable_loggers(*libraries: str) -> None:
    """Discard the log records of `libraries`, which contain receiver URLs and therefore secrets."""
    for name in libraries:
        logger = logging.getLogger(name)
        logger.propagate = False
        logger.handlers = [logging.NullHandler()]


def parse_retry_after(status_code: int, headers: Mapping[str, str]) -> float | None:
    """Return the requested delay in seconds, or None if the response has no valid one.

    A date is compared with the response's `Date` header, so that clock skew does not change the delay.
    """
    if status_code not in _RETRY_AFTER_STATUS_CODES:
        return None
    value = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return float(value)
    if retry_time := parse_http_date(value):
        response_time = parse_http_date(headers.get("Date", "")) or get_system_time()
        return max(0.0, (retry_time - response_time).total_seconds())
    return None


def parse_http_date(value: str) -> datetime | None:
    try:
        parsed = parsedate_to_datetime(value)
    except (ValueError, OverflowError):
        return None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=UTC)
