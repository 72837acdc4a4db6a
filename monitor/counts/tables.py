"""The registry of count tables, and the operations on them.

A table is a NumPy structured array with one entry (a cell) for each combination of its key columns. The value columns
aggregate the source rows that have those keys. Unless stated otherwise, a table is sorted by its keys, `hour` first.

Common key columns
    hour       hour since the epoch in which the row was scored
    label      index of the true class, or UNLABELLED
    decision   index of the predicted class
    lag        hour in which the label arrived, minus `hour`; 0 while unlabelled. Exact for minority labels.
               For the background label it is rounded up to one of LAG_STEPS, and is 0 in `slices`.
               If outcomes have no time, it is the configured maturity for every label.
Common value columns
    row_count  number of source rows
    weight     sum of w, the row's sampling weight (default 1)
    ipw_sum    sum of the inverse-probability weight w / p, where p is the row's `label_probability` (default 1)

To add a table, declare a field of `CountTables` and give its stored names in `state.serialization.TABLE_FORMATS`.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cache, cached_property, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np
from numpy.typing import NDArray

from monitor.counts.day_cache import CachedTable

Table = NDArray[np.void]
Columns = dict[str, NDArray[Any]]
_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")

# Policy: stored counts contain these values, so they must not change. LAG_STEPS are hours, a factor of sqrt(2) apart.
UNLABELLED = -1
LAG_STEPS = np.unique(np.ceil(2 ** (np.arange(36) / 2) - 0.5).astype(np.int32) - 1)

# A row with a score fault is not in `scores`, but is in the other tables if its decision is logged.
SCORE_FAULTS = ("score_null", "score_not_a_number", "score_infinite", "score_out_of_range")
# A row with a row fault is only in `faults`.
ROW_FAULTS = ("decision_unknown", "weight_invalid", "label_conflict")
# A row with a label fault (such as the label `pending`) is counted as unlabelled.
LABEL_FAULTS = ("label_unrecognised",)
# The stored `reason` column indexes this tuple, so a new reason must be appended to its end.
FAULT_REASONS = (*SCORE_FAULTS, *ROW_FAULTS, *LABEL_FAULTS)

BOUND_REDUCERS = {"low": np.minimum, "high": np.maximum}  # all other value columns are summed
# Calibrated: up to this many possible key combinations per row, a lookup table is faster than sorting.
_MAX_DENSE_SLOTS_PER_ROW = 32
# Derived: a combined key must fit into int64, with one bit of margin for the rounding of log2.
_MAX_COMBINED_KEY_BITS = 62

_KEY_COLUMNS: dict[tuple[str, ...] | None, list[str]] = {}  # by `dtype.names`


def define_table_dtype(*, keys: Mapping[str, str], values: Mapping[str, str]) -> np.dtype[np.void]:
    """Return the dtype of a table and register its key columns. Both arguments map column names to NumPy types."""
    dtype = np.dtype([*keys.items(), *values.items()])
    _KEY_COLUMNS[dtype.names] = list(keys)
    return dtype


class _TableField:
    """A descriptor that declares one table of `CountTables` and keeps its content in the day cache."""

    def __init__(self, *, keys: Mapping[str, str], values: Mapping[str, str]) -> None:
        self._empty_table = np.zeros(0, define_table_dtype(keys=keys, values=values))

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type) -> Table:
        if instance is None:
            return self  # type: ignore[return-value]  # `dataclass` passes this to `__set__` for an omitted argument
        handle: CachedTable | None = vars(instance).get(self._name)
        return handle.load_table() if handle else self._empty_table

    def __set__(self, instance: object, table: Table) -> None:
        if not isinstance(table, _TableField) and len(table):
            vars(instance)[self._name] = CachedTable(table)


@dataclass(frozen=True, eq=False, kw_only=True)
class CountTables:
    """All count tables for some hours; an omitted table is empty. Neither it nor its arrays may be modified.

    Each access to a table is a cache lookup that can decompress it, so bind the table to a variable before a loop.
    """

    labels: _TableField = _TableField(
        keys={
            "hour": "i4",
            "lag": "i4",
            "label": "i1",
            "decision": "i1",
            "bin": "i2",  # of the true class's score for minority labels; otherwise NO_BIN
        },
        values={
            "row_count": "i4",
            "weight": "f8",
            "ipw_sum": "f8",
            "ipw_squared_sum": "f8",  # sum of (w / p)², for Kish's effective sample size
            "scored": "f8",  # sum of w / p over the labelled rows whose scores are valid probabilities
            "loss": "f8",  # sum over those rows of (w / p) (1 - probability of the true class)²
            "brier": "f8",  # sum over those rows of (w / p) × scikit-learn's Brier term; `loss` with two classes
        },
    )
    scores: _TableField = _TableField(
        keys={
            "hour": "i4",
            "bin": "i2",
            "of_class": "i1",  # index of the scored class; with two classes, only the positive class
            "truth": "i1",  # 1 if `of_class` is the true class, 0 if another class is, or UNLABELLED
            "flagged": "i1",  # 1 if the decision is not the background class
        },
        values={
            "row_count": "i4",
            "weight": "f4",
            "ipw_sum": "f4",
            "score": "f4",  # sum of w × score, in the unit of `score_type`
            "low": "f8",  # minimum and maximum score; exact only after aggregating over `truth`
            "high": "f8",
        },
    )
    slices: _TableField = _TableField(
        keys={
            "hour": "i4",
            "lag": "i4",
            "value": "i2",  # index into the column's entry in `Layout.slices`
            "column": "i1",
            "label": "i1",
            "decision": "i1",
        },
        values={"row_count": "i4", "weight": "f8", "ipw_sum": "f8", "ipw_squared_sum": "f8"},
    )
    faults: _TableField = _TableField(keys={"hour": "i4", "reason": "i1"}, values={"row_count": "i4"})

    @classmethod
    def from_sum(cls, parts: Sequence["CountTables"]) -> "CountTables":
        """Aggregate `parts`, whose tables need not be sorted."""
        return cls.from_function(
            lambda name: aggregate_table(concatenate_tables([getattr(part, name) for part in parts or [cls()]]))
        )

    @classmethod
    def from_function(cls, build_table: Callable[[str], Table]) -> "CountTables":
        """Call `build_table` with the name of each table."""
        return cls(**{name: build_table(name) for name in TABLE_DTYPES})

    @property
    def tables(self) -> tuple[Table, ...]:
        """All tables, in the order of TABLE_DTYPES."""
        return tuple(getattr(self, name) for name in TABLE_DTYPES)

    def __len__(self) -> int:
        return sum(len(table) for table in self.tables)

    def __bool__(self) -> bool:
        return not vars(self).keys().isdisjoint(TABLE_DTYPES)  # loads no table

    @cached_property
    def row_count(self) -> int:
        """The number of source rows in `labels`, which excludes those with a row fault."""
        return int(self.labels["row_count"].sum())

    @property
    def summed_scores(self) -> Table:
        """`scores` aggregated over `hour`."""
        return cache_aggregate(self, "scores", ("hour",)).load_table()

    @property
    def summed_slices(self) -> Table:
        """`slices` aggregated over `hour` and `lag`."""
        return cache_aggregate(self, "slices", ("hour", "lag")).load_table()

    def map_tables(self, transform: Callable[[Table], Table]) -> "CountTables":
        return self.from_function(lambda name: transform(getattr(self, name)))

    def negate_sums(self) -> "CountTables":
        return self.map_tables(_negate_table)

    def select_hours(self, start: int, end: int) -> "CountTables":
        """Return the cells of the hours `[start, end)`. The tables must be sorted by `hour`."""
        return self.map_tables(lambda table: select_hours(table, start, end))


TABLE_DTYPES = {field.name: getattr(CountTables(), field.name).dtype for field in fields(CountTables)}
LABELS_DTYPE, SCORES_DTYPE = TABLE_DTYPES["labels"], TABLE_DTYPES["scores"]
SLICES_DTYPE, FAULTS_DTYPE = TABLE_DTYPES["slices"], TABLE_DTYPES["faults"]


def cache_per_day(
    compute: Callable[Concatenate[CountTables, _Parameters], _Result],
) -> Callable[Concatenate[CountTables, _Parameters], _Result]:
    """Memoize `compute(tables, ...)` for the lifetime of `tables`, an entry of `Counts.days`.

    A changed day is a new `CountTables`, so nothing needs invalidation. The other arguments must be hashable.
    A result is shared and never evicted: keep it small, do not modify it, and let it reference neither a table nor,
    except through `weakref.proxy`, `tables`. Wrap a large result in a `CachedTable`.
    """

    @wraps(compute)
    def get_result(tables: CountTables, /, *args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        results: dict[Hashable, _Result] = vars(tables).setdefault("_derived_values", {})
        if (key := (get_result, *args, *kwargs.items())) not in results:
            results[key] = compute(tables, *args, **kwargs)
        return results[key]

    return get_result


@cache_per_day
def cache_aggregate(tables: CountTables, table_name: str, over: tuple[str, ...]) -> CachedTable:
    return CachedTable(aggregate_table(getattr(tables, table_name), over))


def get_key_columns(table: Table) -> list[str]:
    """The dtype of `table` must have the column names of a dtype from `define_table_dtype`."""
    return _KEY_COLUMNS[table.dtype.names]


def get_sum_columns(table: Table) -> list[str]:
    other_columns = {*get_key_columns(table), *BOUND_REDUCERS}
    return [name for name in table.dtype.names or () if name not in other_columns]


def concatenate_tables(tables: Sequence[Table]) -> Table:
    """Concatenate tables of one dtype as raw bytes, which is many times faster than NumPy's copy by field."""
    dtype = tables[0].dtype
    return np.concatenate([table.view(f"V{dtype.itemsize}") for table in tables]).view(dtype)


def filter_table(table: Table, mask: NDArray[np.bool_]) -> Table:
    """Return `table[mask]`, several times faster."""
    return table.compress(mask)


def select_hours(table: Table, start: int, end: int) -> Table:
    """Return a view of the cells of the hours `[start, end)`. `table` must be sorted by `hour`."""
    return table[slice(*np.searchsorted(table["hour"], [start, end]))]


def get_arrival_hours(table: Table) -> NDArray[np.int32]:
    """Return the hour in which each cell's label arrived; for an unlabelled cell, the hour of its rows."""
    return np.asarray(table["hour"] + table["lag"])


def select_arrived_before(table: Table, hour: int) -> Table:
    """Return the cells that were known when `hour` began: the point-in-time view of `labels` or `slices`."""
    return filter_table(table, get_arrival_hours(table) < hour)


def aggregate_table(table: Table, over: Iterable[str] = ()) -> Table:
    """Merge the cells whose keys differ only in the columns `over`, which become 0, and sort them by key.

    Cells whose `row_count` sums to 0 are removed. If `over` is not empty, the sum columns are widened to 64 bits.
    """
    dropped_keys = set(over)
    dtype = _widen_dtype(table.dtype) if dropped_keys else table.dtype
    if not len(table):
        return np.zeros(0, dtype)
    keys = [name for name in get_key_columns(table) if name not in dropped_keys]
    columns = group_by({name: table[name] for name in dtype.names or () if name not in dropped_keys}, keys)
    result = np.zeros(len(columns["row_count"]), dtype)
    for name, values in columns.items():
        result[name] = values
    return result if result["row_count"].all() else filter_table(result, result["row_count"] != 0)


def group_by(columns: Mapping[str, NDArray[Any]], keys: Sequence[str]) -> Columns:
    """Return one row for each distinct combination of the integer columns `keys`, sorted by them.

    Columns in BOUND_REDUCERS are reduced to their minimum or maximum. All others are summed, as float64.
    """
    row_count = len(next(iter(columns.values())))
    if not row_count:
        return dict(columns)
    group_indexes, group_count = _assign_groups([columns[name] for name in keys], row_count)
    representative_rows = np.empty(group_count, np.intp)
    representative_rows[group_indexes] = np.arange(row_count)
    result: Columns = {}
    for name, values in columns.items():
        if name in keys:
            result[name] = values[representative_rows]
        elif name in BOUND_REDUCERS:
            result[name] = values[representative_rows]
            BOUND_REDUCERS[name].at(result[name], group_indexes, np.ascontiguousarray(values))
        else:
            result[name] = np.bincount(group_indexes, values, group_count)
    return result


def _assign_groups(key_columns: list[NDArray[Any]], row_count: int) -> tuple[NDArray[np.intp], int]:
    """Return each row's group index, numbered in key order, and the number of groups."""
    combined_keys, slot_count = np.zeros(row_count, np.int64), 1  # mixed radix, with one digit per key column
    for column in key_columns:
        values = column.astype(np.int64)
        min_value = int(values.min())
        radix = int(values.max()) - min_value + 1
        if math.log2(slot_count * radix) >= _MAX_COMBINED_KEY_BITS:
            distinct_keys, combined_keys = np.unique(combined_keys, return_inverse=True)
            slot_count = len(distinct_keys)
        if radix > 1:
            combined_keys *= radix
            combined_keys += values
            combined_keys -= min_value
            slot_count *= radix
    if slot_count > _MAX_DENSE_SLOTS_PER_ROW * row_count:
        distinct_keys, group_indexes = np.unique(combined_keys, return_inverse=True)
        return group_indexes, len(distinct_keys)
    is_occupied = np.zeros(slot_count, bool)
    is_occupied[combined_keys] = True
    distinct_keys = np.flatnonzero(is_occupied)
    group_by_slot = np.empty(slot_count, np.int32)
    group_by_slot[distinct_keys] = np.arange(len(distinct_keys))
    return group_by_slot[combined_keys].astype(np.intp), len(distinct_keys)


def _negate_table(table: Table) -> Table:
    negated = table.copy()
    for name in get_sum_columns(table):
        negated[name] *= -1
    return negated


@cache
def _widen_dtype(dtype: np.dtype[np.void]) -> np.dtype[np.void]:
    wide_types = dict.fromkeys(get_sum_columns(np.zeros(0, dtype)), "f8") | {"row_count": "i8"}
    return np.dtype([(name, wide_types.get(name, dtype[name])) for name in dtype.names or ()])
