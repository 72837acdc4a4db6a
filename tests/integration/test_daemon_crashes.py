import random
import time
from dataclasses import replace
from datetime import datetime

from monitor.config import load_config
from monitor.demo.stream import Incident
from monitor.state.store import load_read_only
from tests.support.daemon import (
    COLLAPSE_STREAM,
    DaemonProcess,
    StreamTables,
    assert_counts_are_exact,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

KILL_COUNT = 50
INCIDENTS = (Incident(33, 37, separation=1.5), Incident(44, 48, shift=-8))


def test_fifty_sigkills_cause_no_data_loss_and_no_false_resolution(tmp_path, postgres):
    rng = random.Random(5)
    tables = StreamTables(postgres.create_database(), stream=replace(COLLAPSE_STREAM, incidents=INCIDENTS))
    with Webhook() as webhook:
        webhook.status = lambda _: rng.choice([200, 200, 500])
        models = {"fraud": make_model_config(every="50ms", slices=["region"])}  # most kills interrupt a tick
        config = write_config(tmp_path, tables.url, notify={"webhook": {"url": webhook.url}}, models=models)
        state, stored_firing = load_config(config).state, set()
        daemon = DaemonProcess(tmp_path, "run", "-c", config)
        for kill_index in range(KILL_COUNT):
            now = get_day_time(30.5 + kill_index / 2)
            tables.write_until(now)
            daemon.set_clock(now)
            row_id = rng.randrange(18_000)
            tables.execute(
                f"UPDATE fraud_labels SET label = 1 - label WHERE id = {row_id}",
                f"DELETE FROM fraud_scores WHERE id = {row_id + 1}",
            )
            with daemon:
                started = time.monotonic()
                if kill_index % 5 == 4:
                    wait_until(lambda: daemon.get_gauge("ticks_total"))
                    first_tick_seconds = time.monotonic() - started
                elif kill_index:
                    wait_until(lambda: daemon.client.get("/-/ready").is_success)
                time.sleep(rng.uniform(0, 1.5 if kill_index < 5 else first_tick_seconds / 4))
                daemon.kill()
            saved = load_read_only(state, "fraud")
            stored_firing |= {(key.name, a.since) for key, a in (saved.alerts.firing_alerts if saved else {}).items()}

        webhook.status = 200
        with daemon:
            daemon.wait_for_ticks()
            wait_until(lambda: daemon.get_gauge("outbox_pending") == 0)
            wait_until(
                lambda: assert_counts_are_exact(config, get_day_time(30.51 + kill_index / 2)), timeout_seconds=120
            )

    def get_notified(status, field):
        return {(a["labels"]["alertname"], datetime.fromisoformat(a[field])) for a in webhook.get_alerts(status)}

    episodes = load_read_only(state, "fraud").alerts.episodes
    collapses = [alert for alert in episodes if alert.key.name == "RecallCollapse"]
    assert len(collapses) == len(INCIDENTS)
    for collapse, incident in zip(collapses, INCIDENTS, strict=True):
        assert get_day_time(incident.first_day) < collapse.since < get_day_time(incident.last_day) < collapse.until
        assert ("RecallCollapse", collapse.since) in stored_firing
    assert stored_firing <= get_notified("firing", "startsAt") <= {(a.key.name, a.since) for a in episodes}
    resolved_episodes = [alert for alert in episodes if alert.until]
    expected_resolved = {(a.key.name, a.until) for a in resolved_episodes if (a.key.name, a.since) in stored_firing}
    assert expected_resolved <= get_notified("resolved", "endsAt") <= {(a.key.name, a.until) for a in resolved_episodes}
