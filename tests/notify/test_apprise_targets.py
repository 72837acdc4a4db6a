"""Apprise URLs with several targets, of which one fails."""

import re
import sqlite3
from contextlib import closing
from urllib.parse import unquote_plus

import pytest
from apprise.plugins.ntfy import NotifyNtfy
from click.testing import CliRunner

from monitor.cli import main
from monitor.notify import outbox
from monitor.pipeline import commit_model
from tests.support.alerting import drain_outboxes, make_alert_state, make_episode, write_and_load_config, write_config
from tests.support.servers import wait_until

PAGE, RESOLVE = "[CRITICAL] RecallCollapse", "[RESOLVED] RecallCollapse"
LATER_PAGE = "[CRITICAL] ScoresBroken"
SLACK_URL = "slack://xoxb-1234-1234-abc124/#a/#b/#c"
NUMBERS = ["15550000001", "15550000002", "15550000003"]
SERVICES = {
    "slack": (SLACK_URL, ["'#a'", "'#b'", "'#c'"]),
    "ntfy": ("ntfy://127.0.0.1/topic1/topic2/topic3?mode=private", ["topic1", "topic2", "topic3"]),
    "telegram": (f"tgram://123456789:abcdefg_hijklmnop/{'/'.join(NUMBERS)}", NUMBERS),
    "twilio": (f"twilio://AC{'a' * 32}:{'b' * 32}@15559999999/{'/'.join(NUMBERS)}", NUMBERS),
}


def extract_titles(texts):
    return [re.search(r"\[[A-Z]+\] \w+", unquote_plus(str(text)).replace("\\", ""))[0] for text in texts]


def get_titles(api, target):
    return extract_titles(body for body in api.bodies if target in str(body))


def record_episode(notifier):
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2), make_episode(2, name="ScoresBroken")))


@pytest.mark.parametrize("failing_index", [0, 2])
@pytest.mark.parametrize("service", SERVICES)
def test_failing_target_neither_repeats_nor_blocks_and_is_retried_after_restart(
    start_notifier, api, service, failing_index
):
    url, targets = SERVICES[service]
    working_targets = [target for target in targets if target != targets[failing_index]]
    api.status = lambda body: 500 if targets[failing_index] in str(body) else 200
    notifier = start_notifier(apprise=url)
    record_episode(notifier)
    wait_until(lambda: all(len(get_titles(api, target)) == 3 for target in working_targets), 20)
    wait_until(lambda: notifier.get_receiver_statuses()[0].failure_count >= 3)
    assert (notifier.get_receiver_statuses()[0].is_failing, notifier.get_receiver_statuses()[0].pending_count) == (
        True,
        3,
    )

    notifier = start_notifier(apprise=url)
    wait_until(lambda: notifier.get_receiver_statuses()[0].failure_count)
    api.status = 200
    drain_outboxes(notifier)
    for target in working_targets:
        assert get_titles(api, target) == [PAGE, RESOLVE, LATER_PAGE]
    titles = get_titles(api, targets[failing_index])
    assert sorted(titles) == sorted([PAGE, RESOLVE, LATER_PAGE]) and titles.index(PAGE) < titles.index(RESOLVE)
    assert not notifier.get_receiver_statuses()[0].is_failing


@pytest.mark.parametrize(("refused_name", "disconnects"), [("a", False), ("a", True), ("cc", False), ("bcc", False)])
def test_refused_mail_recipient_affects_no_other(start_notifier, smtp, refused_name, disconnects, tmp_path, caplog):
    smtp.disconnects_on_refusal = disconnects
    addresses = [f"{name}@example.com" for name in ("a", "b", "cc", "bcc")]
    smtp.refused_addresses = {f"{refused_name}@example.com"}
    notifier = start_notifier(apprise="{}&to={},{}&cc={}&bcc={}".format(smtp.url, *addresses))
    record_episode(notifier)
    wait_until(
        lambda: sum(map(len, smtp.mailboxes.values())) == 9 and notifier.get_receiver_statuses()[0].failure_count >= 3,
        20,
    )
    assert b"@example.com" not in b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))
    assert any("failed for 1 of 4 targets" in getattr(record, "error", "") for record in caplog.records)
    smtp.refused_addresses = set()
    drain_outboxes(notifier)
    for address in addresses:
        assert extract_titles(smtp.get_subjects(address)) == [PAGE, RESOLVE, LATER_PAGE]


def test_plugin_that_stops_at_its_first_failure_reaches_the_other_targets(start_notifier, api, monkeypatch):
    original_send = NotifyNtfy._send

    def send_or_raise(*arguments, **options):
        result = original_send(*arguments, **options)
        if not result[0]:
            raise RuntimeError
        return result

    monkeypatch.setattr(NotifyNtfy, "_send", send_or_raise)
    api.status = lambda body: 200 if body["topic"] == "topic2" else 500
    record_episode(start_notifier(apprise=SERVICES["ntfy"][0]))
    wait_until(lambda: get_titles(api, "topic2") == [PAGE, RESOLVE, LATER_PAGE], 20)


def test_message_that_a_target_rejects_does_not_block_its_other_alerts(start_notifier, api):
    api.status = lambda body: 400 if body["topic"] == "topic1" and PAGE in body["title"] else 200
    record_episode(start_notifier(apprise=SERVICES["ntfy"][0]))
    wait_until(lambda: get_titles(api, "topic1") == [LATER_PAGE], 20)


def test_split_message_reaches_each_target_once(start_notifier, api, monkeypatch):
    monkeypatch.setattr(NotifyNtfy, "body_maxlen", 100)
    api.status = lambda body: 500 if body["topic"] == "topic1" else 200
    notifier = start_notifier(apprise=SERVICES["ntfy"][0] + "&overflow=split")
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    wait_until(lambda: notifier.get_receiver_statuses()[0].failure_count >= 2)
    api.status = 200
    drain_outboxes(notifier)
    first, second = (sorted(b["message"] for b in api.bodies if b["topic"] == name) for name in ("topic1", "topic2"))
    assert first == second and len(first) == len(set(first)) > 1


def test_failure_of_an_unidentified_target_has_bounded_repeats(start_notifier, api, clock, tmp_path, caplog):
    url = f"smsc://user:password@{'/'.join(NUMBERS)}"
    api.response_body = b'{"error": "invalid number", "error_code": 7}'
    notifier = start_notifier(apprise=url, monotonic=clock)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    for attempt_count in range(1, outbox.MAX_UNKNOWN_OUTCOMES + 1):
        wait_until(lambda: notifier.get_receiver_statuses()[0].failure_count == attempt_count, 20)  # noqa: B023
        notifier.apply_config(write_and_load_config(tmp_path, apprise=url))  # resets the backoff
    drain_outboxes(notifier)
    assert len(api.requests) == outbox.MAX_UNKNOWN_OUTCOMES
    assert notifier.get_receiver_statuses()[0].is_failing and "delivery abandoned" in caplog.messages


def test_pending_message_of_release_0_1_1_is_delivered_once(start_notifier, api, tmp_path):
    """The receiver digest and the content are the output of that release."""
    content = (
        '{"labels": {"alertname": "RecallCollapse", "severity": "critical", "model": "fraud"}, '
        '"summary": "Recall fell.", "action": "Act.", "cause": null, "since": "2026-03-04T12:00:00+00:00", '
        '"until": null, "made_at": "2026-03-04T12:00:00+00:00", "base_url": "http://m", "note": null}'
    )
    start_notifier()
    with closing(sqlite3.connect(tmp_path / "state.db")) as connection, connection:
        connection.execute("INSERT INTO recall_monitor_outbox VALUES (1, '1cc1a7f7c736', ?)", [content])
    api.status = lambda body: 500 if body["channel"] == "#b" else 200
    notifier = start_notifier(apprise=SLACK_URL)
    wait_until(lambda: notifier.get_receiver_statuses()[0].failure_count)
    api.status = 200
    for _ in range(2):
        drain_outboxes(start_notifier(apprise=SLACK_URL))
    assert sorted(body["channel"] for body in api.bodies) == ["#a", "#b", "#c"]


def test_test_alert_reports_a_failing_target(api, tmp_path):
    api.status = lambda body: 429 if body["channel"] == "#a" else 200
    api.error_headers = {"Retry-After": "60"}
    config_path = write_config(tmp_path, apprise=SLACK_URL + "?retry=3")
    result = CliRunner().invoke(main, ["test-alert", "-c", str(config_path)])
    assert result.exit_code == 1
    assert result.stdout == (
        "apprise-1: failed: Slack failed for 1 of 3 targets: HTTP 429 Too Many Requests with a Retry-After of 60 s\n"
    )
    assert sorted(request.body["channel"] for request in api.requests) == ["#a", "#b", "#c"]
