"""Classification metrics with 95% intervals, from a confusion matrix that is corrected for label delay and sampling."""

from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from monitor.stats.intervals import (
    HIGH,
    LOW,
    UNDEFINED,
    VALUE,
    Z95,
    Estimate,
    Floats,
    WeightedCount,
    compute_design_effect,
    compute_proportion_bounds,
    estimate_overdispersion,
    make_estimate,
    safe_divide,
)

# The axes of a confusion matrix.
LABEL_AXIS, DECISION_AXIS = _CELL_AXES = (-2, -1)
# The indexes along the metric axis of an overdispersion array.
_RECALL, _PRECISION, _PRIOR, _ACCURACY = _METRICS = range(4)


@dataclass(frozen=True, eq=False, kw_only=True)
class Confusion:
    """One confusion matrix, or a batch of them along leading axes such as days or slices.

    The comment on each array gives its trailing axes; `label` and `decision` both have length n_classes.

    The `*_bounds` properties accept a batch. They have shape (..., n_classes, 3), are computed by
    `compute_proportion_bounds`, and are NaN where the metric is undefined. Methods that return an `Estimate` or a float
    need a single matrix.
    """

    counts: Floats  # [label, decision] corrected row weight
    kish_weights: Floats  # [label, decision] weight of one independent label
    observed_weights: Floats  # [label, decision] uncorrected weight of the rows whose class is known
    observed_row_counts: Floats  # [label, decision] number of those rows
    decision_weights: Floats  # [decision] weight of all rows, labelled or not
    decision_row_counts: Floats  # [decision] number of those rows
    is_estimable: NDArray[np.bool_]  # [decision] the labels suffice to estimate these rows' classes
    is_background_residual: NDArray[np.bool_]  # [decision] the background count is all rows minus the minority counts
    is_complete: NDArray[np.bool_]  # [] the rows that are not estimable have negligible weight
    has_sufficient_labels: NDArray[np.bool_]  # [label] no single corrected label dominates the class's count
    overdispersion: Floats  # [metric, label] see `compute_window_overdispersion`; shared by the whole batch
    unavailable_reason: str | None = None

    @cached_property
    def recall_bounds(self) -> Floats:
        """TP / (TP + FN). Undefined for a class with no rows or with insufficient labels."""
        bounds = compute_proportion_bounds(*self._recall_outcomes, get_recall_overdispersion(self.overdispersion))
        return _mask_undefined(bounds, self.has_sufficient_labels)

    @cached_property
    def precision_bounds(self) -> Floats:
        """TP / (TP + FP). Undefined for a decision that was never made or is not estimable."""
        return _mask_undefined(self._compute_bounds(_PRECISION), self.is_estimable)

    @cached_property
    def prior_bounds(self) -> Floats:
        """Each class's fraction of all rows. Undefined for a class with insufficient labels."""
        return _mask_undefined(self._compute_bounds(_PRIOR), self.has_sufficient_labels)

    @cached_property
    def accuracy_bounds(self) -> Floats:
        """The fraction of correct decisions, shape (..., 3). Undefined unless `is_complete`."""
        return _mask_undefined(self._compute_bounds(_ACCURACY)[..., 0, :], self.is_complete)

    @cached_property
    def f1_bounds(self) -> Floats:
        """2J / (1 + J), where the Jaccard index J = TP / (TP + FN + FP) is a proportion and so has an interval.

        Undefined for a class that is neither observed nor predicted, or has insufficient labels.
        """
        (true_positives, false_negatives), (_, false_positives) = self._recall_outcomes, self._outcomes[_PRECISION]
        errors = WeightedCount(*map(np.stack, zip(false_negatives, false_positives, strict=True))).pool_cells(True, 0)
        overdispersion = self.overdispersion[..., [_RECALL, _PRECISION], :].max(axis=-2)
        jaccard = compute_proportion_bounds(true_positives, errors, overdispersion)
        return _mask_undefined(2 * jaccard / (1 + jaccard), self.has_sufficient_labels)

    @cached_property
    def effective_counts(self) -> Floats:
        """The effective sample size of each class, for means within the class, shape (..., n_classes)."""
        return _compute_effective_count(*self._recall_outcomes, get_recall_overdispersion(self.overdispersion))

    @property
    def has_sufficient_labels_for_all_classes(self) -> bool:
        """With over two classes, a class that is neither observed nor predicted is ignored."""
        is_absent = (self.counts.sum(DECISION_AXIS) + self.decision_weights == 0) & (len(self.decision_weights) > 2)
        return bool(self.is_complete and (self.has_sufficient_labels | is_absent).all())

    def select_matrices(self, indexes: NDArray[np.intp]) -> "Confusion":
        """Return the matrices at `indexes` along the first axis of a batch."""
        names = (field.name for field in fields(self) if field.name not in ("overdispersion", "unavailable_reason"))
        return replace(self, **{name: getattr(self, name)[indexes] for name in names})

    def get_effective_count(self, class_index: int) -> float:
        return float(self.effective_counts[class_index])

    def compute_total_effective_count(self) -> float:
        """Return the effective sample size for a mean over the rows of all classes."""
        return float(_compute_effective_count(*self._outcomes[_ACCURACY], self.overdispersion[_ACCURACY])[0])

    def estimate_recall(self, class_index: int) -> Estimate:
        return make_estimate(*self.recall_bounds[class_index])

    def estimate_prior(self, class_index: int) -> Estimate:
        return make_estimate(*self.prior_bounds[class_index])

    def estimate_accuracy(self) -> Estimate:
        return make_estimate(*self.accuracy_bounds)

    def estimate_baseline_accuracy(self) -> Estimate:
        """Estimate the accuracy of always predicting the largest class."""
        return self.estimate_prior(int(self.counts.sum(DECISION_AXIS).argmax()))

    def estimate_balanced_accuracy(self) -> Estimate:
        """Estimate the mean recall of the classes that have rows.

        The recalls are independent, so their margins are added in quadrature. Undefined with fewer than two such
        classes, or with insufficient labels.

        References:
            Zou and Donner (2008), "Construction of confidence limits about effect measures: a general approach",
            Statistics in Medicine 27.
        """
        recalls = self.recall_bounds[self.counts.sum(DECISION_AXIS) > 0]
        if len(recalls) < 2 or not self.has_sufficient_labels_for_all_classes:
            return UNDEFINED
        value = recalls[:, VALUE].mean()
        low_margin, high_margin = np.linalg.norm(recalls[:, [LOW, HIGH]] - recalls[:, [VALUE]], axis=0) / len(recalls)
        return make_estimate(value, value - low_margin, value + high_margin)

    def estimate_macro_f1(self) -> Estimate:
        """Estimate the mean F1 of the classes that are observed or predicted. Undefined with insufficient labels."""
        return self._average_f1(np.isfinite(self.f1_bounds[:, VALUE]).astype(np.float64))

    def estimate_weighted_f1(self) -> Estimate:
        """Estimate the mean F1, weighted by each class's count. Undefined with insufficient labels."""
        return self._average_f1(self.counts.sum(DECISION_AXIS))

    def estimate_mcc(self) -> Estimate:
        """Estimate the multiclass Matthews correlation coefficient, with a delta-method interval.

        Undefined with fewer than two observed or two predicted classes, or with insufficient labels.

        References:
            Gorodkin (2004), "Comparing two K-category assignments by a K-category correlation coefficient",
            Computational Biology and Chemistry 28.
        """
        labels, decisions = self.counts.sum(DECISION_AXIS), self.counts.sum(LABEL_AXIS)
        if min(map(np.count_nonzero, (labels, decisions))) < 2 or not self.has_sufficient_labels_for_all_classes:
            return UNDEFINED
        total = labels.sum()
        cells, labels, decisions = self.counts / total, labels / total, decisions / total
        label_variance, decision_variance = labels @ (1 - labels), decisions @ (1 - decisions)
        scale = np.sqrt(label_variance * decision_variance)
        if not scale > 0:
            return UNDEFINED
        value = (cells.trace() - labels @ decisions) / scale
        gradient = (np.eye(len(cells)) + cells.trace() - decisions[:, None] - labels) / scale
        gradient -= value * ((1 - labels[:, None]) / label_variance + (1 - decisions) / decision_variance)
        # The larger design effect of the smallest class's recall and precision.
        design_effect = max(
            compute_design_effect(*self._outcomes[metric], self.overdispersion[metric])[labels.argmin()]
            for metric in (_RECALL, _PRECISION)
        )
        kish_weights = self.kish_weights / total
        margin = Z95 * np.sqrt((gradient**2 * (cells + kish_weights / 2) * kish_weights).sum() * design_effect)
        return make_estimate(value, max(value - margin, -1), min(value + margin, 1))

    def estimate_daily_overdispersion(self) -> Floats:
        """Apply `estimate_overdispersion` to a batch of consecutive days, and return shape (n_metrics, n_classes).

        Days that are empty or not `is_complete` are skipped.
        """
        is_usable = self.is_complete & (self.decision_weights.sum(DECISION_AXIS) > 0)
        # From [metric, outcome, field, day, label] to [outcome, field, day, metric, label].
        successes, failures = np.moveaxis(np.array(list(self._outcomes.values()))[..., is_usable, :], 0, -2)
        return estimate_overdispersion(WeightedCount(*successes), WeightedCount(*failures))

    @cached_property
    def _recall_outcomes(self) -> tuple[WeightedCount, WeightedCount]:
        """True positives and false negatives. Separate from `_outcomes` because most callers need only recall."""
        cells, is_correct = WeightedCount(self.counts, self.kish_weights), np.eye(self.counts.shape[-1], dtype=bool)
        true_positives = WeightedCount(*(values.diagonal(0, *_CELL_AXES) for values in cells))
        return true_positives, cells.pool_cells(~is_correct, DECISION_AXIS)

    @cached_property
    def _outcomes(self) -> dict[int, tuple[WeightedCount, WeightedCount]]:
        """Each metric's successes and failures, shape (..., n_classes). Accuracy's are repeated for each class."""
        cells, is_correct = WeightedCount(self.counts, self.kish_weights), np.eye(self.counts.shape[-1], dtype=bool)
        classes = cells.pool_cells(True, DECISION_AXIS)
        other_classes = WeightedCount(*(values[..., None, :] for values in classes)).pool_cells(~is_correct, -1)
        correct, incorrect = (
            WeightedCount(*(values[..., None].repeat(len(mask), -1) for values in cells.pool_cells(mask, _CELL_AXES)))
            for mask in (is_correct, ~is_correct)
        )
        return {
            _RECALL: self._recall_outcomes,
            _PRECISION: (self._recall_outcomes[0], cells.pool_cells(~is_correct, LABEL_AXIS)),
            _PRIOR: (classes, other_classes),
            _ACCURACY: (correct, incorrect),
        }

    def _compute_bounds(self, metric: int) -> Floats:
        return compute_proportion_bounds(*self._outcomes[metric], self.overdispersion[..., metric, :])

    def _average_f1(self, class_weights: Floats) -> Estimate:
        # One class's false negative is another's false positive, so the F1 scores are positively correlated and their
        # bounds are averaged, not added in quadrature.
        if not self.has_sufficient_labels_for_all_classes:
            return UNDEFINED
        return make_estimate(*safe_divide(class_weights @ np.nan_to_num(self.f1_bounds), class_weights.sum()))


def make_zero_overdispersion(class_count: int) -> Floats:
    """Return the overdispersion of independent labels: zeros of shape (n_metrics, class_count)."""
    return np.zeros((len(_METRICS), class_count))


def get_recall_overdispersion(overdispersion: Floats) -> Floats:
    """Return the recall row, shape (..., n_classes), of `overdispersion`, shape (..., n_metrics, n_classes)."""
    return overdispersion[..., _RECALL, :]


def compute_window_overdispersion(
    daily_variance: Floats, label_counts: Floats, expected_true_positives: Floats, expected_false_negatives: Floats
) -> Floats:
    """Return the between-day log-odds variance of a window, shape (n_metrics, n_classes).

    The window is a weighted mean of independent days, so `daily_variance` is scaled by sum(n**2) / sum(n)**2 for
    n = `label_counts`. The factor is 1 if there are no labels.

    Args:
        daily_variance: The result of `Confusion.estimate_daily_overdispersion`.
        label_counts: Shape (n_days,).
        expected_true_positives: The labels expected to have arrived for flagged rows, shape (n_days,), in any unit.
        expected_false_negatives: The same for unflagged rows.
    """
    variance = daily_variance * safe_divide(label_counts @ label_counts, label_counts.sum() ** 2, 1.0)
    # With different label delays, true positives and false negatives weight the days differently, so variation in the
    # daily prior also changes their ratio.
    weight_difference = np.subtract(
        *(safe_divide(counts, counts.sum(), 0.0) for counts in (expected_true_positives, expected_false_negatives))
    )
    variance[_RECALL] += daily_variance[_PRIOR] * (weight_difference @ weight_difference)
    return variance


def _mask_undefined(bounds: Floats, is_defined: NDArray[np.bool_]) -> Floats:
    return np.where(np.asarray(is_defined)[..., None], bounds, np.nan)


def _compute_effective_count(successes: WeightedCount, failures: WeightedCount, overdispersion: Floats) -> Floats:
    """Return the number of independent trials that gives the proportion the same variance."""
    success_weight, failure_weight = (count.weight + count.kish_weight / 2 for count in (successes, failures))
    kish_weight = (failure_weight * successes.kish_weight + success_weight * failures.kish_weight) / (
        success_weight + failure_weight
    )
    design_effect = compute_design_effect(successes, failures, overdispersion)
    return (successes.weight + failures.weight) / kish_weight / design_effect
