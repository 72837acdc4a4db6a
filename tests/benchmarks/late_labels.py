"""Bias and interval coverage of delay-corrected recall, against streams whose true recall is known.

Run as `python -m tests.benchmarks.late_labels [STREAMS]`.
"""

import sys
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from monitor.labels.corrected_counts import CorrectedCounts
from monitor.time_utils import Period
from tests.support.rows import aggregate_rows, make_model

START = datetime(2026, 1, 5, tzinfo=UTC)
WINDOWS = {"7d": 7 * 24, "28d": 28 * 24}
NEGATIVES_PER_POSITIVE = 6  # recall does not depend on it, and few negatives keep the run short


@dataclass(frozen=True)
class Scenario:
    name: str
    recall: float = 0.4
    positives_per_day: int = 20
    days: float = 120
    false_negative_lag_days: float = 7  # the median
    log_lag_sd: float = 0.7
    negative_lag_days: float | None = None  # of unflagged negatives; by default as for false negatives
    positives_only: bool = False
    audit_rate: float = 1.0
    outage_days: float = 0  # final days in which no label arrives
    weekdays_only: bool = False
    rows_per_case: int = 1


SCENARIOS = (
    Scenario("false negatives lag 7 days"),
    Scenario("the same, recall 0.8", recall=0.8),
    Scenario("the same, 200 positives a day", positives_per_day=200),
    Scenario("the same, 2 positives a day", positives_per_day=2),
    Scenario("false negatives lag 20 days", false_negative_lag_days=20, days=180),
    Scenario("negatives labelled at once", negative_lag_days=0),
    Scenario("negatives labelled at 30 days", false_negative_lag_days=3, negative_lag_days=30, log_lag_sd=0),
    Scenario("every lag exactly 5 days", false_negative_lag_days=5, log_lag_sd=0),
    Scenario("positives only", positives_only=True),
    Scenario("positives only, lag 20 days", positives_only=True, false_negative_lag_days=20, days=180),
    Scenario("5% audit", audit_rate=0.05, false_negative_lag_days=0, positives_per_day=200, days=45),
    Scenario("5% audit, lag 7 days", audit_rate=0.05, positives_per_day=200, days=90),
    Scenario(
        "0.5% audit, 2,000 a day",
        recall=0.8,
        audit_rate=0.005,
        false_negative_lag_days=0,
        positives_per_day=2000,
        days=29,
    ),
    Scenario("no rows at weekends", weekdays_only=True, days=119),
    Scenario("each case logged 12 times", rows_per_case=12, positives_per_day=10, days=90),
    Scenario("labels stopped 4 days ago", outage_days=4),
    Scenario("the same, positives only", outage_days=4, positives_only=True),
    Scenario("history of 10 days", days=10),
    Scenario("the same, positives only", days=10, positives_only=True),
    Scenario("history of 21 days", days=21),
    Scenario("the same, positives only", days=21, positives_only=True),
    Scenario("the same, negatives at once", days=21, negative_lag_days=0),
)


def simulate_rows(scenario, seed):
    """Return rows whose recall and prior are overdispersed between days."""
    random = np.random.default_rng(seed)
    days = np.arange(int(scenario.days))
    days = days[days % 7 < 5] if scenario.weekdays_only else days
    positives = random.poisson(scenario.positives_per_day * random.lognormal(-0.03, 0.25, len(days)))
    negatives = random.poisson(scenario.positives_per_day * NEGATIVES_PER_POSITIVE, len(days))
    recall_offset = np.repeat(random.normal(0, 0.25, len(days)), positives)
    day = np.append(np.repeat(days, positives), np.repeat(days, negatives))
    label = np.arange(len(day)) < positives.sum()
    flag_probability = np.append(expit(logit(scenario.recall) + recall_offset), np.full(negatives.sum(), 0.05))
    flagged = random.random(len(day)) < flag_probability
    negative_lag = (
        scenario.false_negative_lag_days if scenario.negative_lag_days is None else scenario.negative_lag_days
    )
    lag = np.where(flagged, 0.25, np.where(label, scenario.false_negative_lag_days, negative_lag))
    scored = day + random.random(len(day))
    labelled = scored + lag * random.lognormal(0, scenario.log_lag_sd, len(day))
    gets_label = (flagged | (random.random(len(day)) < scenario.audit_rate)) & (label | (not scenario.positives_only))
    labelled[~gets_label | (labelled >= scenario.days - scenario.outage_days)] = np.nan
    times = {"scored_at": scored, "labelled_at": labelled}
    rows = pd.DataFrame({name: START.timestamp() + 86400 * time for name, time in times.items()})
    return rows.assign(label=label * 1, flagged=flagged * 1).iloc[
        np.repeat(np.arange(len(day)), scenario.rows_per_case)
    ]


def measure_recall_error(scenario, stream_count):
    """Return by window: the fraction of streams with a defined recall, its bias and coverage, the uncorrected bias."""
    missing = "negative" if scenario.positives_only else "unknown"
    model = make_model({"score": None, "decision": "flagged"}, {"missing": missing})
    at = START + timedelta(days=scenario.days)
    true_recall = expit(logit(scenario.recall) + np.random.default_rng(0).normal(0, 0.25, 100_000)).mean()
    errors = {name: [] for name in WINDOWS}
    for seed in range(stream_count):
        corrected_counts = CorrectedCounts(aggregate_rows(simulate_rows(scenario, seed), model, at), model, at)
        for name, hours in WINDOWS.items():
            confusion = corrected_counts.get_confusion(
                Period(corrected_counts.current_hour - hours, corrected_counts.current_hour)
            )
            recall, observed = confusion.estimate_recall(1), confusion.observed_weights[1]
            if recall.value is not None:
                errors[name].append(
                    (
                        recall.value - true_recall,
                        recall.low <= true_recall <= recall.high,
                        observed[1] / observed.sum() - true_recall,
                    )
                )
    return {
        name: (len(values) / stream_count, *np.mean(values or [(np.nan,) * 3], axis=0))
        for name, values in errors.items()
    }


def main(stream_count=100):
    print(f"{'':32}" + "".join(f"{name:>5} defined   bias covers uncorr." for name in WINDOWS))
    for scenario in SCENARIOS:
        results = measure_recall_error(scenario, stream_count).values()
        print(
            f"{scenario.name:32}" + "".join("{:13.0%} {:+.3f} {:6.0%} {:+7.2f}".format(*values) for values in results),
            flush=True,
        )


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
