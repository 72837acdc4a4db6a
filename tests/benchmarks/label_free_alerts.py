"""False alerts a year, and delays, of ScoresBroken, FlagRateShift and PredictionsStalled.

python -m tests.benchmarks.label_free_alerts
"""

import itertools
import time

import numpy as np

from monitor.alerts.rules import flag_rate, predictions_stalled, scores_broken
from monitor.time_utils import Period, floor_to_hour
from tests.support.rows import make_model
from tests.support.rule_runner import run_rule_with_reference
from tests.support.simulation import MONDAY, SCHEDULES, SMOOTH_BIN_WEIGHTS, simulate_counts, simulate_hourly_volume

RULES = {
    "scores": scores_broken.evaluate_scores_broken,
    "flag rate": flag_rate.evaluate_flag_rate,
    "stalled": predictions_stalled.evaluate_predictions_stalled,
}
VOLUMES = (20, 500, 2000, 200_000)
YEARS = 3
MODEL = make_model()


def simulate_healthy_traffic(schedule, rows_per_day, days, random, start):
    """Return hourly volume and flag rate. The rate has 25% daily noise, weekly and ±35% seasonal cycles, and rings."""
    day = np.arange(days)
    flag_rate = 0.01 * random.lognormal(0, 0.25, days) * np.where(day % 7 >= 5, 1.4, 1)
    flag_rate *= np.exp(0.3 * np.sin(2 * np.pi * (day / 120 + random.random())))
    flag_rate = flag_rate.repeat(24)
    for hour in random.integers(24 * days, size=round(12 * days / 365)):
        flag_rate[hour : hour + random.integers(3, 25)] *= random.uniform(3, 10)
    return simulate_hourly_volume(schedule, days, rows_per_day, random, start), flag_rate


def measure_false_alerts(schedule, rows_per_day, random):
    alert_counts, max_seconds = dict.fromkeys(RULES, 0), 0.0
    for bin_weights, null_fraction in zip(
        (SMOOTH_BIN_WEIGHTS, [0.97, 0.02, 0.01], [0.5, 0.3, 0.1, 0.1]), (0, 0.1, 0.01), strict=True
    ):
        start = MONDAY + 24 * int(random.integers(7))
        counts = simulate_counts(
            *simulate_healthy_traffic(schedule, rows_per_day, 365, random, start),
            random,
            bin_weights,
            null_fraction,
            start,
        )
        start_time = time.process_time()
        for name, rule in RULES.items():
            alert_counts[name] += len(run_rule_with_reference(rule, counts, MODEL, Period(start, start + 24 * 365)))
        max_seconds = max(max_seconds, time.process_time() - start_time)
    return [alert_counts[name] / YEARS for name in RULES], max_seconds


def measure_median_delay(name, schedule, rows_per_day, random):
    """Return the hours until the rule `name` fires after scores become constant, flags stop or rows stop."""
    delays = []
    for onset in 24 * 35 + random.integers(168, size=5):
        rows, flag_rate = simulate_healthy_traffic(schedule, rows_per_day, 75, random, MONDAY)
        bin_weights = np.tile(SMOOTH_BIN_WEIGHTS, (len(rows), 1))
        {"scores": bin_weights[:, 1:], "flag rate": flag_rate, "stalled": rows}[name][onset:] = 0
        counts = simulate_counts(rows, flag_rate, random, bin_weights)
        episodes = run_rule_with_reference(RULES[name], counts, MODEL, Period(MONDAY, MONDAY + len(rows)))
        firing = [floor_to_hour(alert.since) - MONDAY - onset for alert in episodes if alert.until is None]
        delays.append(firing[0] if firing else np.inf)
    return np.median(delays)


def main():
    random = np.random.default_rng(0)
    print(f"{'':27}false alerts a year{'':11}median hours to fire{'':10}CPU s a year")
    print(f"{'':25}" + "".join(f"{name:>10}" for name in [*RULES, *RULES]))
    all_rates = []
    for schedule, rows_per_day in itertools.product(SCHEDULES, VOLUMES):
        rates, seconds = measure_false_alerts(schedule, rows_per_day, random)
        delays = [measure_median_delay(name, schedule, rows_per_day, random) for name in RULES]
        all_rates.append(rates)
        cells = [f"{flag_rate:10.1f}" for flag_rate in rates] + [f"{delay:10.0f}" for delay in delays]
        print(f"{schedule:16}{rows_per_day:9}{''.join(cells)}{seconds:10.2f}")
    print(f"{'mean':25}" + "".join(f"{flag_rate:10.2f}" for flag_rate in np.mean(all_rates, axis=0)))


if __name__ == "__main__":
    main()
