"""How long `remedies` takes, from start to exit, on SQLite. Run: python -m tests.benchmarks.remedies"""

import os
import sqlite3
import sys
import time
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from tests.support.training_examples import COSTS, simulate_example_rows, write_config

# (row count, prior, number of numeric features). Each case also has two categorical features.
CASES = [(100_000, 0.01, 10), (100_000, 0.2, 38), (2_000_000, 0.001, 10)]


def main():
    for row_count, prior, feature_count in CASES:
        random = np.random.default_rng(0)
        rows = simulate_example_rows(row_count, prior, separation=2, features=feature_count)
        for name, value_count in (("channel", 5), ("shop", 3000)):
            rows[name] = np.char.add("v", random.integers(value_count, size=row_count).astype(str))
        with TemporaryDirectory() as directory:
            with closing(sqlite3.connect(f"{directory}/rows.db")) as connection:
                rows.to_sql("examples", connection, index=False, chunksize=10_000)
            config = write_config(Path(directory, "config.yaml"), "sqlite:///rows.db", rows, costs=COSTS)
            del rows
            for learner in ("logistic", "boosting"):
                command = [sys.executable, "-m", "monitor", "remedies", "-c", config, "--model", "fraud"]
                discard_output = [
                    (os.POSIX_SPAWN_OPEN, descriptor, os.devnull, os.O_WRONLY, 0) for descriptor in (1, 2)
                ]
                start_time = time.monotonic()
                pid = os.posix_spawn(
                    sys.executable, [*command, "--learner", learner], os.environ, file_actions=discard_output
                )
                _, status, usage = os.wait4(pid, 0)
                assert status == 0
                print(
                    f"{row_count:,} rows, {prior:.1%} positive, {feature_count + 2} features, {learner}: "
                    f"{time.monotonic() - start_time:.0f} s, {usage.ru_utime + usage.ru_stime:.0f} s of CPU",
                    flush=True,
                )


if __name__ == "__main__":
    main()
