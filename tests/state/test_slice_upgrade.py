"""Release 0.1.1 stored slice values with no escape."""

import json

import pytest

from monitor.notify.notification import build_notification
from monitor.state import serialization
from tests.support.alerting import NOW

FULL_COLUMN = [*map(str, range(1000)), "(other)"]


def build_released_documents(values, firing_value):
    episode = {
        "subject": ["RecallCollapse", "positive", ["region", firing_value]],
        "explanation": {"summary": "Recall fell.", "action": "Look.", "cause": "one_slice"},
        "since": "2026-02-01T00:00:00+00:00",
        "until": None,
    }
    memory = {"collapse": {"onsets": {json.dumps(["positive", ["region", firing_value]]): 491_000}, "recovered": {}}}
    documents = {
        "layout": {"classes": ["negative", "positive"], "background": 0, "grid": None, "slices": {"region": values}},
        "alerts": {"judged_until": 492_000, "reference": None, "reference_is_final": False, "memory": memory},
        "episodes": [episode],
        "audience": {"labels": {}, "receivers": []},
    }
    return {kind: json.dumps(document) for kind, document in documents.items()}


@pytest.mark.parametrize(
    ("values", "expected_names", "is_pooled"),
    [
        (["a\0", "(null)"], ["a\0", "(null)"], False),
        (["a", "(other)"], ["a", r"\(other)"], False),
        (["(other)", r"\(other)"], [r"\(other)", r"\\(other)"], False),
        (FULL_COLUMN, FULL_COLUMN, True),
        (FULL_COLUMN[1:], FULL_COLUMN[1:], True),  # a literal `(other)` took the last index and became the pool
    ],
    ids=["null", "literal", "backslash", "pool", "merged"],
)
def test_the_layout_and_its_alerts_are_renamed_once(values, expected_names, is_pooled):
    documents = build_released_documents(values, firing_value=values[-1])
    for rewrites_layout in (False, True, True):  # alerts are saved without the layout while the source fails
        layout = serialization.LAYOUT_FORMAT.load(documents["layout"])
        alerts, notified_receivers = serialization.load_alert_documents(documents, "fraud")
        (alert,) = alerts.firing_alerts.values()
        assert layout.slices == {"region": tuple(expected_names)}
        assert bool(layout.pooled_columns) == is_pooled
        assert alert.key.slice == ("region", expected_names[-1])
        assert alerts.rule_states.collapse.onset_hours == {json.dumps(["positive", alert.key.slice]): 491_000}
        assert build_notification(alert, "fraud", {}, "", NOW).labels["slice_value"] == values[-1]
        documents |= serialization.dump_alert_documents(alerts, notified_receivers)
        if rewrites_layout:
            documents["layout"] = serialization.LAYOUT_FORMAT.dump(layout)
