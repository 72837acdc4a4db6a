"""`init` infers the same model regardless of column names and of unrelated columns."""

import sqlite3
from contextlib import closing
from datetime import timedelta

import numpy as np
import pandas as pd
import pytest

from monitor.config import load_config
from monitor.demo.stream import Stream
from monitor.onboarding.config_inference import generate_config
from monitor.sources import sync
from monitor.sources.sql.database import Database
from monitor.time_utils import get_system_time

ROWS = Stream(start=get_system_time() - timedelta(days=21), days=10, rows_per_day=60, prior=0.15).generate_rows()
RANDOM, SIZE = np.random.default_rng(0), len(ROWS)
SCORE, LABEL, SERIAL = ROWS.score, ROWS.label.astype(int), ROWS.id + 1
TIME, FLAGGED = pd.to_datetime(ROWS.scored_at, unit="s"), (ROWS.score > 0.5).astype(int)
SHUFFLED, TEXT_ID = RANDOM.permutation(SERIAL), [f"case-{number}" for number in SERIAL]


def make_table(**columns):
    return pd.DataFrame(columns)


def draw_values(*values):
    return RANDOM.choice(values, SIZE)


def make_single_table_schema(**extra_columns):
    """`extra_columns` come first, so that inference cannot rely on column order."""
    return {"log": make_table(**extra_columns, ts=TIME, score=SCORE, label=LABEL)}


def make_two_table_schema(prediction_columns, outcome_table, **outcome_columns):
    return {
        "predictions": make_table(**prediction_columns, ts=TIME, score=SCORE),
        outcome_table: make_table(**outcome_columns),
    }


SCHEMAS = {
    "a blob": make_single_table_schema(features=[bytes(range(1, 256)) * 10] * SIZE),
    "a predicted label": make_single_table_schema(y_hat=FLAGGED, prediction_label=FLAGGED),
    "other scores": make_single_table_schema(
        credit_score=RANDOM.integers(300, 850, SIZE), ip_risk_score=RANDOM.random(SIZE)
    ),
    "other times": make_single_table_schema(
        phone=RANDOM.integers(2e9, 4e9, SIZE), account_created=TIME - timedelta(days=400)
    ),
    "other flags": make_single_table_schema(
        action=draw_values("login", "buy"), vip_flag=draw_values(0, 1), prediction_type="online"
    ),
    "other labels": make_single_table_schema(
        label_source=draw_values("bank", "analyst"), ticket_class=draw_values("a", "b")
    ),
    "a flag as the label": {"log": make_table(ts=TIME, score=SCORE, fraud_flag=LABEL)},
    "both classes' scores": {"log": make_table(ts=TIME, p_fraud=SCORE, p_legit=1 - SCORE, label=LABEL)},
    "numbered scores": {
        "log": make_table(ts=TIME, prob_0=1 - SCORE, prob_1=SCORE, is_active=draw_values(0, 1), churned=LABEL)
    },
    "a logged threshold": {"log": make_table(ts=TIME, score=SCORE / 2, threshold=0.25, label=LABEL)},
    "only a decision": {"a.b": make_table(ts=TIME, predicted=np.where(FLAGGED, "spam", "ham"), actual=LABEL)},
    "labels that begin late": {
        "log": pd.concat(
            [
                make_table(ts=TIME[0] - timedelta(days=1), score=np.linspace(0, 0.1, 2100)),
                make_single_table_schema()["log"],
            ]
        )
    },
    "a flag as the decision": make_two_table_schema(
        {"id": SERIAL, "fraud_flag": FLAGGED}, "labels", id=SERIAL, label=LABEL
    ),
    "features named like labels": make_two_table_schema(
        {"id": SERIAL, "default_currency": draw_values("EUR", "USD"), "chargebacks": draw_values(0, 1, 2)},
        "labels",
        id=SERIAL,
        label=LABEL,
    ),
    "a key to the labelled table": make_two_table_schema(
        {"id": SERIAL, "order_id": SHUFFLED}, "orders", id=SHUFFLED, user_id=SERIAL, is_fraud=LABEL
    ),
    "an abbreviated key": make_two_table_schema(
        {"id": SERIAL, "user_id": SERIAL, "transaction_id": SHUFFLED},
        "labels",
        id=SERIAL,
        user_id=SERIAL[::-1].to_numpy(),
        txn_id=SHUFFLED,
        is_fraud=LABEL,
    ),
    "a key without an id word": make_two_table_schema({"order_no": TEXT_ID}, "labels", order_no=TEXT_ID, label=LABEL),
    "names without separators": make_two_table_schema(
        {"transactionid": TEXT_ID}, "cases", transactionid=TEXT_ID, isfraud=LABEL, labeledat=TIME
    ),
    "reviewers' decisions": make_two_table_schema(
        {"id": TEXT_ID}, "reviews", prediction_id=TEXT_ID, decision=np.where(LABEL, "rejected", "approved")
    ),
    "a label named after the score": {
        "risks": make_table(
            visit_id=SERIAL, admitted=TIME - timedelta(days=400), run_at=TIME, sepsis_risk=SCORE
        ).assign(sex=draw_values(0, 1)),
        "diagnoses": make_table(visit_id=SERIAL, smoker=draw_values(0, 1), sepsis=LABEL),
    },
    "text among the scores": {
        "log": make_table(ts=TIME, score=SCORE.astype(str).mask(SCORE.eq(SCORE.min()), "error"), label=LABEL)
    },
    "feedback": make_two_table_schema({"request_id": TEXT_ID}, "feedback", request_id=TEXT_ID, value=LABEL),
    "only positives among the unflagged": {
        "predictions": make_table(id=TEXT_ID, ts=TIME, score=SCORE),
        "labels": make_table(id=TEXT_ID, label=LABEL, ts=TIME)[(LABEL | FLAGGED) == 1],
    },
    "a shadow model": {
        "log": pd.concat([make_table(txn_id=TEXT_ID, ts=TIME, score=SCORE, model_id=name) for name in "ab"]),
        "labels": make_table(txn_id=TEXT_ID, label=LABEL),
    },
}


def infer_config(tmp_path, tables):
    with closing(sqlite3.connect(tmp_path / "source.db")) as connection:
        for name, rows in tables.items():
            rows.to_sql(name, connection, index=False)
    (tmp_path / "monitor.yaml").write_text(generate_config(f"sqlite:///{tmp_path}/source.db"))
    return load_config(tmp_path / "monitor.yaml")


@pytest.mark.parametrize("schema", SCHEMAS)
def test_inferred_config_gives_the_expected_confusion_counts(tmp_path, schema):
    config = infer_config(tmp_path, SCHEMAS[schema])
    for model in config.models.values():
        with Database(config.sources[model.source]) as database:
            counts = sync.rebuild_counts(database, model, None, get_system_time(), None).counts
        cells = counts.get_labels(counts.span)
        for label, decision in [(1, 1), (1, 0), (0, 1)]:
            actual = cells["row_count"][(cells["label"] == label) & (cells["decision"] == decision)].sum()
            assert actual == (LABEL.eq(label) & FLAGGED.eq(decision)).sum() > 0


def test_an_empty_outcome_table_is_joined(tmp_path):
    tables = make_two_table_schema({"id": TEXT_ID}, "outcomes", prediction_id=[], label=[], labelled_at=[])
    outcomes = infer_config(tmp_path, tables).models["predictions"].outcomes
    assert (outcomes.id, outcomes.label, outcomes.time) == ("prediction_id", "label", "labelled_at")
    assert outcomes.missing.unflagged == "unknown"
