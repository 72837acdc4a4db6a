"""The steps from a source to alerts and metrics: the daemon's ticks and audits, `report`, `backtest` and `rebaseline`.

Nothing here starts a thread or holds a lock of its own. A concurrent caller supplies both through `TickContext`.
"""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Protocol, TypeVar

from monitor.alerts import lifecycle
from monitor.alerts.rules import source_failing
from monitor.alerts.state import AlertState
from monitor.config import Config, Model, Source
from monitor.config.daemon import State
from monitor.config.values import MAX_DURATION
from monitor.counts import Counts
from monitor.detection.parameters import REFERENCE_MIN_POSITIVES
from monitor.diagnosis.messages import count_true_positives
from monitor.errors import ConfigError, DataError, MonitorError, SourceError
from monitor.evaluation.evaluate import evaluate_model
from monitor.formatting import format_count, format_period
from monitor.memory_tuning import release_free_memory
from monitor.notify.notifier import Notifier
from monitor.results import Evaluation, Snapshot
from monitor.sources import sync
from monitor.sources.backfill import BackfillResult, backfill_counts, get_history_hours
from monitor.sources.cursor import SyncResult
from monitor.sources.loss import MassLoss
from monitor.sources.sql.database import Database
from monitor.sources.sql.reader import ProgressCallback
from monitor.sources.sql.times import MIN_VALID_TIMESTAMP
from monitor.state.store import RebaselineRequest, SavedModel, load_read_only, request_rebaseline
from monitor.time_utils import (
    DAY,
    HOURS_PER_DAY,
    SECONDS_PER_HOUR,
    Clock,
    Period,
    floor_to_hour,
    format_iso,
    get_system_time,
    hour_to_datetime,
)

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")
ProgressFactory = Callable[[str], ProgressCallback | None]  # takes the model name

_EPISODE_RETENTION = 400 * DAY  # Policy: a year of alert history, with a margin
_CONFIRMATION_HOURS = 28 * HOURS_PER_DAY  # Policy: how far back the rows behind a page are recounted
_RECOUNT_TIME_FRACTION = 0.02  # Policy: maximum fraction of wall time spent on recounts for a firing page


class QueryRunner(Protocol):
    def __call__(self, query: Callable[[Database], _Result], /) -> _Result: ...


@dataclass(frozen=True, kw_only=True)
class TickContext:
    """The config and the collaborators of one model's ticks and audits."""

    name: str
    config: Config
    model: Model
    notifier: Notifier
    run_query: QueryRunner  # calls its argument with the model's source
    guard_computation: Callable[[], AbstractContextManager[object]] = nullcontext  # wraps each CPU-bound step
    guard_write: Callable[[], AbstractContextManager[object]] = nullcontext  # wraps each commit; may suppress its error

    @property
    def source(self) -> Source:
        return self.config.sources[self.model.source]


@dataclass(kw_only=True)
class TickState:
    """What one model carries from tick to tick. It is updated in place, so a failed tick keeps what it has read."""

    alerts: AlertState
    sync_result: SyncResult | None = None  # the latest counts and cursor
    uncommitted_results: list[SyncResult] = field(default_factory=list)
    past_has_changed: bool = True  # initially, because an audit may have been committed after the last evaluation
    needs_audit: bool = False  # an audit has failed; a tick reads only new rows, so it cannot detect the repair
    is_page_postponed: bool = False
    recounted_model: Model | None = None  # the config object under which the newest hours were last read in full
    next_audit_at: float = 0.0  # monotonic seconds
    next_recount_at: float = 0.0  # Unix seconds

    def __post_init__(self) -> None:
        self.needs_audit |= source_failing.ALERT_KEY in self.alerts.firing_alerts

    def add_sync_result(self, result: SyncResult) -> SyncResult:
        self.past_has_changed |= result.is_rebuilt or result.revises_past
        self.sync_result = result
        self.uncommitted_results.append(result)
        return result


@dataclass(frozen=True, kw_only=True)
class RebaselineResult:
    period: Period
    positive_counts: dict[str, tuple[int, int]]  # by minority class: (true positives, labelled positives)


def run_tick(context: TickContext, state: TickState, now: datetime) -> Evaluation:
    """Sync the counts, evaluate alerts, confirm new pages, compute the metrics, and commit.

    Counts, alerts and messages are committed in one transaction. If this raises, call `record_failure`, which commits
    what the tick has read and evaluated so far.
    """
    if request := context.notifier.store.load_rebaseline_request(context.name):
        state.alerts = apply_rebaseline_request(state.alerts, request, now)
    result = _sync_counts(context, state, now)
    if state.alerts.evaluated_until_hour != floor_to_hour(now):
        release_free_memory()  # evaluating a closed hour is the peak of a tick's memory use

    def evaluate_alerts(result: SyncResult) -> tuple[AlertState, AlertState]:
        loss = result.cursor.retention.mass_loss
        with context.guard_computation():
            return _evaluate_alerts(state.alerts, result.counts, loss, context.model, now, state.past_has_changed)

    closed_hour_alerts, alerts = evaluate_alerts(result)
    if not result.is_rebuilt and (confirmed := _recount_for_new_pages(context, state, result, alerts, now)):
        closed_hour_alerts, alerts = evaluate_alerts(confirmed)
    state.alerts = closed_hour_alerts  # an exception in the metrics must not suppress a page
    evaluation = compute_metrics(context, state, now)
    if span := result.counts.span:  # by the rows' time, so that a forward clock jump deletes nothing
        alerts = lifecycle.prune_episodes(alerts, hour_to_datetime(span.end) - _EPISODE_RETENTION)
    _commit_state(context, state, alerts)
    state.is_page_postponed = state.past_has_changed = False
    return evaluation


def run_audit(context: TickContext, state: TickState, now: datetime) -> bool:
    """Run the next audit step, if one is scheduled. If it changes the counts, commit them and return True.

    Call this only after a successful tick. If it raises, call `record_failure`; the next tick then repeats the audit.
    """
    state.needs_audit = True  # remains set if the audit raises
    has_changed = _audit_counts(context, state, now)
    state.needs_audit = False
    if has_changed:
        _commit_state(context, state, state.alerts)
    return has_changed


def record_failure(context: TickContext, state: TickState, reason: str, now: datetime) -> None:
    """Count a failed tick or audit towards SourceFailing, and commit."""
    _commit_state(context, state, lifecycle.record_source_failure(state.alerts, reason, now))


def restore_counts(context: TickContext, state: TickState) -> datetime | None:
    """Load the stored counts into `state`. Return the time of their last tick, or None if they need a rebuild."""
    state.sync_result = result = _get_sync_result(context.notifier.store.load_model(context.name))
    if result is None or not has_current_counts(context, state):
        return None
    return datetime.fromtimestamp(result.cursor.last_tick_at, UTC)


def has_current_counts(context: TickContext, state: TickState) -> bool:
    """Return True if `state` has counts that were read under the config in `context`."""
    return state.sync_result is not None and state.sync_result.cursor.matches_config(context.source, context.model)


def compute_metrics(context: TickContext, state: TickState, at: datetime) -> Evaluation:
    """`state` must have counts."""
    assert state.sync_result is not None
    with context.guard_computation():
        return evaluate_model(state.sync_result.counts, context.model, at, state.alerts.reference)


def commit_model(notifier: Notifier, name: str, alerts: AlertState, sync_results: Sequence[SyncResult] = ()) -> None:
    """Commit `alerts`, the messages that they produce and the counts of `sync_results` in one transaction.

    After a StateError the messages are still delivered, and the store retries the write at its next commit.
    """
    with notifier.prepare_messages(name, alerts) as batch:
        if batch:
            notifier.store.stage_update(name, alerts, batch.notified_receivers, batch.messages, sync_results)
            notifier.store.commit(name)


def build_report(
    config: Config,
    model_name: str | None = None,
    at: datetime | None = None,
    clock: Clock = get_system_time,
    progress: ProgressFactory = lambda _: None,
) -> list[Snapshot]:
    """Evaluate each selected model once, from a full read of its source. Nothing is stored or sent.

    Without `at`, continue from the daemon's reference and alerts. With `at`, replay history up to that hour.
    """
    now = clock() if at is None else hour_to_datetime(floor_to_hour(at))
    snapshots = []
    for name, model in config.select_models(model_name).items():
        started_at, alerts, loss, error = time.monotonic(), AlertState(), None, None
        with open_source(config, name) as database:
            if at:
                start_hour = floor_to_hour(at) - get_history_hours(model)
                counts = _backfill_as_of(database, model, start_hour, now, progress(name)).counts
            else:
                saved = load_saved_model(config.state, name)
                alerts, reference = saved.alerts, _get_reference(saved.alerts, model, now)
                result = sync.rebuild_counts(database, model, _get_sync_result(saved), now, reference, progress(name))
                counts, loss = result.counts, result.cursor.retention.mass_loss
        # The daemon may have closed an hour since `now`. These counts hold only part of it, so it is not re-evaluated.
        past_has_changed = (alerts.evaluated_until_hour or 0) <= floor_to_hour(now)
        try:
            _, alerts = _evaluate_alerts(alerts, counts, loss, model, now, past_has_changed)
        except SourceError as failure:
            error = str(failure)
        snapshot = _build_snapshot(name, model, counts, alerts, now)
        snapshots.append(replace(snapshot, error=error, duration_seconds=time.monotonic() - started_at))
    return snapshots


def run_backtest(
    config: Config,
    model_name: str | None = None,
    start: datetime | None = None,
    end: datetime | None = None,
    clock: Clock = get_system_time,
    progress: ProgressFactory = lambda _: None,
) -> list[Snapshot]:
    """Replay history and return the episodes that overlap `[start, end)`. Rows before `start` give the reference."""
    cutoff = hour_to_datetime(floor_to_hour(min(end or clock(), clock())))
    snapshots = []
    for name, model in config.select_models(model_name).items():
        start_hour = (
            floor_to_hour(start) - get_history_hours(model) if start else MIN_VALID_TIMESTAMP // SECONDS_PER_HOUR
        )
        with open_source(config, name) as database:
            backfill = _backfill_as_of(database, model, int(start_hour), cutoff, progress(name))
            until = cutoff if end else min(cutoff, _find_data_end(backfill) or cutoff)
        alerts = lifecycle.evaluate_closed_hours(AlertState(), backfill.counts, model, floor_to_hour(until))
        episodes = tuple(alert for alert in alerts.episodes if not (start and alert.until and alert.until <= start))
        snapshots.append(_build_snapshot(name, model, backfill.counts, replace(alerts, episodes=episodes), until))
    return snapshots


def run_rebaseline(
    config: Config, name: str, start: datetime, end: datetime, now: datetime, progress: ProgressCallback | None = None
) -> RebaselineResult:
    """Store a request to make the UTC days of `[start, end)` the reference. The daemon applies it at its next tick.

    Raises DataError if no minority class has REFERENCE_MIN_POSITIVES labelled positives in those days.
    """
    model = config.select_models(name)[name]
    period = _get_reference_period(start, end, now)
    with open_source(config, name) as database:
        end_timestamp = period.end * SECONDS_PER_HOUR
        backfill = backfill_counts(database, model, period.start, now.timestamp(), end_timestamp, period, progress)
    # The stored counts have more labelled rows if the source has purged part of the period.
    counts = max(
        filter(None, [backfill.counts, load_saved_model(config.state, name).counts]),
        key=lambda candidate: candidate.count_rows_by_hour(period, labelled=True).sum(),
    )
    labels = counts.get_labels(period)
    positive_counts = {
        counts.layout.classes[index]: count_true_positives(labels, index) for index in counts.layout.minority_indexes
    }
    max_positive_count = max(count for _, count in positive_counts.values())
    if max_positive_count < REFERENCE_MIN_POSITIVES:
        raise DataError(
            f"models.{name}: {format_period(period)} has {format_count(max_positive_count, 'labelled positive')} among "
            f"{format_count(int(labels['row_count'].sum()), 'row')}, and a reference needs {REFERENCE_MIN_POSITIVES}. "
            "Choose a longer period, or wait for its labels."
        )
    request_rebaseline(config.state, name, period, now)
    return RebaselineResult(period=period, positive_counts=positive_counts)


def apply_rebaseline_request(alerts: AlertState, request: RebaselineRequest, now: datetime) -> AlertState:
    """Idempotent: the alert state records the ID of the last applied request, so a crash cannot apply one twice."""
    if alerts.rebaseline_request_id == request.request_id:
        return alerts
    return replace(lifecycle.apply_rebaseline(alerts, request.period, now), rebaseline_request_id=request.request_id)


def load_saved_model(state_config: State, name: str) -> SavedModel:
    """Read the daemon's state without a lock, and apply a pending rebaseline request to the result."""
    saved = load_read_only(state_config, name) or SavedModel()
    if request := saved.rebaseline_request:
        return replace(saved, alerts=apply_rebaseline_request(saved.alerts, request, request.requested_at))
    return saved


@contextmanager
def open_source(config: Config, name: str) -> Iterator[Database]:
    """Open the source of model `name`. A MonitorError raised in the block gets the prefix `models.NAME:`."""
    try:
        with Database(config.sources[config.models[name].source]) as database:
            yield database
    except MonitorError as error:
        raise type(error)(f"models.{name}: {error}") from None


def _sync_counts(context: TickContext, state: TickState, now: datetime) -> SyncResult:
    model, previous, reference = context.model, state.sync_result, _get_reference(state.alerts, context.model, now)
    result = context.run_query(lambda database: sync.refresh_counts(database, model, previous, now, reference))
    state.add_sync_result(result)
    if state.needs_audit:
        _audit_counts(context, state, now)
        state.needs_audit = False
        result = state.sync_result or result
    if result.is_rebuilt:
        state.recounted_model = model
        return result
    return _recount_recent_hours(context, state, result, now)


def _recount_recent_hours(context: TickContext, state: TickState, result: SyncResult, now: datetime) -> SyncResult:
    """Recount what cannot wait for an audit: the newest hours after a start or reload, or a page's evidence."""
    model, started_at = context.model, time.monotonic()
    evidence_start_hour = lifecycle.get_evidence_start(state.alerts)
    try:
        if state.recounted_model is not model:
            state.recounted_model = model
            return state.add_sync_result(
                context.run_query(lambda database: sync.recount_newest_hours(database, model, result))
            )
        if evidence_start_hour is not None and now.timestamp() >= state.next_recount_at:
            start_hour = max(evidence_start_hour, floor_to_hour(now) - _CONFIRMATION_HOURS)
            return _recount_since(context, state, result, start_hour, now)
    except SourceError as error:  # the tick's own read has succeeded, so the tick continues
        log.warning("a recount failed", extra={"model": context.name, "error": str(error)})
    finally:
        if now.timestamp() >= state.next_recount_at:
            state.next_recount_at = now.timestamp() + (time.monotonic() - started_at) / _RECOUNT_TIME_FRACTION
    return result


def _recount_for_new_pages(
    context: TickContext, state: TickState, result: SyncResult, alerts: AlertState, now: datetime
) -> SyncResult | None:
    """Recount the hours behind each new critical alert, since a correction that no audit has read may invalidate it.

    Returns None if `alerts` has none. A failed recount raises SourceError, which postpones the page by one tick only.
    """
    start_times = [
        alert.since
        for key, alert in alerts.firing_alerts.items()
        if alert.severity == "critical" and key not in state.alerts.firing_alerts
    ]
    if not start_times:
        return None
    try:
        return _recount_since(context, state, result, floor_to_hour(min(start_times)) - _CONFIRMATION_HOURS, now)
    except SourceError as error:
        if not state.is_page_postponed:
            state.is_page_postponed = True
            raise
        log.warning("paging without a recount", extra={"model": context.name, "error": str(error)})
        return None


def _recount_since(
    context: TickContext, state: TickState, result: SyncResult, start_hour: int, now: datetime
) -> SyncResult:
    period = Period(start_hour, floor_to_hour(now) + 1)
    return state.add_sync_result(
        context.run_query(lambda database: sync.verify_period(database, context.model, result, period))
    )


def _audit_counts(context: TickContext, state: TickState, now: datetime) -> bool:
    """Return True if the audit step changed the counts."""
    previous, model, started_at = state.sync_result, context.model, time.monotonic()
    if previous is None or started_at < state.next_audit_at:
        return False
    model_count = sum(other.source == model.source for other in context.config.models.values())
    try:
        result = context.run_query(lambda database: sync.audit_counts(database, model, previous, now, model_count))
    except SourceError as error:
        elapsed_seconds = time.monotonic() - started_at
        if elapsed_seconds < context.source.timeout.total_seconds():
            raise
        # Ticks may succeed while audits time out, so this is not a failure. Retries stay within `audit_share`.
        state.next_audit_at = started_at + elapsed_seconds / context.source.audit_share
        log.warning("an audit timed out", extra={"model": context.name, "error": str(error)})
        return False
    if result is None:
        return False
    state.add_sync_result(result)
    state.past_has_changed |= bool(result.changes)
    has_unassigned_changes = result.counts.unassigned_row_counts != previous.counts.unassigned_row_counts
    return bool(result.changes) or result.is_rebuilt or has_unassigned_changes


def _commit_state(context: TickContext, state: TickState, alerts: AlertState) -> None:
    with context.guard_write():
        commit_model(context.notifier, context.name, alerts, state.uncommitted_results)
    state.alerts, state.uncommitted_results = alerts, []


def _evaluate_alerts(
    alerts: AlertState, counts: Counts, loss: MassLoss | None, model: Model, now: datetime, past_has_changed: bool
) -> tuple[AlertState, AlertState]:
    """Return the state after the closed hours and after the open hour. Raises SourceError if `loss` pauses alerting."""
    if loss and loss.is_paused:
        raise SourceError(loss.description)
    return lifecycle.evaluate_alerts(
        alerts, counts, model, now, past_has_changed=past_has_changed, missing_rows=loss.description if loss else None
    )


def _get_reference(alerts: AlertState, model: Model, now: datetime) -> Period | None:
    """Return the reference that the next evaluation will use, so that its rows can be read first."""
    return lifecycle.apply_configured_reference(alerts, model, floor_to_hour(now)).reference


def _get_sync_result(saved: SavedModel | None) -> SyncResult | None:
    return SyncResult(counts=saved.counts, cursor=saved.cursor) if saved and saved.counts and saved.cursor else None


def _build_snapshot(name: str, model: Model, counts: Counts, alerts: AlertState, at: datetime) -> Snapshot:
    return Snapshot(
        name=name,
        evaluation=evaluate_model(counts, model, at, alerts.reference),
        episodes=alerts.episodes,
        routing_labels=tuple(model.labels.items()),
        last_success_time=at,
    )


def _backfill_as_of(
    database: Database, model: Model, start_hour: int, at: datetime, progress: ProgressCallback | None
) -> BackfillResult:
    return backfill_counts(
        database, model, start_hour, at.timestamp(), at.timestamp(), model.reference_period, progress
    )


def _find_data_end(backfill: BackfillResult) -> datetime | None:
    """Return the end of the last hour that has a prediction or an outcome, or None if there are no rows."""
    span, model = backfill.counts.span, backfill.reader.model
    if span is None:
        return None
    if not model.outcomes.time:
        return hour_to_datetime(span.end + (model.maturity_hours or 0))
    last_timestamp = backfill.reader.find_boundary_time("outcomes.time", span.start * SECONDS_PER_HOUR, last=True)
    return hour_to_datetime(max(span.end, int((last_timestamp or 0) // SECONDS_PER_HOUR) + 1))


def _get_reference_period(start: datetime, end: datetime, now: datetime) -> Period:
    """Return the UTC days that cover `[start, end)`, except today: no hour inside a reference is evaluated."""
    if end <= start:
        raise ConfigError("--to must be later than --from.")
    if end > now:
        raise ConfigError(f"--to is in the future (it is now {format_iso(now)}). A reference must be in the past.")
    if end - start > MAX_DURATION:
        raise ConfigError(f"A reference may be at most {MAX_DURATION.days:,} days long.")
    period = Period.from_covering_days(start, end)
    period = Period(period.start, min(period.end, floor_to_hour(now) // HOURS_PER_DAY * HOURS_PER_DAY))
    if period.hour_count <= 0:
        raise ConfigError("A reference consists of whole UTC days, and today has not ended. Give an earlier --from.")
    return period
