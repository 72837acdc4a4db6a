"""The table of rules and of the alerts that each one reports."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from monitor.alerts.rules import (
    catch_rate,
    daily,
    flag_rate,
    labels_stalled,
    predictions_stalled,
    recall,
    scores_broken,
    source_failing,
)
from monitor.alerts.state import RuleStates
from monitor.alerts.tracker import AlertDefinition, RuleContext, RuleResult
from monitor.results import Alert


class Retraction(NamedTuple):
    """How to test a firing alert again after the counts or the config have changed."""

    get_evidence_start: Callable[[Alert, RuleStates], int]  # the first hour of the rows that the alert is based on
    # True if it would have fired in none of the context's hours, which run from its first hour to now.
    is_evidence_withdrawn: Callable[[Alert, RuleContext], bool]


@dataclass(frozen=True, kw_only=True)
class RuleDefinition:
    name: str  # its field of `RuleStates`, if any. It is stored, as a key of `AlertState.pinned_references`.
    alerts: tuple[AlertDefinition, ...]
    evaluate: Callable[[RuleContext], Iterable[RuleResult]]
    is_repeatable: bool = False  # it counts no hours or days, so it may evaluate an hour twice
    is_replayable: bool = True  # False if it depends on when rows were loaded, which final counts do not show
    retraction: Retraction | None = None


_RECALL_RETRACTION = Retraction(recall.get_evidence_start, recall.is_evidence_withdrawn)

# In evaluation order. A rule can read the episodes and the state of the rules before it.
RULES = (
    RuleDefinition(
        name="collapse",
        alerts=(
            AlertDefinition(
                "RecallCollapse", "critical", "Recall has collapsed", uses_reference=True, blocks_relearning=True
            ),
        ),
        evaluate=recall.evaluate_recall_collapse,
        is_repeatable=True,
        retraction=_RECALL_RETRACTION,
    ),
    RuleDefinition(
        name="floor",
        alerts=(AlertDefinition("RecallBelowFloor", "critical", "Recall is under its floor"),),
        evaluate=recall.evaluate_recall_floor,
        is_repeatable=True,
        retraction=_RECALL_RETRACTION,
    ),
    RuleDefinition(
        name="catch_rate",
        alerts=(AlertDefinition("CatchRateDrop", "warning", "Confirmed catches have dropped", uses_reference=True),),
        evaluate=catch_rate.evaluate_catch_rate,
    ),
    RuleDefinition(
        name="labels_stalled",
        alerts=(AlertDefinition("LabelsStalled", "warning", "Labels have stalled", uses_reference=True),),
        evaluate=labels_stalled.evaluate_labels_stalled,
        is_replayable=False,
    ),
    RuleDefinition(
        name="scores_broken",
        alerts=(
            AlertDefinition(
                "ScoresBroken",
                "critical",
                "The scores are broken",
                uses_reference=True,
                hold_policy=scores_broken.HOLD_POLICY,
            ),
        ),
        evaluate=scores_broken.evaluate_scores_broken,
        retraction=Retraction(scores_broken.get_evidence_start, scores_broken.is_evidence_withdrawn),
    ),
    RuleDefinition(
        name="flag_rate",
        alerts=(AlertDefinition("FlagRateShift", "warning", "The share flagged has moved", uses_reference=True),),
        evaluate=flag_rate.evaluate_flag_rate,
    ),
    RuleDefinition(
        name="predictions_stalled",
        alerts=(
            AlertDefinition(
                "PredictionsStalled",
                "warning",
                "Predictions have stalled",
                uses_reference=True,
                hold_policy=predictions_stalled.HOLD_POLICY,
            ),
        ),
        evaluate=predictions_stalled.evaluate_predictions_stalled,
        is_replayable=False,
    ),
    RuleDefinition(
        name="daily",  # must follow `labels_stalled`
        alerts=tuple(
            AlertDefinition(name, "warning", title, uses_reference=uses_reference, hold_policy=daily.HOLD_POLICY)
            for name, title, uses_reference in (
                ("RecallLow", "Recall is low at this threshold", False),
                ("ThresholdCostly", "Another threshold would cost less", False),
                ("CapacityExceeded", "More is flagged than can be reviewed", False),
                ("ModelUnfit", "No threshold is good enough", False),
                ("PriorShift", "The rare class's share has moved", True),
                ("CalibrationDrift", "The scores' calibration has drifted", True),
            )
        ),
        evaluate=daily.evaluate_daily_checks,
    ),
    RuleDefinition(
        name="source_failing",
        alerts=(
            AlertDefinition(
                "SourceFailing", "warning", "Evaluations keep failing", hold_policy=source_failing.HOLD_POLICY
            ),
        ),
        evaluate=lambda context: (),  # the lifecycle reports its status at each tick, not for each hour
        is_replayable=False,
    ),
)

ALERT_DEFINITIONS = {alert.name: alert for rule in RULES for alert in rule.alerts}
RULE_BY_ALERT_NAME = {alert.name: rule for rule in RULES for alert in rule.alerts}
