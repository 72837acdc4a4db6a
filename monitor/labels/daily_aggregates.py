"""Aggregates of one day's `labels` table, computed once for each version of the day."""

from typing import NamedTuple
from weakref import proxy

import numpy as np
from numpy.typing import NDArray

from monitor.counts import UNLABELLED, Counts, CountTables, cache_per_day
from monitor.counts.tables import LAG_STEPS, get_arrival_hours
from monitor.labels.events import DecisionGroup
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period


class LabelSums(NamedTuple):
    """Column sums of labeled cells, each with axes [label, decision]."""

    row_count: Floats
    weight: Floats
    ipw_sum: Floats
    ipw_squared_sum: Floats


# Policy: the lags at which delay curves are estimated: every hour for two days, then in steps of 3%.
DELAY_GRID_HOURS = np.unique(np.concatenate([np.arange(48), 48 * 1.03 ** np.arange(200), LAG_STEPS]).astype(np.int64))
# Derived: the columns of `LabelSums`.
LABEL_SUM_COLUMNS = LabelSums._fields
# Derived: the indexes of every `label_type` axis.
BACKGROUND, MINORITY = LABEL_TYPES = (0, 1)


def get_daily_aggregates(counts: Counts, period: Period) -> dict[int, "DailyLabelAggregates"]:
    """Return the aggregates of each day of `period` that has counts, in ascending order of days."""
    return {
        day: _get_cached_aggregates(counts.days[day], day, len(counts.layout.classes), counts.layout.background)
        for day in period.day_range
        if day in counts.days
    }


class DailyLabelAggregates:
    """What the delay model and the correction read from one day. It references no table, so tables can be evicted."""

    def __init__(self, tables: CountTables, day: int, class_count: int, background: int) -> None:
        self.start_hour, self._class_count, self._background = HOURS_PER_DAY * day, class_count, background
        self._tables, labels = proxy(tables), tables.labels
        self._hour_of_day = (labels["hour"] - self.start_hour).astype(np.int8)
        self._arrival_hours = get_arrival_hours(labels)
        label, decision = labels["label"].astype(np.int16), labels["decision"].astype(np.int16)
        # The flat index in the confusion matrix; one past its end for unlabeled cells.
        self._matrix_indexes = np.where(label == UNLABELLED, class_count**2, label * class_count + decision)
        self._is_unweighted = all(np.array_equal(labels["row_count"], labels[name]) for name in LABEL_SUM_COLUMNS)
        self._last_arrival_hour = int(self._arrival_hours.max(initial=0))
        self._totals = self._sum_matrices(self._matrix_indexes, slice(None))

        flat_indexes = self._hour_of_day.astype(np.int64) * class_count + decision
        self.hourly_row_counts, self.hourly_weights = (  # [hour of day, decision]
            np.bincount(flat_indexes, labels[name], HOURS_PER_DAY * class_count).reshape(HOURS_PER_DAY, -1)
            for name in ("row_count", "weight")
        )
        unflagged_counts = self.hourly_row_counts[:, background]
        self.hourly_group_row_counts = np.stack(  # [hour of day, group]
            [unflagged_counts, self.hourly_row_counts.sum(axis=1) - unflagged_counts], axis=1
        )
        self.cumulative_label_counts = self.build_development_triangle(HOURS_PER_DAY)[0]
        is_minority = (label != UNLABELLED) & (label != background)
        self._minority_arrival_hours = [
            np.unique(self._arrival_hours[is_minority & ((decision != background) == group)]) for group in DecisionGroup
        ]

    def build_development_triangle(self, cohort_hours: int) -> NDArray[np.int32]:
        """Return the number of labels that arrived within each lag, with axes [cohort, label_type, group, lag]."""
        labels = self._tables.labels
        lag_indexes = np.minimum(np.searchsorted(DELAY_GRID_HOURS, labels["lag"]), len(DELAY_GRID_HOURS) - 1)
        shape = (HOURS_PER_DAY // cohort_hours, len(LABEL_TYPES), len(DecisionGroup), len(DELAY_GRID_HOURS))
        is_minority, is_flagged = labels["label"] != self._background, labels["decision"] != self._background
        indexes = np.ravel_multi_index((self._hour_of_day // cohort_hours, is_minority, is_flagged, lag_indexes), shape)
        counts = np.bincount(indexes, labels["row_count"] * (labels["label"] != UNLABELLED), np.prod(shape))
        return np.cumsum(counts.reshape(shape), axis=-1, dtype=np.int32)

    def sum_labels(self, period: Period, arrived_before: int | None = None) -> LabelSums:
        """Sum the labels of the rows scored in `period`; with `arrived_before`, those that arrived before that hour."""
        is_full_day = period.start <= self.start_hour and self.start_hour + HOURS_PER_DAY <= period.end
        bounds = [period.start - self.start_hour, period.end - self.start_hour]
        cells = slice(None) if is_full_day else slice(*self._hour_of_day.searchsorted(bounds))
        if arrived_before is not None and arrived_before <= self._last_arrival_hour:
            has_arrived = self._arrival_hours[cells] < arrived_before
            return self._sum_matrices(np.where(has_arrived, self._matrix_indexes[cells], self._class_count**2), cells)
        return self._totals if is_full_day else self._sum_matrices(self._matrix_indexes[cells], cells)

    def find_last_arrival_hour(self, group: DecisionGroup, before_hour: int) -> int:
        """Return the last hour before `before_hour` in which a minority label of `group` arrived, or -1."""
        hours = self._minority_arrival_hours[group]
        if len(hours) and hours[-1] >= before_hour:
            hours = hours[: hours.searchsorted(before_hour)]
        return int(hours[-1]) if len(hours) else -1

    def _sum_matrices(self, matrix_indexes: NDArray[np.int16], cells: slice) -> LabelSums:
        size, labels = self._class_count**2, self._tables.labels[cells]
        columns = ("row_count",) if self._is_unweighted else LABEL_SUM_COLUMNS
        sums = np.empty((len(LABEL_SUM_COLUMNS), size))
        sums[:] = [np.bincount(matrix_indexes, labels[name], size + 1)[:size] for name in columns]
        return LabelSums(*sums.reshape(-1, self._class_count, self._class_count))


_get_cached_aggregates = cache_per_day(DailyLabelAggregates)
