"""The mapping of stored label and decision values to classes."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.errors import DataError
from monitor.sources.sql import codes
from tests.sources.streams import (
    REPORT_TIME,
    assert_matches_oracle,
    count_faults,
    generate_rows,
    make_joined_model,
    read_counts,
)

TEXT = "VARCHAR(100)"


def encode_classes(table, column, negative, positive):
    """Replace 0 and 1 in `column` by the elements of `negative` and `positive`, cyclically."""
    candidates = [(positive if value else negative) for value in table[column]]
    return table.assign(
        **{column: pd.Series([values[index % len(values)] for index, values in enumerate(candidates)], dtype=object)}
    )


@pytest.mark.parametrize(
    ("column_type", "negative", "positive"),
    [
        ("DOUBLE PRECISION", [0.0], [1.0]),
        ("DECIMAL(3, 1)", [0], [1]),
        ("BOOLEAN", [False], [True]),
        ("INTEGER", [-1], [1]),
        (TEXT, ["0", "f", "False", "0.0"], ["1", "true", "T", "+1"]),
        ("enum", ["negative"], ["positive"]),
    ],
)
def test_default_label_values_need_no_config(store, column_type, negative, positive):
    if column_type == "enum":
        column_type = {"sqlite": TEXT, "trino": TEXT, "postgresql": "verdict"}.get(
            store.engine, "Enum('negative', 'positive')"
        )
        if column_type == "verdict":
            store.execute("CREATE TYPE verdict AS ENUM ('negative', 'positive')")
    table = encode_classes(encode_classes(generate_rows(), "label", negative, positive), "flagged", negative, positive)
    store.load_stream(table, types={"label": column_type, "flagged": column_type})
    assert_matches_oracle(store, make_joined_model({"decision": "flagged"}), generate_rows())


def test_text_labels_ignore_case_and_blank_labels_are_null(store):
    table = encode_classes(generate_rows(), "label", ["it's \\ok"], ["Fraud", "fraud ", "FRAUD"])
    table = encode_classes(table, "flagged", ["allow"], ["block", "review"])
    table.loc[:9, "label"], table.loc[10:19, "label"] = "", None
    store.load_stream(table)
    expected_rows = generate_rows().astype({"label": float})
    expected_rows.loc[:19, "label"] = np.nan
    model = make_joined_model({"decision": "flagged", "flagged": ["block", "review"]}, {"positive": "fraud"})
    assert count_faults(assert_matches_oracle(store, model, expected_rows)) == {}


@pytest.mark.parametrize("positive", [None, "froud"])
def test_text_labels_without_a_positive_match_are_rejected(store, positive):
    store.load_stream(encode_classes(generate_rows(), "label", ["legit"], ["fraud"]))
    with pytest.raises(DataError, match=r"'legit', 'fraud'.*outcomes\.positive"):
        read_counts(store, make_joined_model(outcomes={"positive": positive}))


def test_third_label_value_is_rejected_or_counted_as_unrecognised(store):
    table = encode_classes(generate_rows(), "label", ["legit"], ["fraud"])
    pending = table.index[table.labelled_at < REPORT_TIME.timestamp()][:7]
    table.loc[pending, "label"] = "pending"
    store.load_stream(table)
    with pytest.raises(DataError, match=r"'pending'.*outcomes\.negative"):
        read_counts(store, make_joined_model(outcomes={"positive": "fraud"}))
    actual = read_counts(store, make_joined_model(outcomes={"positive": "fraud", "negative": "legit"}))
    assert count_faults(actual) == {"label_unrecognised": 7}
    labels = actual.get_labels(actual.span)
    assert labels["row_count"].sum() == len(table)
    assert labels["row_count"][labels["label"] >= 0].sum() == (table.labelled_at < REPORT_TIME.timestamp()).sum() - 7


def test_single_score_with_a_multiclass_decision_is_rejected(store):
    store.load_stream(generate_rows())
    with pytest.raises(DataError, match="`classes`"):
        read_counts(store, make_joined_model({"decision": "region"}))


@given(
    st.lists(st.one_of(st.text(max_size=3), st.floats(), st.integers(-2, 2), st.booleans(), st.decimals()), max_size=4),
    st.sampled_from([{}, {"positive": "a"}, {"positive": 1, "negative": 0}, {"negative": "a"}]),
)
def test_arbitrary_labels_give_codes_or_a_data_error(values, settings):
    values = [codes.normalize_value(value) for value in values if str(value).lstrip("-")[:1] != "s"]
    try:
        actual = codes.assign_label_codes(values, make_joined_model(outcomes=settings))
    except DataError as error:
        assert "outcomes.label contains" in str(error)
    else:
        assert [value for value, _ in actual] == values


def test_decisions_use_the_label_encoding_if_positive_is_minus_one(sqlite):
    sqlite.load_stream(
        encode_classes(encode_classes(generate_rows(), "label", [1], [-1]), "flagged", [1], [-1]).infer_objects()
    )
    assert_matches_oracle(sqlite, make_joined_model({"decision": "flagged"}, {"positive": -1}), generate_rows())


def test_binary_decisions_require_flagged_if_positive_is_zero(sqlite):
    sqlite.load_stream(generate_rows().assign(label=1 - generate_rows().label, flagged=1 - generate_rows().flagged))
    with pytest.raises(DataError, match=r"predictions\.flagged"):
        read_counts(sqlite, make_joined_model({"decision": "flagged"}, {"positive": 0}))
    assert_matches_oracle(
        sqlite, make_joined_model({"decision": "flagged", "flagged": 0}, {"positive": 0}), generate_rows()
    )
