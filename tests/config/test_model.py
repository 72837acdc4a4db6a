from datetime import timedelta

import pytest
from pydantic import ValidationError

from monitor.config import Model, ModelSpec
from monitor.demo.stream import Stream
from monitor.evaluation.evaluate import evaluate_model
from tests.support.rows import aggregate_rows

SETTINGS = {
    "predictions": {"time": "scored_at", "score": "score"},
    "outcomes": {"label": "label", "time": "labelled_at"},
    "costs": {"false_negative": 10, "false_positive": 1},
    "windows": ["1d"],
}


def test_a_spec_without_a_source_evaluates_as_the_model_does():
    model = Model.model_validate(SETTINGS | {"source": "db", "predictions": SETTINGS["predictions"] | {"table": "p"}})
    stream = Stream(days=2, rows_per_day=300, prior=0.2)
    counts, now = aggregate_rows(stream.generate_rows(), model), stream.start + timedelta(days=2)
    expected = evaluate_model(counts, model, now, None)
    assert evaluate_model(counts, ModelSpec.model_validate(SETTINGS), now, None) == expected


def test_a_spec_validates_its_settings_and_only_a_model_needs_a_table():
    with pytest.raises(ValidationError, match="`threshold` must lie between 0 and 1"):
        ModelSpec.model_validate(SETTINGS | {"threshold": 2})
    with pytest.raises(ValidationError, match="add `table` or `query`"):
        Model.model_validate(SETTINGS | {"source": "db"})
