"""The evaluation of one model: its windows, reference, label statistics, advice and timeline."""

from collections.abc import Iterator
from datetime import datetime
from itertools import pairwise

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.counts.tables import LAG_STEPS
from monitor.evaluation.classification import LABEL_METRIC_NAMES
from monitor.evaluation.windows import EXCLUDED_UNASSIGNED_REASONS, compute_window_metrics, count_faults_by_reason
from monitor.formatting import format_duration, format_name, format_percent
from monitor.labels.corrected_counts import MATURE_WINDOW_HOURS, SHORT_HISTORY_REASON, CorrectedCounts
from monitor.labels.correction import ConfusionSums, estimate_confusion
from monitor.labels.events import DecisionGroup
from monitor.results import Evaluation, LabelDelayPoint, LabelStatistics, ReferenceMetrics, TimelinePoint, WindowMetrics
from monitor.stats.classification import get_recall_overdispersion
from monitor.stats.intervals import UNDEFINED, Floats, make_estimate, make_estimates, safe_divide
from monitor.time_utils import HOURS_PER_DAY, HOURS_PER_WEEK, Period, hour_to_datetime

# Policy: recall must exceed the reference's by this much, over this long, before a new reference is suggested.
_MIN_RECALL_INCREASE, _MIN_RECALL_INCREASE_HOURS = 0.05, 2 * HOURS_PER_WEEK
# Policy: a larger fraction of false negatives labelled after `outcomes.maturity` adds advice to raise it.
_MAX_LATE_FALSE_NEGATIVE_FRACTION = 0.05
# Policy: bound the size of the report. A history of more days gets timeline steps of several days.
_MAX_DELAY_CURVE_STEPS, _MAX_DAILY_STEPS = 24, 90
# Policy: the latest days have shorter timeline steps, so that a recent collapse is not averaged away.
_FINE_RESOLUTION_DAYS, _FINE_STEP_HOURS = 2, 6
# Policy: a timeline step ends at the target number of expected labels; at the minimum after a week; or at this length.
_TARGET_LABELS_PER_STEP, _MIN_LABELS_PER_STEP, _MAX_STEP_HOURS = 30, 10, 4 * HOURS_PER_WEEK
# Policy: a timeline step spans enough days, up to 7, to reduce the between-day variance of recall's log-odds to this.
_MAX_STEP_OVERDISPERSION = 0.15


def evaluate_model(counts: Counts, model: ModelSpec, at: datetime, reference: Period | None) -> Evaluation:
    """Compute all metrics at the time `at`. `reference` is None while the model is learning.

    A window of n hours starts n hours before the hour that contains `at`, and includes that open hour. A model with
    label delay also gets the window `mature`, which covers the latest days whose labels are complete.
    """
    corrected_counts, layout = CorrectedCounts(counts, model, at), counts.layout
    windows = {
        name: compute_window_metrics(
            corrected_counts, Period(corrected_counts.current_hour - hours, corrected_counts.end_hour), reference
        )
        for name, hours in model.window_hours.items()
    }
    # A delay of one hour does not count: a label that takes a second can still arrive in the next hour.
    if model.maturity_hours or (corrected_counts.delay_model.maturity_hours or 0) > 1:
        windows["mature"] = (
            compute_window_metrics(corrected_counts, period, reference)
            if (period := corrected_counts.get_mature_period())
            else WindowMetrics(start=at, end=at, undefined=dict.fromkeys(LABEL_METRIC_NAMES, SHORT_HISTORY_REASON))
        )
    return Evaluation(
        at=at,
        minority_classes=tuple(layout.classes[index] for index in layout.minority_indexes),
        reference=_compute_reference_metrics(corrected_counts, reference) if reference else None,
        windows=windows,
        score_type=layout.grid.score_type if layout.grid else None,
        labelling=_compute_label_statistics(corrected_counts),
        timeline=_compute_timeline(corrected_counts),
        data_quality=_get_data_quality_counts(counts),
        advice=(
            *_generate_label_advice(corrected_counts),
            *(_generate_reference_advice(corrected_counts, reference) if reference else ()),
        ),
    )


def _compute_reference_metrics(corrected_counts: CorrectedCounts, reference: Period) -> ReferenceMetrics:
    layout, confusion = corrected_counts.counts.layout, corrected_counts.get_confusion(reference)
    return ReferenceMetrics(
        start=hour_to_datetime(reference.start),
        end=hour_to_datetime(reference.end),
        recall={layout.classes[index]: confusion.estimate_recall(index) for index in layout.minority_indexes},
        accuracy=confusion.estimate_accuracy(),
    )


def _compute_label_statistics(corrected_counts: CorrectedCounts) -> LabelStatistics:
    delay_model = corrected_counts.delay_model
    has_curve = corrected_counts.model.outcomes.time and delay_model.label_counts.any()
    unflagged_rate, flagged_rate = (make_estimate(rate).value for rate in delay_model.label_rates)
    return LabelStatistics(
        maturity_hours=delay_model.maturity_hours,
        has_unobserved_tail=delay_model.has_unobserved_tail,
        flagged_rate=flagged_rate,
        unflagged_rate=unflagged_rate,
        delay_curve=_compute_delay_curve(corrected_counts) if has_curve else (),
    )


def _compute_delay_curve(corrected_counts: CorrectedCounts) -> tuple[LabelDelayPoint, ...]:
    delay_model, maturity_hours = corrected_counts.delay_model, corrected_counts.delay_model.maturity_hours or 0
    ages = np.append(LAG_STEPS[maturity_hours > LAG_STEPS][-_MAX_DELAY_CURVE_STEPS:], maturity_hours)
    fractions = [
        delay_model.compute_arrived_fraction(is_minority, group, ages).tolist()
        if delay_model.label_counts[int(is_minority), group]
        else [None] * len(ages)
        for is_minority in (True, False)
        for group in (DecisionGroup.FLAGGED, DecisionGroup.UNFLAGGED)
    ]
    return tuple(
        LabelDelayPoint(age_hours=age, true_positive=tp, false_negative=fn, false_positive=fp, true_negative=tn)
        for age, tp, fn, fp, tn in zip(ages.tolist(), *fractions, strict=True)
    )


def _get_data_quality_counts(counts: Counts) -> dict[str, int]:
    issue_counts = {
        name: count for name, count in counts.unassigned_row_counts.items() if name not in EXCLUDED_UNASSIGNED_REASONS
    }
    if counts.span:
        issue_counts["label_unrecognised"] = count_faults_by_reason(counts, counts.span).get("label_unrecognised", 0)
    return {name: count for name, count in issue_counts.items() if count}


def _generate_label_advice(corrected_counts: CorrectedCounts) -> Iterator[str]:
    delay_model, maturity_hours = corrected_counts.delay_model, corrected_counts.model.maturity_hours
    if delay_model.has_unobserved_tail:
        yield (
            "Labels still come for the oldest rows seen, so some take longer than the history shows. "
            "Recall may read too high until more history has built up."
        )
    elif maturity_hours is not None and delay_model.late_false_negative_fraction > _MAX_LATE_FALSE_NEGATIVE_FRACTION:
        yield (
            f"{format_percent(delay_model.late_false_negative_fraction)} of misses are labelled after "
            f"`outcomes.maturity` ({format_duration(maturity_hours)}), so recall reads too high. "
            "Raise it, or remove it to have it learned."
        )


def _generate_reference_advice(corrected_counts: CorrectedCounts, reference: Period) -> Iterator[str]:
    """Suggest a new reference if the 95% interval of recent recall lies above that of the reference's recall."""
    mature_period, layout = corrected_counts.get_mature_period(), corrected_counts.counts.layout
    end_hour = (mature_period or reference).end // HOURS_PER_DAY * HOURS_PER_DAY
    recent = Period(max(reference.end, end_hour - MATURE_WINDOW_HOURS), end_hour)
    if recent.hour_count < _MIN_RECALL_INCREASE_HOURS:
        return
    baseline, current = corrected_counts.get_confusion(reference), corrected_counts.get_confusion(recent)
    for index in layout.minority_indexes:
        (old_recall, _, old_high), (new_recall, new_low, _) = (
            baseline.recall_bounds[index],
            current.recall_bounds[index],
        )
        (_, _, old_prior_high), (new_prior, _, _) = baseline.prior_bounds[index], current.prior_bounds[index]
        # No false negatives, without more true positives, suggests a broken label feed and not a better model.
        is_feed_suspect = new_recall == 1 and new_prior <= old_recall * old_prior_high
        if new_low > old_high and new_recall - old_recall >= _MIN_RECALL_INCREASE and not is_feed_suspect:
            class_suffix = "" if corrected_counts.model.is_binary else f" of {format_name(layout.classes[index])}"
            start_date, end_date = (hour_to_datetime(hour).date() for hour in (recent.start, recent.end))
            action = (
                f"set `reference` to `{{from: {start_date}, to: {end_date}}}`"
                if corrected_counts.model.reference
                else f"run `recall-monitor rebaseline` with `--from {start_date} --to {end_date}`"
            )
            yield (
                f"Recall{class_suffix} has risen from {format_percent(old_recall)} in the reference to "
                f"{format_percent(new_recall)}, so a fall back would not page. "
                f"If misses are still reported as before, {action}."
            )


def _compute_timeline(corrected_counts: CorrectedCounts) -> tuple[TimelinePoint, ...]:
    """Return recall, accuracy and prior over the whole history, in steps that each hold enough labels."""
    counts, layout = corrected_counts.counts, corrected_counts.counts.layout
    span = corrected_counts.clip_to_elapsed(counts.span) if counts.span else Period(0, 0)
    if not span.hour_count:
        return ()
    usable_end = corrected_counts.clip_to_usable_labels(span).end
    fine_start = (span.end // HOURS_PER_DAY - _FINE_RESOLUTION_DAYS + 1) * HOURS_PER_DAY
    fine_edges = (hour for hour in range(fine_start, span.end, _FINE_STEP_HOURS) if hour > span.start)
    edges = sorted({*corrected_counts.get_interval_edges(span), usable_end, *fine_edges})
    interval_sums = corrected_counts.compute_interval_sums(edges)
    steps = _group_into_steps(corrected_counts, interval_sums, edges, usable_end)
    if not steps:
        return ()

    step_sums = interval_sums.sum_groups([start for start, _ in steps])
    step_days = np.array([max((edges[end] - edges[start]) / HOURS_PER_DAY, 1) for start, end in steps])
    overdispersion = corrected_counts.get_overdispersion(usable_end) / step_days[:, None, None]
    confusion = estimate_confusion(step_sums, corrected_counts.labeling_parameters, overdispersion)
    recalls = {
        layout.classes[index]: make_estimates(confusion.recall_bounds[:, index]) for index in layout.minority_indexes
    }
    accuracies = make_estimates(confusion.accuracy_bounds)
    value, low, high = confusion.prior_bounds[:, layout.background].T
    priors = make_estimates(1 - np.column_stack([value, high, low]))
    return tuple(
        TimelinePoint(
            start=hour_to_datetime(edges[start]),
            end=min(hour_to_datetime(edges[end]), corrected_counts.at),
            row_count=int(step_sums.row_count[index].sum()),
            recall={name: values[index] if edges[end] <= usable_end else UNDEFINED for name, values in recalls.items()},
            accuracy=accuracies[index] if edges[end] <= usable_end else UNDEFINED,
            prior=priors[index] if edges[end] <= usable_end else UNDEFINED,
        )
        for index, (start, end) in enumerate(steps)
    )


def _group_into_steps(
    corrected_counts: CorrectedCounts, interval_sums: ConfusionSums, edges: list[int], usable_end: int
) -> list[tuple[int, int]]:
    """Merge the intervals between `edges` into steps, and return each step's start and end as indexes into `edges`.

    A step ends on its expected number of labels, not the observed one, because that would bias its recall.
    """
    counts, row_counts = corrected_counts.counts, interval_sums.row_count.sum(axis=-1).tolist()
    positives, labels = (values.tolist() for values in _estimate_expected_positives(corrected_counts, interval_sums))
    overdispersion = get_recall_overdispersion(corrected_counts.get_overdispersion(usable_end))
    averaging_days = round(overdispersion[counts.layout.minority_indexes].max() / _MAX_STEP_OVERDISPERSION)
    min_hours = max(
        min(HOURS_PER_DAY * averaging_days, HOURS_PER_WEEK),
        HOURS_PER_DAY * -(-len(counts.days) // _MAX_DAILY_STEPS),
    )
    steps: list[tuple[int, int]] = []
    is_open, step_labels, step_positives = False, 0.0, 0.0
    for index, (start, end) in enumerate(pairwise(edges)):
        if not row_counts[index]:
            is_open = is_open and start - edges[steps[-1][1]] < HOURS_PER_WEEK
            continue
        if is_open and start != usable_end:
            steps[-1] = steps[-1][0], index + 1
        else:
            steps.append((index, index + 1))
            step_labels = step_positives = 0.0
        step_labels, step_positives = step_labels + labels[index], step_positives + positives[index]
        step_hours = end - edges[steps[-1][0]]
        is_fine = edges[-1] - start <= HOURS_PER_DAY * _FINE_RESOLUTION_DAYS
        is_full = (
            step_labels >= _TARGET_LABELS_PER_STEP
            or step_hours >= _MAX_STEP_HOURS
            or (step_hours >= HOURS_PER_WEEK and step_labels >= min(_MIN_LABELS_PER_STEP, step_positives / 2))
        )
        is_open = not (is_full and (is_fine or step_hours >= min_hours))
    return steps


def _estimate_expected_positives(corrected_counts: CorrectedCounts, sums: ConfusionSums) -> tuple[Floats, Floats]:
    """Return, for each interval in `sums`, the expected rows of the rarest class and the expected labels among them.

    The second assumes the lowest label probability of any decision.
    """
    layout, total, row_counts = corrected_counts.counts.layout, sums.sum_all(), sums.row_count.sum(axis=-1)
    is_flagged = (np.arange(len(layout.classes)) != layout.background).astype(int)
    label_rates = np.where(
        corrected_counts.labeling_parameters.missing_means_negative,
        1,
        np.nan_to_num(corrected_counts.delay_model.label_rates[is_flagged], nan=1),
    )
    label_probabilities = safe_divide(sums.minority_exposure, sums.row_weight, 1.0) * label_rates
    matrix = safe_divide(total.label_count * total.row_count, (label_probabilities * sums.row_count).sum(axis=0), 0.0)
    class_sizes = matrix.sum(axis=-1)[layout.minority_indexes]
    rarest = int(np.where(class_sizes > 0, class_sizes, np.inf).argmin())
    # If positives arrive in bursts, the median interval has far fewer than the mean.
    observed = sums.label_count[row_counts > 0, layout.minority_indexes[rarest]].sum(axis=-1)
    median_ratio = min((np.median(observed) + 1) / (observed.mean() + 1), 1) if len(observed) else 1
    positives = row_counts * safe_divide(class_sizes[rarest] * median_ratio, total.row_count.sum(), 0.0)
    return positives, positives * label_probabilities.min(axis=-1)
