"""The MySQL and MariaDB dialect, on PyMySQL. URL parameters such as `ssl-mode` follow the `mysql` client."""

import difflib
import re
import ssl
from pathlib import Path
from typing import Any

from sqlalchemy import URL, NullPool, create_engine

from monitor.sources.sql.dialects.base import (
    CANCEL_TIMEOUT_SECONDS,
    CONNECT_TIMEOUT_SECONDS,
    SOCKET_GRACE_SECONDS,
    Dialect,
    SqlValue,
    get_url_parameters,
    parse_boolean_parameter,
)

_SSL_MODES = ("DISABLED", "PREFERRED", "REQUIRED", "VERIFY_CA", "VERIFY_IDENTITY")
_SSL_MODE_ALIASES = {
    "DISABLE": "DISABLED",
    "PREFER": "PREFERRED",
    "REQUIRE": "REQUIRED",
    "VERIFY_FULL": "VERIFY_IDENTITY",
}
_TLS_VERSIONS = {"TLSv1.2": ssl.TLSVersion.TLSv1_2, "TLSv1.3": ssl.TLSVersion.TLSv1_3}
_TLS_PATHS = ("ssl_ca", "ssl_capath", "ssl_cert", "ssl_key", "ssl_crl", "ssl_crlpath")
_TLS_OPTIONS = (*_TLS_PATHS, "ssl_key_password", "ssl_cipher", "tls_version")
_TLS_FLAGS = (
    *("ssl", "use_ssl", "ssl_disabled", "ssl_check_hostname"),
    *("ssl_verify_cert", "ssl_verify_identity", "ssl_verify_server_cert"),
)
_INTEGER_PARAMETERS = ("port", "connect_timeout", "read_timeout", "write_timeout", "max_allowed_packet", "client_flag")
_BOOLEAN_PARAMETERS = ("autocommit", "binary_prefix", "local_infile", "use_unicode")
_STRING_PARAMETERS = (
    *("host", "user", "password", "passwd", "database", "db", "unix_socket", "bind_address", "program_name"),
    *("charset", "collation", "sql_mode", "init_command", "read_default_file", "read_default_group"),
)
_KNOWN_PARAMETERS = (
    "ssl_mode",
    *_TLS_OPTIONS,
    *_TLS_FLAGS,
    *_INTEGER_PARAMETERS,
    *_BOOLEAN_PARAMETERS,
    *_STRING_PARAMETERS,
)

# Derived: the protocol's type code of TIMESTAMP, and the largest LIMIT.
_TIMESTAMP_TYPE, _MAX_ROW_COUNT = 7, 2**64 - 1
_UTC_OFFSET_PATTERN = " ?(Z|UTC|[+-][0-9][0-9](:?[0-9][0-9])?)$"
_NUMBER_PATTERN = "^ *[-+]?([0-9]+[.]?[0-9]*|[.][0-9]+)([eE][-+]?[0-9]+)? *$"


class MySQL(Dialect):
    has_asinh = False
    has_backslash_escapes = True
    allows_invalid_utf8 = True
    optimization_fence = f" LIMIT {_MAX_ROW_COUNT}"
    max_parallel_queries = 2
    list_tables_sql = "SHOW TABLES"

    def get_url(self) -> URL:
        return self.source.resolved_url.set(query={})

    def get_connect_args(self) -> dict[str, Any]:
        required = {"read_timeout": int(self.timeout_seconds) + SOCKET_GRACE_SECONDS, "charset": "utf8mb4"}
        return {"connect_timeout": CONNECT_TIMEOUT_SECONDS} | _build_connect_args(self.source.resolved_url) | required

    def configure_session(self, cursor: Any) -> None:
        if "MariaDB" in cursor.connection.get_server_info():
            settings = f"max_statement_time = {self.timeout_seconds}, join_cache_level = 4"  # 4 allows hash joins
        else:
            settings = f"max_execution_time = {int(self.timeout_seconds * 1000)}"
        cursor.execute("SET SESSION TRANSACTION READ ONLY")
        cursor.execute(
            f"SET SESSION {settings}, time_zone = '+00:00', sql_select_limit = {_MAX_ROW_COUNT}, "
            "sql_mode = REPLACE(@@sql_mode, 'NO_BACKSLASH_ESCAPES', '')"
        )

    def cancel_statement(self, connection: Any, cursor: Any) -> None:
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), CANCEL_TIMEOUT_SECONDS)
        engine = create_engine(self.get_url(), poolclass=NullPool, connect_args=self.get_connect_args() | timeouts)
        with engine.connect() as control_connection:
            control_connection.exec_driver_sql(f"KILL QUERY {connection.thread_id()}")

    def quote_identifier(self, name: str) -> str:
        return "`" + name.replace("`", "``") + "`"

    def build_double_sql(self, value: str) -> str:
        return f"({value} + 0e0)"

    def build_number_sql(self, column: str, is_text: bool) -> str:
        value = self.build_double_sql(column)
        return f"CASE WHEN {column} REGEXP '{_NUMBER_PATTERN}' THEN {value} END" if is_text else value

    def build_text_sql(self, column: str) -> str:
        # As bytes: every collation merges some values, if only by their trailing spaces.
        # A binary column is not converted, which would replace its invalid UTF-8 by `?` or NULL.
        converted = f"CAST(CONVERT({column} USING utf8mb4) AS BINARY)"
        return f"IF(CHARSET({column}) = 'binary', CAST({column} AS BINARY), {converted})"

    def build_equality_sql(self, column: str, value: SqlValue) -> str:
        # The default collations ignore accents.
        return super().build_equality_sql(self.build_text_sql(column) if isinstance(value, str) else column, value)

    def build_grouping_sql(self, column: str) -> str:
        return f"{column}, {self.build_text_sql(column)}"

    def _quote_text(self, text: str) -> str:
        return self._enclose_text(text, "'").replace("\0", "\\0")

    def is_instant_type(self, type_code: Any) -> bool:
        return bool(type_code == _TIMESTAMP_TYPE)

    def build_epoch_sql(self, column: str) -> str:
        return f"(TIMESTAMPDIFF(MICROSECOND, '1970-01-01 00:00:00', {column}) / 1e6)"

    def build_text_epoch_sql(self, column: str) -> str:
        time_of_day = f"SUBSTR({column}, 12)"
        local = f"CONCAT(LEFT({column}, 10), ' ', REGEXP_REPLACE({time_of_day}, '{_UTC_OFFSET_PATTERN}', ''))"
        hhmm = f"RPAD(REPLACE(REGEXP_SUBSTR({time_of_day}, '[+-][0-9:]+$'), ':', ''), 5, '0')"
        offset = f"COALESCE(TIME_TO_SEC({hhmm} * 100), 0)"
        return f"({self.build_epoch_sql(f'CAST(TRIM({local}) AS DATETIME(6))')} - {offset})"


def _build_connect_args(url: URL) -> dict[str, Any]:
    """Return the arguments of `pymysql.connect` for the query of `url`. Raises ValueError for an invalid one."""
    raw_parameters = get_url_parameters(url)
    parameters = {_normalize_name(name): value for name, value in raw_parameters.items()}
    arguments: dict[str, Any] = {name: parameters[name] for name in _STRING_PARAMETERS if name in parameters}
    arguments |= {
        name: parse_boolean_parameter(name, parameters[name]) for name in _BOOLEAN_PARAMETERS if name in parameters
    }
    for name in parameters.keys() & _INTEGER_PARAMETERS:
        if not parameters[name].isdecimal():
            raise ValueError(f"the parameter `{name}` must be an integer")
        arguments[name] = int(parameters[name])

    # PyMySQL's own names for the CA parameters also verify the host name.
    mode = _get_ssl_mode(parameters, verifies_identity=bool(raw_parameters.keys() & {"ssl_ca", "ssl_capath"}))
    if mode == "DISABLED":
        arguments["ssl_disabled"] = True
    elif mode != "PREFERRED" or "ssl_cert" in parameters:  # PyMySQL defaults to PREFERRED, without a certificate
        arguments["ssl"] = _create_ssl_context(mode, parameters)
    return arguments


def _normalize_name(name: str) -> str:
    """Return the entry of _KNOWN_PARAMETERS for `name`, ignoring case, hyphens and underscores."""
    known_names = {known.replace("_", ""): known for known in _KNOWN_PARAMETERS}
    key = re.sub("[-_]", "", name).lower()
    if key in known_names:
        return known_names[key]
    matches = difflib.get_close_matches(key, known_names, n=1, cutoff=0.75)
    hint = f"Did you mean `{known_names[matches[0]].replace('_', '-')}`?" if matches else "Remove it."
    raise ValueError(f"`{name}` is not a parameter of a MySQL URL. {hint}")


def _get_ssl_mode(parameters: dict[str, str], *, verifies_identity: bool) -> str:
    if "ssl_mode" in parameters:
        mode = parameters["ssl_mode"].upper().replace("-", "_")
        mode = _SSL_MODE_ALIASES.get(mode, mode)
        if mode not in _SSL_MODES:
            raise ValueError(f"`ssl-mode` is {parameters['ssl_mode']!r}; expected one of {', '.join(_SSL_MODES)}")
        return mode
    flags = {name: parse_boolean_parameter(name, parameters[name]) for name in _TLS_FLAGS if name in parameters}
    is_enabled = flags.get("ssl", flags.get("use_ssl"))
    if flags.get("ssl_disabled") or is_enabled is False:
        return "DISABLED"
    if flags.get("ssl_verify_identity") or flags.get("ssl_verify_server_cert") or flags.get("ssl_check_hostname"):
        return "VERIFY_IDENTITY"
    if parameters.keys() & {"ssl_ca", "ssl_capath"} or flags.get("ssl_verify_cert"):
        is_host_name_exempt = False in (flags.get("ssl_check_hostname"), flags.get("ssl_verify_identity"))
        return "VERIFY_IDENTITY" if verifies_identity and not is_host_name_exempt else "VERIFY_CA"
    is_required = is_enabled or "ssl_check_hostname" in flags or parameters.keys() & _TLS_OPTIONS
    return "REQUIRED" if is_required else "PREFERRED"


def _create_ssl_context(mode: str, parameters: dict[str, str]) -> ssl.SSLContext:
    paths = {name: Path(parameters[name]).expanduser() for name in _TLS_PATHS if name in parameters}
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = mode == "VERIFY_IDENTITY"
    if not mode.startswith("VERIFY"):
        context.verify_mode = ssl.CERT_NONE
    elif not paths.keys() & {"ssl_ca", "ssl_capath"}:
        if mode == "VERIFY_CA":  # anyone can obtain a certificate from one of the system's authorities
            raise ValueError("`ssl-mode=VERIFY_CA` needs `ssl-ca` or `ssl-capath`")
        context.load_default_certs()
    if paths.keys() & {"ssl_crl", "ssl_crlpath"}:
        context.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    for name, path in paths.items():
        try:
            path.stat()
            if name == "ssl_cert":
                # An empty password, or OpenSSL would prompt for one on the terminal.
                context.load_cert_chain(path, paths.get("ssl_key"), parameters.get("ssl_key_password", ""))
            elif name.endswith("path"):
                context.load_verify_locations(capath=path)
            elif name != "ssl_key":
                context.load_verify_locations(cafile=path)
        except OSError as error:
            names = "`ssl-cert` with `ssl-key`" if name == "ssl_cert" else f"`{name.replace('_', '-')}`"
            raise ValueError(f"{names} could not be loaded from {path}: {error.strerror}") from None
    if "ssl_cipher" in parameters:
        try:
            context.set_ciphers(parameters["ssl_cipher"])
        except ssl.SSLError:
            raise ValueError(f"`ssl-cipher` {parameters['ssl_cipher']!r} names no supported cipher") from None
    if "tls_version" in parameters:
        listed_names = parameters["tls_version"].replace(" ", "").split(",")
        versions = [version for name, version in _TLS_VERSIONS.items() if name in listed_names]
        if not versions:
            raise ValueError(f"`tls-version` must list {' or '.join(_TLS_VERSIONS)}")
        context.minimum_version, context.maximum_version = min(versions), max(versions)
    return context
