"""Unusual slice values, from the source to every output and through a PostgreSQL state store."""

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.daemon import (
    COLLAPSED_DAY,
    DaemonProcess,
    StreamTables,
    get_day_time,
    make_model_config,
    write_config,
)
from tests.support.receivers import Webhook
from tests.support.servers import wait_until

NAMES = {"(other)": r"\(other)", "a\0b": "a\0b", None: "(null)", "(null)": r"\(null)", "": "", "(empty)": "(empty)"}
NAMES |= {"a": "a", "a ": "a ", "a\0c": "a\0c"}


@pytest.mark.parametrize("collapsed_value", ["(other)", "a\0b"], ids=["other", "nul"])
def test_each_value_is_distinct_in_every_output_and_alerts_once(tmp_path, postgres, collapsed_value):
    tables = StreamTables(f"sqlite:///{tmp_path}/source.db")
    rows, values = tables.rows, np.array(list(NAMES), object)
    indexes = rows["id"].to_numpy() % len(values)
    is_collapsed = (indexes == list(NAMES).index(collapsed_value)) & (rows["scored_at"] >= get_day_time(32).timestamp())
    rows["score"] = np.where((rows["label"] == 1) & ~is_collapsed, 0.9, rows["score"].clip(upper=0.4))
    tables.write_until(get_day_time(COLLAPSED_DAY))
    with tables.connect() as connection:
        regions = zip(values[indexes].tolist(), rows["id"].tolist(), strict=True)
        connection.executemany("UPDATE fraud_scores SET region = ? WHERE id = ?", regions)

    with Webhook() as receiver:
        config = write_config(
            tmp_path,
            tables.url,
            models={"fraud": make_model_config(slices=["region"], windows=["7d"])},
            state={"url": postgres.create_database()},
            notify={"webhook": [{"url": receiver.url}]},
        )
        for _ in range(2):
            with DaemonProcess(tmp_path, "run", "-c", config, now=get_day_time(COLLAPSED_DAY)) as daemon:
                daemon.wait_for_ticks()
                wait_until(lambda: receiver.get_alerts(alertname="RecallCollapse"))
                report, metrics = daemon.get_report(), daemon.client.get("/metrics").text
                page = daemon.client.get("/", params={"model": "fraud"}).text
                assert not [line for line in daemon.read_logs() if line["level"] == "error"]
        alerted_values = [
            alert["labels"].get("slice_value") for alert in receiver.get_alerts(alertname="RecallCollapse")
        ]

    assert alerted_values == [NAMES[collapsed_value]]
    window = report["windows"]["7d"]
    with tables.connect() as connection:
        expected = connection.execute(
            "SELECT region, COUNT(*) FROM fraud_scores WHERE scored_at >= UNIXEPOCH(?) AND scored_at < UNIXEPOCH(?) "
            "GROUP BY region",
            (window["from"], window["to"]),
        ).fetchall()
    actual = {name: metrics["rows"] for name, metrics in window["slices"]["region"].items()}
    assert actual == {NAMES[value]: row_count for value, row_count in expected}
    families = {family.name: family.samples for family in text_string_to_metric_families(metrics)}
    samples = [sample for sample in families["recall_monitor_slice_recall"] if sample.labels["window"] == "7d"]
    assert sorted(sample.labels["slice_value"] for sample in samples) == sorted(NAMES.values())
    assert "\0" not in page + daemon.stderr.read_text()
    assert all(text in page for text in (r"\(other)", r"a\x00b", r"a\x00c", "<th>(null)", r"<th>\(null)"))
