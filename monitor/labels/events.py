"""Labeled rows as flat arrays of events, the names of their indexes, and the blocks of rows that they are summed in."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY

IntArray = NDArray[np.signedinteger[Any]]
BoolArray = NDArray[np.bool_]


class DecisionGroup(IntEnum):
    """Index of every `group` axis. A row is flagged if its decision is not the background class."""

    UNFLAGGED = 0
    FLAGGED = 1


class LabelKind(IntEnum):
    """Kind of a label, pooled over the classes. The value is `2 * group + is_negative`."""

    FALSE_NEGATIVE = 0
    TRUE_NEGATIVE = 1
    TRUE_POSITIVE = 2
    FALSE_POSITIVE = 3  # includes a row of one minority class that is flagged as another

    @property
    def group(self) -> DecisionGroup:
        return DecisionGroup(self // 2)


# Derived: the kinds of positive and of negative labels, each in the order of `DecisionGroup`.
POSITIVE_LABEL_KINDS = [LabelKind.FALSE_NEGATIVE, LabelKind.TRUE_POSITIVE]
NEGATIVE_LABEL_KINDS = [LabelKind.TRUE_NEGATIVE, LabelKind.FALSE_POSITIVE]
# Derived: the indexes of every `outcome` axis. The kind of a positive is `2 * series + outcome`.
TRUE_POSITIVE, FALSE_NEGATIVE = OUTCOMES = (0, 1)
# Policy: the lengths of the trailing windows in which a sudden drop is tested.
WINDOW_HOURS = np.array([1, 2, 4, 8, 16])


class Events(NamedTuple):
    """Weighted rows that were scored in `hour` and became known `lag` hours later. Each array has shape (n_events,).

    `kind` is a `LabelKind` for labels. `detection.series.SeriesEvents` defines it for the other events.
    """

    kind: IntArray
    hour: IntArray
    lag: IntArray
    weight: Floats
    squared_weight: Floats  # the same object as `weight` for unweighted rows, which saves memory

    @property
    def arrival_hour(self) -> IntArray:
        return self.hour + self.lag

    def take_indexes(self, indexes: IntArray | slice) -> "Events":
        weight = self.weight[indexes]
        squared_weight = weight if self.squared_weight is self.weight else self.squared_weight[indexes]
        return Events(self.kind[indexes], self.hour[indexes], self.lag[indexes], weight, squared_weight)

    def select_where(self, mask: BoolArray) -> "Events":
        return self.take_indexes(np.flatnonzero(mask))

    def select_outcome(self, outcome: int) -> "Events":
        """Return the positives with this outcome, of all series."""
        return self.select_where(self.kind & 1 == outcome)

    def select_arrived_before(self, hour: int) -> "Events":
        return self.select_where(self.arrival_hour < hour)

    def scale_by(self, factors: Floats) -> "Events":
        """Count each event `factors` times, which leaves its Kish weight unchanged."""
        weight = self.weight * factors
        squared_weight = weight if self.squared_weight is self.weight else self.squared_weight * factors
        return self._replace(weight=weight, squared_weight=squared_weight)

    def divide_by_kind(self, divisors: Floats) -> "Events":
        """Divide `weight` by `divisors[kind]`. `squared_weight` is unchanged."""
        return self if (divisors == 1).all() else self._replace(weight=self.weight / divisors[self.kind])

    def sum_by_kind(self, kind_count: int) -> Floats:
        return sum_by_index(self.kind, self.weight, kind_count)


@dataclass(frozen=True)
class Blocks:
    """The intervals of scoring time that are tested at each of `hours`, which lie in one UTC day.

    The blocks are the latest `day_count` days, newest first, with the current day up to the evaluated hour.
    If `day_count` is 0, they are the trailing windows of WINDOW_HOURS.
    """

    hours: IntArray
    day_count: int = 0

    @property
    def current_day(self) -> int:
        return int(self.hours[0]) // HOURS_PER_DAY

    @property
    def start_hours(self) -> IntArray:
        """The first hour of each block, shape (n_hours, n_blocks)."""
        if self.day_count:
            return HOURS_PER_DAY * (self.current_day - np.arange(self.day_count))[None].repeat(len(self.hours), axis=0)
        return np.asarray(self.hours[:, None] + 1 - WINDOW_HOURS)


def sum_by_index(indexes: IntArray, weights: Floats, min_length: int) -> Floats:
    """`np.bincount`, with a float result for empty input too."""
    return np.bincount(indexes, weights, min_length).astype(np.float64, copy=False)


def sum_by_group(by_label_kind: Floats) -> Floats:
    """Reduce a leading `LabelKind` axis to a `DecisionGroup` axis."""
    return by_label_kind[POSITIVE_LABEL_KINDS] + by_label_kind[NEGATIVE_LABEL_KINDS]


def select_outcome(by_kind: Floats, outcome: int) -> Floats:
    """Return a view of one outcome: the leading axis of the kinds of positives becomes an axis of series."""
    return by_kind[outcome :: len(OUTCOMES)]
