"""Results that span multiple blocks and chunks. The memory limits are reduced, so that small tables exceed them."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from monitor.sources.sql import query_result
from tests.sources.streams import (
    STREAM,
    add_class_scores,
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.stores import Store

CLASS_NAMES = ["ok", "spam", "scam"]


@pytest.fixture(autouse=True)
def reduce_memory_limits(monkeypatch):
    for name, value in {"_BATCH_ROWS": 10, "_BLOCK_BATCHES": 2, "_MAX_CHUNK_GROUPS": 150}.items():
        monkeypatch.setattr(query_result, name, value)


@pytest.mark.parametrize("size", [19, 20, 599])
def test_shuffled_rows_with_every_column_type_match_the_oracle(store, size):
    rng = np.random.default_rng(0)
    table = add_class_scores(generate_rows()).sample(frac=1, random_state=0)[:size]
    table = table.assign(w=rng.uniform(0.5, 9, len(table)), p=rng.uniform(0.1, 1, len(table)))
    table["shop"] = rng.integers(300, size=len(table)).astype(str)
    store.load_stream(table.assign(label=np.array(CLASS_NAMES)[table["label"]]), indexed=False)
    columns = {
        "score": None,
        "scores": dict(zip(CLASS_NAMES, CLASS_NAMES, strict=True)),
        "weight": "w",
        "label_probability": "p",
    }
    assert_matches_oracle(store, make_joined_model(columns, classes=CLASS_NAMES, slices=["region", "shop"]), table)


def test_duplicate_outcome_is_detected_in_any_block(store):
    store.load_stream(generate_rows())
    store.execute("INSERT INTO outcomes SELECT * FROM outcomes ORDER BY prediction_id LIMIT 1")
    assert_matches_oracle(store, make_joined_model(), generate_rows())


def test_sqlite_writer_is_not_blocked_during_aggregation(tmp_path, monkeypatch):
    store, group_by, writes = Store(f"sqlite:///{tmp_path}/rows.db"), query_result.group_by, []
    store.load_stream(replace(STREAM, rows_per_day=500).generate_rows())

    def write_then_group(*arguments):
        with closing(sqlite3.connect(tmp_path / "rows.db", timeout=0, isolation_level=None)) as writer:
            writes.append(writer.execute("BEGIN EXCLUSIVE"))
        return group_by(*arguments)

    monkeypatch.setattr(query_result, "group_by", write_then_group)
    assert read_counts(store, make_joined_model()).row_count > 2500
    assert len(writes) > 100
