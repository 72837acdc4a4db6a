"""The senders that post JSON over HTTP: to a webhook, and to Alertmanager."""

import json
import os
import socket
import ssl
import time
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any
from urllib.parse import urlsplit

import httpx

from monitor.config.daemon import HttpReceiver, Webhook
from monitor.errors import ConfigError
from monitor.notify.notification import Notification
from monitor.notify.sender import (
    DeliveryAttempt,
    DeliveryError,
    Sender,
    build_response_error,
    disable_loggers,
    parse_http_date,
)
from monitor.time_utils import format_iso, get_system_time

ALERTMANAGER_TTL = timedelta(minutes=4)  # Policy: Alertmanager resolves an alert that is not resent within this
_MAX_CLOCK_SKEW = ALERTMANAGER_TTL / 8  # Policy: above it, a batch is resent with corrected times
_ZERO_TIMESTAMP = "0001-01-01T00:00:00Z"  # the `endsAt` of a firing alert in Alertmanager's webhook format
_ALERTS_PATH = "/api/v2/alerts"
_ALERTS_PER_REQUEST = 64  # Policy: bounds the size of a request


class _HttpSender(Sender):
    def __init__(self, receiver: HttpReceiver) -> None:
        disable_loggers("httpx", "httpcore")
        self._receiver = receiver
        self._tls_context = _create_tls_context(receiver)

    def _post_json(self, url: str, body: object) -> httpx.Headers:
        receiver, credentials = self._receiver, self._receiver.basic_auth
        headers = httpx.Headers({"Content-Type": "application/json", "User-Agent": "recall-monitor"})
        headers.update(receiver.request_headers)
        auth = (credentials.username, credentials.resolved_password or "") if credentials else None
        try:
            # Streamed, so that a body which never ends is never read.
            with (
                httpx.Client(verify=self._tls_context, timeout=receiver.timeout.total_seconds(), auth=auth) as client,
                client.stream("POST", url, content=json.dumps(body), headers=headers) as response,
            ):
                if not response.is_success:
                    raise build_response_error(response.status_code, response.headers)
                return response.headers
        except httpx.TimeoutException:
            raise DeliveryError(f"no response within {receiver.timeout.total_seconds():g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, OSError) as error:
            raise DeliveryError(_describe_connection_error(error)) from None


class WebhookSender(_HttpSender):
    def __init__(self, receiver: Webhook, name: str) -> None:
        super().__init__(receiver)
        self._name = name
        self._sends_resolved = receiver.send_resolved

    def send_notification(self, notification: Notification, attempt: DeliveryAttempt) -> None:
        if notification.until and not self._sends_resolved:
            return
        status = "resolved" if notification.until else "firing"
        alert = _build_alert_payload(
            notification,
            format_iso(notification.since),
            format_iso(notification.until) if notification.until else _ZERO_TIMESTAMP,
        )
        pairs = ", ".join(f"{name}={json.dumps(text)}" for name, text in sorted(notification.labels.items()))
        body = {
            "version": "4",
            "groupKey": f"{{}}:{{{pairs}}}",
            "truncatedAlerts": 0,
            "status": status,
            "receiver": self._name,
            "groupLabels": notification.labels,
            "commonLabels": notification.labels,
            "commonAnnotations": notification.annotations,
            "externalURL": notification.base_url,
            "alerts": [{"status": status, **alert, "fingerprint": notification.fingerprint}],
        }
        self._post_json(self._receiver.plaintext_url, body)


class AlertmanagerSender(_HttpSender):
    """Alertmanager compares `endsAt` with its own clock, so timestamps use that clock.

    Otherwise a clock that is five minutes slow would resolve every alert as it is sent.
    """

    max_retry_after_seconds = ALERTMANAGER_TTL.total_seconds() / 2  # a longer delay would let firing alerts expire

    def __init__(self, receiver: HttpReceiver) -> None:
        super().__init__(receiver)
        parts = urlsplit(receiver.plaintext_url)
        self._url = parts._replace(path=parts.path.rstrip("/").removesuffix(_ALERTS_PATH) + _ALERTS_PATH).geturl()
        self._set_server_time(get_system_time())

    def send_notification(self, notification: Notification, attempt: DeliveryAttempt) -> None:
        self.send_batch([notification])

    def send_batch(self, notifications: Sequence[Notification]) -> None:
        for start in range(0, len(notifications), _ALERTS_PER_REQUEST):
            batch = notifications[start : start + _ALERTS_PER_REQUEST]
            if self._post_and_compare_clocks(batch) > _MAX_CLOCK_SKEW:
                self._post_and_compare_clocks(batch)

    def _post_and_compare_clocks(self, notifications: Sequence[Notification]) -> timedelta:
        """Return the absolute difference between the response's `Date` and the estimated server time."""
        now = self._get_server_time()
        alerts = []
        for notification in notifications:
            end = min(notification.until, now) if notification.until else now + ALERTMANAGER_TTL
            alerts.append(
                _build_alert_payload(notification, format_iso(min(notification.since, now, end)), format_iso(end))
            )
        headers = self._post_json(self._url, alerts)
        expected = self._get_server_time()
        if server_time := parse_http_date(headers.get("Date", "")):
            self._set_server_time(server_time)
            return abs(server_time - expected)
        return timedelta(0)

    def _set_server_time(self, now: datetime) -> None:
        self._clock_start = now - timedelta(seconds=time.monotonic())

    def _get_server_time(self) -> datetime:
        return self._clock_start + timedelta(seconds=time.monotonic())


def _build_alert_payload(notification: Notification, start: str, end: str) -> dict[str, Any]:
    return {
        "labels": notification.labels,
        "annotations": notification.annotations,
        "startsAt": start,
        "endsAt": end,
        "generatorURL": notification.status_url,
    }


def _create_tls_context(receiver: HttpReceiver) -> ssl.SSLContext:
    tls = receiver.tls
    if urlsplit(receiver.plaintext_url).scheme == "http":
        return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, so no certificates are loaded
    try:
        if tls.ca_file:
            context = ssl.create_default_context(cafile=tls.ca_file)
        else:
            context = httpx.create_ssl_context()
            context.load_default_certs()  # a private CA may be in the system trust store
        if tls.cert_file:
            context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    except OSError:
        raise ConfigError("`tls` must name readable PEM files, and a key with no passphrase") from None
    return context


def _describe_connection_error(error: BaseException) -> str:
    """Return a fixed text for the cause of `error`, whose own message may contain the URL."""
    cause: BaseException | None = error
    while cause:
        if isinstance(cause, ssl.SSLCertVerificationError):
            return "its certificate is not trusted, or is for another name; see `tls.ca_file`"
        if isinstance(cause, ssl.SSLError):
            return "the TLS handshake failed"
        if isinstance(cause, socket.gaierror):
            return "its host name cannot be resolved"
        if isinstance(cause, OSError) and cause.errno:
            return os.strerror(cause.errno).lower()
        cause = cause.__cause__ or cause.__context__
    return f"the request failed ({type(error).__name__})"
