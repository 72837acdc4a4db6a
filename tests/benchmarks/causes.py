"""How often the diagnosis identifies the cause of a collapse.

python -m tests.benchmarks.causes [RUNS]
"""

import sys
import time
from collections import Counter

import numpy as np

from monitor.results import CAUSES
from tests.support.rule_runner import explain_fault, make_rule_context
from tests.support.simulation import (
    convert_to_three_classes,
    make_three_class_model,
    make_two_class_model,
    simulate_fault,
)

SETTINGS = {
    "140 positives": {},
    "140, very few false positives": {"separation": 4.1, "prior": 0.01},
    "200 in three weeks, false negatives 7 days late": {"unflagged_lag_days": 7, "days": 21, "positives": 200},
    "140 in one week, false negatives 7 days late": {"unflagged_lag_days": 7},
    "140, three classes": {},
    "35 positives": {"positives": 35, "days": 2},
}


def main(run_count):
    seconds = []
    for title, settings in SETTINGS.items():
        print(title)
        is_binary = "three classes" not in title
        model = make_two_class_model() if is_binary else make_three_class_model()
        for cause in CAUSES[:-1]:
            if cause == "threshold_changed" and not is_binary:
                continue
            cause_counts = Counter()
            for seed in range(run_count):
                random = np.random.default_rng([seed, CAUSES.index(cause)])
                rows = simulate_fault(cause, random, **settings)
                context = make_rule_context(rows if is_binary else convert_to_three_classes(rows, random), model)
                start_time = time.process_time()
                cause_counts[explain_fault(context).cause] += 1
                seconds.append(time.process_time() - start_time)
            accuracy = cause_counts.pop(cause, 0) / run_count
            errors = ", ".join(f"{count} {name}" for name, count in cause_counts.most_common())
            print(f"  {cause:22}{accuracy:5.0%}  {errors}", flush=True)
    print(f"median CPU time of one explanation, with nothing cached: {1000 * np.median(seconds):.0f} ms")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 40)
