"""Fits each remedy on the training split, selects on the validation split, and evaluates once on the test split."""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property

import numpy as np
from scipy.special import stdtrit
from threadpoolctl import threadpool_limits  # type: ignore[import-untyped]

from monitor.config import Config
from monitor.config.model import DEFAULT_THRESHOLDS
from monitor.evaluation.period_analysis import build_threshold_objective
from monitor.formatting import format_threshold
from monitor.pipeline import open_source
from monitor.remedies.examples import Examples, Mask, Split, read_examples
from monitor.remedies.result import (
    MOVED_THRESHOLD,
    PLAIN_MODEL,
    REMEDY_TITLES,
    Comparison,
    DecisionMetrics,
    ObjectiveName,
    RemedyResult,
    Verdict,
)
from monitor.remedies.training import REMEDIES, NoSeedsError, TrainingSet, check_smote, encode_features, fit_learner
from monitor.remedies.views import format_objective_estimate
from monitor.stats import calibration, ranking, thresholds
from monitor.stats.grid import Grid
from monitor.stats.intervals import UNDEFINED, Z95, Estimate, Floats, estimate_proportion, make_estimate
from monitor.stats.thresholds import ThresholdObjective

_GRID = Grid("probability")
# Policy: the number of consecutive batches of rows for the batch-means variance.
_BATCH_COUNT = 10
# Policy: the multiple of the 95% margin (z of about 3) that the best of many candidate thresholds must exceed.
_SELECTION_MARGIN_FACTOR = 1.5
# Derived: the ROC-AUC of random scores.
_RANDOM_ROC_AUC = 0.5
_GAIN_DESCRIPTIONS = {"cost": "the saving a day", "recall": "the gain in recall", "f1": "the gain in F1"}


@dataclass(frozen=True, eq=False)
class ObjectiveEstimate:
    """The value of the objective, signed so that higher is better, with each row's influence on it."""

    value: float
    influences: Floats  # shape (n_rows,), in time order
    max_influence: float  # of one additional error

    def __sub__(self, other: "ObjectiveEstimate") -> "ObjectiveEstimate":
        """Return the paired difference of two estimates on the same rows."""
        return ObjectiveEstimate(self.value - other.value, self.influences - other.influences, self.max_influence)

    @property
    def margin_of_error(self) -> float:
        """Half the width of the 95% interval.

        It is the larger of the margin for independent rows and the batch-means margin, which allows for errors that
        are correlated in time.
        """
        batch_sums = [batch.sum() for batch in np.array_split(self.influences, _BATCH_COUNT)]
        batch_margin = stdtrit(_BATCH_COUNT - 1, 0.975) * np.std(batch_sums, ddof=1) * np.sqrt(_BATCH_COUNT)
        return float(max(batch_margin, Z95 * np.sqrt(self.influences @ self.influences + self.max_influence**2)))


@dataclass(frozen=True, eq=False)
class ScoredSplit:
    """One model's probabilities for the rows of one split."""

    scores: Floats  # shape (n_rows,)
    split: Split
    objective: ThresholdObjective

    @cached_property
    def histogram(self) -> ranking.Histogram:
        """One bin for each distinct score, so that the comparison has no binning error."""
        labels, weights = self.split.labels, self.split.weights
        scores, bin_indexes, row_counts = np.unique(self.scores, return_inverse=True, return_counts=True)
        positives, negatives = (
            np.bincount(bin_indexes, weights * mask).astype(np.float64) for mask in (labels, ~labels)
        )
        return ranking.Histogram(
            bins=_GRID.assign_bins(scores),
            min_scores=scores,
            max_scores=scores,
            mean_scores=scores,
            weights=positives + negatives,
            row_counts=row_counts.astype(np.float64),
            positives=positives,
            negatives=negatives,
            effective_positives=float(labels.sum()),
            effective_negatives=float((~labels).sum()),
        )

    @cached_property
    def best_f1_threshold(self) -> float:
        return thresholds.find_best_f1_threshold(self.histogram) or 0.0

    @cached_property
    def best_threshold(self) -> float:
        """The threshold that optimizes the objective within the capacity limit.

        With costs, the empirical minimum overfits, so the Platt-calibrated Bayes threshold is used unless it is
        significantly worse.
        """
        histogram, bayes_threshold = self.histogram, self.objective.bayes_threshold
        if bayes_threshold is None or histogram.positives is None:
            return self.apply_capacity_limit(0.0) if self.objective.has_capacity else self.best_f1_threshold
        savings = thresholds.compute_tail_sums(histogram.positives - bayes_threshold * histogram.weights)
        empirical = self.apply_capacity_limit(float(thresholds.get_candidate_thresholds(histogram)[savings.argmax()]))
        platt = calibration.fit_platt(histogram, _GRID)
        calibrated = self.apply_capacity_limit(
            calibration.invert_calibrator(platt, bayes_threshold, histogram, _GRID) if platt else empirical
        )
        gain = self.estimate_objective(empirical) - self.estimate_objective(calibrated)
        return empirical if gain.value > _SELECTION_MARGIN_FACTOR * gain.margin_of_error else calibrated

    def apply_capacity_limit(self, threshold: float) -> float:
        """Return `threshold`, raised if necessary until the flagged rows are within the objective's capacity."""
        min_threshold = thresholds.find_capacity_threshold(self.histogram, self.split.summary.days, self.objective)
        return max(threshold, min_threshold or 0.0)

    def flag_rows(self, threshold: float) -> Mask:
        return self.scores >= threshold if self.objective.is_threshold_inclusive else self.scores > threshold

    def estimate_objective(self, threshold: float) -> ObjectiveEstimate:
        """Estimate the negated daily cost, recall or F1 at `threshold`, as `get_objective_name` selects."""
        flags, labels, weights = self.flag_rows(threshold), self.split.labels, self.split.weights
        if self.objective.false_negative_cost is not None and self.objective.false_positive_cost is not None:
            error_costs = weights * np.where(
                labels, self.objective.false_negative_cost, self.objective.false_positive_cost
            )
            error_costs /= self.split.summary.days
            influences = -error_costs * (flags != labels)
            return ObjectiveEstimate(influences.sum(), influences, error_costs.max())
        true_positives = weights * (flags & labels)
        # Recall is TP / positives, and F1 is TP / mean(positives, flagged).
        denominators = weights * (labels if self.objective.has_capacity else (1.0 * labels + flags) / 2)
        total = denominators.sum()
        value = true_positives.sum() / total
        return ObjectiveEstimate(value, (true_positives - value * denominators) / total, weights[labels][0] / total)

    def estimate_cost_per_day(self, threshold: float) -> Estimate:
        """Undefined if the objective has no costs."""
        if self.objective.bayes_threshold is None:
            return UNDEFINED
        estimate = self.estimate_objective(threshold)
        cost = abs(estimate.value)
        return make_estimate(cost, max(cost - estimate.margin_of_error, 0), cost + estimate.margin_of_error)

    def estimate_metrics(self, threshold: float) -> DecisionMetrics:
        flags, labels = self.flag_rows(threshold), self.split.labels
        jaccard = self._estimate_rate(flags & labels, flags | labels)
        return DecisionMetrics(
            recall=self._estimate_rate(flags, labels),
            precision=self._estimate_rate(labels, flags),
            f1=make_estimate(*(2 * bound / (1 + bound) for bound in astuple(jaccard))),
        )

    def estimate_brier_scores(self) -> dict[str, Estimate]:
        """Estimate the mean squared error of the scores within each class."""
        labels = self.split.labels
        return {
            name: estimate_proportion(((self.scores - labels) ** 2)[mask].sum(), int(mask.sum()))
            for name, mask in (("negative", ~labels), ("positive", labels))
        }

    def _estimate_rate(self, event: Mask, condition: Mask) -> Estimate:
        """Estimate P(`event` | `condition`), with Wilson's interval on Kish's effective sample size."""
        weights = self.split.weights * condition
        total = weights.sum()
        return estimate_proportion(weights[event].sum(), total, total**2 / (weights @ weights) if total else None)


def compare_model_remedies(config: Config, name: str, learner: str, progress: Callable[[str], None]) -> Comparison:
    """Read the examples of model `name` from its source, and compare the remedies under its threshold objective."""
    model = config.select_models(name)[name]
    with open_source(config, name) as database:
        progress("Reading the examples")
        examples = read_examples(database, model)
    comparison: Comparison = compare_remedies(examples, build_threshold_objective(model), learner, progress)
    return comparison


# Gradient boosting's OpenMP threads busy-wait, so on a loaded machine several are much slower than one.
@threadpool_limits.wrap(1)  # type: ignore[untyped-decorator]
def compare_remedies(
    examples: Examples, objective: ThresholdObjective, learner: str, progress: Callable[[str], None]
) -> Comparison:
    """Compare each of `REMEDIES` with moving the plain model's threshold. No selection uses the test labels."""
    splits = examples.splits
    matrices, feature_kinds = encode_features(splits)
    training_set = TrainingSet(matrices["train"], splits["train"].labels, splits["train"].weights)
    priors, validation, test, skip_reasons, smote_checks = {}, {}, {}, {}, {}
    for step, (name, apply_remedy) in enumerate(REMEDIES.items(), 1):
        progress(f"Fitting {step} of {len(REMEDIES)}: {REMEDY_TITLES[name]}")
        try:
            resampled = apply_remedy(training_set)
        except NoSeedsError:
            skip_reasons[name] = "no positive lies near the border between the classes, so it has none to start from"
            continue
        if name == "smote":
            smote_checks = check_smote(training_set, resampled)
        predict_scores, priors[name] = fit_learner(learner, resampled), resampled.prior
        validation[name], test[name] = (
            ScoredSplit(predict_scores(matrices[split]), splits[split], objective) for split in ("validation", "test")
        )

    challenger = max(
        (name for name in validation if name != MOVED_THRESHOLD),
        key=lambda name: validation[name].estimate_objective(validation[name].best_threshold).value,
    )
    plain_validation, plain_test = validation[MOVED_THRESHOLD], test[MOVED_THRESHOLD]
    baseline = plain_test.estimate_objective(plain_test.apply_capacity_limit(plain_validation.best_threshold))
    remedies = {
        PLAIN_MODEL: _evaluate_remedy(
            plain_test,
            threshold=DEFAULT_THRESHOLDS["probability"],
            best_f1_threshold=plain_validation.best_f1_threshold,
            effective_prior=priors[MOVED_THRESHOLD],
            baseline=baseline,
        )
    } | {
        name: _evaluate_remedy(
            test[name],
            threshold=scored.best_threshold,
            best_f1_threshold=scored.best_f1_threshold,
            effective_prior=priors[name],
            baseline=None if name == MOVED_THRESHOLD else baseline,
        )
        for name, scored in validation.items()
    }
    return Comparison(
        learner=learner,
        objective=get_objective_name(objective),
        verdict=_build_verdict(remedies, challenger, get_objective_name(objective)),
        remedies=remedies,
        skip_reasons=skip_reasons,
        smote_checks=smote_checks,
        splits={name: split.summary for name, split in splits.items()},
        feature_kinds=feature_kinds,
        rows_without_time=examples.rows_without_time,
    )


def get_objective_name(objective: ThresholdObjective) -> ObjectiveName:
    return "cost" if objective.bayes_threshold is not None else "recall" if objective.has_capacity else "f1"


def _evaluate_remedy(
    test: ScoredSplit,
    *,
    threshold: float,
    best_f1_threshold: float,
    effective_prior: float,
    baseline: ObjectiveEstimate | None,
) -> RemedyResult:
    capped_threshold = test.apply_capacity_limit(threshold)
    point = thresholds.compute_operating_point(
        test.histogram, capped_threshold, test.split.summary.days, test.objective
    )
    gain = baseline and test.estimate_objective(capped_threshold) - baseline
    return RemedyResult(
        effective_prior=round(effective_prior, 12),  # so that balanced class weights give exactly 0.5
        threshold=threshold,
        best_f1_threshold=best_f1_threshold,
        cost_per_day=test.estimate_cost_per_day(capped_threshold),
        gain=make_estimate(gain.value, gain.value - gain.margin_of_error, gain.value + gain.margin_of_error)
        if gain
        else UNDEFINED,
        metrics=test.estimate_metrics(capped_threshold),
        flagged_per_day=point.alerts_per_day,
        false_positives_per_day=point.false_alarms_per_day,
        is_capped=bool((test.flag_rows(capped_threshold) != test.flag_rows(threshold)).any()),
        is_feasible=thresholds.is_feasible(point, test.objective),
        default_threshold_metrics=test.estimate_metrics(DEFAULT_THRESHOLDS["probability"]),
        best_f1=test.estimate_metrics(best_f1_threshold).f1,
        average_precision=ranking.estimate_average_precision(test.histogram),
        roc_auc=ranking.estimate_roc_auc(test.histogram),
        brier_scores=test.estimate_brier_scores(),
    )


def _build_verdict(remedies: dict[str, RemedyResult], challenger: str, objective: ObjectiveName) -> Verdict:
    gain = remedies[challenger].gain
    beats_threshold = (gain.low or 0) > 0
    recommended = challenger if beats_threshold else MOVED_THRESHOLD
    best, title = remedies[recommended], REMEDY_TITLES[challenger]
    gain_text = f"on the test rows {_GAIN_DESCRIPTIONS[objective]} is {format_objective_estimate(gain, objective)}"
    if beats_threshold:
        summary = (
            f"Retraining with {title} beats moving the threshold: {gain_text}. Choose the retrained model's threshold "
            f"anew, and monitor it with `training.effective_prior: {format_threshold(best.effective_prior)}`."
        )
    else:
        summary = (
            f"Nothing beats moving the threshold by more than noise. The best remedy on the validation rows was "
            f"{title}, and {gain_text}."
        )
    if (best.roc_auc.low or 0) <= _RANDOM_ROC_AUC:
        summary += " These features rank no better than chance: the model needs better ones."
    elif best.is_feasible is False:
        summary += " Even the better choice costs no less than flagging nothing, or misses `min_recall`."
    return Verdict(challenger=challenger, beats_threshold=beats_threshold, recommended=recommended, summary=summary)
