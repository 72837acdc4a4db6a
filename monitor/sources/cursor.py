"""The synchronization state. The cursor is stored with the counts, so a released field must keep its meaning."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field

from pydantic_core import to_json

from monitor.config import Model, Source
from monitor.counts import Counts, CountsChange
from monitor.sources.loss import Retention
from monitor.sources.sql.schema import SourceSchema
from monitor.time_utils import SECONDS_PER_HOUR, Period


@dataclass(frozen=True, kw_only=True)
class SyncCursor:
    """Times are epoch seconds, and hours are hours since the epoch."""

    source_config_hash: str  # of the settings that select the rows
    counting_config_hash: str  # of the settings that determine how those rows are counted
    schema: SourceSchema
    is_layout_final: bool  # otherwise every tick repeats the introspection
    start_hour: int  # the counts cover every hour from this one on, and `reference`
    reference: Period | None
    last_tick_at: float
    audited_at: float  # the start of the last completed audit round
    next_audit_at: float
    round_started_at: float
    round_end_hour: int | None = None  # the round has yet to audit the hours before this one; None between rounds
    round_step_count: int = 0
    # Outcomes dated before this time are in the counts; None means `last_tick_at`. It follows the newest outcome,
    # not the clock, so that a tick also reads outcomes that reach a replica late.
    outcome_cutoff: float | None = None
    retention: Retention = field(default_factory=Retention)

    def matches_config(self, source: Source, model: Model) -> bool:
        """Return whether the counts were read under `source` and `model`."""
        return (self.source_config_hash, self.counting_config_hash) == compute_config_hashes(source, model)

    def get_covered_periods(self, end_hour: int) -> list[Period]:
        """Return the disjoint, non-empty periods before `end_hour` that the counts cover, newest first."""
        periods = [Period(self.start_hour, end_hour)]
        if self.reference:
            periods.append(Period(self.reference.start, min(self.reference.end, self.start_hour, end_hour)))
        return [period for period in periods if period.hour_count > 0]

    def select_covered_periods(self, period: Period) -> list[Period]:
        """Return the non-empty intersections of `period` with the covered periods, newest first."""
        intersections = [
            Period(max(period.start, covered.start), covered.end) for covered in self.get_covered_periods(period.end)
        ]
        return [intersection for intersection in intersections if intersection.hour_count > 0]


@dataclass(frozen=True, eq=False)
class SyncResult:
    counts: Counts
    cursor: SyncCursor
    changes: tuple[CountsChange, ...] = ()  # transform the previous counts into `counts`, unless `is_rebuilt`
    is_rebuilt: bool = False
    revises_past: bool = False  # rows were updated, deleted or back-dated, so firing alerts must be re-evaluated


def make_rebuild_cursor(counts: Counts) -> SyncCursor:
    """Replace a lost cursor with one that matches no config, so the next tick rebuilds and keeps the purged hours."""
    span = counts.span or Period(0, 1)
    counted_at = float((span.end - 1) * SECONDS_PER_HOUR)
    return SyncCursor(
        source_config_hash="",
        counting_config_hash="",
        schema=SourceSchema(),
        is_layout_final=False,
        start_hour=span.start,
        reference=None,
        last_tick_at=counted_at,
        audited_at=counted_at,
        next_audit_at=counted_at,
        round_started_at=counted_at,
    )


def compute_config_hashes(source: Source, model: Model) -> tuple[str, str]:
    """Return `SyncCursor.source_config_hash` and `SyncCursor.counting_config_hash`.

    Stored cursors are compared with them, so the keys below and their order must not change. A new setting gets a
    new key whose value is None by default: unset keys are omitted, so that an upgrade rebuilds nothing.
    """
    predictions, outcomes = model.predictions, model.outcomes
    prediction_settings = {
        "table": predictions.table,
        "query": predictions.query,
        "id": predictions.id,
        "time": predictions.time,
        "score": predictions.score,
        "scores": predictions.scores,
        "decision": predictions.decision,
        "flagged": predictions.flagged,
        "weight": predictions.weight,
        "label_probability": predictions.label_probability,
    }
    outcome_settings = {
        "table": outcomes.table,
        "query": outcomes.query,
        "id": outcomes.id,
        "label": outcomes.label,
        "time": outcomes.time,
        "positive": outcomes.positive,
        "negative": outcomes.negative,
    }
    row_settings = {
        "predictions": _omit_unset(prediction_settings),
        "outcomes": _omit_unset(outcome_settings),
        "score_type": None if model.score_type == "probability" else model.score_type,
        "classes": model.classes,
        "background": model.background,
    }
    counting_settings = {
        "history": model.history,
        "threshold": model.threshold,
        "threshold_steps": tuple({"start": step.start, "value": step.value} for step in model.threshold_steps),
        "ties": None if model.ties == "negative" else model.ties,
        "slices": model.slices,
    }
    fixed_lag_hours = None if outcomes.time else model.maturity_hours
    return (
        _hash_values(source.resolved_url.get_backend_name(), source.timezone, _dump_settings(row_settings)),
        _hash_values(_dump_settings(counting_settings), fixed_lag_hours),
    )


def _omit_unset(settings: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in settings.items() if value not in (None, (), {})}


def _dump_settings(settings: Mapping[str, object]) -> str:
    return to_json(_omit_unset(settings)).decode()


def _hash_values(*values: str | int | None) -> str:
    return hashlib.sha256(repr(values).encode()).hexdigest()[:16]
