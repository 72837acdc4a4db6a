"""A small simulated stream, and helpers that compare a store's counts of it with the pandas oracle."""

from datetime import timedelta

import numpy as np
import pandas as pd

from monitor.counts.tables import FAULT_REASONS
from monitor.demo.stream import Stream
from monitor.sources.backfill import backfill_counts
from monitor.time_utils import floor_to_hour
from tests.support.rows import aggregate_rows, make_model
from tests.support.stores import JOINED, assert_same_counts

STREAM = Stream(
    days=6, rows_per_day=100, prior=0.1, flagged_lag_hours=3, unflagged_lag_hours=30, unflagged_label_rate=0.8
)
REPORT_TIME = STREAM.start + timedelta(days=7)


def generate_rows():
    return STREAM.generate_rows().astype({"region": str})


def make_joined_model(predictions=None, outcomes=None, **settings):
    return make_model(predictions, JOINED | (outcomes or {}), **settings)


def read_counts(store, model, at=REPORT_TIME, **source_settings):
    with store.open_database(**source_settings) as database:
        return backfill_counts(database, model, floor_to_hour(at) - 2000, at.timestamp(), at.timestamp(), None).counts


def assert_matches_oracle(store, model, expected_rows, oracle_model=None, at=REPORT_TIME, **source_settings):
    """Return the counts that `store` gives for `model`, which must equal the oracle's counts of `expected_rows`."""
    actual = read_counts(store, model, at, **source_settings)
    assert actual.span
    assert_same_counts(actual, aggregate_rows(expected_rows, oracle_model or model, at, actual.layout))
    return actual


def count_faults(counts):
    faults = counts.get_faults(counts.span)
    return {
        FAULT_REASONS[reason]: int(faults["row_count"][faults["reason"] == reason].sum())
        for reason in np.unique(faults["reason"])
    }


def format_times(table, format_time):
    """Replace both time columns by the result of `format_time`, which receives a UTC timestamp."""

    def format_column(name):
        times = pd.to_datetime(table[name], unit="s", utc=True)
        return pd.Series([None if pd.isna(time) else format_time(time) for time in times], table.index, object)

    return table.assign(scored_at=format_column("scored_at"), labelled_at=format_column("labelled_at"))


def add_class_scores(table, names=("ok", "spam", "scam")):
    """Add a score column for each of `names`, and replace the labels and decisions by class indexes."""
    rng = np.random.default_rng(1)
    label = rng.choice(len(names), len(table), p=[0.8] + [0.2 / (len(names) - 1)] * (len(names) - 1))
    odds = np.exp(rng.normal(size=(len(table), len(names))) + 2 * np.eye(len(names))[label])
    scores = odds / odds.sum(axis=1, keepdims=True)
    return table.assign(label=label, flagged=scores.argmax(axis=1), **dict(zip(names, scores.T, strict=True)))
