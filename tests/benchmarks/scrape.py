"""CPU time of a scrape of 100 models, each at the limit on series."""

import gzip
import statistics
import time

from monitor.results import Snapshot
from monitor.views.prometheus import render_exposition, render_model_series
from monitor.views.prometheus.daemon_metrics import DaemonHealth, ModelHealth
from tests.support.evaluations import NOW, make_full_evaluation


def format_median_cpu_time(function, inputs):
    times = []
    for argument in inputs:
        start = time.process_time()
        function(argument)
        times.append(time.process_time() - start)
    return f"{1000 * statistics.median(times):.1f} ms"


def main():
    slices = {column: [f"value-{n}" for n in range(100)] for column in ("region", "product", "version")}
    evaluation = make_full_evaluation(days=(1, 7, 28, 29), slices=slices, points=25)
    snapshots = [Snapshot(f"model-{n}", evaluation, last_success_time=NOW) for n in range(100)]
    rendered_series = [render_model_series(snapshot) for snapshot in snapshots]
    health = DaemonHealth({snapshot.name: ModelHealth(60, 1, 0, 10) for snapshot in snapshots})

    def render_scrape(_=None):
        return render_exposition(rendered_series, health, NOW)

    print("one model's lines, once a tick:", format_median_cpu_time(render_model_series, snapshots))
    series_count = render_scrape().count(b"\nrecall_monitor_")
    print(
        f"a scrape of {series_count:,} series, {len(render_scrape()) / 1e6:.1f} MB:",
        format_median_cpu_time(render_scrape, range(21)),
    )
    print(
        "the same, gzipped:",
        format_median_cpu_time(lambda _: gzip.compress(render_scrape(), compresslevel=1), range(21)),
    )


if __name__ == "__main__":
    main()
