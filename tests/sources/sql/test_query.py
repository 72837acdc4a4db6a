"""The aggregate query's handling of scores, faults and the outcome join."""

import numpy as np
import pandas as pd
import pytest

from monitor.sources.sql.dialects import sqlite as sqlite_dialect
from tests.sources.streams import (
    REPORT_TIME,
    assert_matches_oracle,
    count_faults,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.stores import extract_outcomes


@pytest.mark.parametrize("ties", ["negative", "positive"])
@pytest.mark.parametrize("column_type", ["DOUBLE PRECISION", "DECIMAL(8, 5)", "REAL", "VARCHAR(100)"])
def test_discrete_scores_tie_with_the_threshold(store, column_type, ties):
    table = generate_rows().assign(score=lambda t: np.random.default_rng(0).integers(0, 11, len(t)) / 10)
    stored = (
        table.score.astype(str)
        if "CHAR" in column_type
        else table.score.astype("f4").astype(float)
        if column_type == "REAL"
        else table.score
    )
    store.load_stream(table.assign(score=stored), types={"score": column_type})
    for threshold in (0.3, 0.7):  # float32 rounds one up and the other down
        assert_matches_oracle(store, make_joined_model(threshold=threshold, ties=ties), table)


def test_extreme_probabilities_match_the_oracle(store):
    table = generate_rows()
    table.loc[:3, "score"] = [1e-300, 1e-30, 1 - 1e-16, 1e-160]
    store.load_stream(table)
    assert_matches_oracle(store, make_joined_model(), table)


@pytest.mark.parametrize("decision", [None, "flagged"])
def test_invalid_scores_are_counted_by_reason(store, decision):
    table = generate_rows()
    table.loc[500:509, "score"], table.loc[510:529, "score"] = np.nan, 1.5
    store.load_stream(table)
    actual = assert_matches_oracle(store, make_joined_model({"decision": decision}, slices=["region"]), table)
    assert count_faults(actual) == {"score_null": 10, "score_out_of_range": 20}
    assert actual.get_labels(actual.span)["row_count"].sum() == len(table) - (0 if decision else 30)


def test_nan_and_infinite_scores_are_faults(store):
    store.load_stream(generate_rows())
    nan, infinity = {"sqlite": ("'NaN'", "9e999"), "trino": ("nan()", "infinity()"), "mysql": ("'NaN'", "'inf'")}.get(
        store.engine, ("CAST('NaN' AS DOUBLE PRECISION)", "CAST('Infinity' AS DOUBLE PRECISION)")
    )
    score = f"CASE WHEN id = 550 THEN {nan} WHEN id > 598 THEN {infinity} ELSE score END"
    query = f"SELECT id, scored_at, {score} AS score FROM predictions"
    actual = read_counts(store, make_joined_model({"table": None, "query": query}))
    as_text = store.engine == "mysql"  # it can store neither as a number
    assert count_faults(actual) == (
        {"score_not_a_number": 3} if as_text else {"score_not_a_number": 1, "score_infinite": 2}
    )


def test_invalid_weights_and_decisions_are_excluded(store):
    table = generate_rows().assign(w=1.0).astype({"flagged": object})
    table.loc[:1, "w"], table.loc[2:4, "flagged"] = [np.nan, -1], None
    store.load_stream(table, types={"flagged": "INTEGER"})
    actual = read_counts(store, make_joined_model({"weight": "w", "decision": "flagged"}, slices=["region"]))
    assert count_faults(actual) == {"weight_invalid": 2, "decision_unknown": 3}
    assert {
        table["row_count"].sum()
        for table in (actual.get_labels(actual.span), actual.get_scores(actual.span), actual.get_slices(actual.span))
    } == {595}


def test_unmatched_prediction_is_unlabelled_despite_a_not_null_label_column(store):
    store.load_stream(generate_rows(), types={"label": "INTEGER NOT NULL" if store.engine != "trino" else "INTEGER"})
    assert_matches_oracle(store, make_joined_model(), generate_rows())


@pytest.mark.parametrize("indexed", [True, False])
def test_latest_outcome_before_the_cutoff_is_used(store, indexed):
    table = generate_rows()
    store.load_stream(table, indexed=indexed)
    outcomes = extract_outcomes(table)[:60]
    flipped = outcomes.assign(label=1 - outcomes.label)
    store.insert_rows("outcomes", flipped.assign(labelled_at=outcomes.labelled_at - 1))
    store.insert_rows("outcomes", flipped.assign(labelled_at=REPORT_TIME.timestamp()))
    store.insert_rows("outcomes", outcomes)
    assert_matches_oracle(store, make_joined_model(), table)


def test_conflicting_outcomes_without_times_are_excluded(store):
    table = generate_rows()
    store.load_stream(table)
    outcomes = extract_outcomes(table)[:10]
    store.insert_rows("outcomes", pd.concat([outcomes[:5], outcomes[5:].assign(label=1 - outcomes.label)]))
    actual = read_counts(store, make_joined_model(outcomes={"time": None, "maturity": "2d"}))
    assert count_faults(actual) == {"label_conflict": 5}
    assert (
        actual.get_labels(actual.span)["row_count"].sum()
        == actual.get_scores(actual.span)["row_count"].sum()
        == len(table) - 5
    )
    assert set(actual.get_labels(actual.span)["lag"]) == {0, 48}


def test_outcome_before_its_prediction_has_zero_lag(store):
    table = generate_rows()
    table.loc[100:140, "labelled_at"] = table.scored_at - 30 * 86400
    store.load_stream(table)
    assert_matches_oracle(store, make_joined_model(), table)


@pytest.mark.parametrize("has_multiple_outcomes", [False, True])
@pytest.mark.parametrize(
    "ddl",
    [
        "CREATE VIEW p AS SELECT id + 0 AS id, scored_at, score FROM predictions",
        "CREATE VIEW o AS SELECT prediction_id + 0 AS prediction_id, label, labelled_at FROM outcomes",
        "CREATE TABLE p (id, scored_at, score); INSERT INTO p SELECT id, scored_at, score FROM predictions; "
        "CREATE INDEX ids ON p (id)",
        "CREATE TABLE o (prediction_id, label, labelled_at); INSERT INTO o SELECT * FROM outcomes; "
        "CREATE INDEX ids ON o (prediction_id)",
    ],
)
def test_sqlite_joins_untyped_and_computed_ids_without_a_scan_for_each_row(
    sqlite, monkeypatch, ddl, has_multiple_outcomes
):
    sqlite.load_stream(generate_rows())
    sqlite.execute(*["INSERT INTO outcomes SELECT * FROM outcomes"] * has_multiple_outcomes, *ddl.split("; "))
    steps, connect = [], sqlite_dialect.connect_read_only

    def connect_with_step_counter(*arguments):
        connection = connect(*arguments)
        connection.set_progress_handler(lambda: steps.append(1), len(generate_rows()))
        return connection

    monkeypatch.setattr(sqlite_dialect, "connect_read_only", connect_with_step_counter)
    name = ddl.split()[2]
    assert_matches_oracle(
        sqlite, make_joined_model(*([{"table": "p"}] if name == "p" else [None, {"table": "o"}])), generate_rows()
    )
    assert len(steps) < 1000  # virtual machine instructions per row
