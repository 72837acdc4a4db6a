"""Runs one model's ticks and audits in the daemon: threads, locks, the published snapshot and the log."""

import logging
import math
import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from monitor import pipeline
from monitor.alerts.state import AlertState
from monitor.config import Config, Source
from monitor.daemon.logs import mask_secrets
from monitor.daemon.scheduler import ConcurrencyLimiter
from monitor.errors import MonitorError, StateClosedError, StateError
from monitor.memory_tuning import release_free_memory
from monitor.notify.notifier import Notifier
from monitor.results import Alert, Snapshot
from monitor.sources import sync
from monitor.sources.sql.database import Database, make_timeout_error
from monitor.state.store import StateStore
from monitor.time_utils import Clock
from monitor.views import prometheus
from monitor.views.prometheus.daemon_metrics import ModelHealth

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

_TIMEOUT_GRACE_SECONDS = 5  # Policy: lets the server's timeout and the driver's cancellation take effect first
_POLL_SECONDS = 0.2  # Policy: the longest delay before a running query notices `close`
_MAX_ERROR_LENGTH = 300  # Policy: characters of an unexpected exception's text that are published
_STATE_UNWRITABLE_ADVICE = (
    "The state store cannot be written; the daemon's log says why. Alerts still go out, but mend the store "
    "before a restart, which would forget what has happened since."
)
_RESTORE_LOCK = threading.Lock()  # restored concurrently, no model would be published until all of them are


class ReadCancelledError(Exception):
    """A reload or a shutdown cancelled the query. The source has not failed."""


class SourceReader:
    """Runs one query at a time in a thread, and abandons a connection that outlasts the source's `timeout`.

    `close` may be called from any thread.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._database: Database | None = None
        self._is_closed = False

    def run_query(self, query: Callable[[Database], _Result]) -> _Result:
        """`query` must have no side effects, because its thread may be abandoned at any point."""
        database = self._database = self._database or Database(self._source)
        future: Future[_Result] = Future()

        def resolve_future() -> None:
            try:
                future.set_result(query(database))
            except Exception as error:
                future.set_exception(error)

        if not self._is_closed:
            threading.Thread(target=resolve_future, name="read", daemon=True).start()
        while not self._is_closed and not wait([future], _POLL_SECONDS).done:
            if database.oldest_statement_seconds > self._source.timeout.total_seconds() + _TIMEOUT_GRACE_SECONDS:
                self._close_database_in_thread()
                raise make_timeout_error(self._source)
        if self._is_closed:
            raise ReadCancelledError
        return future.result()

    def close(self) -> threading.Thread:
        """Return the thread that cancels the running query on the server."""
        self._is_closed = True
        return self._close_database_in_thread()

    def _close_database_in_thread(self) -> threading.Thread:
        """The cancellation uses the same network as the query, so it may hang too."""
        database, self._database = self._database, None
        thread = threading.Thread(target=database.close if database else None, name="cancel", daemon=True)
        thread.start()
        return thread


class StateWriter:
    """The policy for state store writes: a failure is logged and counted, and does not stop evaluation."""

    def __init__(self, store: StateStore, notifier: Notifier, clock: Clock) -> None:
        self.store, self.notifier, self._clock = store, notifier, clock
        self.last_error: str | None = None  # None once every failed write has been retried successfully
        self.error_count = 0
        self._errors_by_model: dict[str | None, str] = {}
        self._lock = threading.Lock()

    def run_maintenance(self) -> None:
        with self.guard_write(None):
            self.store.run_maintenance(self._clock())

    @contextmanager
    def guard_write(self, model_name: str | None) -> Iterator[None]:
        """Record and suppress a StateError in the block; the store retries the write at its next commit.

        `model_name` is None for a write of all models.
        """
        try:
            yield
        except StateClosedError:
            pass
        except StateError as error:
            with self._lock:
                if str(error) not in self._errors_by_model.values():
                    log.error("the state store failed", extra={"error": str(error)})
                self._errors_by_model[model_name] = self.last_error = str(error)
                self.error_count += 1
        else:
            with self._lock:
                # On a nearly full disk one model's write can succeed while another's fails.
                for key in list(self._errors_by_model) if model_name is None else [model_name, None]:
                    self._errors_by_model.pop(key, None)
                if self.last_error and not self._errors_by_model:
                    log.info("the state store works again")
                    self.last_error = None


class _Session(NamedTuple):
    """Replaced atomically by a reload, so that a tick uses one config from start to end."""

    context: pipeline.TickContext
    reader: SourceReader


class ModelWorker:
    """`snapshot` and `get_health` are thread-safe. Ticks and audits never overlap and never raise."""

    def __init__(
        self,
        name: str,
        config: Config,
        alerts: AlertState,
        state_writer: StateWriter,
        limiter: ConcurrencyLimiter,
        clock: Clock,
    ) -> None:
        self.name, self._state_writer, self._limiter, self._clock = name, state_writer, limiter, clock
        self._session = self._create_session(config)
        self._state = pipeline.TickState(alerts=alerts)
        self._run_lock = threading.Lock()
        self._is_restored = False
        self._last_successful_reader: SourceReader | None = None
        self._tick_count = self._error_count = 0
        routing_labels = tuple(config.models[name].labels.items())
        self.snapshot = Snapshot(name=name, evaluation=None, episodes=alerts.episodes, routing_labels=routing_labels)
        self.rendered_series = prometheus.render_model_series(self.snapshot)

    def get_health(self) -> ModelHealth:
        context, sync_result = self._session.context, self._state.sync_result
        audit_age_seconds = sync.get_audit_age_seconds(sync_result, self._clock()) if sync_result else None
        interval_seconds = context.config.get_tick_interval(context.model).total_seconds()
        return ModelHealth(interval_seconds, self._tick_count, self._error_count, audit_age_seconds)

    def apply_config(self, config: Config) -> bool:
        """Return True if the model or its source has changed, in which case the caller should start a tick."""
        (context, reader), model = self._session, config.models[self.name]
        if (model, config.sources[model.source]) == (context.model, context.source):
            self._session = _Session(replace(context, config=config), reader)
            return False
        self._session = self._create_session(config)
        reader.close()
        return True

    def stop(self) -> threading.Thread:
        """Return the thread that cancels the running query."""
        return self._session.reader.close()

    def run_tick(self) -> None:
        with self._run_lock:
            session = self._session
            try:
                if not self._is_restored:
                    self._restore_snapshot(session.context)
                    self._is_restored = True
                with self._acquire_startup_lease(session):
                    self._run_and_publish_tick(session)
            except (ReadCancelledError, StateClosedError):
                return
            except Exception as error:
                self._handle_failure(session.context, error)
            self._tick_count += 1

    def run_audit(self) -> None:
        """Block until a running tick ends. Otherwise ticks that fill most of their interval would starve the audits."""
        if self._last_successful_reader is None:
            return
        with self._run_lock:
            context, reader = self._session
            last_success_time = self.snapshot.last_success_time
            if self._last_successful_reader is not reader or self.snapshot.error or last_success_time is None:
                return
            try:
                if pipeline.run_audit(context, self._state, self._clock()):
                    evaluation = pipeline.compute_metrics(context, self._state, last_success_time)
                    self._publish_snapshot(context, replace(self.snapshot, evaluation=evaluation))
            except ReadCancelledError:
                pass
            except Exception as error:
                self._handle_failure(context, error)

    def _create_session(self, config: Config) -> _Session:
        model = config.models[self.name]
        reader = SourceReader(config.sources[model.source])
        context = pipeline.TickContext(
            name=self.name,
            config=config,
            model=model,
            notifier=self._state_writer.notifier,
            run_query=reader.run_query,
            guard_computation=self._limiter.acquire_compute_lock,
            guard_write=partial(self._state_writer.guard_write, self.name),
        )
        return _Session(context, reader)

    def _restore_snapshot(self, context: pipeline.TickContext) -> None:
        """Publish the metrics of the stored counts, as of their last tick, before any query."""
        try:
            with _RESTORE_LOCK:
                if at := pipeline.restore_counts(context, self._state):
                    evaluation = pipeline.compute_metrics(context, self._state, at)
                    self._publish_snapshot(context, replace(self.snapshot, evaluation=evaluation, last_success_time=at))
                release_free_memory()
        except StateError:
            raise  # retried at the next tick: the stored counts may hold hours that the source has purged
        except Exception as error:
            self._log_event(logging.WARNING, "cannot evaluate the stored counts", exception=error)

    def _acquire_startup_lease(self, session: _Session) -> AbstractContextManager[None]:
        """Limit the concurrency of first ticks. One that needs no backfill waits for at most its interval."""
        if self._last_successful_reader is session.reader:
            return nullcontext()
        needs_backfill = not pipeline.has_current_counts(session.context, self._state)
        timeout_seconds = math.inf if needs_backfill else random.uniform(0, self.get_health().interval_seconds)
        return self._limiter.acquire_lease(session.context.model.source, timeout_seconds)

    def _run_and_publish_tick(self, session: _Session) -> None:
        started_at, now, state = time.monotonic(), self._clock(), self._state
        previous_hour = state.alerts.evaluated_until_hour
        evaluation = pipeline.run_tick(session.context, state, now)
        seconds = time.monotonic() - started_at
        is_first_success = self.snapshot.error or self._last_successful_reader is not session.reader
        self._last_successful_reader = session.reader
        self._publish_snapshot(
            session.context,
            replace(self.snapshot, evaluation=evaluation, error=None, last_success_time=now, duration_seconds=seconds),
        )
        self._log_event(logging.INFO if is_first_success else logging.DEBUG, "evaluated", seconds=round(seconds, 3))
        is_rebuilt = state.sync_result and state.sync_result.is_rebuilt
        if is_first_success or is_rebuilt or state.alerts.evaluated_until_hour != previous_hour:
            release_free_memory()

    def _handle_failure(self, context: pipeline.TickContext, error: Exception) -> None:
        reason = _format_error(context.config, error)
        level = logging.DEBUG if reason == self.snapshot.error else logging.ERROR
        self._log_event(level, "evaluation failed", error=reason, exception=error)
        try:
            pipeline.record_failure(context, self._state, reason, self._clock())
        finally:
            self._publish_snapshot(context, replace(self.snapshot, error=reason))
            self._error_count += 1  # last, so that no scrape shows the error while the metrics are marked fresh

    def _publish_snapshot(self, context: pipeline.TickContext, snapshot: Snapshot) -> None:
        """Publish `snapshot` with the current episodes and routing labels."""
        evaluation, previous_alerts = snapshot.evaluation, self.snapshot.firing_alerts
        if evaluation and self._state_writer.last_error and _STATE_UNWRITABLE_ADVICE not in evaluation.advice:
            evaluation = replace(evaluation, advice=(_STATE_UNWRITABLE_ADVICE, *evaluation.advice))
        snapshot = replace(
            snapshot,
            evaluation=evaluation,
            episodes=self._state.alerts.episodes,
            routing_labels=tuple(context.model.labels.items()),
        )
        self.snapshot, self.rendered_series = snapshot, prometheus.render_model_series(snapshot)
        for alert in _subtract_alerts(previous_alerts, snapshot.firing_alerts):
            self._log_alert("alert resolved", alert)
        for alert in _subtract_alerts(snapshot.firing_alerts, previous_alerts):
            self._log_alert("alert firing", alert, cause=alert.explanation.cause, summary=alert.explanation.summary)

    def _log_alert(self, message: str, alert: Alert, **details: object) -> None:
        key = alert.key
        fields = {"alert": key.name, "severity": alert.severity, "class": key.class_name, "slice": key.slice, **details}
        log.info(message, extra={"model": self.name} | {name: value for name, value in fields.items() if value})

    def _log_event(self, level: int, message: str, exception: Exception | None = None, **fields: object) -> None:
        """A MonitorError is an expected failure, and is logged without its traceback."""
        exc_info = None if isinstance(exception, MonitorError) else exception
        log.log(level, message, exc_info=exc_info, extra={"model": self.name, **fields})


def _subtract_alerts(alerts: list[Alert], excluded: list[Alert]) -> list[Alert]:
    excluded_keys = {alert.key for alert in excluded}
    return [alert for alert in alerts if alert.key not in excluded_keys]


def _format_error(config: Config, error: Exception) -> str:
    if isinstance(error, MonitorError):
        return str(error)
    text = mask_secrets(config, f"{type(error).__name__}: {error}")[:_MAX_ERROR_LENGTH]
    return f"Internal error in recall-monitor ({text}). Please report it, with the daemon's log."
