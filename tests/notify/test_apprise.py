"""The real Apprise, with each service's address pointed at a server of the test's own."""

import sys

import pytest
from apprise.plugins import discord, pagerduty, slack

from monitor.errors import ConfigError
from monitor.pipeline import commit_model
from tests.support.alerting import drain_outboxes, make_alert_state, make_episode

MARKUP_TEXT = "<b>x</b> <!channel> @everyone <@U123>"
EPISODE_WITH_MARKUP = make_episode(slice_key=("region", MARKUP_TEXT), summary=f"Recall fell in {MARKUP_TEXT}.")


def run_episode(notifier):
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2), make_episode(2, name="ScoresBroken")))
    drain_outboxes(notifier)


def test_mail_has_the_summary_and_links_and_escapes_user_text(start_notifier, smtp):
    notifier = start_notifier(apprise=f"{smtp.url}&to=b@example.com&format=html")
    commit_model(notifier, "fraud", make_alert_state(1, EPISODE_WITH_MARKUP))
    drain_outboxes(notifier)
    (mail,) = smtp.mailboxes["b@example.com"]
    assert mail["Subject"].startswith("[CRITICAL] RecallCollapse: fraud, region = <b>x</b>")
    html = mail.get_body(["html"]).get_content().replace("&nbsp;", " ")
    assert "<b>" not in html and "Recall fell in &lt;b&gt;x" in html
    for part in ("Cause: scores_shifted", "Move the threshold to 0.2.", "/?model=fraud", "/runbook#recallcollapse"):
        assert part in html


def test_chat_messages_contain_no_active_mention(start_notifier, webhook, monkeypatch):
    monkeypatch.setattr(slack.NotifySlack, "webhook_url", webhook.url)
    monkeypatch.setattr(discord.NotifyDiscord, "notify_url", webhook.url)
    urls = ["slack://T1JJ3T3L2/A1BRTD4JD/TIiajkdnlazkcOXrIdevi7FQ", f"discord://{'1' * 18}/{'t' * 64}?format=markdown"]
    notifier = start_notifier(apprise=urls)
    commit_model(notifier, "fraud", make_alert_state(1, EPISODE_WITH_MARKUP))
    drain_outboxes(notifier)
    assert len(webhook.bodies) == 2
    for body in map(str, webhook.bodies):
        assert "Recall fell" in body
        assert not any(mention in body for mention in ("<!channel", "@everyone", "<@U123"))


def test_pagerduty_closes_the_incident_that_it_opened(start_notifier, webhook, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", webhook.url)
    run_episode(start_notifier(apprise="pagerduty://integration@key"))
    opened, closed, other = webhook.bodies
    assert [body["event_action"] for body in webhook.bodies] == ["trigger", "resolve", "trigger"]
    assert opened["dedup_key"] == closed["dedup_key"] != other["dedup_key"]
    assert opened["payload"]["severity"] == "critical"


@pytest.mark.parametrize("protocol", ["opsgenie", "jira"])
@pytest.mark.parametrize("options", ["", "?entity=fraud&alias=mine"])
def test_opsgenie_api_closes_by_alias_after_a_restart(start_notifier, api, protocol, options):
    url = f"{protocol}://key/#team/@alice{options}"
    notifier = start_notifier(apprise=url)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode(), make_episode(name="ScoresBroken")))
    drain_outboxes(notifier)
    notifier = start_notifier(apprise=url)
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(0, 2), make_episode(name="ScoresBroken")))
    drain_outboxes(notifier)
    *created, closed = api.requests
    aliases = {request.body["message"]: request.body["alias"] for request in created}
    assert len(created) == len(set(aliases.values())) == 2
    assert all(len(request.body["responders"]) == 2 for request in created)
    expected_alias = aliases["[CRITICAL] RecallCollapse: fraud"]
    assert closed.path.endswith(f"/v2/alerts/{expected_alias}/close?identifierType=alias")


@pytest.mark.parametrize(
    ("url", "field", "expected"),
    [
        ("opsgenie://key", "priority", ["P1", "P3"]),
        ("opsgenie://key/#team?priority=", "priority", ["P1", "P3"]),
        ("opsgenie://key/#team?Priority=P2", "priority", ["P2", "P2"]),
        ("jira://key", "priority", ["P1", "P3"]),
        ("jira://key?priority=low", "priority", ["P5", "P5"]),
        (f"squadcast://{'a' * 40}", "priority", ["P1", "P3"]),
        ("amonit://token@instance", "priority", ["P1", "P3"]),
        (f"ilert://{'a' * 40}", "priority", ["HIGH", "LOW"]),
        ("pagertree://int_abcdefghijk", "urgency", ["critical", "medium"]),
    ],
)
def test_severity_sets_the_priority_unless_the_url_does(start_notifier, api, url, field, expected):
    notifier = start_notifier(apprise=url)
    commit_model(notifier, "fraud", make_alert_state(1, make_episode()))
    commit_model(notifier, "fraud", make_alert_state(2, make_episode(), make_episode(2, name="PriorShift")))
    drain_outboxes(notifier)
    assert [body[field] for body in api.bodies] == expected


def test_amonit_resolves_by_alias(start_notifier, api):
    run_episode(start_notifier(apprise="amonit://token@instance"))
    opened, closed, other = api.bodies
    assert opened["alias"] == closed["alias"] != other["alias"]


def test_a_long_summary_is_truncated_to_keep_the_action_and_the_links(start_notifier, webhook, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", webhook.url)
    notifier = start_notifier(apprise="pagerduty://integration@key")
    commit_model(notifier, "fraud", make_alert_state(1, make_episode(summary="Recall fell. " * 200)))
    drain_outboxes(notifier)
    text = webhook.bodies[0]["payload"]["summary"]
    assert len(text) <= 1024 and "Move the threshold" in text and text.endswith("#recallcollapse")


def test_a_service_that_cannot_close_incidents_gets_no_resolve(start_notifier, webhook, monkeypatch):
    monkeypatch.setitem(pagerduty.PAGERDUTY_API_LOOKUP, "us", webhook.url)
    run_episode(start_notifier(apprise="pagerduty://integration@key?action=trigger"))
    assert len(webhook.bodies) == 2 and "RESOLVED" not in str(webhook.bodies)


def test_other_services_get_the_resolve(start_notifier, webhook):
    run_episode(start_notifier(apprise=f"json://127.0.0.1:{webhook.port}"))
    assert [(body["type"], body["title"]) for body in webhook.bodies] == [
        ("failure", "[CRITICAL] RecallCollapse: fraud"),
        ("success", "[RESOLVED] RecallCollapse: fraud"),
        ("failure", "[CRITICAL] ScoresBroken: fraud"),
    ]


def test_an_unusable_url_and_a_missing_extra_are_named(start_notifier, monkeypatch):
    with pytest.raises(ConfigError, match=r"apprise-1.*cannot use") as error:
        start_notifier(apprise="nosuchservice://s3cr3t")
    assert "s3cr3t" not in str(error.value)
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(ConfigError, match=r"recall-monitor\[apprise\]"):
        start_notifier(apprise="json://127.0.0.1")
