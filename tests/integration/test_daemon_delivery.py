"""A collapse in a PostgreSQL table reaches a webhook by each route, and later resolves."""

from contextlib import ExitStack

from tests.support.daemon import (
    COLLAPSED_DAY,
    HEALTHY_DAY,
    RECOVERED_DAY,
    ROOT,
    DaemonProcess,
    StreamTables,
    get_day_time,
    make_model_config,
    shift_stream_to_now,
    write_config,
)
from tests.support.prometheus import Alertmanager, Prometheus, run_promtool
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

LABELS = {"alertname": "RecallCollapse", "severity": "critical", "model": "fraud", "team": "risk"}


def test_alert_is_delivered_directly_through_alertmanager_and_through_prometheus_rules(tmp_path, postgres):
    # The servers use the system clock, so the stream ends at the current time and the daemon's clock advances to it.
    stream, time_offset = shift_stream_to_now(RECOVERED_DAY)
    tables = StreamTables(postgres.create_database(), stream=stream)
    tables.write_until(get_day_time(HEALTHY_DAY) + time_offset)
    with ExitStack() as stack:
        direct, routed, forwarded = hooks = [stack.enter_context(Webhook()) for _ in range(3)]
        direct_alertmanager, rules_alertmanager = (
            stack.enter_context(Alertmanager(hook.url)) for hook in (routed, forwarded)
        )
        notify = {"webhook": {"url": direct.url}, "alertmanager": {"url": direct_alertmanager.url}}
        models = {"fraud": make_model_config(labels={"team": "risk"})}
        config = write_config(tmp_path, tables.url, notify=notify, models=models)
        daemon = stack.enter_context(
            DaemonProcess(tmp_path, "run", "-c", config, now=get_day_time(HEALTHY_DAY) + time_offset)
        )
        rules = [ROOT / "deploy/prometheus/rules.yml"]
        prometheus = stack.enter_context(Prometheus([daemon.address], rules, [f"127.0.0.1:{rules_alertmanager.port}"]))

        [(_, recall)] = wait_until(lambda: prometheus.run_query('recall_monitor_recall{window="7d",class="positive"}'))
        assert recall > 0.75 and not any(hook.get_alerts(**LABELS) for hook in hooks)

        tables.write_until(get_day_time(RECOVERED_DAY) + time_offset)
        daemon.set_clock(get_day_time(COLLAPSED_DAY) + time_offset)
        for hook in (direct, forwarded):
            [alert, *_] = wait_until(lambda hook=hook: hook.get_alerts("firing", **LABELS))
            assert "recall" in alert["annotations"]["summary"].lower()
        run_promtool("check", "metrics", stdin=daemon.client.get("/metrics").content)
        wait_until(lambda: routed.get_alerts("firing", **LABELS))
        assert not any(hook.get_alerts("resolved", **LABELS) for hook in hooks)

        daemon.set_clock(get_day_time(RECOVERED_DAY) + time_offset)
        for hook in hooks:
            wait_until(lambda hook=hook: hook.get_alerts("resolved", **LABELS))
