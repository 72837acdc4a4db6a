import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from monitor.alerts.lifecycle import apply_rebaseline
from monitor.alerts.state import AlertState
from monitor.errors import ConfigError, StateError
from monitor.notify import notification, outbox
from monitor.pipeline import commit_model
from monitor.state.store import load_read_only
from monitor.time_utils import HOUR, Period, floor_to_hour
from tests.support.alerting import (
    NOW,
    drain_outboxes,
    make_alert_state,
    make_episode,
    open_notifier,
    write_and_load_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import wait_until


def get_received_alerts(webhook):
    return [(alert["status"], alert["labels"]["alertname"]) for alert in webhook.get_alerts()]


FIRED, RESOLVED = ("firing", "RecallCollapse"), ("resolved", "RecallCollapse")


def test_an_episode_is_one_page_and_one_resolve_in_alertmanagers_format(start_notifier, webhook):
    notifier = start_notifier(webhook=webhook.url, labels={"team": "risk"}, models=["card fraud/1"])
    slice_key = ("region", "north")
    commit_model(notifier, "card fraud/1", make_alert_state(1, make_episode(slice_key=slice_key)))
    commit_model(notifier, "card fraud/1", make_alert_state(2, make_episode(slice_key=slice_key, summary="Revised.")))
    commit_model(
        notifier, "card fraud/1", make_alert_state(3, make_episode(until=3, slice_key=slice_key, summary="Revised."))
    )
    drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [FIRED, RESOLVED]
    first, last = webhook.get_alerts()
    assert (webhook.bodies[0]["version"], webhook.bodies[0]["commonLabels"]) == ("4", first["labels"])
    assert first["labels"] == {
        "alertname": "RecallCollapse",
        "severity": "critical",
        "model": "card fraud/1",
        "class": "positive",
        "slice": "region",
        "slice_value": "north",
        "team": "risk",
    }
    assert first["annotations"] == {
        "summary": "Recall fell from 80% to 20%.",
        "description": "Recall fell from 80% to 20%. Move the threshold to 0.2.",
        "cause": "scores_shifted",
        "action": "Move the threshold to 0.2.",
        "status_url": "https://monitor.example.com/?model=card%20fraud%2F1",
        "runbook_url": "https://monitor.example.com/runbook#recallcollapse",
    }
    assert (last["fingerprint"], last["startsAt"]) == (first["fingerprint"], "2026-03-04T12:00:00Z")
    assert (first["endsAt"], last["endsAt"]) == ("0001-01-01T00:00:00Z", "2026-03-04T15:00:00Z")


def test_a_cold_start_notifies_only_firing_alerts_and_a_restart_nothing(start_notifier, webhook):
    history = make_alert_state(1, make_episode(-90, -80), make_episode(-50, -40, "PriorShift"), make_episode(-5))
    for _ in range(2):
        notifier = start_notifier(webhook=webhook.url)
        commit_model(notifier, "fraud", history)
        drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [FIRED]


def test_after_downtime_a_resolved_episode_does_not_page_and_a_refired_alert_does_not_resolve(start_notifier, webhook):
    notifier = start_notifier(webhook=webhook.url)
    commit_model(notifier, "fraud", make_alert_state(0, make_episode(0, name="PriorShift")))
    later = [make_episode(0, 4, "PriorShift"), make_episode(5, 9), make_episode(20, name="PriorShift")]
    commit_model(notifier, "fraud", make_alert_state(30, *later))
    drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [("firing", "PriorShift"), RESOLVED]
    assert webhook.get_alerts()[1]["annotations"]["note"] == notification.UNOBSERVED_NOTE


def test_a_rebaseline_resolves_an_alert_and_notifies_if_it_fires_again(start_notifier, webhook):
    notifier = start_notifier(webhook=webhook.url)
    commit_model(notifier, "fraud", firing := make_alert_state(1, make_episode()))
    rebaselined = apply_rebaseline(firing, Period(floor_to_hour(NOW) - 252, floor_to_hour(NOW) - 12), NOW + HOUR)
    commit_model(notifier, "fraud", replace(rebaselined, episodes=(*rebaselined.episodes, make_episode(1))))
    drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [FIRED, RESOLVED, FIRED]
    assert webhook.get_alerts()[1]["annotations"]["note"] == notification.REBASELINED_NOTE


def test_pending_messages_survive_a_restart_in_order(start_notifier, webhook):
    webhook.status = 500
    notifier = start_notifier(webhook=webhook.url)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2)))
    status = wait_until(
        lambda: notifier.get_receiver_statuses()[0].failure_count > 1 and notifier.get_receiver_statuses()[0]
    )
    assert (status.name, status.pending_count, status.is_failing, status.oldest_created_at) == (
        "webhook-1",
        2,
        True,
        NOW + 100 * HOUR,
    )
    notifier = start_notifier(webhook=webhook.url)
    commit_model(notifier, "fraud", make_alert_state(3, make_episode(0, 2), make_episode(3)))
    webhook.status = 200
    drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [FIRED, RESOLVED, FIRED]
    assert not notifier.get_receiver_statuses()[0].is_failing
    assert start_notifier(webhook=webhook.url).get_receiver_statuses()[0].pending_count == 0


def test_a_hanging_receiver_delays_no_other_and_gets_its_messages_later(start_notifier, webhook):
    with Webhook() as hanging_webhook:
        hanging_webhook.hang = True
        notifier = start_notifier(webhook=[{"url": hanging_webhook.url, "timeout": "10m"}, webhook.url])
        commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
        commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2)))
        wait_until(lambda: get_received_alerts(webhook) == [FIRED, RESOLVED] and hanging_webhook.requests)
        hanging_webhook.hang = False
        drain_outboxes(notifier)
        assert get_received_alerts(hanging_webhook) == [FIRED, RESOLVED]


def test_a_rejected_message_blocks_only_its_own_alert(start_notifier, webhook):
    webhook.status = lambda body: 400 if body["commonLabels"]["alertname"] == "RecallCollapse" else 200
    notifier = start_notifier(webhook=webhook.url)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2), make_episode(2, name="PriorShift")))
    wait_until(lambda: get_received_alerts(webhook) == [("firing", "PriorShift")])
    webhook.status = 200
    drain_outboxes(notifier)
    assert get_received_alerts(webhook)[1:] == [FIRED, RESOLVED]


def test_a_locked_store_suppresses_no_page(start_notifier, webhook, tmp_path):
    notifier = start_notifier(webhook=webhook.url)
    with closing(sqlite3.connect(tmp_path / "state.db")) as other:
        other.execute("BEGIN EXCLUSIVE")
        with pytest.raises(StateError):
            commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
        drain_outboxes(notifier)
    commit_model(notifier, "fraud", make_alert_state(2, make_episode()))
    drain_outboxes(start_notifier(webhook=webhook.url))
    assert get_received_alerts(webhook) == [FIRED]


@pytest.mark.parametrize("method", ["reload", "restart"])
def test_firing_alerts_are_rerouted_after_a_config_change(start_notifier, webhook, tmp_path, method):
    def change_config(**settings):
        if method == "reload":
            notifier.apply_config(write_and_load_config(tmp_path, **settings))
        changed = notifier if method == "reload" else start_notifier(**settings)
        drain_outboxes(changed)
        return changed

    with Webhook() as added_webhook:
        notifier = start_notifier(webhook=webhook.url)
        commit_model(notifier, "fraud", make_alert_state(1, make_episode(-9, -8, "PriorShift"), make_episode()))
        drain_outboxes(notifier)
        notifier = change_config(webhook=[added_webhook.url, webhook.url])
        assert get_received_alerts(webhook) == get_received_alerts(added_webhook) == [FIRED]

        notifier = change_config(webhook=webhook.url, labels={"team": "risk"})
        _, old, new = webhook.get_alerts()
        assert (old["status"], old["annotations"]["note"]) == ("resolved", notification.RELABELLED_NOTE)
        assert (new["status"], new["labels"]) == ("firing", old["labels"] | {"team": "risk"})

        notifier = change_config(webhook=webhook.url, models=["other"])
        commit_model(notifier, "fraud", make_alert_state(2, make_episode()))  # a tick that started before the reload
        drain_outboxes(notifier)
        assert (get_received_alerts(webhook)[3:], get_received_alerts(added_webhook)) == ([RESOLVED], [FIRED])
        assert (webhook.get_alerts()[3]["labels"], webhook.get_alerts()[3]["annotations"]["note"]) == (
            new["labels"],
            notification.MODEL_REMOVED_NOTE,
        )
        stored_alerts = load_read_only(write_and_load_config(tmp_path).state, "fraud").alerts
        assert (stored_alerts.reference, stored_alerts.firing_alerts) == (make_alert_state(1).reference, {})


def test_an_invalid_reload_changes_nothing(start_notifier, webhook, tmp_path):
    notifier = start_notifier(webhook=webhook.url)
    with pytest.raises(ConfigError, match="webhook-2 repeats webhook-1"):
        notifier.apply_config(write_and_load_config(tmp_path, webhook=[webhook.url, webhook.url], models=["other"]))
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    wait_until(lambda: get_received_alerts(webhook) == [FIRED])


def test_match_and_send_resolved_filter_the_messages(start_notifier, webhook):
    notifier = start_notifier(webhook={"url": webhook.url, "match": {"severity": "critical"}, "send_resolved": False})
    commit_model(notifier, "fraud", make_alert_state(1, make_episode(), make_episode(name="PriorShift")))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2), make_episode(name="PriorShift")))
    drain_outboxes(notifier)
    assert get_received_alerts(webhook) == [FIRED]


def test_the_queue_of_a_failing_receiver_is_bounded_and_keeps_firing_alerts(
    start_notifier, webhook, tmp_path, monkeypatch
):
    def count_stored_messages():
        with closing(sqlite3.connect(tmp_path / "state.db")) as connection:
            return connection.execute("SELECT count(*) FROM recall_monitor_outbox").fetchone()[0]

    monkeypatch.setattr(outbox, "MAX_PENDING_MESSAGES", 5)
    webhook.status = 503
    notifier = start_notifier(webhook=webhook.url)
    for hour in range(20):
        commit_model(
            notifier,
            "fraud",
            make_alert_state(hour, make_episode(), make_episode(hour, name="RecallLow", slice_key=("id", str(hour)))),
        )
    assert notifier.get_receiver_statuses()[0].pending_count == 5
    assert count_stored_messages() <= 7  # the latest dropped messages are deleted by the next commit
    webhook.status = 200
    drain_outboxes(notifier)
    assert FIRED in get_received_alerts(webhook) and webhook.get_alerts("firing", slice_value="19")

    webhook.status = 503
    commit_model(notifier, "fraud", make_alert_state(21))
    start_notifier()
    assert count_stored_messages() == 0


@settings(max_examples=6)
@given(
    st.lists(st.sampled_from(["RecallCollapse", "PriorShift", "restart", "fail", "recover"]), min_size=8, max_size=16)
)
def test_each_change_is_delivered_in_order_across_failures_and_restarts(tmp_path_factory, events):
    directory, expected, firing = tmp_path_factory.mktemp("timeline"), [], {}
    with Webhook() as webhook:
        for process_events in " ".join(events).split("restart"):
            with open_notifier(directory, webhook=webhook.url) as notifier:
                for event in process_events.split():
                    if event in ("fail", "recover"):
                        webhook.status = 500 if event == "fail" else 200
                        continue
                    expected.append(("resolved" if firing.pop(event, None) else "firing", event))
                    if expected[-1][0] == "firing":
                        firing[event] = make_episode(len(expected), name=event)
                    commit_model(notifier, "fraud", AlertState(episodes=tuple(firing.values())))
        webhook.status = 200
        with open_notifier(directory, webhook=webhook.url) as notifier:
            drain_outboxes(notifier)
    assert get_received_alerts(webhook) == expected
