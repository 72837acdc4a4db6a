"""The settings that only the daemon uses: state store, HTTP server and notification receivers.

A receiver's URL is a secret, so no error message contains it.
"""

import re
from datetime import timedelta
from typing import Annotated, Any, NamedTuple, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, PrivateAttr, SecretStr, field_validator, model_validator

from monitor.config.database import DatabaseAddress, Password
from monitor.config.values import FilePath, Interval, Name, OneOrMore, Section

_LISTEN_ADDRESS_PATTERN = re.compile(
    r"(?:(?:\[(?P<ipv6>[0-9A-Za-z:.%]+)\]|(?P<host>[A-Za-z0-9._-]+)):)?(?P<port>[0-9]{1,5})"
)
_WILDCARD_HOSTS = ("0.0.0.0", "::")
MAX_RECEIVERS = 50  # Policy: per receiver kind.
_HEADER_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_HEADER_VALUE = re.compile(r"[ -~]+")


class ListenAddress(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def parse_listen_address(text: str) -> ListenAddress:
    """Parse `127.0.0.1:9788` or `[::1]:9788`. The host defaults to 127.0.0.1."""
    match = _LISTEN_ADDRESS_PATTERN.fullmatch(text.strip())
    if not match or not 0 < int(match["port"]) < 2**16:
        raise ValueError("write HOST:PORT, such as 127.0.0.1:9788, or 0.0.0.0:9788 for every interface")
    return ListenAddress(match["ipv6"] or match["host"] or "127.0.0.1", int(match["port"]))


class State(DatabaseAddress):
    url: SecretStr = SecretStr("sqlite:///recall-monitor.db")
    """A SQLite or PostgreSQL URL."""


class Tls(Section):
    cert_file: FilePath
    """The certificate and its chain, as PEM."""
    key_file: FilePath
    """Its private key, as PEM with no passphrase."""


class BasicAuth(Password):
    username: Name
    """The user name. The server requires it for all requests except the two probes."""

    @model_validator(mode="after")
    def _validate_credentials(self) -> Self:
        if not self.resolved_password:
            raise ValueError("add a `password` or `password_file` that is not empty")
        if ":" in self.username:
            raise ValueError("basic auth allows no `:` in `username`; remove it")
        return self


class Server(Section):
    listen: Annotated[str, AfterValidator(lambda text: str(parse_listen_address(text)))] = "127.0.0.1:9788"
    """The address of the HTTP server, as HOST:PORT."""
    external_url: str | None = None
    """The public URL of the server, for links in alerts."""
    tls: Tls | None = None
    """Serve HTTPS instead of HTTP."""
    basic_auth: BasicAuth | None = None
    """Require a user name and password."""

    @property
    def base_url(self) -> str:
        """The prefix of links to the server, without a trailing slash."""
        host, port = parse_listen_address(self.listen)
        address = f"localhost:{port}" if host in _WILDCARD_HOSTS else self.listen
        return self.external_url or f"{'https' if self.tls else 'http'}://{address}"

    @field_validator("external_url")
    @classmethod
    def _validate_external_url(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(r"https?://[^\s/?#@]+(/[^\s?#]*)?", url):
            raise ValueError("write a URL such as https://monitor.example.com, with no password or query")
        return url and url.rstrip("/")


class Receiver(Section):
    url: SecretStr
    """The URL of the receiver."""
    name: Name | None = None
    """The name in logs and metrics. Default: the kind and the position in the list, such as `webhook-1`."""
    match: dict[str, Annotated[OneOrMore[str], Field(min_length=1)]] = {}
    """Send only the alerts with these label values, such as `{severity: critical}`."""

    @property
    def plaintext_url(self) -> str:
        return self.url.get_secret_value().strip()

    @model_validator(mode="before")
    @classmethod
    def _expand_url_shorthand(cls, raw_settings: Any) -> Any:
        return {"url": raw_settings} if isinstance(raw_settings, str) else raw_settings

    @field_validator("match")
    @classmethod
    def _validate_match(cls, match: dict[str, tuple[str, ...]]) -> dict[str, tuple[str, ...]]:
        if not set(match.get("severity", ())) <= {"critical", "warning"}:
            raise ValueError("`severity` is `critical` or `warning`")
        return match


class ClientTls(Section):
    ca_file: FilePath | None = None
    """The certificates to trust, as PEM, instead of the default ones."""
    cert_file: FilePath | None = None
    """A client certificate, as PEM."""
    key_file: FilePath | None = None
    """Its private key with no passphrase, unless `cert_file` contains it."""

    @model_validator(mode="after")
    def _require_certificate_for_key(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("`key_file` needs a `cert_file`; add it")
        return self


class HttpReceiver(Receiver):
    basic_auth: BasicAuth | None = None
    """A user name and password."""
    bearer_token: SecretStr | None = None
    """A token for the Authorization header."""
    bearer_token_file: FilePath | None = None
    """A file that contains the token."""
    headers: dict[str, SecretStr] = {}
    """Additional request headers, such as an API key or X-Scope-OrgID."""
    tls: ClientTls = ClientTls()
    """A private certificate authority, or a client certificate."""
    timeout: Interval = timedelta(seconds=10)
    """The request timeout."""

    _headers: dict[str, SecretStr] = PrivateAttr()

    @property
    def request_headers(self) -> dict[str, str]:
        return {name: value.get_secret_value().strip() for name, value in self._headers.items()}

    @field_validator("url")
    @classmethod
    def _validate_http_url(cls, url: SecretStr) -> SecretStr:
        text = url.get_secret_value().strip()
        try:
            parts = urlsplit(text)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or " " in text or not text.isprintable():
            raise ValueError(
                "write a URL such as http://localhost:9093. Put a password that contains @, : or / "
                "under `basic_auth`, and a URL such as slack://... under `apprise`"
            )
        return url

    @model_validator(mode="after")
    def _build_headers(self) -> Self:
        has_url_user = urlsplit(self.plaintext_url).username is not None
        has_auth_header = "authorization" in map(str.lower, self.headers)
        if (
            sum(map(bool, (has_url_user, has_auth_header, self.basic_auth, self.bearer_token, self.bearer_token_file)))
            > 1
        ):
            raise ValueError(
                "give only one of `basic_auth`, `bearer_token`, `bearer_token_file`, "
                "an Authorization header and a user in the URL"
            )
        self._headers = dict(self.headers)
        if self.bearer_token is not None or self.bearer_token_file:
            self._headers["Authorization"] = SecretStr(f"Bearer {self._read_bearer_token()}")
        for name, value in self.request_headers.items():
            if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
                raise ValueError("a header or token must be one line of plain ASCII")
        return self

    def _read_bearer_token(self) -> str:
        token = self.bearer_token.get_secret_value() if self.bearer_token else ""
        if self.bearer_token_file:
            try:
                token = self.bearer_token_file.read_text("utf-8-sig")
            except (OSError, UnicodeError):
                raise ValueError(f"{self.bearer_token_file} is not a readable text file") from None
        if not token.strip():
            raise ValueError("the bearer token is empty; set it, or remove the key")
        return token.strip()


class Webhook(HttpReceiver):
    send_resolved: bool = True
    """Also notify when an alert resolves."""


class Apprise(Receiver):
    send_resolved: bool | None = None
    """Also notify when an alert resolves. Default: true, unless that would page again."""

    @field_validator("url")
    @classmethod
    def _validate_url_scheme(cls, url: SecretStr) -> SecretStr:
        if not re.match(r"\s*[A-Za-z0-9]+://", url.get_secret_value()):
            raise ValueError("write an Apprise URL, such as slack://..., mailtos://... or pagerduty://...")
        return url


class Notify(Section):
    alertmanager: Annotated[OneOrMore[HttpReceiver], Field(max_length=MAX_RECEIVERS)] = ()
    """Every replica of Alertmanager."""
    webhook: Annotated[OneOrMore[Webhook], Field(max_length=MAX_RECEIVERS)] = ()
    """Receivers of Alertmanager's webhook body, version 4."""
    apprise: Annotated[OneOrMore[Apprise], Field(max_length=MAX_RECEIVERS)] = ()
    """Slack, mail, PagerDuty and other services, as Apprise URLs."""

    @property
    def receivers(self) -> list[tuple[str, str, Receiver]]:
        """The kind, name and settings of each receiver."""
        return [
            (kind, receiver.name or f"{kind}-{position}", receiver)
            for kind in type(self).model_fields
            for position, receiver in enumerate(getattr(self, kind), 1)
        ]

    @model_validator(mode="after")
    def _validate_unique_names(self) -> Self:
        names = [name for _, name, _ in self.receivers]
        if duplicate_names := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two receivers are named {duplicate_names[0]!r}; give each its own `name`")
        return self
