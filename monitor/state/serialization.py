"""The stored format: the mapping of Python identifiers to the names in a state store.

The content of an outbox message is opaque here: `notify.notification` maps it with the same functions.

In the mappings below, a keyword is a Python identifier and its value is the stored name, which never changes.
A mapping that does not match its dataclass or dtype raises TypeError on import.

- To rename a field, column or table attribute, change its keyword.
- To add a field, give it a default in its dataclass and add a keyword. For a column, also add it to `defaults`.
- To remove a field or change its meaning, append a function of `state.upgrades` to the document's `upgrades`.

A loader raises one of DAMAGED_CONTENT_ERRORS for damaged content, and StateError for content from a newer
release: a higher `format_version`, or an unknown field, column or table, which the next write would lose.
"""

import io
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from datetime import datetime
from functools import cached_property
from typing import Any, Generic, TypeVar

import numpy as np
from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from monitor.alerts import state as alert_state
from monitor.alerts.load_delay import LoadDelay
from monitor.alerts.state import AlertState
from monitor.counts import Counts, CountTables, Grid, Layout, Table
from monitor.counts.tables import TABLE_DTYPES, get_key_columns
from monitor.detection.detector import DetectorState
from monitor.errors import StateError
from monitor.results import Alert, Explanation
from monitor.sources.cursor import SyncCursor
from monitor.sources.loss import MassLoss, Retention
from monitor.sources.sql.schema import SourceSchema
from monitor.sources.sql.times import TimeFormat
from monitor.state import upgrades
from monitor.time_utils import Period

_Value = TypeVar("_Value")

DAMAGED_CONTENT_ERRORS = (ValueError, LookupError, TypeError)


@dataclass(frozen=True)
class NotifiedReceivers:
    """The receivers that were notified of a model's firing alerts, and the routing labels that were sent."""

    labels: dict[str, str] = field(default_factory=dict)
    receivers: tuple[str, ...] = ()


def _check_mapping(owner: str, identifiers: Iterable[str], mapped: Iterable[str]) -> None:
    if mismatched := set(identifiers) ^ set(mapped):
        raise TypeError(f"{owner} and its mapping in {__name__} differ in {sorted(mismatched)}")


def _make_newer_release_error(detail: str) -> StateError:
    return StateError(
        f"The state store contains data from a newer release of recall-monitor ({detail}), which was not modified. "
        "Upgrade, or point `state.url` at a new store."
    )


def _check_version(name: str, version: object, max_version: int) -> int:
    if not isinstance(version, int) or version < 1:
        raise ValueError(f"{name} has the invalid format_version {version!r}")
    if version > max_version:
        raise _make_newer_release_error(f"{name} has format version {version}; this release reads up to {max_version}")
    return version


# JSON documents

_STORED_FIELD_NAMES: dict[type, Mapping[str, str]] = {}


def map_fields(cls: type, /, **stored_names: str) -> None:
    """Register the stored name of every field of the dataclass `cls`."""
    _check_mapping(cls.__name__, (declared.name for declared in fields(cls)), stored_names)
    _STORED_FIELD_NAMES[cls] = stored_names
    with_config(ConfigDict(alias_generator=lambda name: stored_names.get(name, name), extra="forbid"))(cls)


map_fields(Period, start="start", end="end")
map_fields(
    AlertState,
    evaluated_until_hour="judged_until",
    reference="reference",
    is_reference_final="reference_is_final",
    episodes="episodes",  # stored empty: they rarely change, so they are a separate document
    rule_states="memory",
    hold_states="hold_states",
    config_hash="config_hash",
    configured_reference="configured_reference",
    explicit_reference="explicit_reference",
    pinned_references="pinned_references",
    rebaselined_at="rebaselined_at",
    rebaseline_request_id="rebaseline_request_id",
)
map_fields(
    alert_state.HoldState,
    pending_since="pending_since",
    pending_count="pending_count",
    last_firing_hour="last_firing_hour",
    ok_hours="ok_hours",
    ok_row_count="ok_row_count",
    recovered_hour="recovered_hour",
    is_relapse="is_relapse",
)
map_fields(
    alert_state.RuleStates,
    collapse="collapse",
    floor="floor",
    labels_stalled="labels_stalled",
    scores_broken="scores_broken",
    flag_rate="flag_rate",
    predictions_stalled="predictions_stalled",
    daily="tuning",
)
map_fields(DetectorState, onset_hours="onsets", recovery_days="recovered")
map_fields(alert_state.LabelsStalledState, load_delays="loads", stalled_hours="stalled", resumed_hours="resumed")
map_fields(alert_state.ScoresBrokenState, intervals="spells", next_hour="next")
map_fields(alert_state.FlagRateState, intervals="spells", fired_hour="fired_at", is_sudden="was_sudden")
map_fields(
    alert_state.PredictionsStalledState, load_delay="loads", stalled_hour="stalled_at", weekly_profile="usual_week"
)
map_fields(alert_state.DailyState, settings="settings")
map_fields(
    LoadDelay,
    daily_waits="daily_waits",
    latest_wait="latest_wait",
    snapshot="snapshot",
    snapshot_end_hour="snapshot_end",
    observed_since_hour="observed_since",
    last_load_hour="loaded_at",
    is_batch="is_batch",
    last_weekday_load_offset="last_weekday_load",
    weekend_load_hour="weekend_load_at",
)
map_fields(
    Alert,
    key="subject",  # a list: [alert name, class, [slice column, slice value]]
    explanation="explanation",
    since="since",
    until="until",
    resolution="resolution",
    unescaped_slice_value="unescaped_slice_value",
    severity="severity",
)
map_fields(Explanation, summary="summary", action="action", cause="cause")
map_fields(NotifiedReceivers, labels="labels", receivers="receivers")
map_fields(Layout, classes="classes", background="background", grid="grid", slices="slices")
map_fields(Grid, score_type="score_type", centre="centre", step="step")
map_fields(
    SyncCursor,
    source_config_hash="origin",
    counting_config_hash="rules",
    schema="shape",
    is_layout_final="is_settled",
    start_hour="start",
    reference="reference",
    last_tick_at="watermark",
    audited_at="audited_at",
    next_audit_at="audit_due",
    round_started_at="round_began",
    round_end_hour="round_position",
    round_step_count="round_steps",
    outcome_cutoff="outcomes_until",
    retention="retention",
)
map_fields(Retention, until_hour="until_hour", mass_loss="mass_loss", peak_counts="peak_counts")
map_fields(
    MassLoss,
    period="period",
    detected_at="detected_at",
    stratum="stratum",
    description="description",
    probe_period="probe_period",
    probe_lost_count="probe_lost_count",
    is_paused="is_paused",
)
map_fields(
    SourceSchema,
    columns="columns",
    time_formats="times",
    text_columns="text_columns",
    is_single_precision="single_precision",
    label_codes="labels",
    decision_codes="decisions",
    unindexed_columns="unindexed",
    has_multiple_outcomes="several_outcomes",
)
map_fields(TimeFormat, kind="kind", units_per_second="per_second", separator="separator")


def _encode_object(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if type(value) not in _STORED_FIELD_NAMES:
        raise TypeError(f"{type(value).__name__} has no mapping in {__name__}")
    return {stored_name: getattr(value, name) for name, stored_name in _STORED_FIELD_NAMES[type(value)].items()}


def _dump_json(value: object) -> str:
    # Not pydantic's encoder, which rejects the lone surrogates that a user's text may contain.
    return json.dumps(value, separators=(",", ":"), default=_encode_object)


@dataclass(frozen=True)
class DocumentFormat(Generic[_Value]):
    """A document is `{"format_version": N, "data": ...}`. Release 0.1.1 wrote the bare data of version 1."""

    name: str
    value_type: type[_Value]
    upgrades: Sequence[Callable[[Any], Any]] = ()  # on parsed JSON: from version 1 to 2, from 2 to 3, ...

    def dump(self, value: _Value) -> str:
        return _dump_json({"format_version": len(self.upgrades) + 1, "data": value})

    def load(self, content: str) -> _Value:
        data, version = json.loads(content), 1
        if isinstance(data, dict) and "format_version" in data:
            version = _check_version(f"`{self.name}`", data["format_version"], len(self.upgrades) + 1)
            data = data.get("data")
        for upgrade in self.upgrades[version - 1 :]:
            data = upgrade(data)
        try:
            return self._adapter.validate_python(data)
        except ValidationError as error:
            problems = error.errors()
            if all(problem["type"] == "unexpected_keyword_argument" for problem in problems):
                field_name = problems[0]["loc"][-1]
                raise _make_newer_release_error(f"`{self.name}` has the unknown field {field_name!r}") from None
            raise

    @cached_property
    def _adapter(self) -> TypeAdapter[_Value]:
        return TypeAdapter(self.value_type)


ALERTS_FORMAT = DocumentFormat("alerts", AlertState, [upgrades.upgrade_alerts_to_version_2])
EPISODES_FORMAT = DocumentFormat("episodes", tuple[Alert, ...], [upgrades.upgrade_episodes_to_version_2])
NOTIFIED_RECEIVERS_FORMAT = DocumentFormat("audience", NotifiedReceivers)
LAYOUT_FORMAT = DocumentFormat("layout", Layout, [upgrades.upgrade_layout_to_version_2])
UNASSIGNED_ROW_COUNTS_FORMAT = DocumentFormat("strays", dict[str, int])
CURSOR_FORMAT = DocumentFormat("cursor", SyncCursor)


def dump_alert_documents(alerts: AlertState, notified_receivers: NotifiedReceivers) -> dict[str, str]:
    return {
        ALERTS_FORMAT.name: ALERTS_FORMAT.dump(replace(alerts, episodes=())),
        EPISODES_FORMAT.name: EPISODES_FORMAT.dump(alerts.episodes),
        NOTIFIED_RECEIVERS_FORMAT.name: NOTIFIED_RECEIVERS_FORMAT.dump(notified_receivers),
    }


def load_alert_documents(documents: Mapping[str, str], model: str) -> tuple[AlertState, NotifiedReceivers]:
    """Alert state cannot be recomputed from the source, so damaged content raises StateError too."""
    try:
        alerts = replace(
            ALERTS_FORMAT.load(documents[ALERTS_FORMAT.name]),
            episodes=EPISODES_FORMAT.load(documents[EPISODES_FORMAT.name]),
        )
        return (
            upgrades.escape_alert_slices(alerts, documents.get(LAYOUT_FORMAT.name, "")),
            NOTIFIED_RECEIVERS_FORMAT.load(documents[NOTIFIED_RECEIVERS_FORMAT.name]),
        )
    except DAMAGED_CONTENT_ERRORS:
        raise StateError(
            f"The state store's alerts for {model!r} are damaged. "
            "Restore a backup, or point `state.url` at a new store."
        ) from None


def dump_count_documents(counts: Counts, cursor: SyncCursor) -> dict[str, str]:
    return {
        LAYOUT_FORMAT.name: LAYOUT_FORMAT.dump(counts.layout),
        UNASSIGNED_ROW_COUNTS_FORMAT.name: UNASSIGNED_ROW_COUNTS_FORMAT.dump(dict(counts.unassigned_row_counts)),
        CURSOR_FORMAT.name: CURSOR_FORMAT.dump(cursor),
    }


def load_count_documents(documents: Mapping[str, str]) -> tuple[Counts, SyncCursor | None] | None:
    """Return the counts without their days and the cursor, or None if the source has never been read.

    The cursor is None if it or the `strays` document is damaged: a rebuild computes both again.
    """
    if LAYOUT_FORMAT.name not in documents:
        return None
    layout = LAYOUT_FORMAT.load(documents[LAYOUT_FORMAT.name])
    try:
        row_counts = UNASSIGNED_ROW_COUNTS_FORMAT.load(documents[UNASSIGNED_ROW_COUNTS_FORMAT.name])
        return Counts(layout, unassigned_row_counts=row_counts), CURSOR_FORMAT.load(documents[CURSOR_FORMAT.name])
    except DAMAGED_CONTENT_ERRORS:
        return Counts(layout), None


# Count tables


@dataclass(frozen=True)
class TableFormat:
    name: str
    column_names: Mapping[str, str]  # stored names, by dtype field
    defaults: Mapping[str, float] = field(default_factory=dict)  # by stored name, for blobs that predate a column

    def describe_columns(self, dtype: np.dtype[np.void]) -> list[tuple[str, str]]:
        """Return the stored name and type of each field of `dtype`."""
        return [(self.column_names[name], dtype[name].str) for name in dtype.names or ()]

    def convert_table(self, stored: Table, dtype: np.dtype[np.void]) -> Table:
        """Convert a table with stored column names to `dtype`, matching the columns by name."""
        if stored.dtype == np.dtype(self.describe_columns(dtype)):
            return stored.view(dtype)
        stored_names = stored.dtype.names or ()
        if unknown := set(stored_names) - set(self.column_names.values()):
            raise _make_newer_release_error(f"the count table `{self.name}` has the unknown column {min(unknown)!r}")
        if missing := set(self.column_names.values()) - {*stored_names, *self.defaults}:
            raise ValueError(f"the count table `{self.name}` lacks the column {min(missing)!r}")
        table = np.zeros(len(stored), dtype)
        for name, stored_name in self.column_names.items():
            table[name] = stored[stored_name] if stored_name in stored_names else self.defaults[stored_name]
        # Rows must be in key order, which changes if the key columns have been reordered.
        keys = [name for name in get_key_columns(table) if self.column_names[name] in stored_names]
        if tuple(self.column_names[name] for name in keys) != stored_names[: len(keys)]:
            return table.take(np.lexsort([table[name] for name in reversed(keys)]))
        return table


def _map_tables(**formats: TableFormat) -> dict[str, TableFormat]:
    """Each keyword is a field of `CountTables`."""
    _check_mapping(CountTables.__name__, (declared.name for declared in fields(CountTables)), formats)
    for attribute, table_format in formats.items():
        _check_mapping(f"The dtype of {attribute}", TABLE_DTYPES[attribute].names or (), table_format.column_names)
    return formats


def _map_columns(**stored_names: str) -> dict[str, str]:
    return stored_names


TABLE_FORMATS = _map_tables(
    labels=TableFormat(
        "labels",
        _map_columns(
            hour="hour",
            lag="lag",
            label="label",
            decision="decision",
            bin="bin",
            row_count="rows",
            weight="weight",
            ipw_sum="reach",
            ipw_squared_sum="reach_squared",
            scored="scored",
            loss="loss",
            brier="brier",
        ),
    ),
    scores=TableFormat(
        "scores",
        _map_columns(
            hour="hour",
            bin="bin",
            of_class="of_class",
            truth="truth",
            flagged="flagged",
            row_count="rows",
            weight="weight",
            ipw_sum="reach",
            score="score",
            low="low",
            high="high",
        ),
    ),
    slices=TableFormat(
        "slices",
        _map_columns(
            hour="hour",
            lag="lag",
            value="value",
            column="column",
            label="label",
            decision="decision",
            row_count="rows",
            weight="weight",
            ipw_sum="reach",
            ipw_squared_sum="reach_squared",
        ),
    ),
    faults=TableFormat("faults", _map_columns(hour="hour", reason="reason", row_count="rows")),
)

_BLOB_VERSION = 2
_VERSION_1_TABLE_NAMES = ("labels", "scores", "slices", "faults")  # consecutive `np.save` arrays, with no header


def dump_count_tables(tables: CountTables) -> bytes:
    """Return one line of JSON that describes the tables, followed by each table's packed rows."""
    descriptions, buffers = [], []
    for attribute, table_format in TABLE_FORMATS.items():
        table = getattr(tables, attribute)
        columns = table_format.describe_columns(table.dtype)
        descriptions.append({"name": table_format.name, "row_count": len(table), "columns": columns})
        buffers.append(table.tobytes())
    header = _dump_json({"format_version": _BLOB_VERSION, "tables": descriptions})
    return b"".join([header.encode(), b"\n", *buffers])


def load_count_tables(blob: bytes) -> CountTables:
    """A table that `blob` predates is empty."""
    try:
        stored = _read_version_1_tables(blob) if blob.startswith(np.lib.format.MAGIC_PREFIX) else _read_tables(blob)
    except (LookupError, TypeError, EOFError) as error:
        raise ValueError("a count blob is malformed") from error
    if unknown := stored.keys() - {table_format.name for table_format in TABLE_FORMATS.values()}:
        raise _make_newer_release_error(f"the count table {min(unknown)!r} is unknown")
    tables = {
        attribute: table_format.convert_table(stored[table_format.name], TABLE_DTYPES[attribute])
        for attribute, table_format in TABLE_FORMATS.items()
        if table_format.name in stored
    }
    return CountTables(**tables)


def _read_version_1_tables(blob: bytes) -> dict[str, Table]:
    stream = io.BytesIO(blob)
    return {name: np.load(stream, allow_pickle=False) for name in _VERSION_1_TABLE_NAMES}


def _read_tables(blob: bytes) -> dict[str, Table]:
    offset = blob.index(b"\n") + 1
    header = json.loads(blob[:offset])
    _check_version("a count blob", header["format_version"], _BLOB_VERSION)
    tables = {}
    for description in header["tables"]:
        dtype = np.dtype([(name, column_type) for name, column_type in description["columns"]])
        byte_count = description["row_count"] * dtype.itemsize
        # Copied, so that the table is writable and can be freed independently of the other tables.
        tables[description["name"]] = np.frombuffer(blob, np.uint8, byte_count, offset).copy().view(dtype)
        offset += byte_count
    if offset != len(blob):
        raise ValueError(f"a count blob has {len(blob)} bytes, but its header describes {offset}")
    return tables
