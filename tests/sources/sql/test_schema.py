"""Table names, column names and user-written queries."""

import pytest

from monitor.errors import ConfigError, DataError, SourceError
from tests.sources.streams import (
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.rows import make_model


def test_names_with_capitals_spaces_and_reserved_words_are_quoted(store):
    names = {
        "scored_at": "Scored At",
        "score": "select",
        "label": "100% Label",
        "labelled_at": "order",
        "region": "group_key",
    }
    store.create_table("Model Log", generate_rows().rename(columns=names))
    model = make_model(
        {"table": "Model Log", "time": "Scored At", "score": "SELECT"}, {"label": "100% Label", "time": "order"}
    )
    assert_matches_oracle(store, model, generate_rows().fillna({"labelled_at": 0}), make_model())


@pytest.mark.parametrize("suffix", [";", " -- the end", "; -- it's the end\n", ";\n/* the end */ "])
def test_query_may_end_with_a_semicolon_or_comment(store, suffix):
    store.load_stream(generate_rows())
    cast = "score::double precision" if store.engine in ("postgresql", "duckdb") else "score"
    query = f"-- scored\nSELECT id, scored_at, {cast} AS score FROM predictions WHERE region NOT LIKE '%:x;%'{suffix}"
    assert_matches_oracle(store, make_joined_model({"table": None, "query": query}), generate_rows())


def test_error_names_the_missing_table_or_column(store):
    store.load_stream(generate_rows())
    with pytest.raises(DataError, match=r"predictions\.score.*'scor'.*Did you mean 'score'"):
        read_counts(store, make_joined_model({"score": "scor"}))
    with pytest.raises(SourceError, match="the table 'gone'"):
        read_counts(store, make_joined_model({"table": "gone"}))


def test_query_with_multiple_statements_is_rejected(store):
    store.load_stream(generate_rows())
    query = "SELECT * FROM predictions) a; COMMIT; DROP TABLE outcomes; SELECT * FROM (SELECT * FROM predictions"
    with pytest.raises(ConfigError, match="one SELECT"):
        read_counts(store, make_joined_model({"table": None, "query": query}))
    assert_matches_oracle(store, make_joined_model(), generate_rows())
