"""The sequential detector: it opens one incident for each drop in recall, and closes it on evidence of a recovery."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from monitor.config import ModelSpec
from monitor.counts import Counts
from monitor.detection import parameters
from monitor.detection.baseline import Baseline, SeriesHypotheses
from monitor.detection.expected_counts import (
    LabelArrivalRatios,
    OverallAccumulator,
    SeriesAccumulator,
    compute_block_counts,
    expand_series_axis,
)
from monitor.detection.likelihood import ChangePoint, DailyTestStatistics, compute_threshold_correction
from monitor.detection.series import group_evaluation_hours_by_day, read_slice_events
from monitor.labels.events import (
    FALSE_NEGATIVE,
    OUTCOMES,
    TRUE_POSITIVE,
    Blocks,
    BoolArray,
    Events,
    IntArray,
    select_outcome,
)
from monitor.labels.reference_delay import get_arrived_fractions, get_curve_indexes
from monitor.results import Alert, AlertKey
from monitor.stats.intervals import Floats
from monitor.time_utils import HOURS_PER_DAY, Period, floor_to_hour


@dataclass(frozen=True, kw_only=True)
class DetectorInput:
    """The closed hours to evaluate. Evaluating hour `h` uses only the labels that arrived in or before `h`."""

    counts: Counts
    model: ModelSpec
    hours: Period
    firing_alerts: Mapping[AlertKey, Alert]  # before the first of `hours`


@dataclass(kw_only=True)
class DetectorState:
    """What a `RecallDropDetector` carries from one evaluation to the next. It is updated in place, and is stored."""

    onset_hours: dict[str, int] = field(default_factory=dict)  # of the open incidents, by `_serialize_key`
    recovery_days: dict[str, int] = field(default_factory=dict)  # by class name: the first day of the last recovery

    def get_onset_hour(self, alert: Alert) -> int:
        """Return the first hour of the rows that a firing alert is based on; by default, the hour that fired it."""
        return self.onset_hours.get(_serialize_key(alert.key), floor_to_hour(alert.since) - 1)


@dataclass(frozen=True, kw_only=True)
class Incident:
    key: AlertKey
    onset_hour: int  # the first hour of the rows that showed the drop
    fired_hour: int  # the hour whose evaluation opened the incident


class IncidentUpdate(NamedTuple):
    """At the end of `hour`, an incident opens (`hour == incident.fired_hour`), ends, or is still open at midnight."""

    hour: int
    incident: Incident
    recall: float  # since the onset, over all rows of the class
    has_ended: bool


def get_lookback_days(model: ModelSpec, min_days: int) -> int:
    """Return `min_days`, increased for a long maturity and limited to the configured history."""
    day_count = max(min_days, (model.maturity_hours or 0) // HOURS_PER_DAY + min_days // 2)
    return min(day_count, max(1, model.history.days)) if model.history else day_count


def compute_class_threshold_correction(model: ModelSpec, has_slices: bool) -> float:
    """Return the threshold correction of a class's overall series. The classes get equal parts of the budget."""
    budget_fraction = (1 - parameters.SLICE_BUDGET_FRACTION * has_slices) / (len(model.class_names) - 1)
    return compute_threshold_correction(model.alerts.false_pages_per_year * budget_fraction)


class RecallDropDetector:
    """Opens and closes the incidents of one alert name."""

    def __init__(self, alert_name: str, inputs: DetectorInput, state: DetectorState, *, with_slices: bool) -> None:
        self._alert_name, self._inputs, self._state, layout = alert_name, inputs, state, inputs.counts.layout
        self._class_names = [layout.classes[index] for index in layout.minority_indexes]
        self._slice_keys = layout.slice_keys if with_slices else []
        self._arrivals: dict[bool, tuple[IntArray, IntArray]] = {}  # of false negatives, by whether they are by slice
        self._arrival_hours: dict[AlertKey, IntArray] = {}
        self.open_incidents = {
            key: Incident(key=key, onset_hour=state.get_onset_hour(alert), fired_hour=floor_to_hour(alert.since) - 1)
            for key, alert in inputs.firing_alerts.items()
            if key.name == alert_name and key.class_name in self._class_names
        }

    def iter_updates(
        self, get_baseline: Callable[[int], Baseline | None], first_day: int, lookback_days: int
    ) -> Iterator[IncidentUpdate]:
        """Evaluate the input's hours, on the rows from `first_day` on. Days without a baseline are skipped."""
        counts, model, evaluated = self._inputs.counts, self._inputs.model, self._inputs.hours
        oldest_day = max(first_day, evaluated.start // HOURS_PER_DAY + 1 - lookback_days)
        scored = Period(HOURS_PER_DAY * oldest_day, evaluated.end)
        accumulator, slice_screen = OverallAccumulator(counts, model, scored, evaluated), None
        self._arrivals[False] = accumulator.false_negative_arrivals
        if self._slice_keys and group_evaluation_hours_by_day(evaluated, parameters.SLICE_INTERVAL_HOURS):
            slice_screen = _SliceScreen(counts, model, scored, evaluated, self._list_firing_slice_series())
            self._arrivals[True] = slice_screen.false_negative_arrivals
        correction = compute_class_threshold_correction(model, bool(self._slice_keys))

        for hours in group_evaluation_hours_by_day(evaluated):
            day = int(hours[0]) // HOURS_PER_DAY
            if (baseline := get_baseline(day)) is None or day < first_day:
                continue
            blocks = Blocks(hours, min(lookback_days, day + 1 - first_day))
            day_counts, ratios = accumulator.compute_counts(blocks, baseline)
            needs_windows = day_counts.false_negatives[..., :2].any()  # the windows lie within the latest two days
            overall = DailyTestStatistics(
                series=np.arange(len(self._class_names)),
                blocks=blocks,
                day_counts=day_counts,
                window_counts=accumulator.compute_counts(Blocks(hours), baseline)[0] if needs_windows else None,
                hypotheses=baseline.overall,
                threshold_correction=np.where(
                    baseline.overall.is_ready[:, None], np.full(len(hours), correction), np.inf
                ),
            )
            slices = None
            if slice_screen and baseline.slices:
                firing_series = self._list_firing_slice_series()
                slices = slice_screen.compute_statistics(blocks, ratios, baseline, baseline.slices, firing_series)
            yield from self._evaluate_day(overall, slices, first_day)

    def _evaluate_day(
        self, overall: DailyTestStatistics, slices: DailyTestStatistics | None, first_day: int
    ) -> Iterator[IncidentUpdate]:
        candidates = {self._class_names.index(str(key.class_name)) for key in self.open_incidents}
        for statistics in filter(None, (overall, slices)):
            if len(candidates) < len(self._class_names):
                can_fire = statistics.exceeds_threshold(first_day).any(axis=1)
                candidates.update(statistics.hypotheses.class_index[can_fire].tolist())
        for class_index in sorted(candidates):
            yield from self._evaluate_class_day(self._select_class_statistics(class_index, overall, slices), first_day)
        last_hour = int(overall.blocks.hours[-1])
        if (last_hour + 1) % HOURS_PER_DAY == 0:
            incidents = (incident for incident in self.open_incidents.values() if incident.fired_hour < last_hour)
            yield from (self._build_update(last_hour, incident, overall) for incident in incidents)

    def _select_class_statistics(
        self, class_index: int, overall: DailyTestStatistics, slices: DailyTestStatistics | None
    ) -> "_ClassStatistics":
        overall_key = AlertKey(self._alert_name, self._class_names[class_index])
        series = {overall_key: (overall, class_index)}
        if slices:
            for index in np.flatnonzero(slices.hypotheses.class_index == class_index).tolist():
                slice_key = self._slice_keys[slices.series[index] // len(self._class_names)]
                series[overall_key._replace(slice=slice_key)] = slices, index
        return _ClassStatistics(overall_key, series)

    def _evaluate_class_day(self, statistics: "_ClassStatistics", first_day: int) -> Iterator[IncidentUpdate]:
        """Close or open at most one incident of the class in each hour."""
        class_name, (overall, _) = str(statistics.overall_key.class_name), statistics.series[statistics.overall_key]
        incidents, recovery_days = self.open_incidents, self._state.recovery_days
        if recovery_days.get(class_name, 0) > overall.blocks.current_day:  # the clock was set back
            del recovery_days[class_name]
        recoveries = {key: self._find_recovery_days(statistics, key) for key in incidents if key in statistics.series}
        for hour in overall.blocks.hours.tolist():
            for key, days in recoveries.items():
                if key in incidents and hour in days and not statistics.has_low_slice(key, hour, days[hour]):
                    recovery_days[class_name] = max(days[hour], recovery_days.get(class_name, 0))
                    self._state.onset_hours.pop(_serialize_key(key), None)
                    yield self._build_update(hour, incidents.pop(key), overall, has_ended=True)
                    break
            else:
                firing = [incident for key, incident in incidents.items() if key.class_name == class_name]
                if incident := statistics.find_new_incident(
                    hour, max(first_day, recovery_days.get(class_name, 0)), firing
                ):
                    incidents[incident.key] = incident
                    self._state.onset_hours[_serialize_key(incident.key)] = incident.onset_hour
                    yield self._build_update(hour, incident, overall)

    def _find_recovery_days(self, class_statistics: "_ClassStatistics", key: AlertKey) -> dict[int, int]:
        """Return the first day of the recovery, by each hour that shows one."""
        (statistics, series_index), incident = class_statistics.series[key], self.open_incidents[key]
        if key not in self._arrival_hours:
            series, arrival_hours = self._arrivals[key.slice is not None]
            self._arrival_hours[key] = np.unique(arrival_hours[series == statistics.series[series_index]])
        # With slices, the overall series recovers only in the hours in which they are evaluated, as one can be low.
        interval_hours = parameters.SLICE_INTERVAL_HOURS if self._slice_keys else 1
        onset_day, fired_day = incident.onset_hour // HOURS_PER_DAY, incident.fired_hour // HOURS_PER_DAY
        days = statistics.find_recovery_days(
            series_index, onset_day, fired_day, self._arrival_hours[key], interval_hours
        )
        return {
            hour: day
            for hour, day in zip(statistics.blocks.hours.tolist(), days.tolist(), strict=True)
            if day >= 0 and (hour + 1) % interval_hours == 0
        }

    def _build_update(
        self, hour: int, incident: Incident, overall: DailyTestStatistics, *, has_ended: bool = False
    ) -> IncidentUpdate:
        recall = overall.estimate_recall_since(
            incident.onset_hour, self._class_names.index(str(incident.key.class_name)), hour
        )
        return IncidentUpdate(hour=hour, incident=incident, recall=recall, has_ended=has_ended)

    def _list_firing_slice_series(self) -> list[int]:
        return [
            self._slice_keys.index(key.slice) * len(self._class_names) + self._class_names.index(str(key.class_name))
            for key in self.open_incidents
            if key.slice in self._slice_keys
        ]


class _ClassStatistics:
    """Selects which of one class's series fires on one day. A drop appears in several, and must fire only once."""

    def __init__(self, overall_key: AlertKey, series: dict[AlertKey, tuple[DailyTestStatistics, int]]) -> None:
        """`series` has the statistics and the series index of all rows, and then of each candidate slice."""
        self.overall_key, self.series = overall_key, series
        self._exceedances: dict[tuple[bool, int], BoolArray] = {}

    def find_new_incident(self, hour: int, first_day: int, firing: Sequence[Incident]) -> Incident | None:
        """Return a drop that `firing` does not explain: the overall one, or else the slice with the largest margin."""
        if any(incident.key == self.overall_key for incident in firing):
            return None
        drops = {}
        for key in self.series:
            drop = self._find_change_point(key, hour, first_day)
            if drop and not any(self._is_same_incident(incident, key, drop) for incident in firing):
                if drop := self._find_residual_drop(firing, key, hour, first_day) if firing else drop:
                    drops[key] = drop
                if self.overall_key in drops:
                    break
        best_key = max(drops, key=lambda key: (drops[key].llr_margin, key.slice), default=None)
        return best_key and Incident(key=best_key, onset_hour=drops[best_key].onset_hour, fired_hour=hour)

    def has_low_slice(self, key: AlertKey, hour: int, recovery_day: int) -> bool:
        """Return True if `key` is the overall series, and a slice would fire as a new incident once it resolved."""
        return key == self.overall_key and any(
            statistics.is_still_low(series_index, _get_hour_index(statistics, hour), recovery_day)
            for slice_key, (statistics, series_index) in self.series.items()
            if slice_key != key and self._find_change_point(slice_key, hour, 0)
        )

    def _find_change_point(self, key: AlertKey, hour: int, first_day: int) -> ChangePoint | None:
        """Return None unless the series is evaluated in `hour` and reaches a firing threshold."""
        (statistics, series_index), cache_key = self.series[key], (key == self.overall_key, first_day)
        if key.slice and not _is_slice_hour(hour):
            return None
        if cache_key not in self._exceedances:
            self._exceedances[cache_key] = statistics.exceeds_threshold(first_day)
        index = series_index, _get_hour_index(statistics, hour)
        return statistics.find_change_point(*index, first_day) if self._exceedances[cache_key][index] else None

    def _is_same_incident(self, incident: Incident, key: AlertKey, drop: ChangePoint) -> bool:
        """A slice's drop belongs to a firing incident unless it began over a day after that incident fired."""
        statistics, _ = self.series[key]
        last_day = max(incident.fired_hour, statistics.blocks.start_hours[0, -1]) // HOURS_PER_DAY + 1
        return key != self.overall_key and (key == incident.key or drop.onset_hour // HOURS_PER_DAY <= last_day)

    def _find_residual_drop(
        self, firing: Sequence[Incident], key: AlertKey, hour: int, first_day: int
    ) -> ChangePoint | None:
        """Return the drop that remains without the excess false negatives of the firing slices that can overlap."""
        statistics, series_index = self.series[key]
        excess = np.zeros(statistics.blocks.day_count)
        for other_key in (incident.key for incident in firing):
            if key.slice and other_key.slice and key.slice[0] == other_key.slice[0]:
                continue  # the values of one column are disjoint
            if not _is_slice_hour(hour):
                return None
            if other_key in self.series:
                other, other_index = self.series[other_key]
                excess += other.compute_excess_false_negatives(other_index, _get_hour_index(other, hour))
        residual = statistics.discount_false_negatives(excess, series_index, _get_hour_index(statistics, hour))
        drop = residual.find_change_point(0, 0, first_day)
        return drop if drop.llr_margin > 0 else None


class _SliceScreen:
    """Computes the statistics of only those slice series that are firing or have enough excess false negatives."""

    def __init__(
        self, counts: Counts, model: ModelSpec, scored: Period, evaluated: Period, firing_series: Collection[int]
    ) -> None:
        self._class_count, events = len(counts.layout.minority_indexes), read_slice_events(counts, scored)
        self._budget = model.alerts.false_pages_per_year * parameters.SLICE_BUDGET_FRACTION
        self.false_negative_arrivals = events.get_false_negative_arrivals()
        series_count = len(counts.layout.slice_keys) * self._class_count
        priorities = select_outcome(events.positives.sum_by_kind(len(OUTCOMES) * series_count), FALSE_NEGATIVE)
        priorities[list(firing_series)] = np.inf
        top_series = np.argsort(-priorities, kind="stable")[: parameters.MAX_SLICE_SERIES]
        self._series = np.sort(top_series[priorities[top_series] > 0])

        new_indexes = np.full(series_count, -1, np.int32)
        new_indexes[self._series] = np.arange(len(self._series))
        new_kinds = (len(OUTCOMES) * new_indexes[:, None] + np.array(OUTCOMES, np.int32)).ravel()
        events = events._replace(
            positives=_renumber_kinds(events.positives, new_kinds), flagged=_renumber_kinds(events.flagged, new_indexes)
        )
        self._accumulator = SeriesAccumulator(events, self._series // self._class_count, model, scored, evaluated)

    def compute_statistics(
        self,
        blocks: Blocks,
        ratios: LabelArrivalRatios,
        baseline: Baseline,
        hypotheses: SeriesHypotheses,
        firing_series: Collection[int],
    ) -> DailyTestStatistics | None:
        """Return the statistics at the hours of `blocks` in which slices are evaluated; None if there are none."""
        if not len(hour_indexes := np.flatnonzero([_is_slice_hour(hour) for hour in blocks.hours.tolist()])):
            return None
        blocks, hypotheses = (
            Blocks(blocks.hours[hour_indexes], blocks.day_count),
            hypotheses.select_series(self._series),
        )
        curve_indexes, curves, classes = get_curve_indexes(blocks), baseline.delay_curves, hypotheses.class_index
        observation_ratios = (
            expand_series_axis(baseline.observation_ratio)
            * get_arrived_fractions(select_outcome(curves.late, FALSE_NEGATIVE), curve_indexes)
            / get_arrived_fractions(select_outcome(curves.typical, TRUE_POSITIVE), curve_indexes)
        )
        odds = (1 / hypotheses.min_healthy_recall - 1) / baseline.effective_unit[classes, TRUE_POSITIVE]
        unit, is_firing = baseline.effective_unit[classes, FALSE_NEGATIVE], np.isin(self._series, list(firing_series))

        def compute_max_excess(
            series: IntArray, true_positives: Floats, false_negatives: Floats, by_class: Floats
        ) -> Floats:
            """Return the largest excess of false negatives in any run of days, with axes [series, hour]."""
            allowed = true_positives * by_class[classes[series]] * expand_series_axis(odds[series])
            return np.asarray((false_negatives / expand_series_axis(unit[series]) - allowed).cumsum(axis=2).max(axis=2))

        # An upper bound on the excess at any hour of the day rules out most series without their hourly sums.
        start, limit = self._accumulator.get_day_start_counts(blocks), parameters.SLICE_MIN_EXCESS_FALSE_NEGATIVES
        bounds = start.false_negatives_today / unit + 1e-6  # the addend covers rounding errors
        candidates = np.flatnonzero(bounds + start.false_negatives.sum(axis=1) / unit > limit)
        bounds[candidates] += compute_max_excess(
            candidates,
            start.true_positives[candidates, None],
            start.false_negatives[candidates, None],
            observation_ratios.min(axis=1, keepdims=True),
        )[:, 0]
        if not len(candidates := np.flatnonzero((bounds > limit) | is_firing)):
            return None

        empty_slices = np.flatnonzero(~start.row_weight.any(axis=1))
        populations = np.union1d(self._series[candidates] // self._class_count, empty_slices)
        sums, row_weights = self._accumulator.sum_selected_series(blocks, candidates, populations)
        excess = compute_max_excess(candidates, sums.true_positives, sums.false_negatives, observation_ratios)
        can_fire = (excess > limit) & hypotheses.is_ready[candidates, None]
        if not len(selected := np.flatnonzero(can_fire.any(axis=1) | is_firing[candidates])):
            return None

        # In each hour, the series of the slices that have rows get equal parts of the budget.
        slice_counts = len(start.row_weight) - len(populations) + row_weights.any(axis=2).sum(axis=0)
        budgets = self._budget / (np.maximum(1, slice_counts) * self._class_count)
        sums, hypotheses = sums.select_series(selected), hypotheses.select_series(candidates[selected])
        return DailyTestStatistics(
            series=self._series[candidates[selected]],
            blocks=blocks,
            day_counts=compute_block_counts(sums, ratios.select_hours(hour_indexes), blocks, baseline, hypotheses),
            hypotheses=hypotheses,
            threshold_correction=np.where(can_fire[selected], [*map(compute_threshold_correction, budgets)], np.inf),
        )


def _is_slice_hour(hour: int) -> bool:
    return (hour + 1) % parameters.SLICE_INTERVAL_HOURS == 0


def _get_hour_index(statistics: DailyTestStatistics, hour: int) -> int:
    return int(statistics.blocks.hours.searchsorted(hour))


def _renumber_kinds(events: Events, new_kinds: IntArray) -> Events:
    """Replace each kind with `new_kinds[kind]`, and drop the events for which that is negative."""
    renumbered = events._replace(kind=new_kinds[events.kind])
    return renumbered.select_where(renumbered.kind >= 0)


def _serialize_key(key: AlertKey) -> str:
    return json.dumps([key.class_name, key.slice])
