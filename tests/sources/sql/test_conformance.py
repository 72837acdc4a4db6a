"""Every engine gives the counts of the pandas oracle, and therefore the same report."""

import json
import threading
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from monitor.errors import SourceError
from monitor.evaluation.evaluate import evaluate_model
from monitor.results import Snapshot
from monitor.sources import sync
from monitor.views.json import render_report_json
from tests.conftest import ENGINES
from tests.sources.streams import (
    REPORT_TIME,
    STREAM,
    add_class_scores,
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.rows import aggregate_rows, make_model
from tests.support.servers import wait_until
from tests.support.stores import assert_same_counts

CROSS_JOIN = "SELECT SUM(a.id * b.id + c.id * d.id) AS slow_query FROM " + ", ".join(f"predictions {n}" for n in "abcd")
SLOW_QUERIES = {
    "sqlite": "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT COUNT(*) FROM n",
    "duckdb": "SELECT SUM(HASH(i)) FROM range(1000000000000) t(i)",
    "postgresql": "SELECT pg_sleep(600) AS slow_query",
    "mysql": CROSS_JOIN,
    "clickhousedb": "SELECT SUM(sipHash64(number)) FROM system.numbers",
    "trino": CROSS_JOIN,
}
RUNNING_QUERY_COUNTS = {
    "postgresql": "SELECT COUNT(*) FROM pg_stat_activity WHERE state = 'active' AND query LIKE '%slow' || '_query%'",
    "mysql": "SELECT COUNT(*) FROM information_schema.processlist WHERE info LIKE CONCAT('%slow', '_query%')",
    "trino": "SELECT COUNT(*) FROM system.runtime.queries WHERE state = 'RUNNING' AND query LIKE '%slow' || '_query%'",
}


def get_report_numbers(counts, model):
    report = json.loads(
        render_report_json(REPORT_TIME, [Snapshot("m", evaluate_model(counts, model, REPORT_TIME, None))])
    )
    return pd.json_normalize(report).select_dtypes("number").iloc[0]


def test_report_matches_the_oracle(store):
    store.load_stream(generate_rows())
    model = make_joined_model(slices=["region"], costs={"false_negative": 10, "false_positive": 1})
    actual = assert_matches_oracle(store, model, generate_rows())
    actual_numbers, expected_numbers = (
        get_report_numbers(actual, model),
        get_report_numbers(aggregate_rows(generate_rows(), model, REPORT_TIME, actual.layout), model),
    )
    assert len(actual_numbers) > 100
    pd.testing.assert_series_equal(actual_numbers.sort_index(), expected_numbers.sort_index(), rtol=1e-4)


def test_labels_in_the_predictions_table(store):
    store.load_stream(generate_rows(), joined=False)
    assert_matches_oracle(store, make_model(), generate_rows())
    assert_matches_oracle(store, make_model(), generate_rows(), at=REPORT_TIME - timedelta(days=3))


def test_tables_without_indexes(store):
    store.load_stream(generate_rows(), indexed=False)
    assert_matches_oracle(store, make_joined_model(), generate_rows())


def test_weights_label_probabilities_and_a_logged_decision(store):
    rng = np.random.default_rng(0)
    table = generate_rows().assign(w=lambda t: rng.uniform(0.5, 9, len(t)), p=lambda t: rng.uniform(0.1, 1, len(t)))
    table["flagged"] = (table["score"] > 0.2).astype(int)
    store.load_stream(table)
    columns = {"weight": "w", "label_probability": "p", "decision": "flagged"}
    assert_matches_oracle(store, make_joined_model(columns, slices=["region", "flagged"]), table)


@pytest.mark.parametrize("logged", ["scores", "decision", "both"])
def test_multiclass_scores_and_decisions(store, logged):
    names, table = ["ok", "spam", "scam"], add_class_scores(generate_rows())
    store.load_stream(table.assign(label=np.array(names)[table["label"]], flagged=np.array(names)[table["flagged"]]))
    columns = {"score": None, "decision": None if logged == "scores" else "flagged"}
    columns["scores"] = None if logged == "decision" else {name: name for name in names}
    actual = assert_matches_oracle(store, make_joined_model(columns, classes=names, slices=["region"]), table)
    assert actual.layout.background == 0


@pytest.mark.parametrize(("score_type", "scale"), [("percent", 100), ("margin", 1e-6), ("margin", 1e9)])
def test_score_types_and_threshold_steps(store, score_type, scale):
    table = generate_rows()
    table["score"] = scale * (table["score"] if score_type == "percent" else np.log(table["score"]) + 1)
    store.load_stream(table)
    steps = [{"from": "2026-01-02", "value": 0.5 * scale}, {"from": "2026-01-04T10:30:00", "value": 0.01 * scale}]
    assert_matches_oracle(store, make_joined_model(score_type=score_type, threshold=steps), table)


def test_ticks_match_a_rebuild(store):
    store.load_stream(generate_rows())
    model, synced = make_joined_model(slices=["region"]), None
    with store.open_database() as database:
        for hours in (100, 100.5, 103):
            now = STREAM.start + timedelta(hours=hours)
            synced = sync.refresh_counts(database, model, synced, now, None)
        assert not synced.is_rebuilt
        assert_same_counts(synced.counts, sync.refresh_counts(database, model, None, now, None).counts)
        assert sync.audit_counts(database, model, synced, now + timedelta(hours=1), 1).changes == ()


def test_query_that_writes_fails(store):
    store.load_stream(generate_rows())
    with pytest.raises(SourceError):
        read_counts(store, make_joined_model({"table": None, "query": "DELETE FROM predictions"}))
    if store.engine != "trino":  # only grants can prevent writes there
        with store.open_database() as database, pytest.raises(SourceError, match=r"(?i)read.?only"):
            database.fetch_rows("INSERT INTO predictions SELECT * FROM predictions")
    assert_matches_oracle(store, make_joined_model(), generate_rows())


def test_timeout_cancels_the_query_on_the_server(store):
    store.load_stream(generate_rows())
    with store.open_database(timeout="1s") as database, pytest.raises(SourceError, match="timeout"):
        database.fetch_rows(SLOW_QUERIES[store.engine])
    if store.engine in RUNNING_QUERY_COUNTS:
        wait_until(
            lambda: store.open_database().fetch_value(RUNNING_QUERY_COUNTS[store.engine]) == 0, timeout_seconds=10
        )


# ClickHouse runs in process here, where it accepts no second connection for the cancel request.
@pytest.mark.parametrize("store", [e for e in ENGINES if "clickhouse" not in str(e)], indirect=True)
def test_running_query_can_be_cancelled(store):
    store.load_stream(generate_rows())
    with store.open_database(timeout="20s") as database:
        threading.Timer(1.5, database.cancel_statements).start()
        with pytest.raises(SourceError) as failure:
            database.fetch_rows(SLOW_QUERIES[store.engine])
    assert "`timeout`" not in str(failure.value)
    if store.engine in RUNNING_QUERY_COUNTS:
        wait_until(
            lambda: store.open_database().fetch_value(RUNNING_QUERY_COUNTS[store.engine]) == 0, timeout_seconds=10
        )


@pytest.mark.cluster
def test_trino_aggregates_on_the_worker(trino):
    store = trino()
    store.load_stream(generate_rows())
    assert_matches_oracle(store, make_joined_model(), generate_rows())
    tasks = store.open_database().fetch_rows(
        "SELECT t.node_id, SUM(t.processed_input_rows), SUM(t.output_rows) "
        "FROM system.runtime.tasks t JOIN system.runtime.queries q ON q.query_id = t.query_id "
        "WHERE q.query_id = (SELECT MAX(query_id) FROM system.runtime.queries WHERE query LIKE 'SELECT group_key,%') "
        "GROUP BY 1"
    )
    assert [node for node, read, _ in tasks if read >= len(generate_rows())] == ["worker"]
    assert not any(read for node, read, _ in tasks if node == "coordinator")
