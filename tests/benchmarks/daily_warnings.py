"""How often the six daily warnings fire on healthy streams, how soon on faulty ones, and their CPU time.

python -m tests.benchmarks.daily_warnings [YEARS]
"""

import sys
import time
from collections import Counter

import numpy as np

from monitor.demo.stream import Incident
from monitor.time_utils import floor_to_hour
from tests.support.rows import make_model
from tests.support.rule_runner import run_daily_rules
from tests.support.simulation import MONDAY, OverdispersedStream

FAULTS = {
    "prior x3": ("PriorShift", Incident(45, prior_factor=3)),
    "prior x0.3": ("PriorShift", Incident(45, prior_factor=0.3)),
    "log-odds -2": ("CalibrationDrift", Incident(45, shift=-2)),
    "log-odds +2": ("CapacityExceeded", Incident(45, shift=2)),
    "log-odds -4": ("ThresholdCostly", Incident(45, shift=-4)),
    "log-odds -9": ("RecallLow", Incident(45, shift=-9)),
    "uninformative scores": ("ModelUnfit", Incident(45, separation=0)),
}


def make_fully_configured_model(positives_per_day):
    """Enable every daily check. The threshold of 0.5 is optimal, and uses about 3/4 of the capacity."""
    return make_model(
        costs={"false_negative": 1, "false_positive": 1},
        capacity={"alerts_per_day": 1.2 * positives_per_day, "false_alarms_per_day": 0.13 * positives_per_day},
        alerts={"min_recall": 0.5},
    )


def measure_false_warnings(years):
    print("healthy: positives a day, lag of false negatives in days, warnings a year, ms a day")
    for positives_per_day in (2, 20, 200, 2000):
        for lag_days in (0, 7):
            alert_counts, seconds = Counter(), 0.0
            for seed in range(years):
                counts = OverdispersedStream(
                    365, positives_per_day, unflagged_lag_hours=24 * lag_days, seed=seed + positives_per_day
                ).generate_counts()
                start_time = time.process_time()
                alert_counts.update(
                    alert.key.name for alert in run_daily_rules(counts, make_fully_configured_model(positives_per_day))
                )
                seconds += time.process_time() - start_time
            print(
                f"{positives_per_day:6} {lag_days:3} {alert_counts.total() / years:6.2f} "
                f"{seconds / years / 0.365:6.1f}",
                dict(alert_counts),
            )


def measure_delays(run_count):
    print("faulty: median days until the warning (inf: none in 45), at 5, 50 and 500 positives a day")
    for fault, (name, incident) in FAULTS.items():
        medians = []
        for positives_per_day in (5, 50, 500):
            delays = []
            for seed in range(run_count):
                counts = OverdispersedStream(90, positives_per_day, incidents=(incident,), seed=seed).generate_counts()
                alerts = run_daily_rules(counts, make_fully_configured_model(positives_per_day))
                days = [(floor_to_hour(alert.since) - MONDAY) / 24 - 45 for alert in alerts if alert.key.name == name]
                delays.append(min((day for day in days if day > 0), default=np.inf))
            medians.append(f"{np.median(delays):5.0f}")
        print(f"{fault:20} {name:17}", *medians)


if __name__ == "__main__":
    run_count = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    measure_false_warnings(run_count)
    measure_delays(run_count)
