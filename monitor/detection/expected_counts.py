"""The observed counts of each block at each evaluated hour, and the counts that the baseline predicts for it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection import parameters
from monitor.detection.baseline import Baseline, SeriesHypotheses
from monitor.detection.parameters import EPSILON
from monitor.detection.series import EventAccumulator, SeriesEvents, read_overall_events
from monitor.labels.events import (
    FALSE_NEGATIVE,
    OUTCOMES,
    TRUE_POSITIVE,
    Blocks,
    DecisionGroup,
    IntArray,
    LabelKind,
    select_outcome,
    sum_by_group,
)
from monitor.labels.reference_delay import get_arrived_fractions, get_curve_indexes
from monitor.stats.intervals import Floats
from monitor.time_utils import Period


@dataclass(frozen=True, kw_only=True)
class BlockSums:
    """Sums of weights, with axes [series, hour, block]."""

    true_positives: Floats
    false_negatives: Floats
    flagged_weight: Floats
    row_weight: Floats
    kish_weights: Floats | None = None  # [series, outcome, hour, block]; None if the model has no weights

    def select_series(self, series: IntArray) -> "BlockSums":
        return BlockSums(**{name: sums[series] for name, sums in vars(self).items() if sums is not None})


class DayStartCounts(NamedTuple):
    """Sums of weights as of the start of the current day."""

    true_positives: Floats  # [series, block]
    false_negatives: Floats
    false_negatives_today: Floats  # [series]: those that arrive during the day
    row_weight: Floats  # [population, block]


class LabelArrivalRatios(NamedTuple):
    """The arrived labels of all rows relative to the baseline's, with axes [hour, block]."""

    overdue_fraction: Floats  # of the labels of flagged rows
    min_overdue_fraction: Floats  # the part of it that a lower precision cannot explain
    expected_true_positives: Floats  # the weight over all classes, at the baseline's precision
    speedup_factor: Floats  # observed over expected labels of unflagged rows, if significantly above 1; otherwise 1
    slowdown_factor: Floats  # the same, if significantly below 1

    def select_hours(self, hour_indexes: IntArray) -> "LabelArrivalRatios":
        return LabelArrivalRatios(*(values[hour_indexes] for values in self))


@dataclass(frozen=True, kw_only=True)
class BlockCounts:
    """Effective counts and their variance parameters. All arrays broadcast to [series, hour, block]."""

    true_positives: Floats
    false_negatives: Floats
    imputed_true_positives: Floats  # `true_positives`, plus those attributed to stalled labels
    max_imputed_true_positives: Floats  # the same if every overdue label is attributed to a stall
    expected_true_positives: Floats
    expected_false_negatives: Floats
    max_observation_ratio: Floats  # bounds on P(a false negative is counted) / P(a true positive is counted)
    min_observation_ratio: Floats
    weight_inflation: Floats  # the block's Kish weight over the reference's; at least 1
    case_duration_days: Floats  # [series, 1, 1]
    cluster_size: Floats  # [series, 1, 1]
    intraday_correlation: Floats  # [series, 1, 1]

    def select_series(self, series_index: int, hour_indexes: slice = slice(None)) -> "BlockCounts":
        """Return the counts of one series, with the series axis kept."""
        fields = {name: values[series_index : series_index + 1] for name, values in vars(self).items()}
        return BlockCounts(
            **{name: values[:, hour_indexes] if values.shape[1] > 1 else values for name, values in fields.items()}
        )


class SeriesAccumulator:
    """An `EventAccumulator` over `SeriesEvents`. `populations` has the population of each series."""

    def __init__(
        self, events: SeriesEvents, populations: IntArray, model: ModelSpec, scored: Period, evaluated: Period
    ) -> None:
        kind_count, self._populations = len(OUTCOMES) * len(populations), populations
        population_count = 1 + int(max(populations.max(initial=0), events.rows.kind.max(initial=0)))
        event_sets = [
            (events.positives, kind_count),
            (events.flagged, len(populations)),
            (events.rows, population_count),
        ]
        if model.predictions.weight or model.predictions.label_probability:
            event_sets.append((events.positives._replace(weight=events.positives.squared_weight), kind_count))
        self._accumulator, self._set_count = EventAccumulator(event_sets, scored, evaluated), len(event_sets)

    def sum_blocks(self, blocks: Blocks) -> BlockSums:
        return _build_block_sums(self._populations, *self._accumulator.sum_blocks(blocks))

    def sum_selected_series(self, blocks: Blocks, series: IntArray, populations: IntArray) -> tuple[BlockSums, Floats]:
        """Return the sums of `series`, and the row weights of `populations`, which are sorted and include theirs."""
        kinds = (len(OUTCOMES) * series[:, None] + np.array(OUTCOMES)).ravel()
        kinds_by_set = [kinds, series, populations, kinds][: self._set_count]
        positives, flagged, rows, *squares = self._accumulator.sum_selected_kinds(blocks, kinds_by_set)
        population_indexes = populations.searchsorted(self._populations[series])
        return _build_block_sums(population_indexes, positives, flagged, rows, *squares), rows

    def get_day_start_counts(self, blocks: Blocks) -> DayStartCounts:
        (positives, arriving_positives), _, (row_weight, _), *_ = self._accumulator.get_day_start_sums(blocks)
        return DayStartCounts(
            true_positives=select_outcome(positives, TRUE_POSITIVE),
            false_negatives=select_outcome(positives, FALSE_NEGATIVE),
            false_negatives_today=select_outcome(arriving_positives, FALSE_NEGATIVE),
            row_weight=row_weight,
        )


class OverallAccumulator:
    """The counts of each class over all rows scored in `scored`, for the days of `evaluated` in ascending order."""

    def __init__(self, counts: Counts, model: ModelSpec, scored: Period, evaluated: Period) -> None:
        events, labels = read_overall_events(counts, scored)
        self.false_negative_arrivals = events.get_false_negative_arrivals()
        populations = np.zeros(len(counts.layout.minority_indexes), np.int64)
        self._series_accumulator = SeriesAccumulator(events, populations, model, scored, evaluated)
        self._label_accumulator = EventAccumulator([(labels, len(LabelKind))], scored, evaluated)

    def compute_counts(self, blocks: Blocks, baseline: Baseline) -> tuple[BlockCounts, LabelArrivalRatios]:
        sums, (labels,) = self._series_accumulator.sum_blocks(blocks), self._label_accumulator.sum_blocks(blocks)
        ratios = _compute_arrival_ratios(labels, sums.flagged_weight.sum(axis=0), sums.row_weight[0], blocks, baseline)
        return compute_block_counts(sums, ratios, blocks, baseline, baseline.overall), ratios


def compute_block_counts(
    sums: BlockSums, ratios: LabelArrivalRatios, blocks: Blocks, baseline: Baseline, hypotheses: SeriesHypotheses
) -> BlockCounts:
    """Convert `sums` to effective counts, add their expectations, and impute the true positives of stalled labels."""
    classes, curve_indexes, curves = hypotheses.class_index, get_curve_indexes(blocks), baseline.delay_curves
    true_positive_unit = expand_series_axis(baseline.effective_unit[classes, TRUE_POSITIVE])
    true_positives = sums.true_positives / true_positive_unit
    false_negatives = sums.false_negatives / expand_series_axis(baseline.effective_unit[classes, FALSE_NEGATIVE])
    # The arrived fraction of the true positives, and bounds on that of the false negatives.
    arrived, max_arrived, min_arrived = (
        get_arrived_fractions(select_outcome(curve, outcome), curve_indexes)[classes]
        for curve, outcome in (
            (curves.typical, TRUE_POSITIVE),
            (curves.early, FALSE_NEGATIVE),
            (curves.late, FALSE_NEGATIVE),
        )
    )
    sampling_rate = baseline.label_arrival.sampling_rate[DecisionGroup.UNFLAGGED]
    max_arrived = np.minimum(max_arrived * ratios.speedup_factor, 1 / sampling_rate)
    expected_false_negatives = sums.row_weight * expand_series_axis(hypotheses.false_negatives_per_row) * max_arrived

    imputed = max_imputed = true_positives
    if ratios.overdue_fraction.any():
        expected_from_flags = sums.flagged_weight * expand_series_axis(hypotheses.true_positives_per_flag) * arrived
        # If only positives get labels, a collapse also stops those of flagged rows; but it adds false negatives.
        is_overdue = ratios.overdue_fraction > parameters.STALL_OVERDUE_FRACTION
        observed, expected = (
            (counts * is_overdue)[..., : parameters.STALL_WINDOW_BLOCKS].sum(axis=2, keepdims=True)
            for counts in (false_negatives, expected_false_negatives)
        )
        limit = parameters.STALL_MAX_FALSE_NEGATIVE_RATIO * expected + 2 * np.sqrt(expected) + 1
        stalled = np.where(is_overdue & (observed <= limit), ratios.overdue_fraction, ratios.min_overdue_fraction)
        deficit = np.maximum(0, expected_from_flags - true_positives)
        imputed, max_imputed = (
            true_positives + np.minimum(deficit, fraction * ratios.expected_true_positives / true_positive_unit)
            for fraction in (stalled, ratios.overdue_fraction)
        )

    weight_inflation, kish_weight = np.ones((len(classes), 1, 1)), baseline.kish_weight[classes]
    if sums.kish_weights is not None:
        weight_inflation = (sums.kish_weights / kish_weight[..., None, None]).max(axis=1, initial=1)
    observation_ratio = expand_series_axis(baseline.observation_ratio[classes]) / arrived
    return BlockCounts(
        true_positives=true_positives,
        false_negatives=false_negatives,
        imputed_true_positives=imputed,
        max_imputed_true_positives=max_imputed,
        expected_true_positives=sums.row_weight * expand_series_axis(hypotheses.true_positives_per_row) * arrived,
        expected_false_negatives=expected_false_negatives,
        max_observation_ratio=observation_ratio * max_arrived,
        min_observation_ratio=observation_ratio * (min_arrived * ratios.slowdown_factor),
        weight_inflation=weight_inflation,
        case_duration_days=expand_series_axis(baseline.case_duration_days[classes]),
        cluster_size=true_positive_unit / expand_series_axis(kish_weight[:, TRUE_POSITIVE]),
        intraday_correlation=expand_series_axis(baseline.intraday_correlation[classes]),
    )


def expand_series_axis(by_series: Floats) -> Floats:
    """Reshape (n_series,) to broadcast against [series, hour, block]."""
    return by_series[:, None, None]


def _build_block_sums(
    populations: IntArray, positives: Floats, flagged: Floats, rows: Floats, squares: Floats | None = None
) -> BlockSums:
    shape = (len(populations), len(OUTCOMES), *positives.shape[1:])
    return BlockSums(
        true_positives=select_outcome(positives, TRUE_POSITIVE),
        false_negatives=select_outcome(positives, FALSE_NEGATIVE),
        flagged_weight=flagged,
        row_weight=rows[populations],
        kish_weights=None if squares is None else (squares / (positives + EPSILON)).reshape(shape),
    )


def _compute_arrival_ratios(
    labels: Floats, flagged_weight: Floats, row_weight: Floats, blocks: Blocks, baseline: Baseline
) -> LabelArrivalRatios:
    """`labels` has axes [LabelKind, hour, block], and both weights have axes [hour, block]."""
    arrival = baseline.label_arrival
    fractions = get_arrived_fractions(arrival.delay_curves.typical, get_curve_indexes(blocks))
    rates, flagged_labels = arrival.label_rate[:, None, None] * fractions, sum_by_group(labels)[DecisionGroup.FLAGGED]

    def compute_overdue_fraction(rate: Floats) -> Floats:
        """Return the missing fraction of the flagged rows' expected labels, less one standard error."""
        expected = flagged_weight * rate
        standard_error = np.sqrt(arrival.kish_weight[DecisionGroup.FLAGGED] * expected * np.abs(1 - rate))
        return np.asarray(np.maximum(0, expected - flagged_labels - standard_error - 1e-6) / (expected + EPSILON))

    flagged_rate, precision = sum_by_group(rates)[DecisionGroup.FLAGGED], arrival.label_rate[LabelKind.TRUE_POSITIVE]
    false_positive_rate = (rates[LabelKind.FALSE_POSITIVE] + EPSILON) / (max(0, 1 - precision) + EPSILON)
    kish_weight = arrival.kish_weight[DecisionGroup.UNFLAGGED]
    expected = np.maximum(0, row_weight - flagged_weight) * rates[LabelKind.TRUE_NEGATIVE] / kish_weight
    observed, margin = labels[LabelKind.TRUE_NEGATIVE] / kish_weight, 2 * np.sqrt(expected)
    speedup_factor = np.maximum(1, (observed - margin) / (expected + 1))
    return LabelArrivalRatios(
        overdue_fraction=compute_overdue_fraction(flagged_rate),
        min_overdue_fraction=compute_overdue_fraction(np.minimum(flagged_rate, false_positive_rate)),
        expected_true_positives=flagged_weight * rates[LabelKind.TRUE_POSITIVE],
        speedup_factor=np.where(expected > parameters.SPEEDUP_MIN_EXPECTED_LABELS, speedup_factor, 1),
        slowdown_factor=np.minimum(1, (observed + margin + 0.01) / (expected + 0.01)),
    )
