from datetime import datetime, timedelta

import pytest

from monitor.notify import http, outbox
from monitor.pipeline import commit_model
from monitor.time_utils import get_system_time
from tests.support.alerting import drain_outboxes, make_alert_state, make_episode, open_notifier
from tests.support.prometheus import Alertmanager
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

SPECIAL_CHARACTER_SLICE = ("région", 'a"\n<script>')


@pytest.fixture(autouse=True)
def shorten_resend_interval(monkeypatch):
    monkeypatch.setattr(outbox, "RESEND_INTERVAL_SECONDS", 0.3)


def test_every_replica_is_notified_and_a_restarted_one_is_notified_again(tmp_path):
    with Webhook() as hook, Webhook() as direct, Alertmanager(hook.url) as first, Alertmanager() as second:
        receivers = {"alertmanager": [first.url, f"{second.url}/api/v2/alerts"], "webhook": direct.url}
        with open_notifier(tmp_path, labels={"team": "risk"}, **receivers) as notifier:
            commit_model(notifier, "fraud", make_alert_state(1, make_episode(slice_key=SPECIAL_CHARACTER_SLICE)))
            (forwarded_alert,), (direct_alert,) = wait_until(hook.get_alerts), wait_until(direct.get_alerts)
            assert hook.bodies[0].keys() == direct.bodies[0].keys() and forwarded_alert.keys() == direct_alert.keys()
            for field in ("status", "labels", "annotations", "startsAt", "generatorURL"):
                assert forwarded_alert[field] == direct_alert[field]
            drain_outboxes(notifier)

        second.stop()
        with open_notifier(tmp_path, labels={"team": "risk"}, **receivers) as notifier:
            notifier.store.close()  # no tick and no store: the resends need neither
            wait_until(lambda: notifier.get_receiver_statuses()[1].is_failing)
            second.start()
            assert wait_until(second.get_firing_alerts)[0]["labels"] == direct_alert["labels"]

        with open_notifier(tmp_path, labels={"team": "risk"}, **receivers) as notifier:
            commit_model(
                notifier,
                "fraud",
                make_alert_state(2, make_episode(slice_key=SPECIAL_CHARACTER_SLICE, summary="Revised.")),
            )
            wait_until(lambda: first.get_firing_alerts()[0]["annotations"]["summary"] == "Revised.")
            assert not hook.get_alerts("resolved")
            commit_model(notifier, "fraud", make_alert_state(3, make_episode(0, 3, slice_key=SPECIAL_CHARACTER_SLICE)))
            wait_until(lambda: hook.get_alerts("resolved") and not second.get_firing_alerts())


@pytest.mark.parametrize("clock_skew", [timedelta(days=-1), timedelta(days=1)])
def test_times_follow_alertmanagers_clock(tmp_path, monkeypatch, clock_skew):
    monkeypatch.setattr(outbox, "RESEND_INTERVAL_SECONDS", 60)
    monkeypatch.setattr(http, "get_system_time", lambda: get_system_time() + clock_skew)
    with Alertmanager() as server, open_notifier(tmp_path, alertmanager=server.url) as notifier:
        commit_model(notifier, "fraud", make_alert_state(1, make_episode(24 * 36500)))
        drain_outboxes(notifier)
        (alert,) = server.get_firing_alerts()
        assert (
            timedelta(minutes=3) < datetime.fromisoformat(alert["endsAt"]) - get_system_time() <= http.ALERTMANAGER_TTL
        )
        commit_model(notifier, "fraud", make_alert_state(2, make_episode(24 * 36500, 24 * 36501)))
        drain_outboxes(notifier)
        assert server.get_firing_alerts() == []


def test_a_resolution_is_resent_until_the_alert_fires_again(tmp_path, monkeypatch):
    def get_end_times():
        return [datetime.fromisoformat(alert["endsAt"]) for body in hook.bodies for alert in body]

    with Webhook() as hook, open_notifier(tmp_path, alertmanager=hook.url) as notifier:
        commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
        commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2)))
        wait_until(lambda: sum(end < get_system_time() for end in get_end_times()) >= 3)
        commit_model(notifier, "fraud", make_alert_state(3, make_episode(0, 2), make_episode(3)))
        drain_outboxes(notifier)
        sent_count = len(get_end_times())
        wait_until(lambda: len(get_end_times()) > sent_count + 1)
        assert all(end > get_system_time() for end in get_end_times()[sent_count - 1 :])
