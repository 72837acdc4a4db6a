"""The settings of one model: `ModelSpec` has those that determine its results, and `Model` adds where its rows are.

The attribute docstrings are the descriptions in the JSON Schema.
"""

import re
from datetime import timedelta
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from monitor.config.values import (
    Duration,
    Interval,
    LabelValue,
    Name,
    OneOrMore,
    Proportion,
    Section,
    Time,
    WindowName,
    normalize_label,
    parse_duration,
)
from monitor.time_utils import Period, count_hours

# Policy: limits that bound the size of the count tables and the number of metrics.
MAX_CLASSES = 50
MAX_SLICE_COLUMNS = 10
MAX_WINDOWS = 6
# Policy: the defaults of `history`, and of `threshold` by `score_type`.
DEFAULT_HISTORY = timedelta(days=180)
DEFAULT_THRESHOLDS = {"probability": 0.5, "percent": 50.0, "margin": 0.0}
_RESERVED_ALERT_LABELS = {"alertname", "alert", "severity", "model", "class", "slice", "slice_value"}


class Relation(Section):
    table: Name | None = None
    """A table or view; may be schema-qualified."""
    query: str | None = None
    """A SELECT statement, instead of `table`."""

    @property
    def is_configured(self) -> bool:
        return bool(self.table or self.query)

    @model_validator(mode="after")
    def _reject_table_with_query(self) -> Self:
        if self.table and self.query:
            raise ValueError("give `table` or `query`, not both")
        return self


class RequiredRelation(Relation):
    @model_validator(mode="after")
    def _require_table_or_query(self) -> Self:
        if not self.is_configured:
            raise ValueError("add `table` or `query`")
        return self


class PredictionColumns(Section):
    id: Name | None = None
    """The column that outcomes are joined on."""
    time: Name
    """The column with the time at which the row was scored."""
    score: Name | None = None
    """The column with the score of the rare class."""
    scores: Annotated[dict[Name, Name], Field(max_length=MAX_CLASSES)] = {}
    """For several classes: each class's score column."""
    decision: Name | None = None
    """The column with the logged decision, which takes precedence over `threshold`."""
    flagged: OneOrMore[LabelValue] = ()
    """The values of `decision` that mean flagged; not needed for 0/1, true/false or the values of the labels."""
    weight: Name | None = None
    """The column with the sampling weight: the number of rows that this row represents in a sampled log."""
    label_probability: Name | None = None
    """The column with the row's known probability of getting an outcome."""

    @model_validator(mode="after")
    def _validate_output_columns(self) -> Self:
        if self.score and self.scores:
            raise ValueError("give `score` or `scores`, not both")
        if not (self.score or self.scores or self.decision):
            raise ValueError("add `score`, `scores` or `decision`")
        if len(self.scores) == 1:
            raise ValueError("`scores` needs a column for every class; for one column use `score`")
        return self


class Predictions(PredictionColumns, RequiredRelation):
    pass


class Missing(Section):
    flagged: Literal["unknown", "negative"] = "unknown"
    """How to interpret a missing outcome of a flagged row."""
    unflagged: Literal["unknown", "negative"] = "unknown"
    """How to interpret a missing outcome of an unflagged row."""

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in ("unknown", "negative"):
            raise ValueError("write `unknown` or `negative`, or one for each of `flagged` and `unflagged`")
        return {"flagged": value, "unflagged": value} if isinstance(value, str) else value

    def is_assumed_negative(self, flagged: bool) -> bool:
        return (self.flagged if flagged else self.unflagged) == "negative"


class OutcomeColumns(Section):
    id: Name | None = None
    """The column that holds the prediction's id."""
    label: Name
    """The column with the true class."""
    time: Name | None = None
    """The column with the time at which the outcome became known. The latest outcome of a row is used."""
    positive: OneOrMore[LabelValue] = ()
    """The label values of the rare class; not needed for 0/1, -1/+1 or true/false."""
    negative: OneOrMore[LabelValue] = ()
    """The label values of the common class. With this set, any other value counts as unlabelled."""
    missing: Missing = Missing()
    """How to interpret an outcome that is missing at maturity: `unknown`, `negative`, or one of them per decision."""
    maturity: Duration | None = None
    """The delay after which labels are final. Estimated from `time`; required without it."""

    @model_validator(mode="after")
    def _validate_label_settings(self) -> Self:
        if self.time is None and self.maturity is None:
            raise ValueError(
                "late labels cannot be distinguished from final ones: add `time` (the column with the time at which "
                "each outcome became known) or `maturity` (the label delay, 0 if labels are final immediately)"
            )
        if shared_values := set(self.positive) & set(self.negative):
            raise ValueError(f"{min(shared_values)!r} is both `positive` and `negative`; keep it in one")
        return self


class Outcomes(OutcomeColumns, Relation):
    pass


class ThresholdStep(Section):
    start: Time = Field(alias="from")
    """The time at which this threshold took effect. The first step also applies to all earlier rows."""
    value: float
    """The threshold."""


class Costs(Section):
    false_negative: float = Field(gt=0)
    """The cost of one false negative."""
    false_positive: float = Field(gt=0)
    """The cost of one false positive."""


class Capacity(Section):
    false_alarms_per_day: float | None = Field(None, ge=0)
    """The maximum number of false positives per day that can be reviewed."""
    alerts_per_day: float | None = Field(None, ge=0)
    """The maximum number of flagged rows per day that can be reviewed."""


class Examples(RequiredRelation):
    time: Name
    """The column that orders the rows."""
    label: Name
    """The column with the true class, with the same values as in `outcomes`."""
    features: Annotated[OneOrMore[Name], Field(min_length=1, max_length=500)]
    """The numeric and categorical feature columns."""


def _expand_balanced(prior: object) -> object:
    return 0.5 if prior == "balanced" else prior


class Training(Section):
    prior: Proportion | None = None
    """The fraction of positives in training, before any remedy."""
    effective_prior: Annotated[Proportion | None, BeforeValidator(_expand_balanced)] = None
    """That fraction after class weights or resampling; `balanced` means 0.5."""
    examples: Examples | None = None
    """Training rows, for the `remedies` command."""


class Reference(Section):
    start: Time = Field(alias="from")
    """The first day of the reference period."""
    end: Time = Field(alias="to")
    """The end of the reference period (exclusive)."""

    @model_validator(mode="after")
    def _validate_time_order(self) -> Self:
        if self.end <= self.start:
            raise ValueError("`to` must be later than `from`")
        return self

    @property
    def period(self) -> Period:
        return Period.from_covering_days(self.start, self.end)


class Alerts(Section):
    false_pages_per_year: float = Field(1, ge=0.01, le=52)
    """The accepted rate of false pages for a healthy model. A higher rate shortens the detection delay."""
    min_recall: Proportion | None = None
    """Page when recall is significantly below this value."""


class ModelSpec(Section):
    """The settings that evaluation, detection and alerting need. They name columns, but no database or table."""

    history: Interval | None = None
    """The length of the history to read. Default: 180d, or more if windows, maturity and the reference need it."""
    predictions: PredictionColumns
    outcomes: OutcomeColumns
    score_type: Literal["probability", "percent", "margin"] = "probability"
    """The scale of the score; `margin` is for decision_function output."""
    threshold: float | None = None
    """The live threshold (0.5, 50 or 0 by score type), or a list of `{from, value}`."""
    threshold_steps: Annotated[tuple[ThresholdStep, ...], Field(max_length=200)] = ()
    """A list given under `threshold`, sorted by time."""
    classes: Annotated[tuple[Name, ...], Field(max_length=MAX_CLASSES)] = ()
    """The classes of a model that logs only a `decision`."""
    background: Name | None = None
    """Among several classes, the one that means "not flagged". Default: the largest."""
    ties: Literal["negative", "positive"] = "negative"
    """The decision for a score equal to the threshold."""
    costs: Costs | None = None
    """The costs of errors, in any common unit."""
    capacity: Capacity | None = None
    """The review capacity."""
    training: Training = Training()
    """How the model was trained."""
    reference: Reference | None = None
    """The baseline period. Default: selected from the history, then kept."""
    windows: Annotated[OneOrMore[WindowName], Field(min_length=1, max_length=MAX_WINDOWS)] = ("1d", "7d", "28d")
    """The window lengths for which metrics are computed."""
    slices: Annotated[OneOrMore[Name], Field(max_length=MAX_SLICE_COLUMNS)] = ()
    """Columns of the predictions whose values are also monitored separately."""
    alerts: Alerts = Alerts()
    """The sensitivity of paging alerts."""

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(self.predictions.scores) or self.classes or ("negative", "positive")

    @property
    def is_binary(self) -> bool:
        return not (self.predictions.scores or self.classes)

    @property
    def window_hours(self) -> dict[str, int]:
        return {name: count_hours(parse_duration(name)) for name in self.windows}

    @property
    def maturity_hours(self) -> int | None:
        """The configured maturity; None if it must be estimated."""
        return None if self.outcomes.maturity is None else count_hours(self.outcomes.maturity)

    @property
    def reference_period(self) -> Period | None:
        return self.reference.period if self.reference else None

    @property
    def fixed_threshold(self) -> float:
        """The threshold that applies if `threshold_steps` is empty."""
        return DEFAULT_THRESHOLDS[self.score_type] if self.threshold is None else self.threshold

    def get_threshold_at(self, time: Time) -> float:
        """Return the configured threshold for a row scored at `time`."""
        if not self.threshold_steps:
            return self.fixed_threshold
        started_steps = [step for step in self.threshold_steps if step.start <= time]
        return (started_steps[-1] if started_steps else self.threshold_steps[0]).value

    @model_validator(mode="before")
    @classmethod
    def _move_threshold_steps(cls, raw_settings: Any) -> Any:
        if isinstance(raw_settings, dict) and isinstance(raw_settings.get("threshold"), list):
            return raw_settings | {"threshold": None, "threshold_steps": raw_settings["threshold"]}
        return raw_settings

    @field_validator("threshold_steps")
    @classmethod
    def _sort_threshold_steps(cls, steps: tuple[ThresholdStep, ...]) -> tuple[ThresholdStep, ...]:
        if len({step.start for step in steps}) < len(steps):
            raise ValueError("two thresholds start at the same time; keep one")
        return tuple(sorted(steps, key=lambda step: step.start))

    @field_validator("windows", "slices")
    @classmethod
    def _remove_duplicates(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(names))

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        names, predictions = self.class_names, self.predictions
        if self.classes and predictions.scores and set(self.classes) != set(predictions.scores):
            raise ValueError("`classes` differs from the classes in `predictions.scores`; remove `classes`")
        if self.classes and not predictions.scores and (predictions.score or not predictions.decision):
            raise ValueError(
                "`classes` requires `predictions.decision` only: one `score` cannot rank several classes. "
                "Remove `score`, or give each class's column under `scores`"
            )
        if len({normalize_label(name) for name in names}) < max(2, len(names)):
            raise ValueError("name at least two classes, each once")
        if self.background is not None and (self.is_binary or self.background not in names):
            raise ValueError("`background` must be one of the classes in `classes` or `predictions.scores`")
        if not self.is_binary and (self.outcomes.positive or self.outcomes.negative):
            raise ValueError("with several classes, labels are the class names; remove `positive`/`negative`")
        if not self.is_binary and (self.threshold is not None or self.threshold_steps):
            raise ValueError("with several classes the highest score or `decision` decides; remove `threshold`")
        return self

    @model_validator(mode="after")
    def _validate_threshold_range(self) -> Self:
        max_score = 2 * DEFAULT_THRESHOLDS[self.score_type]
        values = [self.fixed_threshold, *(step.value for step in self.threshold_steps)]
        if max_score and not all(0 <= value <= max_score for value in values):
            raise ValueError(
                f"`threshold` must lie between 0 and {max_score:g} for `score_type: {self.score_type}`; "
                "change one of the two"
            )
        return self

    @model_validator(mode="after")
    def _validate_history_length(self) -> Self:
        if self.history and count_hours(self.history) < max(self.window_hours.values()):
            raise ValueError("`history` is shorter than the longest of `windows`; change one of the two")
        return self


class Model(ModelSpec):
    source: Name
    """The name of an entry in `sources`."""
    every: Interval | None = None
    """The interval between evaluations. Default: 1m, or 15m on a warehouse."""
    predictions: Predictions
    """The table or query with the scored rows, and its columns."""
    outcomes: Outcomes
    """The true labels. Without `table` or `query`, they are columns of the predictions."""
    labels: Annotated[dict[str, Name], Field(max_length=20)] = {}
    """Labels added to alerts, for routing."""

    @field_validator("labels")
    @classmethod
    def _validate_label_names(cls, labels: dict[str, str]) -> dict[str, str]:
        for name in labels:
            if not re.fullmatch(r"[a-zA-Z][a-zA-Z0-9_]*", name):
                raise ValueError(f"{name!r} is not a valid label name; use letters, digits and _")
            if name in _RESERVED_ALERT_LABELS:
                raise ValueError(f"every alert already has the label {name!r}; choose another name")
        return labels

    @model_validator(mode="after")
    def _validate_join_columns(self) -> Self:
        if self.outcomes.is_configured and not (self.predictions.id and self.outcomes.id):
            raise ValueError("to join the outcomes, add both `predictions.id` and `outcomes.id`")
        return self
