"""Introspection rejects data that contradicts the config."""

import pytest

from monitor.errors import DataError
from tests.sources.streams import (
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.stores import extract_outcomes


def test_scores_of_another_scale_are_rejected(store):
    store.load_stream(generate_rows().assign(score=lambda t: 100 * t.score))
    with pytest.raises(DataError, match=r"score_type: percent.*score_type: margin"):
        read_counts(store, make_joined_model())
    store.load_stream(generate_rows().assign(score=lambda t: 300 + t.score))
    with pytest.raises(DataError, match=r"flags every row.*`threshold`"):
        read_counts(store, make_joined_model(score_type="margin"))


def test_mismatched_id_types_are_rejected(store):
    store.load_stream(generate_rows())
    store.create_table("outcomes", extract_outcomes(generate_rows()).astype({"prediction_id": str}))
    with pytest.raises(DataError, match=r"predictions\.id \(id\).*outcomes\.id \(prediction_id\)"):
        read_counts(store, make_joined_model())
