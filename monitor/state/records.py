"""Reads, writes and expires the rows of one model, inside the caller's transaction."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from uuid import uuid4

from sqlalchemy import Connection, delete, insert, select, update

from monitor.alerts.state import AlertState
from monitor.counts import Counts, CountsChange
from monitor.sources.cursor import SyncCursor, make_rebuild_cursor
from monitor.state import journal, serialization
from monitor.state.schema import PER_MODEL_TABLES, documents_table, models_table, rebaselines_table
from monitor.time_utils import Period

# Policy: a model can be missing from the config by mistake, and its reference cannot always be recomputed.
REMOVED_MODEL_RETENTION = timedelta(days=30)

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class RebaselineRequest:
    """A request to use `period` as the reference. Stored separately, because only the daemon writes alerts."""

    request_id: str
    period: Period
    requested_at: datetime


@dataclass(frozen=True, eq=False, kw_only=True)
class SavedModel:
    counts: Counts | None = None  # None until the source has been read once
    cursor: SyncCursor | None = None  # None if and only if `counts` is None
    alerts: AlertState = field(default_factory=AlertState)
    rebaseline_request: RebaselineRequest | None = None  # set only by `load_read_only`


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelUpdate:
    documents: Mapping[str, str]  # JSON, by kind
    counts: Counts | None = None  # None leaves the stored counts unchanged
    changes: Sequence[CountsChange] | None = None  # since the previous update; None if unknown

    def merge_earlier(self, earlier: "ModelUpdate") -> "ModelUpdate":
        """Return one update with the effect of the uncommitted `earlier` followed by this one."""
        return ModelUpdate(documents={**earlier.documents, **self.documents}, counts=self.counts or earlier.counts)


@dataclass(frozen=True, eq=False, kw_only=True)
class CommittedState:
    """A model's stored content as of this process's last read or write. The next write contains only the difference."""

    stamp: str = ""
    documents: Mapping[str, str] = field(default_factory=dict)
    counts: journal.StoredCounts | None = None


def read_model(connection: Connection, model: str) -> tuple[SavedModel | None, CommittedState]:
    """The `SavedModel` is None if `model` is not stored. Damaged counts are logged and omitted."""
    stamp = connection.scalar(select(models_table.c.stamp).where(models_table.c.model == model))
    if stamp is None:
        return None, CommittedState()
    documents = read_documents(connection, model)
    saved = SavedModel(alerts=serialization.load_alert_documents(documents, model)[0])
    committed = CommittedState(stamp=stamp, documents=documents)
    try:
        if loaded := serialization.load_count_documents(documents):
            counts, cursor = loaded
            counts, stored_counts = journal.read_counts(connection, model, counts)
            if cursor is None:
                log.warning("the stored cursor is damaged; the source will be read again", extra={"model": model})
                cursor = make_rebuild_cursor(counts)
            return replace(saved, counts=counts, cursor=cursor), replace(committed, counts=stored_counts)
    except serialization.DAMAGED_CONTENT_ERRORS:
        log.warning("stored counts are damaged; the source will be read again", extra={"model": model})
    return saved, committed


def read_documents(connection: Connection, model: str) -> dict[str, str]:
    """Return the JSON documents of `model`, by kind."""
    query = select(documents_table).where(documents_table.c.model == model)
    return {row.kind: row.content for row in connection.execute(query)}


def write_model(connection: Connection, model: str, committed: CommittedState, pending: ModelUpdate) -> CommittedState:
    """Write what differs between `pending` and `committed`. Return the state that holds once the caller commits."""
    stamp = uuid4().hex
    compare_and_swap = update(models_table).filter_by(model=model, stamp=committed.stamp)
    if not connection.execute(compare_and_swap, {"stamp": stamp}).rowcount:
        # A new model, a commit whose acknowledgement was lost, or a failover to an older replica: write everything.
        committed = CommittedState()
        connection.execute(delete(models_table).filter_by(model=model))
        connection.execute(insert(models_table), {"model": model, "stamp": stamp})
    changed = {kind: content for kind, content in pending.documents.items() if committed.documents.get(kind) != content}
    if changed:
        connection.execute(delete(documents_table).filter_by(model=model).where(documents_table.c.kind.in_(changed)))
        rows = [{"model": model, "kind": kind, "content": content} for kind, content in changed.items()]
        connection.execute(insert(documents_table), rows)
    stored_counts = committed.counts
    if pending.counts is not None:
        stored_counts = journal.write_counts(connection, model, stored_counts, pending.counts, pending.changes)
    return CommittedState(stamp=stamp, documents={**committed.documents, **changed}, counts=stored_counts)


def read_rebaseline_request(connection: Connection, model: str) -> RebaselineRequest | None:
    row = connection.execute(select(rebaselines_table).filter_by(model=model)).first()
    if row is None:
        return None
    return RebaselineRequest(
        request_id=row.stamp,
        period=Period(row.start_hour, row.end_hour),
        requested_at=datetime.fromtimestamp(row.requested_at, UTC),
    )


def write_rebaseline_request(connection: Connection, model: str, period: Period, now: datetime) -> None:
    """Replace any earlier request for `model`."""
    row = {"model": model, "stamp": uuid4().hex, "requested_at": int(now.timestamp())}
    connection.execute(delete(rebaselines_table).filter_by(model=model))
    connection.execute(insert(rebaselines_table), row | {"start_hour": period.start, "end_hour": period.end})


def expire_removed_models(connection: Connection, configured_models: Collection[str], now: datetime) -> None:
    """Delete the rows of each model that has been absent from `configured_models` for REMOVED_MODEL_RETENTION."""
    cutoff_timestamp = int((now - REMOVED_MODEL_RETENTION).timestamp())
    for model, removed_at in connection.execute(select(models_table.c.model, models_table.c.removed_at)).all():
        update_model = update(models_table).filter_by(model=model)
        if model in configured_models:
            if removed_at is not None:
                connection.execute(update_model, {"removed_at": None})
        elif removed_at is None:
            connection.execute(update_model, {"removed_at": int(now.timestamp())})
        elif removed_at < cutoff_timestamp:
            for table in PER_MODEL_TABLES:
                connection.execute(delete(table).filter_by(model=model))
    requests = rebaselines_table.c
    is_orphan = requests.model.not_in(select(models_table.c.model)) & requests.model.not_in(configured_models)
    connection.execute(delete(rebaselines_table).where(is_orphan, requests.requested_at < cutoff_timestamp))
