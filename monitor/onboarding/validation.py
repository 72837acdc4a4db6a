"""Validates a model's config against its source, and reports row counts, detection delays and missing indexes."""

import re
from collections.abc import Iterator
from datetime import datetime

import numpy as np

from monitor.config import Model
from monitor.counts import UNLABELLED, Counts
from monitor.detection.forecast import forecast_detection_delay_hours
from monitor.errors import DataError
from monitor.evaluation.evaluate import evaluate_model
from monitor.evaluation.windows import count_faults_by_reason
from monitor.formatting import format_count, format_duration, format_number, format_percent, format_period
from monitor.sources.backfill import backfill_counts, get_history_hours
from monitor.sources.sql.database import Database
from monitor.sources.sql.reader import ProgressCallback, get_prediction_cutoff
from monitor.sources.sql.schema import SourceSchema, build_relation_sql, split_qualified_name
from monitor.time_utils import Period, floor_to_hour, hour_to_datetime

# Derived: with its prefix, an index name is within PostgreSQL's limit of 63 characters.
_MAX_INDEX_NAME_LENGTH = 55


def validate_model(
    database: Database, model: Model, now: datetime, progress: ProgressCallback | None = None
) -> list[str]:
    """Return the lines to print. This runs the backfill of a cold start, so it raises the same errors as the daemon."""
    cutoff, start = now.timestamp(), floor_to_hour(now) - get_history_hours(model)
    backfill = backfill_counts(
        database, model, start, cutoff, get_prediction_cutoff(cutoff), model.reference_period, progress
    )
    period = model.reference_period
    if period and period.end <= floor_to_hour(now) and not _count_positives(backfill.counts, period):
        raise DataError(
            f"`reference` ({format_period(period)}) has no labelled positive, so no drop in recall "
            "could be detected. Choose another period, or remove it."
        )
    if (span := backfill.counts.span) and not len(backfill.counts.get_labels(span)):
        raise DataError(
            f"Every prediction is excluded: {_format_data_quality_issues(backfill.counts, span)}. Check those columns."
        )
    lines = [*_describe_counts(backfill.counts), *_describe_detection_delay(backfill.counts, model, now)]
    if statements := list(_generate_index_statements(database, model, backfill.reader.schema)):
        lines += ["Without these indexes, every tick reads a whole table:", *statements]
    return lines


def _count_positives(counts: Counts, period: Period) -> int:
    labels = counts.get_labels(period)
    return int(labels["row_count"][~np.isin(labels["label"], [UNLABELLED, counts.layout.background])].sum())


def _describe_counts(counts: Counts) -> Iterator[str]:
    span = counts.span
    if span is None:
        yield "The columns are there, but no prediction lies in the history yet."
        return
    labels = counts.get_labels(span)
    labelled = labels["row_count"][labels["label"] != UNLABELLED].sum()
    flagged = labels["row_count"][labels["decision"] != counts.layout.background].sum()
    yield f"{format_count(counts.row_count, 'prediction')} from {format_period(span)}."
    yield (
        f"{format_number(flagged)} are flagged and {format_number(labelled)} labelled, "
        f"{format_number(_count_positives(counts, span))} of them positive."
    )
    if issues := _format_data_quality_issues(counts, span):
        yield f"Odd rows: {issues}."


def _format_data_quality_issues(counts: Counts, span: Period) -> str:
    row_counts = {**count_faults_by_reason(counts, span), **counts.unassigned_row_counts}
    return ", ".join(f"{name} {format_number(row_count)}" for name, row_count in row_counts.items() if row_count)


def _describe_detection_delay(counts: Counts, model: Model, now: datetime) -> Iterator[str]:
    if counts.span is None:
        return
    evaluation_time = min(now, hour_to_datetime(counts.span.end))
    reference = evaluate_model(counts, model, evaluation_time, counts.span).reference
    recall = (
        min((estimate.value for estimate in reference.recall.values() if estimate.value), default=None)
        if reference
        else None
    )
    delays = (
        [
            forecast_detection_delay_hours(counts, model, evaluation_time, recall_after)
            for recall_after in (0, recall / 2)
        ]
        if recall
        else [None, None]
    )
    if delays[0] is None:
        yield "There are too few labelled positives so far for a fall in recall to page."
        return
    half_drop_text = f"in about {format_duration(delays[1])}" if delays[1] else "only after months, if at all"
    yield (
        f"Recall is about {format_percent(recall)}. At this volume and label lag, a fall to 0 would page "
        f"in about {format_duration(delays[0])}, and a fall by half {half_drop_text}."
    )


def _generate_index_statements(database: Database, model: Model, schema: SourceSchema) -> Iterator[str]:
    dialect = database.dialect
    for key in ("predictions.time", "predictions.id", "outcomes.id", "outcomes.time"):
        relation = model.outcomes if key.startswith("outcomes") and model.outcomes.is_configured else model.predictions
        column = schema.columns.get(key)
        *qualifiers, table = split_qualified_name(relation.table) if relation.table else [""]
        if column and table and database.is_index_missing(qualifiers[-1] if qualifiers else None, table, column):
            name = re.sub(r"\W+", "_", f"{table}_{column}").strip("_").lower()[:_MAX_INDEX_NAME_LENGTH]
            yield (
                f"CREATE INDEX ix_{name} "
                f"ON {build_relation_sql(dialect, relation)} ({dialect.quote_identifier(column)});"
            )
