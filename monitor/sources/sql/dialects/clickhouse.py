"""The ClickHouse dialect. It overrides every profile setting that could make the counts partial or wrong."""

import re
import uuid
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from sqlalchemy import URL, NullPool, create_engine

from monitor.config import Source
from monitor.errors import SourceError
from monitor.sources.sql.dialects.base import (
    CANCEL_TIMEOUT_SECONDS,
    SOCKET_GRACE_SECONDS,
    Dialect,
    FetchedRows,
    SqlValue,
    get_url_parameters,
    parse_boolean_parameter,
)
from monitor.sources.sql.query_result import decode_text

_OVERFLOW_MODES = (
    *(f"{stage}_overflow_mode" for stage in ("read", "group_by", "sort", "result", "timeout", "set", "join")),
    *("transfer_overflow_mode", "distinct_overflow_mode", "read_overflow_mode_leaf", "timeout_overflow_mode_leaf"),
)
_REQUIRED_SETTINGS = {
    # With any other value of this first group, a query returns a partial result and no error.
    **dict.fromkeys(_OVERFLOW_MODES, "throw"),
    "skip_unavailable_shards": "0",
    "distributed_group_by_no_merge": "0",
    "partial_result_on_first_cancel": "0",
    "limit": "0",
    "offset": "0",
    # These determine the semantics of the query.
    "join_use_nulls": "1",  # otherwise a prediction with no outcome would get the label 0
    "join_default_strictness": "ALL",
    "empty_result_for_aggregation_by_empty_set": "0",
    "prefer_column_name_to_alias": "1",
    "precise_float_parsing": "1",
    "session_timezone": "UTC",
    "use_query_cache": "0",
    # A prediction and its outcome may be on different shards, so every shard needs the whole right-hand side.
    "distributed_product_mode": "global",
    "prefer_global_in_and_join": "1",
}
_STRING_OR_COMMENT_PATTERN = r"'(?:[^'\\]|\\.)*+'|--[^\n]*+|/\*.*?\*/"
_INLINE_SETTING_PATTERN = re.compile(
    rf"{_STRING_OR_COMMENT_PATTERN}|\b(\w+_overflow_mode\w*|skip_unavailable_shards)[`\"]?\s*=\s*'?(\w+)'?", re.DOTALL
)


class _ProfileSetting(NamedTuple):
    value: str
    is_readonly: bool


class ClickHouse(Dialect):
    double_type = "Nullable(Float64)"
    text_type = "Nullable(String)"
    has_backslash_escapes = True
    allows_invalid_utf8 = True
    max_literal_bytes = 200_000  # the embedded engine keeps its default `max_query_size` of 256 KiB
    has_indexes = False
    list_tables_sql = "SHOW TABLES"

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._settings_by_client: WeakKeyDictionary[Any, dict[str, str]] = WeakKeyDictionary()

    def get_url(self) -> URL:
        url = self.source.resolved_url.difference_update_query(["query_limit"])  # the driver would append a LIMIT
        if secure := get_url_parameters(url).get("secure"):  # the driver reads `secure=1` as false
            url = url.update_query_dict({"secure": str(parse_boolean_parameter("secure", secure)).lower()})
        return url

    def get_connect_args(self) -> dict[str, Any]:
        return (
            {"send_receive_timeout": int(self.timeout_seconds) + SOCKET_GRACE_SECONDS}
            if self.source.resolved_url.host
            else {}
        )

    def execute_query(self, cursor: Any, sql: str) -> FetchedRows:
        result = self._execute_undecoded(cursor, sql)
        rows = [tuple(decode_text(item) if isinstance(item, bytes) else item for item in row) for row in result.rows]
        return result._replace(rows=rows)

    def stream_rows(self, cursor: Any, sql: str) -> Iterable[tuple[Any, ...]]:
        return self._execute_undecoded(cursor, sql).rows

    def _execute_undecoded(self, cursor: Any, sql: str) -> FetchedRows:
        """Return text as bytes. The driver's decoding would return invalid UTF-8 as hexadecimal text."""
        _check_inline_settings(sql)
        client, cursor.query_id = cursor.client, str(uuid.uuid4())
        if client not in self._settings_by_client:
            self._settings_by_client[client] = _build_query_settings(_fetch_profile(client), self.timeout_seconds)
        settings = self._settings_by_client[client] | {"query_id": cursor.query_id}
        result = client.query(sql, settings=settings, query_formats={"String": "bytes"})
        return FetchedRows(
            column_names=list(result.column_names),
            column_types=[column_type.name for column_type in result.column_types],
            rows=result.result_rows,
        )

    def cancel_statement(self, connection: Any, cursor: Any) -> None:
        timeouts = dict.fromkeys(self.get_connect_args(), CANCEL_TIMEOUT_SECONDS)
        with create_engine(self.get_url(), poolclass=NullPool, connect_args=timeouts).connect() as control_connection:
            control_connection.exec_driver_sql(f"KILL QUERY WHERE query_id = '{cursor.query_id}' ASYNC")

    def build_literal(self, value: SqlValue) -> str:
        return self.build_text_literal(value) if isinstance(value, str) else super().build_literal(value)

    def build_text_literal(self, value: str | bytes) -> str:
        # The driver searches a statement for keywords and comments, so spaces and punctuation are escaped too.
        data = value.encode() if isinstance(value, str) else value
        return "'" + re.sub(rb"[^\w.:-]", lambda match: b"\\x%02x" % match[0][0], data).decode() + "'"

    def build_number_sql(self, column: str, is_text: bool) -> str:
        return f"toFloat64OrNull(trimBoth({column}))" if is_text else self.build_double_sql(column)

    def build_is_nan_sql(self, value: str) -> str:
        return f"isNaN({value})"

    def is_instant_type(self, type_code: Any) -> bool:
        return "DateTime" in type_code

    def build_epoch_sql(self, column: str) -> str:
        return f"(toUnixTimestamp64Micro(toDateTime64({column}, 6, 'UTC')) / 1e6)"

    def build_text_epoch_sql(self, column: str) -> str:
        return self.build_epoch_sql(f"parseDateTime64BestEffortOrNull({column}, 6, 'UTC')")

    def build_timestamp_literal(self, time: datetime) -> str:
        return f"toDateTime64('{time:%Y-%m-%d %H:%M:%S}', 0, 'UTC')"


def _fetch_profile(client: Any) -> dict[str, _ProfileSetting]:
    """Return the session's settings by name, or an empty dict if they truncate this query too."""
    # In one row, because `limit` and `result_overflow_mode` can truncate the driver's own list.
    rows = client.query("SELECT groupArray((name, value, readonly)) FROM system.settings").result_rows
    profile = {name: _ProfileSetting(value, bool(readonly)) for row in rows for name, value, readonly in row[0]}
    return profile if profile.keys() >= {"readonly", "limit", "offset"} else {}


def _build_query_settings(profile: Mapping[str, _ProfileSetting], timeout_seconds: float) -> dict[str, str]:
    """Return the settings to send. Raises SourceError if a required one has another value and cannot be changed."""
    required = _REQUIRED_SETTINGS | {name: "throw" for name in profile if "_overflow_mode" in name}
    optional = {"readonly": "2", "max_execution_time": f"{timeout_seconds:g}", "max_query_size": str(2**24)}
    if not profile:
        return required | optional  # the server rejects those that the user may not change
    is_locked = profile["readonly"].value == "1"
    if profile["readonly"].value != "0":
        del optional["readonly"]
    # An older server lacks some of the settings.
    supported = {name: value for name, value in (required | optional).items() if name in profile}
    conflicts = [
        f"{name} = {value if value.isdecimal() else repr(value)}"
        for name, value in supported.items()
        if name in required and profile[name].is_readonly and profile[name].value != value
    ]
    if conflicts:
        reason = "has readonly = 1. Give it readonly = 2, or set" if is_locked else "may not change a setting. Set"
        raise SourceError(
            f"ClickHouse could return partial or wrong counts, as its user {reason} in its profile: "
            f"{', '.join(conflicts)}."
        )
    return {name: value for name, value in supported.items() if not profile[name].is_readonly}


def _check_inline_settings(sql: str) -> None:
    """Raise SourceError if a SETTINGS clause in the user's `query`, which overrides ours, allows a partial result."""
    for name, value in _INLINE_SETTING_PATTERN.findall(sql):
        if name and value.lower() not in ("throw", "0", "false"):
            raise SourceError(f"The `query` sets {name} = {value}, which allows partial counts. Remove that setting.")
