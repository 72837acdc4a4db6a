"""The public, immutable result types: an evaluation's metrics, alerts, and the snapshot that every view renders.

An undefined value is None or `UNDEFINED`, never 0. Field names are not published: `views.json` and
`views.prometheus.families` map them to JSON keys and metric names.
"""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, NamedTuple

from monitor.stats.calibration import IsotonicCalibrator, PlattCalibrator
from monitor.stats.drift import ScoreBand
from monitor.stats.intervals import UNDEFINED, Estimate
from monitor.stats.thresholds import OperatingPoint


@dataclass(frozen=True, kw_only=True)
class PriorMetrics:
    labelled: Estimate = UNDEFINED  # estimated from labels
    label_free: Estimate = UNDEFINED  # estimated from scores, as a mixture of the reference's class distributions
    recalibration_factor: Estimate = UNDEFINED  # the current prior over the training prior
    odds_factor: Estimate = UNDEFINED  # the factor on a score's odds that corrects for the current prior
    misfit: float | None = None  # the lack of fit of that mixture
    estimates_disagree: bool | None = None  # whether the intervals of `labelled` and `label_free` are disjoint


@dataclass(frozen=True, kw_only=True)
class ThresholdMetrics:
    live: float | None = None
    bayes: float | None = None  # the cost-minimising threshold on a calibrated probability
    bayes_on_score: float | None = None  # the same threshold on the raw score
    capacity: float | None = None  # the lowest threshold within the configured capacity
    recommended: float | None = None
    is_feasible: bool | None = None  # whether `recommended` meets the objective
    for_min_recall: float | None = None  # the highest threshold within capacity that reaches `min_recall`
    false_alarms_per_day: float | None = None  # this and `cost_per_day` are at the live threshold
    cost_per_day: float | None = None
    saving_per_day: Estimate = UNDEFINED
    at_live: OperatingPoint | None = None
    at_recommended: OperatingPoint | None = None
    sweep: tuple[OperatingPoint, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CalibrationMetrics:
    error: Estimate = UNDEFINED
    platt: PlattCalibrator | None = None
    isotonic: IsotonicCalibrator | None = None
    preferred: str | None = None  # "platt" or "isotonic"


@dataclass(frozen=True, kw_only=True)
class DriftMetrics:
    psi: float | None = None  # population stability index against the reference
    distance: float | None = None  # Kolmogorov-Smirnov statistic against the reference
    distribution: tuple[ScoreBand, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ExpectedMetrics:
    """Label-free estimates from calibrated scores. They cannot detect a recall collapse, so no alert uses them."""

    precision: Estimate = UNDEFINED
    recall: Estimate = UNDEFINED


@dataclass(frozen=True, kw_only=True)
class ObservedCounts:
    """The binary confusion matrix of the labelled rows, without correction for label delay or sampling."""

    tp: float
    fp: float
    fn: float
    tn: float


@dataclass(frozen=True, kw_only=True)
class CurvePoint:
    """The result of flagging every score at or above `threshold`."""

    threshold: float
    recall: float
    precision: float
    false_positive_rate: float


@dataclass(frozen=True, kw_only=True)
class ReliabilityPoint:
    weight: float  # of the rows in this group of scores
    mean_score: float
    rate: Estimate  # the observed fraction of positives


@dataclass(frozen=True, kw_only=True)
class ClassMetrics:
    support: float  # labelled rows of the class, as observed
    precision: Estimate = UNDEFINED
    recall: Estimate = UNDEFINED
    f1: Estimate = UNDEFINED
    brier: Estimate = UNDEFINED  # over the rows of this class: the mean of (1 - its probability)²
    prior: Estimate = UNDEFINED
    # One-vs-rest; only for multi-class models.
    roc_auc: Estimate = UNDEFINED
    average_precision: Estimate = UNDEFINED
    curve: tuple[CurvePoint, ...] = ()


@dataclass(frozen=True, kw_only=True)
class SliceMetrics:
    row_count: int
    labelled_count: int
    observed: ObservedCounts | None
    classes: dict[str, ClassMetrics]
    accuracy: Estimate


@dataclass(frozen=True, kw_only=True)
class WindowMetrics:
    start: datetime
    end: datetime
    row_count: int = 0
    labelled_count: int = 0
    label_coverage: float | None = None
    flag_rate: Estimate = UNDEFINED
    excluded: dict[str, int] = field(default_factory=dict)
    undefined: dict[str, str] = field(default_factory=dict)  # the reason, by metric name
    observed: ObservedCounts | None = None
    confusion: dict[str, dict[str, float]] = field(default_factory=dict)  # observed, by label then decision
    classes: dict[str, ClassMetrics] = field(default_factory=dict)
    accuracy: Estimate = UNDEFINED
    baseline_accuracy: Estimate = UNDEFINED  # of always predicting the majority class
    balanced_accuracy: Estimate = UNDEFINED
    mcc: Estimate = UNDEFINED
    macro_f1: Estimate = UNDEFINED
    micro_f1: Estimate = UNDEFINED
    weighted_f1: Estimate = UNDEFINED
    roc_auc: Estimate = UNDEFINED
    average_precision: Estimate = UNDEFINED
    best_f1: Estimate = UNDEFINED
    brier: Estimate = UNDEFINED
    curve: tuple[CurvePoint, ...] = ()  # the ROC and PR curves, from the highest threshold down
    reliability: tuple[ReliabilityPoint, ...] = ()
    prior: PriorMetrics = field(default_factory=PriorMetrics)
    threshold: ThresholdMetrics = field(default_factory=ThresholdMetrics)
    calibration: CalibrationMetrics = field(default_factory=CalibrationMetrics)
    drift: DriftMetrics = field(default_factory=DriftMetrics)
    expected: ExpectedMetrics = field(default_factory=ExpectedMetrics)
    slices: dict[str, dict[str, SliceMetrics]] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class LabelDelayPoint:
    """For each outcome, the fraction of its eventual labels that have arrived by `age_hours`."""

    age_hours: int
    true_positive: float | None
    false_negative: float | None
    false_positive: float | None
    true_negative: float | None


@dataclass(frozen=True, kw_only=True)
class LabelStatistics:
    maturity_hours: int | None = None
    has_unobserved_tail: bool = False  # labels still arrive at the oldest observed age, so maturity may be longer
    flagged_rate: float | None = None  # the fraction of flagged rows that are eventually labelled
    unflagged_rate: float | None = None
    delay_curve: tuple[LabelDelayPoint, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ReferenceMetrics:
    """The reference period and the model's metrics in it."""

    start: datetime
    end: datetime
    recall: dict[str, Estimate] = field(default_factory=dict)  # by minority class
    accuracy: Estimate = UNDEFINED


@dataclass(frozen=True, kw_only=True)
class TimelinePoint:
    start: datetime
    end: datetime
    row_count: int
    recall: dict[str, Estimate]  # by minority class
    accuracy: Estimate
    prior: Estimate


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    at: datetime
    minority_classes: tuple[str, ...]
    reference: ReferenceMetrics | None  # None while the model is learning
    windows: dict[str, WindowMetrics]
    score_type: str | None = None  # None for a model that logs only decisions
    labelling: LabelStatistics = field(default_factory=LabelStatistics)
    timeline: tuple[TimelinePoint, ...] = ()
    data_quality: dict[str, int] = field(default_factory=dict)  # row counts of the issues that exclude no row
    advice: tuple[str, ...] = ()  # suggested config changes, such as a new reference


Severity = Literal["critical", "warning"]
Resolution = Literal["recovered", "rebaselined", "config_changed", "retracted"]
# The values of `Explanation.cause`.
CAUSES = (
    "scores_broken",
    "threshold_changed",
    "one_slice",
    "scores_shifted",
    "ranking_degraded",
    "shifted_and_degraded",
    "unclear",
)


class AlertKey(NamedTuple):
    """An alert's identity within its model. It stays the same while the alert fires."""

    name: str
    class_name: str | None = None
    slice: tuple[str, str] | None = None  # column, value


@dataclass(frozen=True)
class Explanation:
    summary: str  # what happened, with the metric values
    action: str  # the recommended next step
    cause: str | None = None


@dataclass(frozen=True)
class Alert:
    """One episode of an alert, from when it fired (`since`) to when it resolved (`until`)."""

    key: AlertKey
    explanation: Explanation
    since: datetime
    until: datetime | None = None
    resolution: Resolution | None = None  # None while it fires, and if it resolved under release 0.1.1
    unescaped_slice_value: str | None = None  # only if release 0.1.1 opened it under a value that is now escaped
    severity: Severity = field(kw_only=True)

    @property
    def slice_labels(self) -> tuple[str, str] | None:
        """The `slice` and `slice_value` labels. A receiver would treat changed labels as a new alert."""
        if self.key.slice and self.unescaped_slice_value:
            return self.key.slice[0], self.unescaped_slice_value
        return self.key.slice


@dataclass(frozen=True, eq=False)
class Snapshot:
    """The evaluation, alerts and status of one model at one time."""

    name: str
    evaluation: Evaluation | None  # None before the first success; the last successful one while `error` is set
    episodes: tuple[Alert, ...] = ()  # firing and past, oldest first
    routing_labels: tuple[tuple[str, str], ...] = ()  # `labels` in the model's config
    error: str | None = None  # why the latest evaluation failed
    last_success_time: datetime | None = None
    duration_seconds: float | None = None

    @property
    def firing_alerts(self) -> list[Alert]:
        """The unresolved episodes, critical ones first."""
        firing = [alert for alert in self.episodes if alert.until is None]
        return sorted(firing, key=lambda alert: alert.severity != "critical")

    @property
    def status(self) -> str:
        """One of critical, failing, warning, starting, learning, blind and healthy."""
        firing = self.firing_alerts
        if firing and firing[0].severity == "critical":
            return "critical"
        if self.error:
            return "failing"
        if firing:
            return "warning"
        if self.evaluation is None:
            return "starting"
        if self.evaluation.reference is None:
            return "learning"
        windows, minorities = self.evaluation.windows.values(), self.evaluation.minority_classes
        recalls = [window.classes[name].recall for window in windows for name in minorities if name in window.classes]
        return "healthy" if any(recall.value is not None for recall in recalls) else "blind"
