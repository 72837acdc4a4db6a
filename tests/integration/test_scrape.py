"""The exposition, as parsed by promtool and stored by Prometheus."""

import threading
from datetime import timedelta
from wsgiref.simple_server import make_server

from monitor.notify.outbox import ReceiverStatus
from monitor.results import Alert, AlertKey, Explanation, Snapshot
from monitor.views.prometheus import METRICS_CONTENT_TYPE, render_exposition, render_model_series
from monitor.views.prometheus.daemon_metrics import DaemonHealth, ModelHealth
from tests.support.evaluations import NOW, make_full_evaluation
from tests.support.prometheus import Prometheus, run_promtool
from tests.support.servers import wait_until

SPECIAL_STRINGS = ['"} 1\nup{a="', "back\\slash\\", "<script>", "Zürich 東京 🙂", "a\rb\tc\x00\u2028", " ", ""]


def render_sample_exposition(now=NOW):
    key = AlertKey("RecallCollapse", "positive", ("shop", SPECIAL_STRINGS[0]))
    alert = Alert(key, Explanation("\n".join(SPECIAL_STRINGS) * 100, "Look.", "one_slice"), NOW, severity="critical")
    snapshots = [
        Snapshot("two", make_full_evaluation(slices={"shop": SPECIAL_STRINGS}), (alert,), (("team", "risk"),)),
        Snapshot(SPECIAL_STRINGS[0], make_full_evaluation(["ok", *SPECIAL_STRINGS[:5]])),
        Snapshot("starting", None),
    ]
    return render_exposition(
        [*map(render_model_series, snapshots)],
        DaemonHealth({"two": ModelHealth(60)}, {SPECIAL_STRINGS[0]: ReceiverStatus(name=SPECIAL_STRINGS[0])}),
        now,
    )


def test_promtool_accepts_the_exposition():
    for text in (
        render_sample_exposition(),
        render_sample_exposition(NOW + timedelta(days=1)),
        render_exposition([], DaemonHealth(), NOW),
    ):
        run_promtool("check", "metrics", stdin=text)


def test_prometheus_stores_every_series_with_its_text_intact():
    text = render_sample_exposition()

    def serve_metrics(_, start_response):
        start_response("200 OK", [("Content-Type", METRICS_CONTENT_TYPE)])
        return [text]

    with make_server("127.0.0.1", 0, serve_metrics) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with Prometheus([f"127.0.0.1:{server.server_port}"]) as prometheus:
            slices = wait_until(lambda: prometheus.run_query('recall_monitor_slice_recall{window="7d"}'))
            stored = prometheus.run_query('{__name__=~"recall_monitor_.+"}')
        server.shutdown()
    assert {labels.get("slice_value", "") for labels, _ in slices} == set(SPECIAL_STRINGS)
    assert len(stored) == text.count(b"\nrecall_monitor_")
