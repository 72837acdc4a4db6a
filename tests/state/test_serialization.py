import json
from dataclasses import dataclass, replace

import numpy as np
import pytest

from monitor.config import Model, Source
from monitor.counts import CountTables, tables
from monitor.errors import StateError
from monitor.sources.cursor import compute_config_hashes
from monitor.sources.sql import query_result
from monitor.state import serialization
from monitor.state.serialization import (
    CURSOR_FORMAT,
    TABLE_FORMATS,
    DocumentFormat,
    dump_count_tables,
    load_count_tables,
)
from monitor.stats import grid
from tests.support import alerting

FAULT_COLUMNS = [("hour", "<i4"), ("reason", "|i1"), ("rows", "<i4")]


def build_blob(name, columns, rows):
    header = {"format_version": 2, "tables": [{"name": name, "row_count": len(rows), "columns": columns}]}
    return json.dumps(header).encode() + b"\n" + np.array(rows, columns).tobytes()


def test_the_codes_inside_stored_counts_and_cursors_keep_their_values():
    assert tables.FAULT_REASONS[:8] == (
        "score_null",
        "score_not_a_number",
        "score_infinite",
        "score_out_of_range",
        "decision_unknown",
        "weight_invalid",
        "label_conflict",
        "label_unrecognised",
    )
    assert set(tables.FAULT_REASONS) == {*tables.SCORE_FAULTS, *tables.ROW_FAULTS, *tables.LABEL_FAULTS}
    assert (tables.UNLABELLED, grid.NO_BIN, grid.MIN_BIN, grid.MAX_BIN) == (-1, -32768, -32000, 32000)
    assert grid.Grid("probability").assign_bins([0.001, 0.2, 0.5, 0.9]).tolist() == [-67, -14, 0, 21]
    lag_steps = tables.LAG_STEPS.tolist()
    assert lag_steps[:20] == [0, 1, 2, 3, 5, 7, 10, 15, 22, 31, 44, 63, 90, 127, 180, 255, 361, 511, 723, 1023]
    assert lag_steps[20:] == [
        1447,
        2047,
        2895,
        4095,
        5792,
        8191,
        11584,
        16383,
        23169,
        32767,
        46340,
        65535,
        92681,
        131071,
        185363,
    ]
    assert (
        query_result.NULL_CODE,
        query_result.UNRECOGNISED_CODE,
        query_result.CONFLICT_CODE,
        query_result.FIRST_CLASS_CODE,
    ) == (0, 1, 2, 3)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, ("072db5786f0d2f5a", "bf1fd4cd3d98646c")),
        (
            {
                "threshold": 0,
                "score_type": "margin",
                "ties": "positive",
                "history": "400d12h",
                "slices": ["région", "b"],
            },
            ("72bdd8f3401aa962", "5fd5dd2f81f11bff"),
        ),
        (
            {"threshold": [{"from": "2026-03-01T01:02:03.5+02:00", "value": 0.25}, {"from": "2026-01-01", "value": 1}]},
            ("072db5786f0d2f5a", "399a48b3fd803e25"),
        ),
        (
            {
                "predictions": {
                    "query": 'SELECT "é"\nFROM p',
                    "id": "i",
                    "time": "t",
                    "score": "s",
                    "decision": "d",
                    "flagged": ["Block", True],
                    "weight": "w",
                    "label_probability": "p",
                },
                "outcomes": {
                    "table": "o",
                    "id": "i",
                    "label": "l",
                    "positive": "x",
                    "negative": ["y", "z"],
                    "missing": "negative",
                    "maturity": "3d",
                },
            },
            ("d39f4e5fef293c22", "5f80ef6f255a38a3"),
        ),
        (
            {
                "predictions": {"table": "p", "id": "i", "time": "t", "scores": {"b": "x", "a": "y"}},
                "outcomes": {"query": "SELECT 1", "id": "i", "label": "l", "time": "t", "maturity": 0},
                "classes": ["a", "b"],
                "background": "a",
            },
            ("09e187fa7b3f2aa5", "bf1fd4cd3d98646c"),
        ),
    ],
)
def test_the_digests_equal_those_of_release_0_1_1(settings, expected):
    """Together, the cases set every setting that the digests include."""
    assert (
        compute_config_hashes(Source(url="sqlite:///source.db"), Model.model_validate(alerting.MODEL | settings))
        == expected
    )


def test_a_table_that_a_blob_lacks_is_empty():
    loaded = load_count_tables(build_blob("faults", FAULT_COLUMNS, [(7, 1, 3)]))
    assert loaded.faults.tolist() == [(7, 1, 3)]
    assert len(loaded) == 1 and loaded.labels.dtype == tables.LABELS_DTYPE


def test_columns_are_matched_by_name_and_rows_are_put_in_key_order():
    columns = [("reason", "<i2"), ("hour", "<i4"), ("rows", "<i2")]
    faults = load_count_tables(build_blob("faults", columns, [(0, 8, 10), (1, 7, 20), (1, 8, 30)])).faults
    assert faults.dtype == tables.FAULTS_DTYPE
    assert faults.tolist() == [(7, 1, 20), (8, 0, 10), (8, 1, 30)]


def test_a_later_release_can_rename_and_add_columns(monkeypatch):
    blob = dump_count_tables(CountTables(faults=np.array([(7, 1, 3)], tables.FAULTS_DTYPE)))
    dtype = tables.define_table_dtype(keys={"hour": "i4", "code": "i1"}, values={"rows": "i4", "amount": "f8"})
    names = {"hour": "hour", "code": "reason", "rows": "rows", "amount": "amount"}
    monkeypatch.setitem(tables.TABLE_DTYPES, "faults", dtype)
    monkeypatch.setitem(TABLE_FORMATS, "faults", replace(TABLE_FORMATS["faults"], column_names=names))
    with pytest.raises(ValueError, match="lacks the column 'amount'"):
        load_count_tables(blob)
    monkeypatch.setitem(TABLE_FORMATS, "faults", replace(TABLE_FORMATS["faults"], defaults={"amount": 1.5}))
    loaded = load_count_tables(blob)
    assert (loaded.faults.dtype, loaded.faults.tolist()) == (dtype, [(7, 1, 3, 1.5)])
    assert b'"reason"' in dump_count_tables(loaded) and b'"code"' not in dump_count_tables(loaded)


def test_an_unknown_table_column_or_field_is_refused_rather_than_dropped():
    with pytest.raises(StateError, match=r"newer release.*'amounts'"):
        load_count_tables(build_blob("amounts", FAULT_COLUMNS, []))
    with pytest.raises(StateError, match=r"newer release.*'amount'"):
        load_count_tables(build_blob("faults", [*FAULT_COLUMNS, ("amount", "<f8")], []))
    with pytest.raises(StateError, match=r"newer release.*'added'"):
        CURSOR_FORMAT.load(CURSOR_FORMAT.dump(alerting.CURSOR).replace('"unindexed"', '"added":1,"unindexed"'))


def test_a_truncated_or_extended_blob_is_damaged():
    blob = build_blob("faults", FAULT_COLUMNS, [(7, 1, 3), (8, 1, 3)])
    for damaged in [*(blob[:length] for length in range(len(blob))), blob + b"\0", b"[]\n"]:
        with pytest.raises(ValueError):
            load_count_tables(damaged)


def test_a_later_release_can_rename_add_and_upgrade_fields():
    @dataclass(frozen=True)
    class Position:
        elapsed_seconds: int
        attempt_count: int = 5

    with pytest.raises(TypeError, match="attempt_count"):
        serialization.map_fields(Position, elapsed_seconds="time")
    serialization.map_fields(Position, elapsed_seconds="time", attempt_count="attempts")
    document_format = DocumentFormat("position", Position, upgrades=[lambda data: {"time": 60 * data["time"]}])
    position = document_format.load('{"time": 2}')
    assert position == Position(120, 5)
    assert json.loads(document_format.dump(position)) == {"format_version": 2, "data": {"time": 120, "attempts": 5}}
    assert document_format.load(document_format.dump(position)) == position
