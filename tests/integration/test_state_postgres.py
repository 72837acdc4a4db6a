import os
import signal
from contextlib import contextmanager

import psycopg
import pytest

from monitor.config.daemon import State
from monitor.errors import StateError
from monitor.state import postgres as backend
from monitor.state.store import OutboxMessage, StateStore, load_read_only
from tests.state.contract import CHANGED_COUNTS, COUNTS, DELETION, FIRING_STATE, StoreContract, save_model
from tests.state.unwritable_contract import UnwritableStoreContract
from tests.support.alerting import NOW, make_alert_state, make_sync_result
from tests.support.postgres import Postgres
from tests.support.stores import assert_same_counts


@pytest.fixture
def state(postgres):
    return State(url=postgres.create_database())


class TestPostgres(StoreContract):
    def execute_sql(self, state, statement):
        with psycopg.connect(state.url.get_secret_value(), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    @contextmanager
    def hold_write_lock(self, state):
        with psycopg.connect(state.url.get_secret_value()) as connection:
            connection.execute("LOCK recall_monitor_journal")  # late in the transaction
            yield

    def test_a_database_can_be_shared(self, state):
        self.execute_sql(state, "CREATE TABLE alembic_version AS SELECT 'theirs' AS version_num; CREATE SCHEMA second")
        assert load_read_only(state, "fraud") is None
        assert self.execute_sql(state, "SELECT 1 FROM pg_tables WHERE tablename LIKE 'recall%'") == []
        second = State(url=state.url.get_secret_value() + "?options=-csearch_path%3Dsecond")
        with StateStore(state) as one, StateStore(second) as other:
            save_model(one, FIRING_STATE)
            assert other.load_model("fraud") is None
        assert self.execute_sql(state, "SELECT * FROM alembic_version") == [("theirs",)]

    def test_a_frozen_server_is_hung_up_on(self, state, monkeypatch):
        monkeypatch.setattr(backend, "STATEMENT_TIMEOUT_SECONDS", 2.0)
        with StateStore(state) as store:
            ours = "application_name = 'recall-monitor' AND datname = current_database()"
            query = f"SELECT pid FROM pg_stat_activity JOIN pg_locks USING (pid) WHERE {ours}"
            pid = self.execute_sql(state, query + " AND locktype = 'advisory'")[0][0]
            os.kill(pid, signal.SIGSTOP)  # one process of this test's own server
            try:
                with pytest.raises(StateError):
                    save_model(store, FIRING_STATE)
            finally:
                os.kill(pid, signal.SIGCONT)
            store.run_maintenance(NOW)
        assert load_read_only(state, "fraud").alerts == FIRING_STATE


class TestReadOnlyDatabase(UnwritableStoreContract):
    @pytest.fixture
    def reject_writes(self, postgres, state):
        """Sessions keep the setting that they started with, so recovery requires a new connection."""

        @contextmanager
        def make_read_only():
            alter = f"ALTER DATABASE {state.resolved_url.database}"
            with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
                connection.execute(f"{alter} SET default_transaction_read_only = on")
                yield
                connection.execute(f"{alter} RESET default_transaction_read_only")

        return make_read_only


def test_a_restart_of_the_database_loses_neither_the_lock_nor_a_write():
    with Postgres() as server, StateStore(state := State(url=server.get_url(), password="s3cr3t")) as store:
        save_model(store, make_alert_state(0), make_sync_result(COUNTS, rebuilt=True))
        server.stop()
        with pytest.raises(StateError) as failure:
            save_model(
                store,
                FIRING_STATE,
                make_sync_result(CHANGED_COUNTS, DELETION),
                messages=[OutboxMessage(1, "key", "{}")],
            )
        assert "s3cr3t" not in str(failure.value)
        server.start()
        store.run_maintenance(NOW)
        with pytest.raises(StateError, match="another daemon"):
            StateStore(state)
        assert (load_read_only(state, "fraud").alerts, len(store.load_messages())) == (FIRING_STATE, 1)
        assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)

        server.stop()
        server.start()
        with StateStore(state) as quicker:
            save_model(quicker, make_alert_state(7), make_sync_result(COUNTS, rebuilt=True))
            with pytest.raises(StateError, match="another daemon"):
                save_model(store, make_alert_state(2), make_sync_result(CHANGED_COUNTS))
        store.run_maintenance(NOW)
        assert load_read_only(state, "fraud").alerts == make_alert_state(2)
        assert_same_counts(load_read_only(state, "fraud").counts, CHANGED_COUNTS)
