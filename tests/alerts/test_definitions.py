import re
from dataclasses import fields
from pathlib import Path

from monitor.alerts.definitions import ALERT_DEFINITIONS, RULES
from monitor.alerts.state import RuleStates
from monitor.results import CAUSES

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


def test_every_alert_and_cause_has_one_runbook_heading():
    headings = re.findall(r"^### (.+)$", (DOCS_DIRECTORY / "runbook.md").read_text(), re.MULTILINE)
    assert sorted(headings) == sorted([*ALERT_DEFINITIONS, *CAUSES])


def test_every_alert_is_documented_with_its_severity():
    text = (DOCS_DIRECTORY / "alerts.md").read_text()
    assert dict(re.findall(r"^\| `(\w+)` \| (critical|warning) \|", text, re.MULTILINE)) == {
        name: alert.severity for name, alert in ALERT_DEFINITIONS.items()
    }


def test_rule_and_alert_names_are_unique():
    assert len({rule.name for rule in RULES}) == len(RULES)
    assert sum(len(rule.alerts) for rule in RULES) == len(ALERT_DEFINITIONS)


def test_every_rule_state_belongs_to_a_rule():
    """A rebaseline or a replay finds a rule's state by the rule's name."""
    assert {field.name for field in fields(RuleStates)} <= {rule.name for rule in RULES}


def test_exactly_the_critical_alerts_are_retractable():
    assert all((alert.severity == "critical") == bool(rule.retraction) for rule in RULES for alert in rule.alerts)


def test_daily_rule_follows_the_label_stall_rule_that_it_reads():
    names = [rule.name for rule in RULES]
    assert names.index("labels_stalled") < names.index("daily")
