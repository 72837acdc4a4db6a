"""Configs, alert states and sync results for the tests of the store and the notifier."""

import time
from contextlib import closing, contextmanager
from datetime import UTC, datetime

import yaml

from monitor.alerts.definitions import ALERT_DEFINITIONS
from monitor.alerts.state import AlertState
from monitor.config import load_config
from monitor.notify.notifier import Notifier
from monitor.results import Alert, AlertKey, Explanation
from monitor.sources.cursor import SyncCursor, SyncResult
from monitor.sources.sql.schema import SourceSchema
from monitor.state.store import StateStore
from monitor.time_utils import HOUR, Period, floor_to_hour
from tests.support.servers import wait_until

NOW = datetime(2026, 3, 4, 12, tzinfo=UTC)
CURSOR = SyncCursor(
    source_config_hash="origin",
    counting_config_hash="rules",
    schema=SourceSchema(),
    is_layout_final=True,
    start_hour=0,
    reference=None,
    last_tick_at=1.5,
    audited_at=2.5,
    next_audit_at=3.5,
    round_started_at=4.5,
)
MODEL = {
    "source": "db",
    "predictions": {"table": "predictions", "time": "scored_at", "score": "score"},
    "outcomes": {"label": "label", "time": "labelled_at"},
}


def write_config(directory, models=("fraud",), labels=None, state="sqlite:///state.db", **notify):
    config = {
        "sources": {"db": {"url": "sqlite:///source.db"}},
        "state": {"url": state},
        "server": {"external_url": "https://monitor.example.com/"},
        "notify": notify,
        "models": {name: MODEL | {"labels": labels or {}} for name in models},
    }
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump(config))
    return path


def write_and_load_config(directory, **settings):
    return load_config(write_config(directory, **settings))


def make_episode(since=0, until=None, name="RecallCollapse", slice_key=None, summary="Recall fell from 80% to 20%."):
    """`since` and `until` are in hours after NOW."""
    explanation = Explanation(summary, "Move the threshold to 0.2.", "scores_shifted")
    end = None if until is None else NOW + until * HOUR
    severity = ALERT_DEFINITIONS[name].severity
    return Alert(AlertKey(name, "positive", slice_key), explanation, NOW + since * HOUR, end, severity=severity)


def make_alert_state(hours, *episodes):
    reference = Period(floor_to_hour(NOW) - 2004, floor_to_hour(NOW) - 1332)
    return AlertState(floor_to_hour(NOW) + hours, reference, True, episodes)


def make_sync_result(counts, *changes, cursor=CURSOR, rebuilt=False):
    return SyncResult(counts, cursor, changes, rebuilt)


@contextmanager
def open_notifier(directory, monotonic=time.monotonic, **settings):
    config = write_and_load_config(directory, **settings)
    with (
        StateStore(config.state) as store,
        closing(Notifier(store, config, lambda: NOW + 100 * HOUR, monotonic)) as notifier,
    ):
        yield notifier


def drain_outboxes(notifier):
    wait_until(lambda: not any(status.pending_count for status in notifier.get_receiver_statuses()), 20)
