import pytest

from monitor.notify.sender import parse_retry_after
from monitor.pipeline import commit_model
from tests.support.alerting import drain_outboxes, make_alert_state, make_episode, write_and_load_config
from tests.support.servers import wait_until

RESPONSE_DATE = "Wed, 04 Mar 2026 12:00:00 GMT"
APPRISE_URLS = {
    "slack": "slack://xoxb-1234-1234-abc124/#a",
    "pagerduty": "pagerduty://integration@key",
    "opsgenie": "opsgenie://key",
    "discord": f"discord://{'1' * 18}/{'t' * 64}",
    "telegram": "tgram://123456789:abcdefg_hijklmnop/100",
}


def build_settings(receiver, api, **settings):
    if receiver in APPRISE_URLS:
        return {"apprise": {"url": APPRISE_URLS[receiver], **settings}}
    return {receiver: {"url": api.url, **settings}}


def assert_request_count_stays(notifier, api, expected_count):
    """The injected clock does not advance, so once the delivery thread waits again, it has sent all that it will."""
    (outbox,) = notifier._outboxes.values()
    wait_until(lambda: outbox._condition._waiters)  # `notify` removes the waiter until the thread next waits
    assert len(api.requests) == expected_count


@pytest.mark.parametrize(
    ("status_code", "value", "expected"),
    [
        (429, "60", 60),
        (503, " 1.5 ", 1.5),
        (503, "Wed, 04 Mar 2026 12:01:30 GMT", 90),
        (429, "Wednesday, 04-Mar-26 12:01:30 GMT", 90),
        (429, "Wed Mar  4 12:01:30 2026", 90),
        (429, "Wed, 04 Mar 2026 11:00:00 GMT", 0),
        (500, "60", None),
        *[(429, value, None) for value in ("", "-5", "nan", "soon", "Wed, 04 Mar 99999999999 12:00:00 GMT")],
    ],
)
def test_parse_retry_after(status_code, value, expected):
    assert parse_retry_after(status_code, {"Retry-After": value, "Date": RESPONSE_DATE}) == expected


@pytest.mark.parametrize(("status_code", "value"), [(429, "90"), (503, "Wed, 04 Mar 2026 12:01:30 GMT")])
@pytest.mark.parametrize("receiver", ["webhook", "alertmanager", *APPRISE_URLS])
def test_delay_holds_through_new_messages_and_reloads(
    start_notifier, api, clock, tmp_path, receiver, status_code, value
):
    api.status, api.error_headers = status_code, {"Retry-After": value, "Date": RESPONSE_DATE}
    notifier = start_notifier(monotonic=clock, **build_settings(receiver, api))
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    wait_until(lambda: notifier.get_receiver_statuses()[0].is_failing)
    api.status = 200
    clock.seconds += 89
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(), make_episode(2, name="PriorShift")))
    notifier.apply_config(write_and_load_config(tmp_path, **build_settings(receiver, api)))
    assert_request_count_stays(notifier, api, 1)
    renamed = write_and_load_config(tmp_path, **build_settings(receiver, api, name="renamed"))
    notifier.apply_config(renamed)
    assert_request_count_stays(notifier, api, 1)
    clock.seconds += 1
    notifier.apply_config(renamed)  # wakes the delivery thread
    drain_outboxes(notifier)
    assert len(api.bodies) == 2


@pytest.mark.parametrize(("receiver", "max_seconds"), [("webhook", 3600), ("discord", 3600), ("alertmanager", 120)])
def test_delay_has_an_upper_bound(start_notifier, api, clock, receiver, max_seconds):
    api.status, api.error_headers = 429, {"Retry-After": "9" * 400}
    notifier = start_notifier(monotonic=clock, **build_settings(receiver, api))
    commit_model(notifier, "fraud", firing := make_alert_state(1, make_episode()))
    wait_until(lambda: notifier.get_receiver_statuses()[0].is_failing)
    api.status = 200
    clock.seconds += max_seconds
    commit_model(notifier, "fraud", firing)
    drain_outboxes(notifier)
    assert len(api.bodies) == 1


def test_delay_of_one_target_does_not_apply_to_the_others(start_notifier, api, clock):
    api.status = lambda body: 429 if body["channel"] == "#a" else 200
    api.error_headers = {"Retry-After": "600"}
    notifier = start_notifier(monotonic=clock, apprise="slack://xoxb-1234-1234-abc124/#a/#b")
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    wait_until(lambda: notifier.get_receiver_statuses()[0].is_failing)
    api.status = 200
    clock.seconds += 599
    commit_model(notifier, "fraud", resolved := make_alert_state(2, make_episode(0, 2)))
    wait_until(lambda: len(api.bodies) == 2)
    assert_request_count_stays(notifier, api, 3)
    clock.seconds += 1
    commit_model(notifier, "fraud", resolved)
    drain_outboxes(notifier)
    assert [body["channel"] for body in api.bodies] == ["#b", "#b", "#a", "#a"]
