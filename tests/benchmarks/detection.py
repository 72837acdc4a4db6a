"""False alerts and delays of the collapse detector on simulated streams, compared with NannyML's and Evidently's rules.

    python -m tests.benchmarks.detection [--size 1] [--seed 100000] [PART ...]

The constants were tuned on seeds under 200,000. The exit status is 1 if a target is missed.
"""

import argparse
import sys
import time
from dataclasses import replace

import numpy as np

from monitor.alerts.lifecycle import build_context
from monitor.alerts.rules import catch_rate, labels_stalled, recall
from monitor.alerts.state import AlertState
from monitor.counts import Counts
from monitor.time_utils import Period
from tests.benchmarks import peers
from tests.support.rule_runner import run_rule
from tests.support.simulation import FLAGGED, UNFLAGGED, Shift, Simulation, delay_weekend_reviews, make_batch_feed

REFERENCE_DAYS = 28
HALF_YEAR = Simulation(days=REFERENCE_DAYS + 182)
LATE_LABELS = {"flagged_lag_hours": 3, "unflagged_lag_hours": 7 * 24}
LABEL_RULES = (catch_rate.evaluate_catch_rate, labels_stalled.evaluate_labels_stalled)
AUDITED = {"positives_per_day": 2000, "audit_rate": 0.005}
FIVE_CLASSES = {"positives_per_day": (160, 80, 40, 10), "prior": 0.17}  # the last is 0.5% of the rows


def run_detector(simulation, counts, start=None, **settings):
    reference = Period(simulation.start, simulation.start + 24 * REFERENCE_DAYS)
    hours = Period(start or reference.end, simulation.period.end)
    context = build_context(AlertState(reference=reference), counts, simulation.make_model(**settings), hours)
    return recall.detect_collapses(context, context.rule_states.collapse)


def find_alerts(simulation, counts, start=None, **settings):
    return (
        update
        for update in run_detector(simulation, counts, start, **settings)
        if update.hour == update.incident.fired_hour
    )


class Benchmark:
    def __init__(self, size, seed):
        self.size, self.seed, self.missed_count = size, seed, 0

    def generate_streams(self, stream_count, simulation):
        for _ in range(max(1, round(stream_count * self.size))):
            self.seed += 1
            yield replace(simulation, seed=self.seed)

    def report_result(self, name, value, target, unit, details=""):
        is_missed = target is not None and not value <= target
        self.missed_count += is_missed
        target_text = "" if target is None else f"{'MISSED' if is_missed else 'target'} {target:.3g}"
        print(f"  {name:62}{value:7.2f} {unit:8}{target_text:13}{details}", flush=True)

    def measure_false_alerts(self, name, target, years=10, *, compare=False, budget=1, **settings):
        totals = []
        for simulation in self.generate_streams(2 * years, replace(HALF_YEAR, **settings)):
            counts = simulation.generate_counts()
            alerts_by_rule = [
                list(find_alerts(simulation, counts, alerts={"false_pages_per_year": budget})),
                *(peers.find_alert_hours(rule, counts, simulation.period, REFERENCE_DAYS) for rule in peers.RULES),
                [alert for rule in LABEL_RULES for alert in run_rule(rule, simulation, counts=counts)],
            ]
            totals.append([len(alerts) for alerts in alerts_by_rule])
        monitor, nannyml, evidently, warnings = np.mean(totals, axis=0) * 365 / 182
        details = f"NannyML {nannyml:.1f}, Evidently {evidently:.1f}, label warnings {warnings:.2f}"
        self.report_result(name, monitor, min(target, nannyml / 3) if compare else target, "a year", details)

    def measure_delay(self, name, target, shift, *, days, run_count=200, **settings):
        """The drop begins at a random hour of the second week after the reference."""
        delays = []
        for simulation in self.generate_streams(run_count, Simulation(days=REFERENCE_DAYS + 14 + days, **settings)):
            onset = 24 * (REFERENCE_DAYS + 7) + simulation.seed * 61 % 168
            simulation = replace(simulation, shifts=(replace(shift, first_day=onset / 24),))
            counts, onset = simulation.generate_counts(), simulation.start + onset
            first_alert = next(find_alerts(simulation, counts, onset), None)
            peer_hours = [
                peers.find_alert_hours(rule, counts, simulation.period, REFERENCE_DAYS) for rule in peers.RULES
            ]
            hours = [
                first_alert.hour + 1 if first_alert else np.inf,
                *(min(h[h > onset], default=np.inf) for h in peer_hours),
            ]
            delays.append(np.array(hours) - onset)
        unit, scale = ("hours", 1) if days <= 3 else ("days", 24)
        (monitor, nannyml, evidently), upper_decile = np.quantile(delays, [0.5, 0.9], axis=0, method="higher") / scale
        details = f"9 in 10 within {upper_decile[0]:.1f}"
        if not settings.keys() - {"positives_per_day"}:
            details += f"; NannyML {nannyml:.1f}, Evidently {evidently:.1f}"
        self.report_result(name, monitor, target, unit, details)

    def run_healthy(self):
        for rate in (2, 5, 20, 200, 2000):
            self.measure_false_alerts(f"{rate} positives a day", 1, 25, compare=True, positives_per_day=rate)
        self.measure_false_alerts("20 a day, false negatives lagging 7 days", 1, **LATE_LABELS)
        self.measure_false_alerts("2,000 a day, 0.5% audit", 1, **AUDITED)

    def run_awkward(self):
        for rate in (2, 20):
            cases = {"positives_per_day": rate, "rows_per_case": 48}
            self.measure_false_alerts(f"{rate} cases a day, each logged 48 times at once", 2, **cases)
            self.measure_false_alerts(
                f"{rate} cases a day, each logged hourly for 48 hours", 2, hours_per_case=48, **cases
            )
        high_volume = {"positives_per_day": 100}
        self.measure_false_alerts("false negatives loaded nightly", 1, feed=make_batch_feed(UNFLAGGED), **high_volume)
        self.measure_false_alerts("true positives loaded nightly", 1, feed=make_batch_feed(FLAGGED), **high_volume)
        high_volume["positives_only"] = True
        self.measure_false_alerts(
            "only positives; false negatives loaded weekly", 1, feed=make_batch_feed(UNFLAGGED, 168), **high_volume
        )
        self.measure_false_alerts(
            "only positives; no reviews at weekends", 1, feed=delay_weekend_reviews, **high_volume
        )

    def run_prior(self):
        """A pure shift has no rings. The unshifted streams show the false alert rate."""
        for rings in (0, 12):
            for factor in (1, 3, 0.3):
                shifted = Simulation(days=65, rings_per_year=rings, shifts=(Shift(35, prior_factor=factor),))
                streams = list(self.generate_streams(150, shifted))
                alerted_count = sum(
                    any(find_alerts(simulation, simulation.generate_counts(), simulation.start + 24 * 35))
                    for simulation in streams
                )
                name = f"prior × {factor} for 30 days, {rings} rings a year"
                self.report_result(name, alerted_count, None, "alerted", f"of {len(streams)} streams")

    def run_budget(self):
        for budget in (0.1, 10):
            self.measure_false_alerts(f"false_pages_per_year: {budget}", budget, 20, budget=budget)

    def run_falls(self):
        halved, zero = Shift(0, recall=0.4), Shift(0, recall=0)
        self.measure_delay("0.8 to 0.4 at 5 a day", 7, halved, days=40, positives_per_day=5)
        self.measure_delay("0.8 to 0.4 at 20 a day", 2.5, halved, days=14, run_count=400)
        self.measure_delay("0.8 to 0 at 200 a day", 3, zero, days=3, positives_per_day=200)
        self.measure_delay("0.8 to 0.4 at 20 a day, false negatives lagging 7 days", 10, halved, days=30, **LATE_LABELS)
        self.measure_delay(
            "0.8 to 0.1 at 2,000 a day, 0.5% audit", 4, Shift(0, recall=0.1), days=10, run_count=50, **AUDITED
        )
        self.measure_delay("0.8 to 0.6 at 20 a day", None, Shift(0, recall=0.6), days=90, run_count=50)
        self.measure_delay(
            "0.8 to 0.6 at 200 a day", None, Shift(0, recall=0.6), days=90, run_count=50, positives_per_day=200
        )

    def run_classes(self):
        self.measure_false_alerts("5 classes", 1, **FIVE_CLASSES)
        rarest = Shift(0, recall=0, of_class=4)
        self.measure_delay(
            "5 classes; a 0.5% class (10 a day) drops to 0", 7, rarest, days=14, run_count=50, **FIVE_CLASSES
        )
        for rate in (200, 2000):
            self.measure_false_alerts(f"50 slices, {rate} a day, all alerts", 1.5, slices=(50,), positives_per_day=rate)
        sliced = {"slices": (50,), "positives_per_day": 200}
        self.measure_delay(
            "one of 50 slices (4 a day) drops to 0", None, Shift(0, recall=0, value=7), days=30, run_count=50, **sliced
        )

    def run_speed(self):
        """CPU time, without the text of the alerts."""
        for name, settings in {
            "a year, 20 a day": {"days": 393},
            "a year, 200 a day, late labels": {"days": 393, "positives_per_day": 200, **LATE_LABELS},
            "180 days, 3 slice columns": {"days": 180, "positives_per_day": 200, "slices": (5, 10, 20), **LATE_LABELS},
            "180 days, 10 classes": {"days": 180, "positives_per_day": (20,) * 9, **LATE_LABELS},
            "180 days, 1,000 slice values": {"days": 180, "positives_per_day": 200, "slices": (1000,)},
        }.items():
            simulation = Simulation(**settings)
            counts, seconds = simulation.generate_counts(), []
            for start in (None, simulation.period.end - 1):
                start_time = time.process_time()
                list(run_detector(simulation, Counts(counts.layout, counts.days), start))
                seconds.append(time.process_time() - start_time)
            self.report_result(name, seconds[0], None, "s", f"its last hour alone {1000 * seconds[1]:.0f} ms")


def main():
    parts = ["healthy", "awkward", "prior", "budget", "falls", "classes", "speed"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(parts)}")
    parser.add_argument("--size", type=float, default=1, help="a factor on the number of streams")
    parser.add_argument("--seed", type=int, default=200_000)
    options, missed_count = parser.parse_args(), 0
    for part in options.parts or parts:
        print(part)
        benchmark = Benchmark(options.size, options.seed + 10_000 * parts.index(part))
        getattr(benchmark, f"run_{part}")()
        missed_count += benchmark.missed_count
    return bool(missed_count)


if __name__ == "__main__":
    sys.exit(main())
