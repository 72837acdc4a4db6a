"""Automatic selection of the reference period, for a model that has no configured one.

A selection changes only at midnight UTC, and uses only the labels that arrived before then, so that a replay makes the
same selection as the daemon.
"""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from monitor.counts import UNLABELLED, Counts, Table
from monitor.counts.history import split_period
from monitor.counts.tables import (
    LABELS_DTYPE,
    concatenate_tables,
    filter_table,
    get_arrival_hours,
    select_arrived_before,
)
from monitor.detection import parameters
from monitor.time_utils import HOURS_PER_DAY, Period


@dataclass(frozen=True, kw_only=True)
class ReferenceSelection:
    period: Period
    is_final: bool  # False while the period can still be extended
    selection_hour: int  # later than the period's end if labels are slow


def select_initial_reference(counts: Counts, until_hour: int) -> ReferenceSelection | None:
    """Return the earliest period of at least REFERENCE_MIN_DAYS in which a class has REFERENCE_MIN_POSITIVES.

    Returns None if there is no such period by the last midnight before `until_hour`.
    """
    if counts.span is None:
        return None
    first_day, until_day = counts.span.start // HOURS_PER_DAY, until_hour // HOURS_PER_DAY
    cells = _read_label_counts(counts, Period(counts.span.start, until_day * HOURS_PER_DAY))
    day_indexes = cells["hour"] // HOURS_PER_DAY - first_day
    days = np.flatnonzero(np.bincount(day_indexes))
    rows_before, days = np.append(0, np.bincount(day_indexes, cells["row_count"])[days].cumsum()), days + first_day
    gap_ends = np.flatnonzero(np.diff(days) > parameters.TRIAL_TRAFFIC_GAP_DAYS) + 1
    labels = filter_table(cells, cells["label"] != UNLABELLED)
    positives = filter_table(labels, np.isin(labels["label"], counts.layout.minority_indexes))
    if not len(positives):
        return None

    min_days, arrival_days = parameters.REFERENCE_MIN_DAYS, get_arrival_hours(positives) // HOURS_PER_DAY
    last_end_day = min(until_day, max(int(days[-1]) + min_days, int(arrival_days.max()) + 1))
    for end_day in range(int(days[0]) + min_days, last_end_day + 1):
        max_trial_rows = parameters.TRIAL_TRAFFIC_MAX_FRACTION * rows_before[np.searchsorted(days, end_day)]
        start_day = int(days[gap_ends[rows_before[gap_ends] < max_trial_rows].max(initial=0)])
        arrived = filter_table(positives, (arrival_days < end_day) & (positives["hour"] >= HOURS_PER_DAY * start_day))
        if arrived["row_count"].sum() >= parameters.REFERENCE_MIN_POSITIVES:
            start_day = _find_first_labeled_day(labels, arrived["hour"] // HOURS_PER_DAY, start_day, end_day)
        class_counts = np.bincount(arrived["label"], arrived["row_count"], minlength=1)
        if end_day - start_day >= min_days and class_counts.max() >= parameters.REFERENCE_MIN_POSITIVES:
            day_after = min(end_day, _find_last_required_day(counts, arrived, start_day) + 1)
            period = Period(HOURS_PER_DAY * start_day, HOURS_PER_DAY * day_after)
            is_final = day_after < end_day or _is_reference_complete(counts, period)
            return ReferenceSelection(period=period, is_final=is_final, selection_hour=HOURS_PER_DAY * end_day)
    return None


def get_extension_hour(provisional: Period) -> int:
    """Return the hour at which `provisional` can next be extended: its next multiple of REFERENCE_MIN_DAYS."""
    step_hours = HOURS_PER_DAY * parameters.REFERENCE_MIN_DAYS
    return provisional.start + (provisional.hour_count // step_hours + 1) * step_hours


def extend_reference(counts: Counts, provisional: Period, firing_names: Collection[str]) -> ReferenceSelection:
    """Extend `provisional` to its extension hour. If the added days can contain a drop, finalize it unchanged."""
    extended = Period(provisional.start, get_extension_hour(provisional))
    # Until the false negatives arrive, fewer true positives or flags are the only signs of a drop.
    has_fewer_flags = "FlagRateShift" in firing_names and (
        _compute_flag_rate(counts, extended) < _compute_flag_rate(counts, provisional)
    )
    has_drop_alert = has_fewer_flags or "CatchRateDrop" in firing_names or "RecallCollapse" in firing_names
    if has_drop_alert or _has_significant_recall_drop(counts, provisional, extended.end):
        return ReferenceSelection(period=provisional, is_final=True, selection_hour=extended.end)
    return ReferenceSelection(
        period=extended, is_final=_is_reference_complete(counts, extended), selection_hour=extended.end
    )


def has_positives(counts: Counts, period: Period) -> bool:
    """Return True if a day that overlaps `period` has a minority label."""
    days = (counts.days[day] for day in period.day_range if day in counts.days)
    return any(np.isin(tables.labels["label"], counts.layout.minority_indexes).any() for tables in days)


def _read_label_counts(counts: Counts, period: Period) -> Table:
    """Return the `labels` cells without their float columns, which are most of their size."""
    columns = ["hour", "lag", "label", "decision", "row_count"]
    dtype = np.dtype([(name, LABELS_DTYPE[name]) for name in columns])
    return concatenate_tables(
        [counts.get_labels(chunk)[columns].astype(dtype) for chunk in split_period(counts, period)]
    )


def _find_first_labeled_day(labels: Table, positive_days: NDArray[np.int32], start_day: int, end_day: int) -> int:
    """Return the first day with a label if outcomes were first recorded long after `start_day`; else `start_day`."""
    mask = (labels["hour"] >= HOURS_PER_DAY * start_day) & (get_arrival_hours(labels) < HOURS_PER_DAY * end_day)
    first_day = int(labels["hour"][mask].min()) // HOURS_PER_DAY
    mean_gap_days = (np.ptp(positive_days) + 1) / len(positive_days)
    max_days = max(parameters.UNLABELED_START_DAYS, parameters.UNLABELED_START_GAPS * mean_gap_days)
    return first_day if first_day - start_day > max_days else start_day


def _find_last_required_day(counts: Counts, positives: Table, start_day: int) -> int:
    """Return the reference's last day. Days that elapsed while labels were pending can contain a drop."""
    day_count = parameters.REFERENCE_DAYS if len(counts.layout.minority_indexes) == 1 else parameters.REFERENCE_MAX_DAYS
    daily_counts = np.bincount(positives["hour"] // HOURS_PER_DAY - start_day, positives["row_count"])
    return start_day + max(day_count - 1, int(daily_counts.cumsum().searchsorted(parameters.REFERENCE_MIN_POSITIVES)))


def _compute_flag_rate(counts: Counts, period: Period) -> float:
    cells = counts.get_labels(period)
    return float(cells["weight"] @ (cells["decision"] != counts.layout.background) / (cells["weight"].sum() or 1))


def _is_reference_complete(counts: Counts, period: Period) -> bool:
    if period.hour_count < HOURS_PER_DAY * parameters.REFERENCE_DAYS:
        return False
    labels = select_arrived_before(_read_label_counts(counts, period), period.end)
    min_count = min(labels["row_count"][labels["label"] == index].sum() for index in counts.layout.minority_indexes)
    has_max_length = period.hour_count >= HOURS_PER_DAY * parameters.REFERENCE_MAX_DAYS
    return bool(min_count >= parameters.REFERENCE_MIN_POSITIVES or has_max_length)


def _has_significant_recall_drop(counts: Counts, provisional: Period, end_hour: int) -> bool:
    """Return True if a class's recall in a run of days up to `end_hour` is below that of `provisional`.

    This is a two-proportion z-test at REFERENCE_DROP_Z. False negatives arrive late, so the reference's labels are
    truncated to the ages of the run's rows.
    """
    labels = select_arrived_before(_read_label_counts(counts, Period(provisional.start, end_hour)), end_hour)
    for class_index in counts.layout.minority_indexes:
        positives = filter_table(labels, labels["label"] == class_index)
        reference = filter_table(positives, positives["hour"] < provisional.end)
        for start_hour in range(provisional.end, end_hour, HOURS_PER_DAY):
            run, run_hours = filter_table(positives, positives["hour"] >= start_hour), end_hour - start_hour
            ages = run_hours - (reference["hour"] - provisional.start) % run_hours
            samples = filter_table(reference, reference["lag"] < ages), run
            if not all(map(len, samples)):
                continue
            sizes = np.array([cells["row_count"].sum() for cells in samples])
            true_positives = np.array([cells["row_count"][cells["decision"] == class_index].sum() for cells in samples])
            day_counts = np.array([provisional.hour_count, run_hours]) / HOURS_PER_DAY
            pooled = (true_positives.sum() + 0.5) / (sizes.sum() + 1)
            variance = pooled * (1 - pooled) * (1 / sizes + parameters.MIN_INTRADAY_CORRELATION / day_counts).sum()
            if -np.diff(true_positives / sizes)[0] > parameters.REFERENCE_DROP_Z * np.sqrt(variance):
                return True
    return False
