"""CPU time and size of each view, small and large. Run with `python -m tests.benchmarks.views`."""

import statistics
import time
from copy import deepcopy
from dataclasses import replace

import numpy as np

from monitor.views.html import render_status_page
from monitor.views.json import render_report_json
from monitor.views.text import render_report_text
from tests.support.rows import make_model
from tests.views.scenarios import COST_SETTINGS, NOW, evaluate_snapshot, generate_rows, make_collapsed_snapshot


def measure_view(name, view, snapshots):
    seconds = []
    for _ in range(5):
        copies = [replace(snapshot) for snapshot in snapshots]  # as after a tick, so that every cache misses
        start_time = time.process_time()
        byte_count = len(view(copies).encode())
        seconds.append(time.process_time() - start_time)
    first, median = 1000 * seconds[0], 1000 * statistics.median(seconds)
    print(f"{name:<42} first {first:6.0f} ms   median {median:6.0f} ms {byte_count / 1000:10,.0f} kB")


def main():
    rows = generate_rows(rows_per_day=10_000)
    rows["shop"] = np.random.default_rng(0).integers(1000, size=len(rows))
    cases = {
        "1 model": [make_collapsed_snapshot()],
        "1,000 slice values": [evaluate_snapshot("shops", rows, make_model(slices=["shop"], **COST_SETTINGS))],
        "100 models": [replace(deepcopy(make_collapsed_snapshot()), name=f"model-{index}") for index in range(100)],
    }
    for case, snapshots in cases.items():
        measure_view(f"{case}, live page", lambda snapshots: render_status_page(snapshots, NOW, live=True), snapshots)
        measure_view(f"{case}, HTML file", lambda snapshots: render_status_page(snapshots, NOW, live=False), snapshots)
        measure_view(f"{case}, JSON", lambda snapshots: render_report_json(NOW, snapshots), snapshots)
        measure_view(f"{case}, text", render_report_text, snapshots)


if __name__ == "__main__":
    main()
