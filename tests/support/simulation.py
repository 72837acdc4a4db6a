"""Simulated classifier traffic with known ground truth.

Counts are sampled directly, without rows, so a year takes under a second. The samplers share the traffic model and
the table builders at the end of this module:
    Simulation           hourly decisions and delayed labels, for the recall detector and the label rules
    OverdispersedStream  a daily histogram of calibrated scores, for the daily checks
    simulate_counts      unlabelled traffic with given hourly rates, for the label-free rules
Rows come from the demo's `Stream`:
    simulate_fault       a recall collapse with one known cause
    Binormal             two weeks whose optimal threshold has a closed form

docs/benchmarks.md reports results for fixed seeds, so do not add, remove or reorder random draws.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy.special import expit, logit, ndtr, ndtri, softmax

from monitor.counts import NO_BIN, UNLABELLED, Counts, CountTables, Grid, Layout, aggregate_table
from monitor.counts.tables import (
    FAULTS_DTYPE,
    LABELS_DTYPE,
    LAG_STEPS,
    SCORES_DTYPE,
    SLICES_DTYPE,
    concatenate_tables,
    select_hours,
)
from monitor.demo.stream import REGIONS, Incident, Stream
from monitor.evaluation.score_metrics import compute_score_metrics
from monitor.labels.corrected_counts import CorrectedCounts
from monitor.time_utils import Period, hour_to_datetime
from tests.support.rows import aggregate_rows, make_model

MONDAY = 24 * 20458  # 5 January 2026, in hours since the epoch: the start of every simulation
NEVER = 10**6  # the lag of a label that does not arrive
FLAGGED, UNFLAGGED = [1], [0]  # values of the `decisions` argument of a label feed

_GRID = Grid("probability")
_GRID_EDGES = _GRID.scale * np.sinh(np.arange(-180, 181) / 128)  # in log-odds
_COARSE_EDGES = np.arange(-12, 12.1, 1.5)  # in log-odds
_LOG_LAG_SD = 0.7
_LAG_QUANTILES = np.exp(_LOG_LAG_SD * np.array([-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53]))  # median 1


@dataclass(frozen=True)
class Shift:
    """A change of recall or prior in the days `[first_day, last_day)` of a `Simulation`."""

    first_day: float
    last_day: float = np.inf
    recall: float | None = None
    prior_factor: float = 1.0
    of_class: int = 1
    value: int | None = None  # index of the affected value of the first slice column; None for all


@dataclass(frozen=True)
class _Traffic:
    """The daily prior is overdispersed, and fraud rings add bursts of positives that are mostly false negatives."""

    days: int = 120
    positives_per_day: float | tuple[float, ...] = 20  # a tuple gives a `Simulation` several minority classes
    prior: float = 0.01
    log_prior_sd: float = 0.25  # standard deviation of the logarithm of a day's prior
    rings_per_year: float = 12
    unflagged_lag_hours: float = 0  # median
    seed: int = 0

    @property
    def start(self):
        return MONDAY

    @property
    def period(self):
        return Period(self.start, self.start + 24 * self.days)

    def _sample_prior_factor(self, random, size=None):
        """Return lognormal factors with mean 1."""
        return random.lognormal(-(self.log_prior_sd**2) / 2, self.log_prior_sd, size)

    @staticmethod
    def _get_weekly_volume_factor(day):
        return np.where(day % 7 < 5, 1.12, 0.7)


@dataclass(frozen=True)
class Simulation(_Traffic):
    """Hourly decisions and labels with a given recall and precision. Volume has a daily and a weekly cycle."""

    recall: float = 0.8
    precision: float = 0.5
    recall_sd: float = 0.25  # standard deviation of a day's recall, in log-odds
    flagged_lag_hours: float = 0  # median
    audit_rate: float = 1  # fraction of unflagged rows that get a label
    logs_audit_rate: bool = False  # whether it is logged as `label_probability`
    positives_only: bool = False
    rows_per_case: int = 1  # of positives
    hours_per_case: int = 1  # hours over which those rows are spread
    slices: tuple[int, ...] = ()  # number of values in each slice column
    shifts: tuple[Shift, ...] = ()
    feed: Callable | None = None  # (hour from the start, lag, label, decision) -> (lag, label); see `make_batch_feed`
    with_scores: bool = False  # adds a coarse `scores` table; two classes only

    @property
    def _class_rates(self):
        return np.atleast_1d(self.positives_per_day).astype(float)

    @property
    def _class_names(self):
        minority_count = len(self._class_rates)
        if minority_count == 1:
            return ("negative", "positive")
        return ("ok", *(f"c{index + 1}" for index in range(minority_count)))

    @property
    def _slice_values(self):
        return {f"s{column}": tuple(f"v{value}" for value in range(size)) for column, size in enumerate(self.slices)}

    def make_model(self, **settings):
        predictions = {"label_probability": "p" if self.logs_audit_rate else None}
        if len(self._class_rates) > 1:
            settings |= {"classes": self._class_names, "background": "ok"}
        if not self.with_scores:
            predictions |= {"score": None, "decision": "flagged"}
        outcomes = {"missing": "negative" if self.positives_only else "unknown"}
        return make_model(predictions, outcomes, slices=list(self._slice_values), **settings)

    def generate_counts(self):
        """Return counts with every label, including those that arrive after `period`. See `censor_counts`."""
        random = np.random.default_rng(self.seed)
        volume = self._sample_volume(random)
        groups = [
            self._sample_positives(random, volume, class_index, rate)
            for class_index, rate in enumerate(self._class_rates, start=1)
        ]
        groups.append(self._sample_negatives(random, volume))
        hour, true_label, decision, slice_value, row_count, lag = map(np.concatenate, zip(*groups, strict=True))
        lag, label = self.feed(hour, lag, true_label, decision) if self.feed else (lag, true_label)
        if self.positives_only:
            lag = np.where(label == 0, NEVER, lag)
        label, lag = _remove_missing_labels(label, lag)
        ipw = np.where((decision == 0) & self.logs_audit_rate, 1 / self.audit_rate, 1)
        columns = {"hour": self.start + hour, "label": label, "decision": decision, "ipw": ipw}
        tables = {
            "labels": _build_label_table(row_count, lag=lag, **columns),
            "slices": self._sample_slices(random, row_count, slice_value, columns | {"lag": lag * (label > 0)}),
        }
        if self.with_scores:
            tables["scores"] = self._sample_scores(random, row_count, true_label, columns)
        return _build_counts(
            Layout(self._class_names, 0, _GRID if self.with_scores else None, self._slice_values), **tables
        )

    def _sample_volume(self, random):
        """Return each hour's volume as a fraction of an average day's."""
        hours = np.arange(24 * self.days)
        volume = (1 + 0.6 * np.sin((hours % 24 - 8) * np.pi / 12)) * self._get_weekly_volume_factor(hours // 24)
        return volume * random.lognormal(0, 0.05, self.days).repeat(24) / 24

    def _sample_positives(self, random, volume, class_index, rate):
        """Return the columns (hour, label, decision, slice value, row count, lag), one entry per case and hour."""
        hours, value_count = np.arange(len(volume)), self.slices[0] if self.slices else 1
        shifts = [shift for shift in self.shifts if shift.of_class == class_index]
        prior_factor = self._sample_prior_factor(random, self.days).repeat(24)
        for shift in shifts:
            prior_factor[_is_active(shift, hours / 24)] *= shift.prior_factor
        hour = hours.repeat(random.poisson(rate * volume * prior_factor))
        slice_value = random.integers(value_count, size=len(hour))
        recall = np.full(len(hour), self.recall)
        for shift in shifts:
            if shift.recall is not None:
                is_in_slice = shift.value is None or slice_value == shift.value
                recall[_is_active(shift, hour / 24) & is_in_slice] = shift.recall
        uniform, daily_offset = random.random(len(hour)), random.normal(0, self.recall_sd, self.days)
        is_flagged = uniform < expit(logit(recall) + daily_offset[hour // 24])

        for ring_start in random.integers(len(hours), size=random.poisson(self.rings_per_year * self.days / 365)):
            ring_size = random.poisson(rate * random.uniform(0.5, 2))  # spread over 1 to 12 hours, in one slice
            hour = np.append(hour, ring_start + random.integers(random.integers(1, 13), size=ring_size))
            slice_value = np.append(slice_value, np.full(ring_size, random.integers(value_count)))
            is_flagged = np.append(is_flagged, random.random(ring_size) < 0.1 * recall.min(initial=1))

        median_lag = np.where(is_flagged, self.flagged_lag_hours, self.unflagged_lag_hours)
        lag = (random.random(len(hour)) + median_lag * random.lognormal(0, _LOG_LAG_SD, len(hour))).astype(int)
        lag[~is_flagged & (random.random(len(hour)) >= self.audit_rate)] = NEVER
        hour = (hour[:, None] + np.arange(self.hours_per_case)).ravel()
        is_flagged, slice_value, lag = (column.repeat(self.hours_per_case) for column in (is_flagged, slice_value, lag))
        row_count = np.full(len(hour), self.rows_per_case // self.hours_per_case)
        columns = hour, np.full(len(hour), class_index), is_flagged * class_index, slice_value, row_count, lag
        return tuple(column[hour < len(hours)] for column in columns)

    def _sample_negatives(self, random, volume):
        """Return the columns of `_sample_positives`. The slice value is -1, and `_sample_slices` assigns it."""
        false_positive_rates = self._class_rates * self.rows_per_case * self.recall * (1 / self.precision - 1)
        rate_by_decision = [self._class_rates.sum() * self.rows_per_case / self.prior, *false_positive_rates]
        lags = np.append(np.unique(np.append(LAG_STEPS[LAG_STEPS < 3000], np.arange(4))), NEVER)
        groups = []
        for decision, rate in enumerate(rate_by_decision):
            median_lag = self.flagged_lag_hours if decision else self.unflagged_lag_hours
            lag_cdf = ndtr(np.log((lags[:-1] + 0.5) / max(median_lag, 1e-9)) / _LOG_LAG_SD)
            lag_cdf *= 1 if decision else self.audit_rate
            row_count, hour, lag_index = _list_nonzero(
                random.poisson(rate * volume[:, None] * np.diff(lag_cdf, prepend=0, append=1))
            )
            groups.append(np.broadcast_arrays(hour, 0, decision, -1, row_count, lags[lag_index]))
        return tuple(map(np.concatenate, zip(*groups, strict=True)))

    def _sample_slices(self, random, row_count, slice_value, columns):
        """Assign uniform slice values, except to positives in the first column, which have `slice_value`."""
        tables = [np.zeros(0, SLICES_DTYPE)]
        for column, value_count in enumerate(self.slices):
            cells = _build_table(SLICES_DTYPE, row_count, column=column, value=slice_value, **columns)
            positives, negatives = cells[slice_value >= 0], aggregate_table(cells[slice_value < 0])
            if column:
                positives["value"] = random.integers(value_count, size=len(positives))
            split_count, source, value = _split_cells(random, negatives, np.full(value_count, 1 / value_count))
            keys = {name: source[name] for name in ("hour", "label", "decision", "column")}
            ipw = source["ipw_sum"] / source["row_count"]
            tables += [positives, _build_table(SLICES_DTYPE, split_count, value=value, ipw=ipw, **keys)]
        return concatenate_tables(tables)

    def _sample_scores(self, random, row_count, true_label, columns):
        """Sample each class's log-odds from a normal distribution, truncated at 0 according to the decision."""
        log_odds_sd = 2.5
        keys = {"hour": columns["hour"], "truth": columns["label"], "flagged": columns["decision"]}
        cells = aggregate_table(_build_table(SCORES_DTYPE, row_count, bin=true_label, **keys))  # grouped by true label
        false_positive_rate = self.prior * self.recall * (1 / self.precision - 1)
        mean = log_odds_sd * np.where(cells["bin"], ndtri(self.recall), ndtri(false_positive_rate))
        midpoints = (_COARSE_EDGES[1:] + _COARSE_EDGES[:-1]) / 2
        probabilities = compute_bin_probabilities(_COARSE_EDGES, mean[:, None], log_odds_sd)
        probabilities *= (midpoints > 0) == cells["flagged"][:, None]
        split_count, source, bin_index = _split_cells(random, cells, _normalize_rows(probabilities))
        score = expit(midpoints[bin_index])
        return _build_score_table(split_count, low=score, high=score, **{name: source[name] for name in keys})


@dataclass(frozen=True)
class OverdispersedStream(_Traffic):
    """The score model of `Stream` on the full grid, with all of a day's rows at 12:00.

    The threshold is 0.5, and flagged rows are labelled immediately.
    """

    days: int = 60
    positives_per_day: float = 50
    separation: float = 4.1
    signal_sd: float = 0.1  # standard deviation of a daily offset of the signal
    labels_end_day: float = np.inf  # the day from which no label arrives
    incidents: tuple[Incident, ...] = ()

    def generate_counts(self):
        random = np.random.default_rng(self.seed)
        lags = np.unique(np.round(self.unflagged_lag_hours * _LAG_QUANTILES).astype(int))
        row_count, day, label, bin_index, lag_index = _list_nonzero(
            np.stack([self._sample_day(random, day, len(lags)) for day in range(self.days)])
        )
        low, high = expit(_GRID_EDGES[bin_index] + 1e-9), expit(_GRID_EDGES[bin_index + 1] - 1e-9)
        hour, is_flagged = self.start + 24 * day + 12, (low + high) / 2 > 0.5
        lag = lags[lag_index] * ~is_flagged
        label, lag = _remove_missing_labels(label, np.where(day + lag / 24 < self.labels_end_day, lag, NEVER))
        scores = _build_score_table(row_count, hour=hour, truth=label, flagged=is_flagged, low=low, high=high)
        label_bin = np.where(label == 1, scores["bin"], NO_BIN)
        labels = _build_label_table(row_count, hour=hour, label=label, decision=is_flagged, lag=lag, bin=label_bin)
        return _build_counts(Layout(grid=_GRID), labels=labels, scores=scores)

    def _sample_day(self, random, day, lag_count):
        """Return row counts of shape (label, score bin, lag)."""
        prior, separation, shift = self.prior, self.separation, 0.0
        for incident in self.incidents:
            if _is_active(incident, day):
                prior, shift = prior * incident.prior_factor, shift + incident.shift
                separation = separation if incident.separation is None else incident.separation
        edges = _convert_to_signal(_GRID_EDGES - shift, self) + random.normal(0, self.signal_sd)
        volume = self.positives_per_day / self.prior * self._get_weekly_volume_factor(day)
        negatives = volume * (1 - prior) * compute_bin_probabilities(edges, 0)
        positives = volume * prior * self._sample_prior_factor(random) * compute_bin_probabilities(edges, separation)
        ring_size = (random.random() < self.rings_per_year / 365) * random.uniform(0.5, 2) * self.positives_per_day
        positives += ring_size * compute_bin_probabilities(edges, self.separation / 2)
        return random.poisson(np.stack([negatives, positives])[..., None] / lag_count * np.ones(lag_count))


SMOOTH_BIN_WEIGHTS = np.diff(np.tanh(np.linspace(-2, 2, 31)))  # relative row counts of 30 score bins, without ties
SCHEDULES = ("continuous", "office hours", "nightly batch", "jittered batch", "weekly batch", "random bursts")


def simulate_hourly_volume(schedule, days, rows_per_day, random, start=MONDAY):
    """Return the expected row count of each hour under one of SCHEDULES, with 20% daily noise."""
    hours = start + np.arange(24 * days)
    hour, is_weekend = hours % 24, (hours - MONDAY) % 168 >= 120
    dst_offset = (hours - start) // (24 * 90) % 2
    volumes = {
        "continuous": (1 + 0.9 * np.sin(hour / 24 * 2 * np.pi)) * np.where(is_weekend, 0.4, 1.2) / 24,
        "office hours": ((hour - dst_offset >= 8) & (hour - dst_offset < 17) & ~is_weekend) / 9,
        "nightly batch": hour == 2 + dst_offset,
        "jittered batch": hour == random.integers(0, 8, days).repeat(24),
        "weekly batch": 7 * ((hours - MONDAY) % 168 == 5),
        "random bursts": random.poisson(2 / 24, len(hours)) / 2,
    }
    return rows_per_day * volumes[schedule] * random.lognormal(0, 0.2, days).repeat(24)


def simulate_counts(mean_rows, flag_rate, random, bin_weights=SMOOTH_BIN_WEIGHTS, null_fraction=0.0, start=MONDAY):
    """Return unlabelled counts. `flag_rate`, `bin_weights` and `null_fraction` are constant or hourly."""
    total_count = random.poisson(mean_rows)
    null_count = random.binomial(total_count, null_fraction)
    valid_count = total_count - null_count
    flagged_count = random.binomial(valid_count, np.minimum(flag_rate, 1))

    row_count, hour, decision = _list_nonzero(np.stack([valid_count - flagged_count, flagged_count], axis=1))
    labels = _build_label_table(row_count, hour=start + hour, label=UNLABELLED, decision=decision, lag=0)
    row_count, hour, bin_index = _list_nonzero(random.multinomial(valid_count, _normalize_rows(bin_weights)))
    score = bin_index / 50
    scores = _build_score_table(row_count, hour=start + hour, truth=UNLABELLED, bin=bin_index, low=score, high=score)
    row_count, hour = _list_nonzero(null_count)
    faults = _build_table(FAULTS_DTYPE, row_count, hour=start + hour)  # reason 0 is `score_null`
    return _build_counts(Layout(grid=_GRID), labels=labels, scores=scores, faults=faults)


def censor_counts(counts, hour):
    """Return `counts` as of the start of `hour`: later rows are removed, and rows labelled later are unlabelled."""

    def censor_table(table):
        table = table[table["hour"] < hour]
        is_late = table["hour"] + table["lag"] >= hour
        if not is_late.any():
            return table
        table["label"][is_late], table["lag"][is_late] = UNLABELLED, 0
        return aggregate_table(table)

    days = {
        day: CountTables(
            labels=censor_table(tables.labels),
            scores=tables.select_hours(0, hour).scores,
            slices=censor_table(tables.slices),
        )
        for day, tables in counts.days.items()
        if 24 * day < hour
    }
    return Counts(counts.layout, {day: tables for day, tables in days.items() if tables})


# Values for `Simulation.feed`


def make_batch_feed(decisions, every=24):
    """Delay the labels of `decisions` until a batch load that starts at 02:00 and repeats `every` hours."""

    def apply_feed(hour, lag, label, decision):
        delay = 1 + (1 - hour - lag) % every
        return lag + delay * np.isin(decision, decisions), label

    return apply_feed


def delay_weekend_reviews(hour, lag, label, decision):
    """Delay the labels of flagged rows that would arrive at the weekend until 09:00 on Monday."""
    hour_of_week = (hour + lag) % 168
    return lag + (177 - hour_of_week) * ((decision > 0) & (hour_of_week >= 120)), label


def make_stalled_feed(decisions, first_day, last_day=np.inf, is_backfilled=False):
    """Drop the labels of `decisions` that arrive in those days or, if `is_backfilled`, delay them to `last_day`."""

    def apply_feed(hour, lag, label, decision):
        is_stalled = np.isin(decision, decisions) & _is_active(Shift(first_day, last_day), (hour + lag) / 24)
        return np.where(is_stalled, 24 * last_day - hour if is_backfilled else NEVER, lag), label

    return apply_feed


def make_all_negative_feed(first_day, last_day=np.inf):
    """Replace the labels of unflagged rows that arrive in those days with the negative class."""

    def apply_feed(hour, lag, label, decision):
        return lag, np.where((decision == 0) & _is_active(Shift(first_day, last_day), (hour + lag) / 24), 0, label)

    return apply_feed


# Rows

_ONSET_DAY = 29
FAULT_REFERENCE = Period(MONDAY, MONDAY + 28 * 24)
ONSET = MONDAY + 24 * _ONSET_DAY
_THREE_CLASSES = ("ok", "spam", "scam")


def simulate_fault(cause, random, positives=140, days=7, prior=0.02, unflagged_lag_days=0.0, separation=3.0):
    """Return rows with recall 0.8 until ONSET, followed by `days` with the fault and about `positives` positives.

    The score threshold is 0.5. At the default `separation`, the false positive rate is 1.5%.
    """
    margin, drop = 0.84, 1.1  # in units of the signal: recall is Φ(margin) = 0.8, and Φ(margin - drop) = 0.4
    incident = {
        "one_slice": Incident(_ONSET_DAY, separation=separation - 2.5, region=REGIONS[0]),
        "scores_shifted": Incident(_ONSET_DAY, shift=-drop * separation),
        "ranking_degraded": Incident(_ONSET_DAY, separation=separation - drop),
        # Recall is 0.2, and a new threshold restores it to 0.5.
        "shifted_and_degraded": Incident(_ONSET_DAY, separation=separation - margin, shift=-margin * separation),
    }.get(cause, Incident(_ONSET_DAY))
    stream = Stream(
        start=hour_to_datetime(MONDAY),
        days=_ONSET_DAY + days,
        rows_per_day=round(positives / prior / days),
        prior=prior,
        separation=separation,
        flagged_lag_hours=24,  # both lags are rescaled below, according to the final decision
        unflagged_lag_hours=24,
        incidents=(incident,),
        seed=random.integers(2**32),
    )
    rows, signal = _generate_signal_rows(stream)
    signal -= separation - margin
    is_after_onset = rows.scored_at.to_numpy() >= 3600 * ONSET
    score, is_flagged = expit(2 * signal), signal > drop * (is_after_onset & (cause == "threshold_changed"))
    if cause == "scores_broken":
        is_broken = is_after_onset & (random.random(len(rows)) < 0.5)
        score[is_broken], is_flagged[is_broken] = random.choice([np.nan, 0.0, 0.01]), False
    median_lag_days = np.where(is_flagged, 0.2 * (unflagged_lag_days > 0), unflagged_lag_days)
    labelled_at = rows.scored_at + np.floor(median_lag_days * (rows.labelled_at - rows.scored_at))
    return rows.assign(score=score, flagged=is_flagged.astype(int), labelled_at=labelled_at)


def convert_to_three_classes(rows, random):
    """Relabel the positives as `scam` and 5% of the negatives as `spam`. The decision is the highest-scoring class."""
    is_spam = (rows.label == 0) & (random.random(len(rows)) < 0.05)
    logits = np.stack([np.zeros(len(rows)), random.normal(-6, 1.5, len(rows)) + 8 * is_spam, logit(rows.score)], axis=1)
    scores = softmax(logits, axis=1)
    rows = rows.assign(label=2 * rows.label + is_spam, flagged=np.nan_to_num(scores).argmax(axis=1))
    return rows.assign(**dict(zip(_THREE_CLASSES, scores.T, strict=True)))


def make_two_class_model(**settings):
    return make_model({"decision": "flagged"}, slices=["region"], **settings)


def make_three_class_model():
    scores = {name: name for name in _THREE_CLASSES}
    return make_model({"score": None, "scores": scores, "decision": "flagged"}, slices=["region"], background="ok")


REFERENCE = Period(MONDAY, MONDAY + 7 * 24)
WINDOW = Period(REFERENCE.end, REFERENCE.end + 7 * 24)
COSTS = {"false_negative": 1000, "false_positive": 50}
SEPARATION = 2.326  # ROC-AUC 0.95
TRAINED_PRIOR = 0.01
SCORE_KINDS = ("calibrated", "class-weighted", "percent", "margin", "nonlinear margin")


@dataclass(frozen=True)
class Binormal:
    """Rows in REFERENCE and WINDOW, whose score is one of SCORE_KINDS of increasing function of the signal."""

    kind: str = "calibrated"
    prior: float = TRAINED_PRIOR  # in WINDOW
    shift: float = 0.0  # added to the signal in WINDOW
    size: int = 200_000  # rows per week
    is_labelled: bool = True  # in WINDOW
    seed: int = 1

    def compute_score(self, signal):
        log_likelihood_ratio = SEPARATION * (signal - SEPARATION / 2)
        return {
            "calibrated": lambda: expit(log_likelihood_ratio + logit(TRAINED_PRIOR)),
            "class-weighted": lambda: expit(log_likelihood_ratio),
            "percent": lambda: 100 * expit(log_likelihood_ratio + logit(TRAINED_PRIOR)),
            "margin": lambda: 300 * signal - 700,
            "nonlinear margin": lambda: np.exp(signal),  # Platt scaling does not fit it
        }[self.kind]()

    @cached_property
    def rows(self):
        reference = Stream(hour_to_datetime(MONDAY), 7, self.size / 7, TRAINED_PRIOR, SEPARATION, seed=2 * self.seed)
        incidents = (Incident(0, prior_factor=self.prior / TRAINED_PRIOR),)
        window = replace(reference, start=hour_to_datetime(WINDOW.start), incidents=incidents, seed=2 * self.seed + 1)
        weeks = []
        for stream, shift, is_labelled in (reference, 0, True), (window, self.shift, self.is_labelled):
            rows, signal = _generate_signal_rows(stream)
            rows = rows[["scored_at", "label", "labelled_at"]].assign(score=self.compute_score(signal + shift))
            weeks.append(rows if is_labelled else rows.assign(labelled_at=np.nan))
        return pd.concat(weeks, ignore_index=True)

    @property
    def window_rows(self):
        return self.rows[self.size :]

    def compute_window_metrics(self, reference=REFERENCE, **settings):
        score_type = {"percent": "percent", "margin": "margin", "nonlinear margin": "margin"}.get(
            self.kind, "probability"
        )
        model = make_model(score_type=score_type, **settings)
        return compute_score_metrics(
            CorrectedCounts(aggregate_rows(self.rows, model), model, hour_to_datetime(WINDOW.end)), WINDOW, reference
        )

    def compute_excess_cost(self, threshold):
        """Return the true cost at `threshold` divided by the minimum cost, minus 1."""
        signals = np.linspace(-4, 7, 20_001)
        costs = COSTS["false_negative"] * self.prior * ndtr(signals - SEPARATION)
        costs += COSTS["false_positive"] * (1 - self.prior) * ndtr(-signals)
        return np.interp(threshold, self.compute_score(signals), costs) / costs.min() - 1


# Shared by the samplers


def compute_bin_probabilities(edges, mean, standard_deviation=1):
    """Return the probability of each interval between `edges` under a normal distribution."""
    return np.diff(ndtr((edges - mean) / standard_deviation))


def _convert_to_signal(log_odds, stream):
    """Invert the score model of `Stream`, whose signal is N(0, 1) for negatives and N(separation, 1) for positives."""
    return (log_odds - logit(stream.prior)) / stream.separation + stream.separation / 2


def _generate_signal_rows(stream):
    """Return the rows of `stream`, with column types that tests can modify freely, and each row's signal."""
    rows = stream.generate_rows().drop(columns="id").astype({"scored_at": float, "label": int, "region": str})
    return rows, _convert_to_signal(logit(rows.score.to_numpy()), stream)


def _is_active(change, day):
    return (change.first_day <= day) & (day < change.last_day)


def _normalize_rows(weights):
    return weights / np.sum(weights, axis=-1, keepdims=True)


def _list_nonzero(row_counts):
    """Return the nonzero entries of `row_counts`, followed by their index along each axis."""
    indexes = np.nonzero(row_counts)
    return row_counts[indexes], *indexes


def _split_cells(random, cells, probabilities):
    """Distribute each cell's rows over categories. Return each part's row count, source cell and category index."""
    row_count, cell_index, category = _list_nonzero(random.multinomial(cells["row_count"], probabilities))
    return row_count, cells[cell_index], category


def _remove_missing_labels(label, lag):
    return np.where(lag >= NEVER, UNLABELLED, label), np.where(lag >= NEVER, 0, lag)


def _build_table(dtype, row_count, ipw=1, **columns):
    """Return an unaggregated table of rows with weight 1 and inverse-probability weight `ipw`. Other columns are 0."""
    sums = {"weight": row_count, "ipw_sum": row_count * ipw, "ipw_squared_sum": row_count * ipw**2}
    columns |= {"row_count": row_count} | {name: values for name, values in sums.items() if name in dtype.names}
    table = np.zeros(len(row_count), dtype)
    for name, values in columns.items():
        table[name] = values
    return table


def _build_label_table(row_count, *, label, lag, **columns):
    lag = np.where(label == 0, LAG_STEPS[np.searchsorted(LAG_STEPS, lag)], lag)
    return _build_table(LABELS_DTYPE, row_count, label=label, lag=lag, **{"bin": NO_BIN} | columns)


def _build_score_table(row_count, *, low, high, **columns):
    score = (low + high) / 2
    defaults = {"of_class": 1, "bin": _GRID.assign_bins(score), "score": score * row_count}
    return _build_table(SCORES_DTYPE, row_count, low=low, high=high, **defaults | columns)


def _build_counts(layout, **tables):
    """Aggregate `tables`, which are keyword arguments of `CountTables`, and partition them by day."""
    tables = {name: aggregate_table(table) for name, table in tables.items()}
    days = np.unique(np.concatenate([table["hour"] // 24 for table in tables.values()])).tolist()

    def select_day(day):
        return CountTables(**{name: select_hours(table, 24 * day, 24 * day + 24) for name, table in tables.items()})

    return Counts(layout, {day: select_day(day) for day in days})
