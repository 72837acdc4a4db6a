"""The data-quality checks of a backfill."""

import numpy as np
import pandas as pd
import pytest

from monitor.errors import DataError
from tests.sources.streams import (
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.stores import extract_outcomes


def test_empty_tables_give_empty_counts(store):
    store.load_stream(generate_rows()[:0])
    assert read_counts(store, make_joined_model(slices=["region"])).span is None


def test_positive_only_outcomes_require_the_missing_setting(store):
    table = generate_rows()
    table.loc[(table.label == 0) & (table.flagged == 0), "labelled_at"] = np.nan
    store.load_stream(table)
    with pytest.raises(DataError, match="unflagged: negative"):
        read_counts(store, make_joined_model())
    assert_matches_oracle(store, make_joined_model(outcomes={"missing": {"unflagged": "negative"}}), table)


def test_duplicate_ids_and_orphan_outcomes_are_reported_without_duplicating_rows(store):
    table = generate_rows()
    store.load_stream(table)
    retries = table[table.labelled_at.notna()][:3]
    store.insert_rows("predictions", retries.drop(columns=["label", "labelled_at"]))
    store.insert_rows(
        "outcomes", pd.concat([extract_outcomes(retries), extract_outcomes(retries[:2]).assign(prediction_id=[-1, -2])])
    )
    actual = assert_matches_oracle(store, make_joined_model(), pd.concat([table, retries]))
    assert actual.unassigned_row_counts == {"repeated_id": 3, "orphan_outcome": 2}


def test_many_duplicate_ids_are_rejected(store):
    store.load_stream(generate_rows())
    store.insert_rows("predictions", generate_rows()[:30].drop(columns=["label", "labelled_at"]))
    with pytest.raises(DataError, match=r"30 of 630.*`query`"):
        read_counts(store, make_joined_model())
