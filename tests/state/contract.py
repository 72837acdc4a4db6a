"""Tests for every backend. A subclass provides the fixture `state`, and `execute_sql` and `hold_write_lock`."""

import subprocess
import sys
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from monitor.alerts.state import PredictionsStalledState, RuleStates
from monitor.counts import Counts, CountsChange, CountTables, Layout
from monitor.demo.stream import Stream
from monitor.errors import StateError
from monitor.state import journal, schema
from monitor.state.store import (
    NotifiedReceivers,
    OutboxMessage,
    StateStore,
    load_read_only,
    open_write_transaction,
    request_rebaseline,
)
from monitor.time_utils import SECONDS_PER_HOUR, Period, floor_to_hour
from tests.support.alerting import CURSOR, NOW, make_alert_state, make_episode, make_sync_result
from tests.support.rows import aggregate_rows, make_model
from tests.support.stores import assert_same_counts

MODEL = make_model(slices=["region"])
ROWS = Stream(days=5, rows_per_day=150, prior=0.1, flagged_lag_hours=3, unflagged_lag_hours=20).generate_rows()
COUNTS = aggregate_rows(ROWS, MODEL)
START_HOUR = COUNTS.span.start
CHANGED_COUNTS = COUNTS.apply_change(DELETION := CountsChange(cleared_period=Period(START_HOUR + 30, START_HOUR + 33)))
FIRING_STATE = make_alert_state(1, make_episode())


def save_model(store, alerts, *sync_results, messages=(), model="fraud"):
    store.stage_update(model, alerts, NotifiedReceivers(), messages, sync_results)
    store.commit(model)


def aggregate_to_tables(rows):
    return CountTables.from_sum(list(aggregate_rows(rows, MODEL, layout=COUNTS.layout).days.values()))


class StoreContract:
    def test_everything_survives_a_restart(self, state):
        unusual_episode = make_episode(-9, -3, slice_key=("région", "a\x00'\"<b>\n\ud800"))
        alerts = replace(
            make_alert_state(1, unusual_episode, make_episode()),
            rule_states=RuleStates(predictions_stalled=PredictionsStalledState(weekly_profile=[0.1, float("inf")])),
        )
        counts = replace(COUNTS, unassigned_row_counts={"future": 3})
        with StateStore(state) as store:
            assert store.load_model("fraud") is None
            sync_result = make_sync_result(counts, rebuilt=True)
            save_model(store, alerts, sync_result, messages=[OutboxMessage(1, "key", "{}")])
            save_model(store, alerts)
        with StateStore(state) as store:
            saved = store.load_model("fraud")
            assert store.load_messages() == [OutboxMessage(1, "key", "{}")]
        assert (saved.alerts, saved.cursor) == (alerts, CURSOR)
        assert (saved.counts.layout, saved.counts.unassigned_row_counts) == (
            counts.layout,
            counts.unassigned_row_counts,
        )
        assert_same_counts(saved.counts, counts)

    @pytest.mark.parametrize("seed", range(2))
    def test_counts_survive_any_sequence_of_changes_restarts_and_compactions(self, state, seed, monkeypatch):
        monkeypatch.setattr(journal, "MAX_JOURNAL_ENTRIES", 12)
        random = np.random.default_rng(seed)
        hours = (ROWS["scored_at"] // SECONDS_PER_HOUR).to_numpy()
        unlabelled_rows = ROWS.assign(label=np.nan)
        rows, counts = unlabelled_rows.copy(), aggregate_rows(unlabelled_rows, MODEL, layout=COUNTS.layout)
        store = StateStore(state)
        save_model(store, FIRING_STATE, make_sync_result(counts, rebuilt=True))
        for _ in range(24):
            if random.random() < 0.5:  # labels arrive
                labelled_index = rows.index[(random.random(len(rows)) < 0.05) & rows["label"].isna()]
                change = CountsChange(
                    CountTables.from_sum(
                        [
                            aggregate_to_tables(rows.loc[labelled_index]).negate_sums(),
                            aggregate_to_tables(ROWS.loc[labelled_index]),
                        ]
                    )
                )
                rows.loc[labelled_index, "label"] = ROWS.loc[labelled_index, "label"]
            else:  # some hours are recounted, and have lost rows
                period = Period(first := START_HOUR + int(random.integers(110)), first + int(random.integers(1, 30)))
                is_in_period = (hours[rows.index] >= period.start) & (hours[rows.index] < period.end)
                is_kept = ~is_in_period | (random.random(len(rows)) < 0.9)
                change, rows = (
                    CountsChange(aggregate_to_tables(rows[is_in_period & is_kept]), period),
                    rows[is_kept].copy(),
                )
            counts = counts.apply_change(change)
            save_model(store, FIRING_STATE, make_sync_result(counts, change))
            if random.random() < 0.15:
                store.close()
                store = StateStore(state)
                counts = store.load_model("fraud").counts
        store.close()
        assert_same_counts(load_read_only(state, "fraud").counts, aggregate_rows(rows, MODEL, layout=COUNTS.layout))
        assert self.execute_sql(state, "SELECT count(*) FROM recall_monitor_journal")[0][0] <= 12

    def test_a_small_change_is_appended_to_the_journal(self, state):
        with StateStore(state) as store:
            save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True))
            blobs = self.execute_sql(state, "SELECT day, cells FROM recall_monitor_days ORDER BY day")
            save_model(store, FIRING_STATE, make_sync_result(CHANGED_COUNTS, DELETION))
            assert self.execute_sql(state, "SELECT day, cells FROM recall_monitor_days ORDER BY day") == blobs
            assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)

    def test_a_rebuild_deletes_the_old_days_and_journal(self, state):
        with StateStore(state) as store:
            save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True))
            save_model(store, FIRING_STATE, make_sync_result(CHANGED_COUNTS, DELETION))
            save_model(store, FIRING_STATE, make_sync_result(Counts(Layout()), rebuilt=True))
        assert_same_counts(load_read_only(state, "fraud").counts, Counts(Layout()))

    def test_a_store_restored_from_an_older_copy_is_rewritten_completely(self, state):
        with StateStore(state) as store:
            save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True))
            self.execute_sql(state, "UPDATE recall_monitor_models SET stamp = 'older'")
            self.execute_sql(state, "DELETE FROM recall_monitor_days")
            save_model(store, FIRING_STATE, make_sync_result(CHANGED_COUNTS, DELETION))
        assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)

    def test_damaged_counts_are_read_again_but_the_alerts_are_kept(self, state):
        with StateStore(state) as store:
            save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True))
        self.execute_sql(state, "UPDATE recall_monitor_days SET cells = substr(cells, 1, 500)")
        with StateStore(state) as store:
            saved = store.load_model("fraud")
            assert (saved.counts, saved.cursor, saved.alerts) == (None, None, FIRING_STATE)
            save_model(store, FIRING_STATE, make_sync_result(CHANGED_COUNTS, rebuilt=True))
        assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)

    def test_a_locked_store_fails_promptly_and_loses_nothing(self, state):
        with StateStore(state) as store:
            save_model(store, make_alert_state(0), make_sync_result(COUNTS, rebuilt=True))
            with self.hold_write_lock(state), pytest.raises(StateError, match="lock"):
                save_model(
                    store,
                    FIRING_STATE,
                    make_sync_result(CHANGED_COUNTS, DELETION),
                    messages=[OutboxMessage(1, "key", "{}")],
                )
            assert (load_read_only(state, "fraud").alerts, store.load_messages()) == (make_alert_state(0), [])
            final_counts = CHANGED_COUNTS.apply_change(
                second_deletion := CountsChange(cleared_period=Period(START_HOUR + 80, START_HOUR + 90))
            )
            save_model(store, FIRING_STATE, make_sync_result(final_counts, second_deletion))
            assert store.load_messages() == [OutboxMessage(1, "key", "{}")]
        assert_same_counts(load_read_only(state, "fraud").counts, final_counts)

    def test_one_daemon_owns_the_store_until_its_process_dies(self, state):
        script = (
            "import sys; from monitor.config.daemon import State; from monitor.state.store import StateStore; "
            "store = StateStore(State(url=sys.argv[1])); print('alembic' in sys.modules, flush=True); input()"
        )
        StateStore(state).close()
        command = [sys.executable, "-c", script, state.resolved_url.render_as_string(hide_password=False)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
            assert owner.stdout.readline() == "False\n"  # a current store needs no Alembic
            with pytest.raises(StateError, match="in use by another daemon"):
                StateStore(state)
            owner.kill()
        StateStore(state).close()

    def test_a_store_of_a_newer_release_is_refused(self, state):
        StateStore(state).close()
        self.execute_sql(state, "UPDATE recall_monitor_version SET version_num = '9999'")
        for open_store in (
            StateStore,
            lambda config: load_read_only(config, "fraud"),
            lambda config: request_rebaseline(config, "m", DELETION.cleared_period, NOW),
        ):
            with pytest.raises(StateError, match="newer release"):
                open_store(state)
        assert self.execute_sql(state, "SELECT * FROM recall_monitor_version") == [("9999",)]

    def test_the_migrations_create_the_tables_that_the_code_expects(self, state):
        with open_write_transaction(state) as connection:
            context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE_NAME})
            assert compare_metadata(context, schema.metadata) == []

    def test_the_latest_rebaseline_request_is_readable_with_and_without_a_daemon(self, state):
        period = Period(floor_to_hour(NOW) - 252, floor_to_hour(NOW) - 12)
        assert load_read_only(state, "fraud") is None
        request_rebaseline(state, "fraud", period, NOW)
        first = load_read_only(state, "fraud").rebaseline_request
        assert (first.period, first.requested_at) == (period, NOW)
        with StateStore(state) as store:
            save_model(store, FIRING_STATE)
            assert (store.load_rebaseline_request("fraud"), store.load_rebaseline_request("other")) == (first, None)
            request_rebaseline(state, "fraud", period, NOW)
            saved = load_read_only(state, "fraud")
            assert saved.alerts == FIRING_STATE
            assert store.load_rebaseline_request("fraud") == saved.rebaseline_request != first

    def test_a_removed_model_is_kept_for_30_days(self, state):
        with StateStore(state) as store:
            for model in ("kept", "readded", "removed"):
                save_model(store, FIRING_STATE, make_sync_result(COUNTS, rebuilt=True), model=model)
                save_model(store, FIRING_STATE, make_sync_result(CHANGED_COUNTS, DELETION), model=model)
            for model in ("removed", "never-run"):
                request_rebaseline(state, model, DELETION.cleared_period, NOW)
            for day, models in [(0, ["kept"]), (29, ["kept", "readded"]), (30, ["kept"])]:
                store.retain_models(models)
                store.run_maintenance(NOW + timedelta(days=day))
            assert load_read_only(state, "removed").counts
            store.run_maintenance(NOW + timedelta(days=31))
        names = {
            name
            for table in schema.PER_MODEL_TABLES
            for (name,) in self.execute_sql(state, f"SELECT model FROM {table.name}")
        }
        assert names == {"kept", "readded"}
