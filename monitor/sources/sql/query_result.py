"""The result format of the aggregate query, and its conversion to NumPy columns.

One GROUP BY produces every count table. Each source row is counted once in each grouping set (the labels, one class's
scores, or some slice columns), under a mixed-radix integer that packs the set's key fields. One integer sorts and
hashes faster than six columns, and it is below 2⁵³, so every database represents it exactly.

SQLite would sort the rows once for each grouping set. It therefore returns a row-level result, aggregated here.

Every SQLite worker process imports this module, so it must not import SQLAlchemy, pydantic, pandas or SciPy.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property
from itertools import chain, count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.counts import Layout
from monitor.counts.slice_names import encode_slice_name, format_bytes
from monitor.counts.tables import Columns, group_by

# Policy: the codes of label and decision values. Cursors store them, so they must not change.
NULL_CODE, UNRECOGNISED_CODE, CONFLICT_CODE, FIRST_CLASS_CODE = range(4)
# Policy: negative group keys mark the row that counts the predictions, and the rows outside the queried period.
# A row-level result has no count column, so there the key of the former is `IGNORED_KEY - 1 - COUNT(*)`.
PREDICTION_COUNT_KEY, IGNORED_KEY = -1, -2
# Derived: the key has 15 bits for the lag, and 16 for either a signed bin plus BIN_OFFSET or a FaultCode.
MAX_LAG_HOURS = 2**15 - 1
BIN_OFFSET = 2**15
_KEY_FIELDS = ("hour", "lag", "label", "decision", "bin")
# Calibrated: slice columns share a grouping set while they have at most this many value combinations.
_MAX_SLICE_COMBINATIONS = 200
# Policy: memory bounds. The rows held as Python objects, the batches converted at once, and the groups decoded at once.
_BATCH_ROWS = 1000
_BLOCK_BATCHES = 25
_MAX_CHUNK_GROUPS = 100_000

# In lower case, each name except NONE is an entry of `counts.tables.FAULT_REASONS`.
FaultCode = IntEnum(
    "FaultCode", "NONE SCORE_NULL SCORE_NOT_A_NUMBER SCORE_INFINITE SCORE_OUT_OF_RANGE WEIGHT_INVALID", start=0
)


@dataclass(frozen=True, kw_only=True)
class GroupingSet:
    """Groups by the score bin of `score_class`, or by `slice_columns`, or else for the `labels` table."""

    score_class: int | None = None
    slice_columns: tuple[str, ...] = ()

    def has_column(self, column: str) -> bool:
        """Return whether this set's count table needs `column`."""
        if column in ("score", "low", "high"):
            return self.score_class is not None
        if column in ("loss", "brier"):
            return self == LABEL_GROUPING_SET
        return column != "ipw_squared_sum" or self.score_class is None


LABEL_GROUPING_SET = GroupingSet()


@dataclass(frozen=True, kw_only=True)
class ResultFormat:
    """The columns of a query's result (`numeric_columns`, then `text_columns`) and the encoding of its group key."""

    layout: Layout
    scored_classes: tuple[int, ...]  # indexes of the classes that have a score column
    sum_columns: tuple[str, ...]  # the sums that cannot be derived from `row_count`
    is_row_level: bool  # one result row for each source row, with the key of LABEL_GROUPING_SET

    @cached_property
    def grouping_sets(self) -> list[GroupingSet]:
        """LABEL_GROUPING_SET, then one set for each scored class, then the sets of slice columns."""
        column_groups: list[tuple[str, ...]] = []
        for column in self.layout.slices:
            candidate = (*(column_groups or [()])[-1], column)
            combination_count = math.prod(len(self.layout.slices[name]) or math.inf for name in candidate)
            if column_groups and combination_count <= _MAX_SLICE_COMBINATIONS:
                column_groups[-1] = candidate
            else:
                column_groups.append((column,))
        return [
            LABEL_GROUPING_SET,
            *(GroupingSet(score_class=index) for index in self.scored_classes),
            *(GroupingSet(slice_columns=columns) for columns in column_groups),
        ]

    @cached_property
    def field_sizes(self) -> dict[str, int]:
        """The radix of each key field after the hour, most significant first."""
        code_count = FIRST_CLASS_CODE + len(self.layout.classes) + 1  # the last one is `codes.get_unknown_code`
        return {
            "set_index": 1 if self.is_row_level else len(self.grouping_sets),
            "lag": MAX_LAG_HOURS + 1,
            "label": code_count,
            "decision": code_count,
            "bin": 2 * BIN_OFFSET,
        }

    @property
    def max_hours(self) -> int:
        """The longest period whose group keys a double represents exactly."""
        return int(2**53 // math.prod(self.field_sizes.values()))

    @property
    def numeric_columns(self) -> list[str]:
        if self.is_row_level:
            scores = (f"score_{index}" for index in self.scored_classes)
            return ["group_key", *filter(LABEL_GROUPING_SET.has_column, self.sum_columns), *scores]
        return ["group_key", "row_count", *self.sum_columns, *(["low", "high"] if self.scored_classes else [])]

    @property
    def text_columns(self) -> list[str]:
        """Slice values: `slice_N` is column N of the layout, and `value_N` is column N of the row's grouping set."""
        if self.is_row_level:
            return [f"slice_{index}" for index in range(len(self.layout.slices))]
        column_count = max(len(grouping_set.slice_columns) for grouping_set in self.grouping_sets)
        return [f"value_{index}" for index in range(column_count)]

    def get_other_class_code(self, class_index: int) -> int:
        """Return the code that represents every class except `class_index` in a grouping set of scores."""
        return FIRST_CLASS_CODE + (class_index + 1) % len(self.layout.classes)

    def build_key_sql(self, **fields: str) -> str:
        """Return the group key, given the SQL of each entry of `field_sizes`. An omitted field is 0."""
        key = "hour_index"
        for name, size in self.field_sizes.items():
            key = f"({key} * {size} + {fields[name]})" if fields.get(name, "0") != "0" else f"{key} * {size}"
        return key

    def unpack_keys(self, group_keys: NDArray[np.float64]) -> dict[str, NDArray[np.int32]]:
        """Invert `build_key_sql`. The field `hour` is relative to the start of the queried period."""
        keys, fields = group_keys.astype(np.int64), {}
        for name, size in reversed(self.field_sizes.items()):
            quotients = keys // size
            keys, fields[name] = quotients, (keys - quotients * size).astype(np.int32)
        return fields | {"hour": keys.astype(np.int32)}


@dataclass(frozen=True, kw_only=True)
class QueryResult:
    """An aggregated result as arrays, which are compact and fast to transfer between processes."""

    tables: list[Columns]  # for each grouping set: the key fields, `row_count`, the sums and the `value_N` columns
    slice_names: list[str]  # indexed by the `value_N` columns
    has_join_duplicates: bool  # the outcome join repeated a prediction, so `tables` is invalid

    def has_code(self, code: int) -> bool:
        """Return whether any label or decision has `code`."""
        return any((self.tables[0][name] == code).any() for name in ("label", "decision"))

    def split_by_hour(self) -> Iterator["QueryResult"]:
        """Yield chunks of whole hours, oldest first. Decoding needs several times the memory of its input."""
        group_counts = np.bincount(np.concatenate([table["hour"] for table in self.tables]), minlength=1)
        chunk_by_hour = np.cumsum(group_counts) // _MAX_CHUNK_GROUPS
        for chunk in np.unique(chunk_by_hour):
            yield replace(
                self, tables=[_filter_columns(table, chunk_by_hour[table["hour"]] == chunk) for table in self.tables]
            )


def parse_query_result(rows: Iterable[Sequence[Any]], result_format: ResultFormat) -> QueryResult:
    """Consume `rows` in blocks of bounded size, and separate them by grouping set."""
    grouping_sets, is_row_level = result_format.grouping_sets, result_format.is_row_level
    extract_table = _derive_grouping_set if is_row_level else _select_grouping_set
    text_indexes: dict[Any, int] = defaultdict(count().__next__)
    chunks_by_set: list[list[Columns]] = [[] for _ in grouping_sets]
    row_count, expected_row_count = 0.0, None
    for block in _iter_blocks(iter(rows), result_format, text_indexes):
        keys = block["group_key"]
        if is_row_level:
            is_count_row = keys < IGNORED_KEY
            block["row_count"] = np.where(is_count_row, IGNORED_KEY - 1 - keys, 1)
        else:
            is_count_row = keys == PREDICTION_COUNT_KEY
        row_count += block["row_count"][~is_count_row].sum()
        if is_count_row.any():
            expected_row_count = block["row_count"][is_count_row][0] * result_format.field_sizes["set_index"]
        block = _filter_columns(block, keys >= 0)
        block |= result_format.unpack_keys(block.pop("group_key"))
        for grouping_set, chunks in zip(grouping_sets, chunks_by_set, strict=True):
            chunks.append(extract_table(block, result_format, grouping_set))
            # Rows that are not ordered by time repeat each group in many chunks. Compact those at geometric intervals.
            sizes = [len(chunk["row_count"]) for chunk in chunks]
            if is_row_level and sum(sizes) > 4 * sizes[0] + _MAX_CHUNK_GROUPS:
                chunks[:] = [_aggregate_by_key(_concatenate_columns(chunks))]
    return QueryResult(
        tables=[_concatenate_columns(chunks_by_set.pop(0)) for _ in grouping_sets],  # `pop` frees the chunks
        slice_names=list(map(encode_slice_name, text_indexes)),
        has_join_duplicates=expected_row_count not in (None, row_count),
    )


def decode_text(value: bytes) -> str:
    """Decode UTF-8, or return the escaped form of an invalid `value`."""
    try:
        return value.decode()
    except UnicodeDecodeError:
        return format_bytes(value)


def _iter_blocks(
    rows: Iterator[Sequence[Any]], result_format: ResultFormat, text_indexes: dict[Any, int]
) -> Iterator[Columns]:
    """Yield at least one block of float columns. Text becomes its entry in `text_indexes`; a NULL number becomes 0."""
    names = [*result_format.numeric_columns, *result_format.text_columns]
    while True:
        batches = [np.zeros(0)]
        while len(batches) <= _BLOCK_BATCHES and (values := list(chain.from_iterable(islice(rows, _BATCH_ROWS)))):
            for column in range(len(result_format.numeric_columns), len(names)):
                values[column :: len(names)] = map(text_indexes.__getitem__, values[column :: len(names)])
            batches.append(np.fromiter(values, np.float64, len(values)))
        block = np.concatenate(batches)
        block[np.isnan(block)] = 0
        yield dict(zip(names, block.reshape(-1, len(names)).T.copy(), strict=True))
        if len(batches) <= _BLOCK_BATCHES:
            return


def _select_grouping_set(block: Columns, result_format: ResultFormat, grouping_set: GroupingSet) -> Columns:
    """Return the groups of `grouping_set` in a block that the database has aggregated."""
    names = [
        *_KEY_FIELDS,
        *filter(grouping_set.has_column, result_format.numeric_columns[1:]),
        *result_format.text_columns[: len(grouping_set.slice_columns)],
    ]
    mask = block["set_index"] == result_format.grouping_sets.index(grouping_set)
    return _filter_columns({name: block[name] for name in names}, mask)


def _derive_grouping_set(block: Columns, result_format: ResultFormat, grouping_set: GroupingSet) -> Columns:
    """Aggregate a row-level block for `grouping_set`. Must agree with `AggregateQuery._build_grouping_set_columns`."""
    layout, score_class = result_format.layout, grouping_set.score_class
    names = filter(grouping_set.has_column, (*_KEY_FIELDS, "row_count", *result_format.sum_columns))
    columns = {name: block[name] for name in names if name in block}
    if grouping_set == LABEL_GROUPING_SET:
        return _aggregate_by_key(columns)
    label, decision, background_code = block["label"], block["decision"], FIRST_CLASS_CODE + layout.background
    has_fault = (block["bin"] > 0) & (block["bin"] < len(FaultCode))
    if score_class is None or layout.grid is None:
        columns |= {
            f"value_{index}": block[f"slice_{list(layout.slices).index(name)}"]
            for index, name in enumerate(grouping_set.slice_columns)
        }
        return _aggregate_by_key(
            columns | {"lag": block["lag"] * (label != background_code), "bin": block["bin"] * has_fault}
        )
    is_other_label = (label >= FIRST_CLASS_CODE) & (label != FIRST_CLASS_CODE + score_class)
    is_flagged = (decision >= FIRST_CLASS_CODE) & (decision != background_code)
    columns |= {
        "lag": np.zeros_like(label),
        "label": np.where(is_other_label, result_format.get_other_class_code(score_class), label),
        "decision": np.where(is_flagged, result_format.get_other_class_code(layout.background), decision),
        "low": block[f"score_{score_class}"],
    }
    columns = _filter_columns(columns, ~has_fault)
    scores = columns["low"]
    bins = layout.grid.assign_bins(scores).astype(np.int32) + BIN_OFFSET
    return _aggregate_by_key(columns | {"bin": bins, "high": scores, "score": scores * columns.get("weight", 1)})


def _aggregate_by_key(columns: Columns) -> Columns:
    return group_by(columns, [name for name in columns if name in _KEY_FIELDS or name.startswith("value_")])


def _concatenate_columns(chunks: list[Columns]) -> Columns:
    return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}


def _filter_columns(columns: Columns, mask: NDArray[np.bool_]) -> Columns:
    if mask.all():
        return columns
    indexes = np.flatnonzero(mask)
    return {name: values[indexes] for name, values in columns.items()}
