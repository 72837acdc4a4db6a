"""The sender for Slack, mail, PagerDuty and the other Apprise services, with their incident options."""

import re
from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from functools import cache, partial
from typing import Any
from urllib.parse import urlencode

from monitor import formatting
from monitor.config.daemon import Apprise
from monitor.errors import ConfigError
from monitor.notify.notification import Notification
from monitor.notify.sender import (
    DeliveryAttempt,
    DeliveryError,
    Sender,
    TargetError,
    UnknownOutcomeError,
    build_response_error,
    disable_loggers,
    hash_secret,
)

_KEY_OPTIONS = ("dedup", "entity_id", "alias")  # the plugins' names for an incident ID
_PRIORITY_OPTIONS = ("priority", "urgency")
# Values for (critical, warning). A plugin gets the first pair that it accepts.
_PRIORITY_SCALES = (("P1", "P3"), (1, 3), ("critical", "medium"), ("high", "medium"), ("high", "low"))
_PROTOCOLS_WITHOUT_RESOLVE = ("spike", "xmatters", "betterstack")
_OPSGENIE_API_PROTOCOLS = ("opsgenie", "jira")
_MIN_SUMMARY_LENGTH = 250  # Policy: characters that truncation leaves
_MENTION_PATTERN = re.compile(r"(?<![A-Za-z0-9])@(?=\w)|<(?=[!@#]|users/)")
_UNIDENTIFIED_TARGET = "unidentified"  # for a failure that the plugin attributes to no single target
_DEBUG_HINT = "`apprise -vv -b test URL` says why"

_response_observer: ContextVar[Callable[[Any], None] | None] = ContextVar("response_observer", default=None)


class AppriseSender(Sender):
    max_backoff_seconds = 300.0  # a mail server locks an account that keeps failing to log in

    def __init__(self, receiver: Apprise) -> None:
        disable_loggers("apprise", "urllib3", "oauthlib", "requests_oauthlib")
        try:
            import apprise
            from apprise.plugins.email import NotifyEmail
            from apprise.utils.parse import parse_qsd
        except ImportError:
            raise ConfigError("Apprise is not installed: pip install 'recall-monitor[apprise]'") from None
        _install_response_hook()
        self._apprise = apprise
        self._url = receiver.plaintext_url
        self._hash_key = cache(partial(hash_secret, salt=self._url))  # a target, such as an ntfy topic, may be a secret
        service = self._create_service({})
        self._is_smtp = isinstance(service, NotifyEmail)
        query = parse_qsd(self._url.partition("?")[2])["qsd"]  # type: ignore[no-untyped-call]
        user_options = [name for name, value in query.items() if value]
        self._incident_options = IncidentOptions(service, user_options)
        self._sends_resolved = receiver.send_resolved
        if self._sends_resolved is None:
            self._sends_resolved = not self._incident_options.resolve_pages_again

    def send_notification(self, notification: Notification, attempt: DeliveryAttempt) -> None:
        if notification.until and not self._sends_resolved:
            return
        service = self._create_service(self._incident_options.build_options(notification))
        if notification.until:
            self._incident_options.prepare_resolve(service)
        if self._is_smtp:
            _separate_mail_recipients(service)
        notify_type = (
            "success"
            if notification.until
            else "failure"
            if notification.labels["severity"] == "critical"
            else "warning"
        )
        title = _format_title(notification)
        body = _format_body(
            notification, max_length=service.body_maxlen - (0 if service.title_maxlen else len(title) + 2)
        )
        tracker = TargetTracker(
            service, notification.receipts, attempt, self._hash_key, shares_connection=self._is_smtp
        )
        # Declared as text, it is escaped for the service's markup language.
        tracker.send_to_targets(
            lambda: self._apprise.Apprise(service).notify(body, title, notify_type, body_format="text")
        )

    def _create_service(self, options: Mapping[str, object]) -> Any:
        url = f"{self._url}{'&' if '?' in self._url else '?'}{urlencode(options)}" if options else self._url
        # With a service timeout, all receivers would share one pool of threads. Each request has a timeout anyway.
        asset = self._apprise.AppriseAsset(
            app_id="recall-monitor", app_desc="recall-monitor", async_mode=False, service_timeout=0
        )
        service = self._apprise.Apprise.instantiate(url, asset=asset)
        if service is None or not service.enabled:
            raise ConfigError("Apprise cannot use this `url`; `apprise -vv --dry-run URL` says why")
        return service


class IncidentOptions:
    """URL options that make a service open and close incidents, derived from those that its plugin declares.

    `user_options` are the names that the URL sets; they are not overridden.
    """

    def __init__(self, service: Any, user_options: Collection[str]) -> None:
        declared = service.template_args
        # With `action=map` and a key for each alert, a success closes the incident that a failure opened.
        has_map_action = "map" in declared.get("action", {}).get("values", ())
        can_close = has_map_action or service.secure_protocol == "amonit"  # Amonit always maps
        self._key_option = next((name for name in _KEY_OPTIONS if can_close and name in declared), None)
        self._uses_opsgenie_api = service.secure_protocol in _OPSGENIE_API_PROTOCOLS
        self._defaults: dict[str, dict[str, object]] = {"critical": {}, "warning": {}}  # by severity
        self.resolve_pages_again = service.secure_protocol in _PROTOCOLS_WITHOUT_RESOLVE
        if not self._key_option:
            return

        def set_default(name: str, critical: object, warning: object) -> None:
            if name not in user_options:
                self._defaults["critical"][name], self._defaults["warning"][name] = critical, warning

        if has_map_action:
            set_default("action", "map", "map")
            self.resolve_pages_again = "action" in user_options and service.action != "map"
        if self._uses_opsgenie_api:  # with a request for each responder, all but the first are duplicates of the alias
            set_default("batch", "yes", "yes")
        for name in _PRIORITY_OPTIONS:
            values = set(declared.get(name, {}).get("values", ()))
            if scale := next((scale for scale in _PRIORITY_SCALES if values.issuperset(scale)), None):
                set_default(name, *scale)

    def build_options(self, notification: Notification) -> dict[str, object]:
        key = {self._key_option: f"recall-monitor-{notification.fingerprint}"} if self._key_option else {}
        return {**self._defaults[notification.labels["severity"]], **key}

    def prepare_resolve(self, service: Any) -> None:
        """Make Opsgenie and Jira close the alert by its alias.

        Their plugins pass the ID of the create request as the alert ID, and send nothing if another instance made
        that request. The alias needs no state, so it also works after a restart.
        """
        if not self._uses_opsgenie_api:
            return
        fetch = service._fetch

        def fetch_by_alias(method: Any, url: str, payload: Any, params: Any = None) -> Any:
            return fetch(method, url, payload, params and {**params, "identifierType": "alias"})

        service.store.get = lambda key, default=None: [service.alias]
        service._fetch = fetch_by_alias


@cache
def _install_response_hook() -> None:
    """Plugins call `requests.post` and return only a boolean, so a response is visible only inside `requests`."""
    import requests

    original_send = requests.Session.send

    def send(session: requests.Session, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        response = original_send(session, request, **options)
        if observer := _response_observer.get():
            observer(response)
            # Otherwise some plugins sleep for the requested time, with no upper bound, on the receiver's thread.
            if response.status_code == requests.codes.too_many_requests:
                raise requests.HTTPError(response=response)
        return response

    requests.Session.send = send  # type: ignore[method-assign,assignment]


class TargetTracker:
    """Determines the result of one attempt for each target of one plugin instance.

    A plugin calls `is_delivered(key)` before it sends to a target and `mark_delivered(key)` after a success. Apprise
    keeps those marks for one `notify()` call. This class replaces both methods, so that marks outlive the call.

    `hash_key` turns the text of a plugin's key into a target ID. `shares_connection` means that the targets use one
    connection, which a failure may close; the targets after a failure then get a new `notify()` call.
    """

    def __init__(
        self,
        service: Any,
        receipts: Collection[str],
        attempt: DeliveryAttempt,
        hash_key: Callable[[str], str],
        shares_connection: bool,
    ) -> None:
        self._shares_connection = shares_connection
        self._service = service
        self._receipts = set(receipts)
        self._attempt = attempt
        self._hash_key = hash_key
        self._keys: dict[str, Any] = {}  # by target ID
        self._in_flight: dict[str, str] = {}  # target IDs by expected receipt
        self._failed_targets: set[str] = set()
        self._request_targets: set[str] = set()  # the targets of the current HTTP request
        self._has_response = False
        self._responses: dict[str, DeliveryError | None] = {}  # the latest by target ID; None is a 2xx
        service.is_delivered, service.mark_delivered = self._should_skip, self._mark_delivered
        service.retry = 0  # Apprise's own retries ignore Retry-After

    def send_to_targets(self, notify: Callable[[], object]) -> None:
        """Call `notify`, and raise DeliveryError unless every ready target has the message."""
        token = _response_observer.set(self._observe_response)
        try:
            if notify():
                return
            # Some plugins stop at the first failure. Each further call skips the targets that have failed.
            while self._in_flight:
                self._failed_targets.update(self._in_flight.values())
                self._in_flight.clear()
                self._request_targets = set()
                if notify():
                    break
        finally:
            _response_observer.reset(token)
        raise self._build_error()

    def _identify_target(self, key: Any, per_message: bool) -> tuple[str | None, str]:
        """Return the target ID and the receipt. The ID is None for a key that is only a part of the message."""
        piece_index, _ = self._service._slot(key, per_message)
        suffix = f"/{piece_index or 0}"
        if type(key) is object:  # Apprise's sentinel for one piece of a split message
            return None, suffix
        digest = self._hash_key(repr(key))
        if isinstance(key, tuple) and any(known in key for known in self._keys.values()):  # ("image", target)
            return None, digest + suffix
        self._keys[digest] = key
        return digest, digest + suffix if piece_index else digest

    def _should_skip(self, key: Any, per_message: bool = False) -> bool:
        target, receipt = self._identify_target(key, per_message)
        if receipt in self._receipts or target in self._failed_targets:
            return True
        if target is None:
            return False
        if target in self._attempt.deferred_targets or not self._attempt.is_target_ready(target):
            self._attempt.deferred_targets.add(target)
            return True
        if self._shares_connection and self._in_flight:
            return True
        if self._has_response:
            self._request_targets, self._has_response = set(), False
        self._request_targets.add(target)
        self._in_flight[receipt] = target
        return False

    def _mark_delivered(self, key: Any, per_message: bool = False) -> None:
        if type(key) is object and self._keys:
            return  # the piece's targets have their own receipts, and some may have been skipped
        target, receipt = self._identify_target(key, per_message)
        if target in self._failed_targets or target in self._attempt.deferred_targets:
            return
        self._in_flight.pop(receipt, None)
        self._receipts.add(receipt)
        self._attempt.save_receipt(receipt)

    def _observe_response(self, response: Any) -> None:
        error = None if response.ok else build_response_error(response.status_code, response.headers)
        self._responses |= dict.fromkeys(self._request_targets or [_UNIDENTIFIED_TARGET], error)
        self._has_response = True

    def _build_error(self) -> DeliveryError:
        name = self._service.service_name
        failed_targets = sorted(self._failed_targets) or [_UNIDENTIFIED_TARGET]
        default_error = DeliveryError(_DEBUG_HINT)
        errors = {target: self._responses.get(target) or default_error for target in failed_targets}
        target_count = max(len(self._service), len(getattr(self._service, "targets", None) or ()))
        accepted = [target for target in errors if self._responses.get(target, default_error) is None]
        if accepted and target_count > max(len(self._keys), 1):
            reason = f"{name} reported a failure without identifying the target; {_DEBUG_HINT}"
            errors = {target: error for target, error in errors.items() if target not in accepted}
            return TargetError(reason, errors | {_UNIDENTIFIED_TARGET: UnknownOutcomeError(reason)})

        reasons = "; ".join(sorted({str(error) for error in errors.values()}))
        scope = f" for {len(errors)} of {len(self._keys)} targets" if len(self._keys) > 1 else ""
        reason = f"{name} failed{scope}: {reasons}"
        shared_error = self._responses.get(_UNIDENTIFIED_TARGET) or default_error  # of a login request, for example
        if self._keys:
            return TargetError(reason, errors, shared_error.retry_after)
        return type(shared_error)(reason, shared_error.retry_after)


def _separate_mail_recipients(service: Any) -> None:
    """Make each `cc` and `bcc` address of an SMTP plugin a target.

    Apprise adds them to every target's envelope. A retry would repeat their copy, and one refused address would
    fail every target.
    """
    addresses = (service.cc | service.bcc) - {address for _, address in service.targets}
    service.targets += [(service.names.get(address, False), address) for address in sorted(addresses)]
    service.cc, service.bcc = set(), set()


def _format_title(notification: Notification) -> str:
    labels = notification.labels
    subjects = [formatting.format_name(labels["model"])]
    if labels.get("class", "positive") != "positive":
        subjects.append(f"class {formatting.format_name(labels['class'])}")
    if "slice" in labels:
        subjects.append(formatting.format_slice_name(labels["slice"], labels.get("slice_value", "")))
    status = "RESOLVED" if notification.until else labels["severity"].upper()
    return _escape_mentions(f"[{status}] {labels['alertname']}: {', '.join(subjects)}")


def _format_body(notification: Notification, max_length: int) -> str:
    """Truncate the summary so that the body, with the action and the links, fits in `max_length` characters."""
    if notification.until:
        prefix = " ".join(
            filter(
                None,
                [f"Ended {formatting.format_datetime(notification.until)}.", notification.note, "While it fired: "],
            )
        )
        lines: list[str | None] = []
    else:
        prefix = ""
        lines = [notification.cause and f"Cause: {notification.cause}", f"Next step: {notification.action}"]
    details = _escape_mentions(
        "\n".join(filter(None, [*lines, f"Fired: {formatting.format_datetime(notification.since)}"]))
    )
    details += f"\nStatus: {notification.status_url}\nRunbook: {notification.runbook_url}"
    summary_limit = max(_MIN_SUMMARY_LENGTH, max_length - len(details) - 1)
    return formatting.truncate_text(_escape_mentions(prefix + notification.summary), summary_limit) + f"\n{details}"


def _escape_mentions(text: str) -> str:
    """Chat services notify every member for a slice named `@channel`, even in plain text."""
    return _MENTION_PATTERN.sub("\\g<0>\N{ZERO WIDTH SPACE}", text)
