"""One model's pipeline on a SQLite source, with an injected clock and no threads."""

import shutil
from contextlib import ExitStack
from copy import copy
from dataclasses import replace
from datetime import timedelta

import numpy as np

from monitor import pipeline
from monitor.alerts.state import AlertState
from monitor.config import load_config
from monitor.errors import MonitorError
from monitor.notify.notifier import Notifier
from monitor.results import Snapshot
from monitor.sources import sync
from monitor.sources.sql.database import Database
from monitor.state.store import StateStore, load_read_only
from monitor.time_utils import SECONDS_PER_HOUR
from tests.support.daemon import COLLAPSE_STREAM, StreamTables, get_day_time, make_model_config, write_config

COLLAPSING_STREAM = replace(COLLAPSE_STREAM, rows_per_day=200, prior=0.2)
HEALTHY_STREAM = replace(COLLAPSING_STREAM, days=75, incidents=())


def get_timestamp(day_number):
    return int(get_day_time(day_number).timestamp())


class Deployment(ExitStack):
    """The table `stream` holds every row; `load_rows` copies them to `fraud_scores` and `fraud_labels`.

    `template` is a closed Deployment whose last tick succeeded. The new one continues from a copy of its files, as if
    it had run that tick itself. `sections` are top-level sections of the config.
    """

    def __init__(self, directory, stream=HEALTHY_STREAM, source=None, *, template=None, **sections):
        super().__init__()
        self.directory, self.prediction_table = directory, "fraud_scores"
        self._sections = {"source": source, **sections}
        url = f"sqlite:///{directory}/rows.db"
        if template:
            shutil.copytree(template.directory, directory, dirs_exist_ok=True)
            self.tables, self.now, self.loaded_until = copy(template.tables), template.now, template.loaded_until
            self.tables.url = url
        else:
            self.tables, self.now, self.loaded_until = StreamTables(url, stream=stream), get_day_time(0), 0
            with self.tables.connect() as connection:
                self.tables.rows.astype({"region": str}).to_sql("stream", connection, index=False)
        self.config = self._load_config({})
        self.store = self.enter_context(StateStore(self.config.state))
        self.notifier = Notifier(self.store, self.config, lambda: self.now)
        self.callback(self.notifier.close)
        self.restart()
        if template:
            self.snapshot = template.snapshot
            self.state.past_has_changed, self.state.recounted_model = False, self.context.model

    def _load_config(self, model_settings):
        model = make_model_config(**{"windows": ["1d"]} | model_settings)  # each window adds to the cost of a tick
        model["predictions"] = model["predictions"] | {"table": self.prediction_table}
        if "query" in model["predictions"]:
            del model["predictions"]["table"]
        return load_config(write_config(self.directory, self.tables.url, models={"fraud": model}, **self._sections))

    def _create_context(self):
        database = self.enter_context(Database(self.config.sources["db"]))
        return pipeline.TickContext(
            name="fraud",
            config=self.config,
            model=self.config.models["fraud"],
            notifier=self.notifier,
            run_query=lambda query: query(database),
        )

    def reload_config(self, **model_settings):
        self.config = self._load_config(model_settings)
        self.context = self._create_context()

    def restart(self):
        """Discard everything that is not in the state store."""
        self.context, self.state = self._create_context(), pipeline.TickState(alerts=self.load_alerts())
        self.snapshot = Snapshot(name="fraud", evaluation=None, episodes=self.state.alerts.episodes)
        pipeline.restore_counts(self.context, self.state)

    def execute_sql(self, *statements):
        self.tables.execute(*statements)

    def copy_rows(self, predictions="0", outcomes="0"):
        """Insert the stream's rows that satisfy these SQL conditions."""
        self.execute_sql(
            f"INSERT OR IGNORE INTO {self.prediction_table} "
            f"SELECT id, scored_at, score, region FROM stream WHERE {predictions}",
            f"INSERT OR IGNORE INTO fraud_labels SELECT id, label, labelled_at FROM stream WHERE {outcomes}",
        )

    def load_rows(self, until, condition="1"):
        """Append the rows and outcomes dated from the last call to the datetime `until`."""
        start, end = self.loaded_until, int(until.timestamp())
        self.copy_rows(
            *(f"{time} >= {start} AND {time} < {end} AND {condition}" for time in ("scored_at", "labelled_at"))
        )
        self.loaded_until = max(start, end)

    def run_tick(self, day_number=None, *, loads_rows=True):
        """Tick at `day_number`, or a minute after the last tick."""
        self.now = get_day_time(day_number) if day_number else self.now + timedelta(minutes=1)
        if loads_rows:
            self.load_rows(self.now)
        self._execute_tick()
        return self.snapshot

    def _execute_tick(self):
        try:
            evaluation = pipeline.run_tick(self.context, self.state, self.now)
        except MonitorError as error:
            self._record_failure(error)
        else:
            self.snapshot = Snapshot(name="fraud", evaluation=evaluation, episodes=self.state.alerts.episodes)

    def _record_failure(self, error):
        pipeline.record_failure(self.context, self.state, str(error), self.now)
        self.snapshot = replace(self.snapshot, error=str(error), episodes=self.state.alerts.episodes)

    def run_audit_round(self, *, loads_rows=True):
        """Audit until every hour has been compared with the source or an audit fails, then tick."""
        started_at = self.now = self.now + timedelta(minutes=1)
        for _ in range(200):
            audit_age_seconds = sync.get_audit_age_seconds(self.state.sync_result, self.now)
            if self.snapshot.error or audit_age_seconds <= (self.now - started_at).seconds:
                return self.run_tick(loads_rows=loads_rows)
            try:
                pipeline.run_audit(self.context, self.state, self.now)
            except MonitorError as error:
                self._record_failure(error)
            self.now += timedelta(seconds=5)
        raise AssertionError("the audit round did not finish in 200 steps")

    def load_alerts(self):
        alerts, _ = self.store.load_alert_states().get("fraud", (AlertState(), None))
        return alerts

    def get_counts(self):
        return load_read_only(self.config.state, "fraud").counts

    def get_firing_names(self):
        """Also asserts that the snapshot and the state store have the same firing alerts."""
        keys = {alert.key for alert in self.snapshot.firing_alerts}
        assert keys == load_read_only(self.config.state, "fraud").alerts.firing_alerts.keys()
        return {key.name for key in keys}

    def get_pages(self):
        return [alert for alert in self.snapshot.episodes if alert.severity == "critical"]

    def count_confusion(self, period):
        """`[label, decision]` in the stored counts."""
        labels, confusion = self.get_counts().get_labels(period), np.zeros((3, 2), int)
        np.add.at(confusion, (labels["label"], labels["decision"]), labels["row_count"])
        return confusion[:2].tolist()

    def query_confusion(self, period, table=None):
        """`[label, decision]` by a direct count of `table`, or of the source's tables."""
        table = table or f"{self.prediction_table} JOIN fraud_labels USING (id)"
        confusion = np.zeros((2, 2), int)
        with self.tables.connect() as connection:
            for label, is_flagged, row_count in connection.execute(
                f"SELECT label, score > 0.5, COUNT(*) FROM {table} WHERE labelled_at < {self.now.timestamp()} "
                f"AND scored_at >= {period.start * SECONDS_PER_HOUR} "
                f"AND scored_at < {period.end * SECONDS_PER_HOUR} GROUP BY 1, 2"
            ):
                confusion[label, is_flagged] = row_count
        return confusion.tolist()
