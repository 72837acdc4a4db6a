"""Converts the documents of older format versions on load. Names and constants here are frozen at those versions."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from monitor.alerts.state import AlertState
from monitor.counts.slice_names import NULL_SLICE, POOLED_SLICE, encode_slice_name
from monitor.time_utils import HOURS_PER_WEEK

_VERSION_1_MAX_SLICE_VALUES = 1000  # Derived: MAX_SLICE_VALUES in release 0.1.1.
# By rule: the keys of version 1's `memory` that are still part of the rule's own state.
_VERSION_1_RULE_KEYS = {
    "collapse": ("onsets", "recovered"),
    "floor": ("onsets", "recovered"),
    "labels_stalled": ("loads", "stalled", "resumed"),
    "scores_broken": ("spells", "next"),
    "flag_rate": ("spells", "fired_at", "was_sudden"),
    "predictions_stalled": ("loads", "stalled_at", "usual_week"),
    "tuning": ("settings",),
}


def upgrade_layout_to_version_2(layout: dict[str, Any]) -> dict[str, Any]:
    return layout | {"slices": {column: _escape_slice_values(values) for column, values in layout["slices"].items()}}


def upgrade_alerts_to_version_2(alerts: dict[str, Any]) -> dict[str, Any]:
    """Version 1 kept the state of the rules, the hold times and the lifecycle in one untyped `memory`."""
    memory = defaultdict[str, dict[str, Any]](
        dict, {name: dict(entry) for name, entry in dict(alerts["memory"]).items()}
    )
    if "load_delay" in (predictions := memory["predictions_stalled"]):  # release 0.1.1 kept only the latest load
        wait, hour = predictions["load_delay"]
        is_weekend = 60 <= hour % HOURS_PER_WEEK < 84  # from Saturday noon to Sunday noon
        load = {"loaded_at": hour, "is_batch": True, "weekend_load_at": hour if is_weekend else 0}
        predictions.setdefault("loads", load | {"daily_waits": [[hour, wait]], "latest_wait": wait})

    def convert_period(bounds: list[int] | None) -> dict[str, int] | None:
        return {"start": bounds[0], "end": bounds[1]} if bounds else None

    return alerts | {
        "memory": {
            rule: {key: memory[rule][key] for key in keys if key in memory[rule]}
            for rule, keys in _VERSION_1_RULE_KEYS.items()
            if memory[rule].keys() & keys
        },
        "hold_states": _extract_version_1_hold_states(memory),
        "configured_reference": convert_period(memory["configured_reference"].get("period")),
        "explicit_reference": convert_period(memory["named_reference"].get("period")),
        "pinned_references": {
            "daily" if rule == "tuning" else rule: convert_period(bounds)
            for rule, bounds in memory["held_references"].items()
        },
        "rebaselined_at": memory["catch_up"].get("at"),
        "rebaseline_request_id": memory["rebaseline_request"].get("stamp"),
    }


def upgrade_episodes_to_version_2(episodes: list[dict[str, Any]]) -> list[dict[str, Any]]:
    critical = ("RecallCollapse", "RecallBelowFloor", "ScoresBroken")
    return [alert | {"severity": "critical" if alert["subject"][0] in critical else "warning"} for alert in episodes]


def escape_alert_slices(alerts: AlertState, layout_content: str) -> AlertState:
    """Rename the slices of `alerts` as loading `layout_content` renames them, if release 0.1.1 wrote it."""
    try:
        renamed = {
            (column, value): (column, name)
            for column, values in json.loads(layout_content)["slices"].items()
            for value, name in zip(values, _escape_slice_values(values), strict=True)
            if value != name
        }
    except (ValueError, LookupError, TypeError, AttributeError):  # a later version, absent or damaged
        return alerts
    episodes, onset_keys = list(alerts.episodes), {}
    for index, alert in enumerate(episodes):
        if alert.key.slice in renamed and alert.unescaped_slice_value is None:
            new_key = alert.key._replace(slice=renamed[alert.key.slice])
            episodes[index] = replace(alert, key=new_key, unescaped_slice_value=alert.key.slice[1])
            onset_keys[json.dumps(alert.key[1:])] = json.dumps(new_key[1:])
    collapse = alerts.rule_states.collapse  # the only rule with slices
    collapse.onset_hours = {onset_keys.get(key, key): hour for key, hour in collapse.onset_hours.items()}
    return replace(alerts, episodes=tuple(episodes))


def _escape_slice_values(values: Sequence[str]) -> list[str]:
    """Version 1 of a layout had no escape. Its `(other)` is the pool only if the column is full."""
    reserved = {NULL_SLICE, POOLED_SLICE} if len(values) >= _VERSION_1_MAX_SLICE_VALUES else {NULL_SLICE}
    return [value if value in reserved else encode_slice_name(value) for value in values]


def _extract_version_1_hold_states(memory: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    holds = defaultdict[str, dict[str, Any]](dict)
    if failures := memory["source_failing"]:
        holds["SourceFailing"][""] = {"pending_since": failures["first"], "pending_count": failures["failures"]}
    if "unclean_at" in (scores := memory["scores_broken"]):
        ends = [end for _, end in scores.get("spells", ())]
        holds["ScoresBroken"][""] = {
            "last_firing_hour": scores["unclean_at"],
            "ok_row_count": scores.get("clean_rows", 0),
            "recovered_hour": max(filter(None, ends), default=None),
            "is_relapse": scores.get("clean_hours") == 24 or (bool(ends) and all(ends)),
        }
    if (predictions := memory["predictions_stalled"]).keys() & {"stalled_at", "resumed_at"}:
        has_resumed = predictions.get("resumed_at", 0) > predictions.get("stalled_at", 0)
        holds["PredictionsStalled"][""] = {
            "recovered_hour": predictions.get("resumed_at"),
            "is_relapse": predictions.get("is_relapse", False) or has_resumed,
        }
    cleared, resolved = (dict(memory["tuning"].get(key, {})) for key in ("cleared", "resolved"))
    for key in cleared | resolved:
        name, _, class_name = key.partition("/")
        holds[name][class_name] = {
            "ok_hours": [midnight - 1 for midnight in cleared.get(key, ())],
            "recovered_hour": resolved.get(key),
            "is_relapse": key in resolved,
        }
    return dict(holds)
