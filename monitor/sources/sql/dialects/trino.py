"""The Trino dialect. Trino has no read-only session, so only grants can prevent writes."""

import json
from typing import Any

from requests import PreparedRequest, Response, Session
from sqlalchemy import URL, Engine, event

from monitor.errors import SourceError
from monitor.sources.sql.dialects.base import Dialect, get_url_parameters, parse_boolean_parameter

# Policy: a URL with one of these ports defaults to HTTPS.
_HTTPS_PORTS = (443, 8443)
_CREDENTIAL_HEADERS = ("Authorization", "X-Trino-Extra-Credential")
_CREDENTIAL_PARAMETERS = ("access_token", "cert", "externalAuthentication", "extra_credential")


class Trino(Dialect):
    max_literal_bytes = 800_000  # `query.max-length` is 1,000,000 by default
    has_asinh = False
    has_indexes = False

    def build_engine(self) -> Engine:
        parameters = get_url_parameters(self.source.resolved_url)
        verify, allow_insecure_auth = _parse_verify(parameters), _parse_allow_insecure_auth(parameters)

        def add_session(_dialect: Any, _record: Any, _arguments: Any, options: dict[str, Any]) -> None:
            options["http_session"] = _TrinoSession(verify=verify, allow_insecure_auth=allow_insecure_auth)

        engine = super().build_engine()
        event.listen(engine, "do_connect", add_session)
        return engine

    def get_url(self) -> URL:
        return self.source.resolved_url.difference_update_query(["verify", "session_properties"])

    def get_connect_args(self) -> dict[str, Any]:
        properties = _parse_json_object(get_url_parameters(self.source.resolved_url), "session_properties")
        return {
            "timezone": "UTC",
            "http_scheme": _select_http_scheme(self.source.resolved_url),
            "session_properties": {"query_max_run_time": f"{self.timeout_seconds}s"} | properties,
        }

    def cancel_statement(self, connection: Any, cursor: Any) -> None:
        cursor.cancel()

    def build_is_nan_sql(self, value: str) -> str:
        return f"IS_NAN({value})"

    def build_epoch_sql(self, column: str) -> str:
        return f"TO_UNIXTIME(CAST({column} AS TIMESTAMP(6) WITH TIME ZONE))"

    def build_text_epoch_sql(self, column: str) -> str:
        with_space_separator = f"REGEXP_REPLACE({column}, '^(.{{10}})T', '$1 ')"
        return f"TRY({self.build_epoch_sql(with_space_separator)})"


class _TrinoSession(Session):
    """Checks every request, since the server chooses the URL of each result page."""

    def __init__(self, *, verify: bool | str, allow_insecure_auth: bool) -> None:
        super().__init__()
        self.verify = verify
        self._allow_insecure_auth = allow_insecure_auth

    def send(self, request: PreparedRequest, **options: Any) -> Response:
        has_credentials = any(name in request.headers for name in _CREDENTIAL_HEADERS)
        if has_credentials and not self._allow_insecure_auth and not str(request.url).lower().startswith("https:"):
            raise SourceError(
                "Trino returned an http:// URL, and credentials are not sent over plain HTTP. If a proxy terminates "
                "TLS, set http-server.process-forwarded=true on the coordinator."
            )
        if self.verify is not True:
            options["verify"] = self.verify  # REQUESTS_CA_BUNDLE would override the URL's `verify`
        return super().send(request, **options)


def _select_http_scheme(url: URL) -> str:
    """Return the scheme that `url` names; otherwise HTTPS if it has credentials, `verify` or an HTTPS port."""
    parameters = get_url_parameters(url)
    headers = map(str.lower, _parse_json_object(parameters, "http_headers"))
    has_credentials = url.password or parameters.keys() & _CREDENTIAL_PARAMETERS or "authorization" in headers
    needs_https = has_credentials and not _parse_allow_insecure_auth(parameters)
    scheme = "https" if needs_https or "verify" in parameters or url.port in _HTTPS_PORTS else "http"
    for name, value in parameters.items():
        if name.lower() == "ssl":  # as in a JDBC URL
            scheme = "https" if parse_boolean_parameter(name, value) else "http"
        elif name in ("http_scheme", "protocol"):
            scheme = value.lower()
            if scheme not in ("http", "https"):
                raise ValueError(f"the parameter `{name}` must be http or https")
    if needs_https and scheme == "http":
        raise ValueError(
            "it would send credentials over plain HTTP. Use `http_scheme=https`, or add `allow_insecure_auth=true` "
            "if the network encrypts the connection"
        )
    return scheme


def _parse_allow_insecure_auth(parameters: dict[str, str]) -> bool:
    return parse_boolean_parameter("allow_insecure_auth", parameters.get("allow_insecure_auth", "false"))


def _parse_verify(parameters: dict[str, str]) -> bool | str:
    """Return a boolean, or the path of a CA file, which the driver's own syntax encloses in double quotes."""
    value = parameters.get("verify", "").strip('"') or "true"
    try:
        return parse_boolean_parameter("verify", value)
    except ValueError:
        return value


def _parse_json_object(parameters: dict[str, str], name: str) -> dict[str, Any]:
    try:
        value = json.loads(parameters.get(name, "{}"))
    except ValueError:
        value = None
    if not isinstance(value, dict):
        raise ValueError(f'the parameter `{name}` must be a JSON object, such as {{"name": "value"}}')
    return value
