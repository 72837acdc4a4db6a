"""Access to the state store: `StateStore` for the one daemon that owns it, and functions for other processes."""

import threading
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple, Self

from sqlalchemy import Connection, bindparam, delete, insert, select

from monitor.alerts.state import AlertState
from monitor.config.daemon import State
from monitor.errors import ConfigError, StateError
from monitor.sources.cursor import SyncCursor, SyncResult
from monitor.state import records, serialization
from monitor.state.database import Database, StateUnwritableError
from monitor.state.journal import merge_ranges
from monitor.state.postgres import PostgresDatabase
from monitor.state.records import CommittedState, ModelUpdate, RebaselineRequest, SavedModel
from monitor.state.schema import models_table, outbox_table, read_schema_revision
from monitor.state.serialization import NotifiedReceivers
from monitor.state.sqlite import SqliteDatabase
from monitor.time_utils import Period

__all__ = [
    "NotifiedReceivers",
    "OutboxMessage",
    "RebaselineRequest",
    "SavedModel",
    "StateStore",
    "load_read_only",
    "request_rebaseline",
]


class OutboxMessage(NamedTuple):
    id: int  # increases in delivery order
    receiver: str
    content: str


@dataclass(frozen=True, eq=False, kw_only=True)
class _PendingUpdate:
    """A model's uncommitted state, both serialized (`update`) and as the objects that reads return."""

    update: ModelUpdate
    alerts: AlertState
    notified_receivers: NotifiedReceivers
    cursor: SyncCursor | None  # belongs to `update.counts`


class StateStore:
    """The daemon's exclusive, thread-safe access to the store. Changes are staged in memory, then committed.

    After a failed commit they stay staged, and the next commit retries them. Reads of a model include its staged
    changes and never depend on a write, not even on a pending schema migration.
    """

    def __init__(self, config: State) -> None:
        self._database = _open_exclusive(config)
        self._committed_states: dict[str, CommittedState] = {}  # guarded by the database's mutex
        self._lock = threading.Lock()  # guards the next three attributes; never held during I/O
        self._pending_updates: dict[str, _PendingUpdate] = {}
        # By message ID, with the model in whose transaction the message must be written (None: in any).
        self._pending_messages: dict[int, tuple[str | None, OutboxMessage]] = {}
        self._finished_id_ranges: list[range] = []  # as ranges, so that the size is bounded while writes fail
        self._configured_models: frozenset[str] | None = None
        self._is_migrated = False
        try:
            self._has_tables = self._database.read_revision() is not None
            with suppress(StateUnwritableError):  # each write retries the migration and reports its failure
                self._ensure_migrated()
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._database.close()

    def load_model(self, model: str) -> SavedModel | None:
        """Return None if `model` is neither stored nor staged."""
        saved = None
        with self._database.hold_mutex():
            pending = self._pending_updates.get(model)
            if pending and pending.update.counts is not None:
                return SavedModel(counts=pending.update.counts, cursor=pending.cursor, alerts=pending.alerts)
            if self._has_tables:
                with self._database.open_transaction(write=False) as connection:
                    saved, self._committed_states[model] = records.read_model(connection, model)
        return replace(saved or SavedModel(), alerts=pending.alerts) if pending else saved

    def load_alert_states(self) -> dict[str, tuple[AlertState, NotifiedReceivers]]:
        """Return the alert state of every stored or staged model, without reading counts."""
        states = {}
        with self._database.hold_mutex():
            if self._has_tables:
                with self._database.open_transaction(write=False) as connection:
                    states = {
                        model: serialization.load_alert_documents(records.read_documents(connection, model), model)
                        for model in connection.scalars(select(models_table.c.model)).all()
                    }
            with self._lock:
                return states | {
                    model: (pending.alerts, pending.notified_receivers)
                    for model, pending in self._pending_updates.items()
                }

    def load_messages(self) -> list[OutboxMessage]:
        """Return the committed messages, in delivery order."""
        if not self._has_tables:
            return []
        with self._database.hold_mutex(), self._database.open_transaction(write=False) as connection:
            return [OutboxMessage(*row) for row in connection.execute(select(outbox_table).order_by(outbox_table.c.id))]

    def load_rebaseline_request(self, model: str) -> RebaselineRequest | None:
        """Return the latest request for `model`, applied or not. None also if the store cannot be read."""
        # The tick's commit reports the failure, and a later tick reads the request.
        with suppress(StateError):
            if self._has_tables:
                with self._database.hold_mutex(), self._database.open_transaction(write=False) as connection:
                    return records.read_rebaseline_request(connection, model)
        return None

    def stage_update(
        self,
        model: str,
        alerts: AlertState,
        notified_receivers: NotifiedReceivers,
        messages: Iterable[OutboxMessage] = (),
        sync_results: Sequence[SyncResult] = (),
    ) -> None:
        """Add to the next transaction of `model`. `sync_results` must be all results since the last call, in order."""
        documents = serialization.dump_alert_documents(alerts, notified_receivers)
        update, cursor = ModelUpdate(documents=documents), None
        if sync_results:
            counts, cursor = sync_results[-1].counts, sync_results[-1].cursor
            is_rebuilt = any(result.is_rebuilt for result in sync_results)
            update = ModelUpdate(
                documents=documents | serialization.dump_count_documents(counts, cursor),
                counts=counts,
                changes=None if is_rebuilt else [change for result in sync_results for change in result.changes],
            )
        with self._lock:
            if earlier := self._pending_updates.get(model):
                update, cursor = update.merge_earlier(earlier.update), cursor or earlier.cursor
            self._pending_updates[model] = _PendingUpdate(
                update=update, alerts=alerts, notified_receivers=notified_receivers, cursor=cursor
            )
            self._pending_messages |= {message.id: (model, message) for message in messages}

    def update_message(self, message: OutboxMessage) -> None:
        """Stage new content for an undelivered message. An uncommitted one still waits for its model's commit."""
        with self._lock:
            model, _ = self._pending_messages.get(message.id, (None, None))
            self._pending_messages[message.id] = model, message

    def finish_messages(self, message_ids: Collection[int]) -> None:
        """Stage the deletion of these messages, which the next commit of any model performs."""
        with self._lock:
            self._finished_id_ranges = _add_ids(self._finished_id_ranges, message_ids)
            for message_id in message_ids:
                self._pending_messages.pop(message_id, None)

    def commit(self, model: str | None = None) -> None:
        """Write the staged changes of `model`, and those that belong to no model, in one transaction."""
        with self._database.hold_mutex():
            self._ensure_migrated()
            with self._lock:
                pending = None if model is None else self._pending_updates.get(model)
                messages = [message for owner, message in self._pending_messages.values() if owner in (model, None)]
                finished_ranges = list(self._finished_id_ranges)
            if pending is None and not finished_ranges and not messages:
                return
            new_states = {}
            with self._database.open_transaction(write=True) as connection:
                # `messages` can already be stored: if they were updated, or a commit's acknowledgement was lost.
                _delete_messages(connection, _add_ids(finished_ranges, [message.id for message in messages]))
                if messages:
                    connection.execute(insert(outbox_table), [message._asdict() for message in messages])
                if model is not None and pending is not None:
                    committed = self._committed_states.get(model, CommittedState())
                    new_states[model] = records.write_model(connection, model, committed, pending.update)
            self._committed_states |= new_states
            with self._lock:  # keep whatever other threads have staged during the transaction
                self._finished_id_ranges = [ids for ids in self._finished_id_ranges if ids not in finished_ranges]
                for message in messages:
                    if message.id in self._pending_messages and self._pending_messages[message.id][1] is message:
                        del self._pending_messages[message.id]
                if model in new_states and self._pending_updates[model] is pending:
                    del self._pending_updates[model]

    def retain_models(self, models: Iterable[str]) -> None:
        """Set the configured models. `run_maintenance` expires all others."""
        self._configured_models = frozenset(models)

    def run_maintenance(self, now: datetime) -> None:
        """Commit all staged changes and expire removed models. On PostgreSQL this also reacquires a lost lock."""
        with self._lock:
            pending_models = list(self._pending_updates)
        for model in [*pending_models, None]:
            self.commit(model)
        with self._database.hold_mutex(), self._database.open_transaction(write=True) as connection:
            if (configured_models := self._configured_models) is not None:
                self._committed_states = {
                    model: state for model, state in self._committed_states.items() if model in configured_models
                }
                records.expire_removed_models(connection, configured_models, now)

    def _ensure_migrated(self) -> None:
        if not self._is_migrated:
            self._database.upgrade_schema()
            self._is_migrated = self._has_tables = True


def load_read_only(config: State, model: str) -> SavedModel | None:
    """Return what the daemon has saved for `model`, with the latest rebaseline request, which is not applied."""
    with open_read_transaction(config) as connection:
        if connection is None:
            return None
        saved, _ = records.read_model(connection, model)
        request = records.read_rebaseline_request(connection, model)
    return replace(saved or SavedModel(), rebaseline_request=request) if request else saved


def request_rebaseline(config: State, model: str, period: Period, now: datetime) -> None:
    """Store a request that the daemon applies at its next tick of `model`."""
    with open_write_transaction(config) as connection:
        records.write_rebaseline_request(connection, model, period, now)


@contextmanager
def open_read_transaction(config: State) -> Iterator[Connection | None]:
    """Yield a consistent snapshot, or None if the store has no tables. Creates, locks and migrates nothing."""
    with closing(_create_database(config, read_only=True)) as database:
        if not database.is_created():
            yield None
            return
        with database.open_transaction(write=False) as connection:
            yield connection if read_schema_revision(connection, database.description) else None


@contextmanager
def open_write_transaction(config: State) -> Iterator[Connection]:
    """Write while a daemon may own the store. Creates a missing store, but does not migrate an existing one."""
    if not _has_tables(config):
        with closing(_open_exclusive(config)) as database:
            database.upgrade_schema()
    database = _create_database(config, read_only=False)
    with closing(database), database.open_transaction(write=True) as connection:
        yield connection


def _open_exclusive(config: State) -> Database:
    """Acquire the owner lock. Call `upgrade_schema` before any other write."""
    _has_tables(config)  # rejects a foreign or newer store before anything, even a lock file, is written
    database = _create_database(config, read_only=False)
    try:
        database.acquire_owner_lock()
    except BaseException:
        database.close()
        raise
    return database


def _has_tables(config: State) -> bool:
    with open_read_transaction(config) as connection:
        return connection is not None


def _create_database(config: State, *, read_only: bool) -> Database:
    backend = config.resolved_url.get_backend_name()
    if backend == "sqlite":
        return SqliteDatabase(config, read_only=read_only)
    if backend == "postgresql":
        return PostgresDatabase(config, read_only=read_only)
    raise ConfigError(f"state.url: the state store must be SQLite or PostgreSQL, not {backend}")


def _add_ids(id_ranges: Iterable[range], message_ids: Iterable[int]) -> list[range]:
    return merge_ranges([*id_ranges, *(range(message_id, message_id + 1) for message_id in message_ids)])


def _delete_messages(connection: Connection, id_ranges: Sequence[range]) -> None:
    if id_ranges:
        statement = delete(outbox_table).where(outbox_table.c.id.between(bindparam("first_id"), bindparam("last_id")))
        connection.execute(statement, [{"first_id": ids[0], "last_id": ids[-1]} for ids in id_ranges])
