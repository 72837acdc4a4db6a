"""The result types of a comparison. `views.py` maps their fields to JSON keys."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from monitor.stats.intervals import Estimate

ObjectiveName = Literal["cost", "recall", "f1"]

PLAIN_MODEL, MOVED_THRESHOLD = "plain", "moved_threshold"
REMEDY_TITLES = {
    PLAIN_MODEL: "plain at 0.5",
    MOVED_THRESHOLD: "moved threshold",
    "class_weights": "class weights",
    "under_sampling": "under-sampling",
    "over_sampling": "over-sampling",
    "smote": "SMOTE",
    "borderline_smote": "Borderline-SMOTE",
    "svm_smote": "SVM-SMOTE",
    "tomek_links": "Tomek links",
}


@dataclass(frozen=True, kw_only=True)
class SplitSummary:
    """The size of one split in the source, before sampling."""

    first_time: datetime  # of the sampled rows
    last_time: datetime
    days: float
    row_count: int
    labelled_count: int
    positive_count: int
    sampled_count: int


@dataclass(frozen=True, kw_only=True)
class DecisionMetrics:
    recall: Estimate
    precision: Estimate
    f1: Estimate


@dataclass(frozen=True, kw_only=True)
class RemedyResult:
    effective_prior: float  # the weighted fraction of positives in the training set
    # Selected on the validation split.
    threshold: float
    best_f1_threshold: float
    # Measured on the test split, at `threshold` raised to the capacity limit.
    cost_per_day: Estimate
    gain: Estimate  # in the objective, relative to `MOVED_THRESHOLD`
    metrics: DecisionMetrics
    flagged_per_day: float
    false_positives_per_day: float | None
    is_capped: bool  # the capacity limit changed some decisions
    is_feasible: bool | None
    # Measured on the test split, without the capacity limit.
    default_threshold_metrics: DecisionMetrics
    best_f1: Estimate
    average_precision: Estimate
    roc_auc: Estimate
    brier_scores: dict[str, Estimate]  # of the "negative" and the "positive" rows


@dataclass(frozen=True)
class SmoteCheck:
    failed_fraction: float
    warning: str | None


@dataclass(frozen=True, kw_only=True)
class Verdict:
    challenger: str  # the best retraining method on the validation split
    beats_threshold: bool  # its gain on the test split is significantly positive
    recommended: str
    summary: str


@dataclass(frozen=True, kw_only=True)
class Comparison:
    learner: str
    objective: ObjectiveName
    verdict: Verdict
    remedies: dict[str, RemedyResult]
    skip_reasons: dict[str, str]  # by remedy name
    smote_checks: dict[str, SmoteCheck]
    splits: dict[str, SplitSummary]
    feature_kinds: dict[str, str]  # "numeric", "categorical" or "unused"
    rows_without_time: int
