import sqlite3
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from alembic.script import ScriptDirectory

from monitor.config.daemon import State
from monitor.errors import ConfigError, StateError
from monitor.state.schema import REVISIONS
from monitor.state.store import OutboxMessage, StateStore, load_read_only
from tests.state.contract import COUNTS, FIRING_STATE, StoreContract, save_model
from tests.support.alerting import NOW, make_alert_state, make_sync_result
from tests.support.stores import assert_same_counts


@pytest.fixture
def state(tmp_path):
    return State(url=f"sqlite:///{tmp_path}/the state #1.db")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


class TestSqlite(StoreContract):
    def execute_sql(self, state, statement):
        with closing(sqlite3.connect(state.resolved_url.database, isolation_level=None)) as connection:
            return connection.execute(statement).fetchall()

    @contextmanager
    def hold_write_lock(self, state):
        with closing(sqlite3.connect(state.resolved_url.database)) as connection:
            connection.execute("BEGIN EXCLUSIVE")
            yield

    @pytest.mark.parametrize("journal_mode", ["DELETE", "WAL", "no database"])
    def test_a_file_of_another_application_is_rejected_and_not_modified(self, state, tmp_path, journal_mode):
        if journal_mode == "no database":
            Path(state.resolved_url.database).write_text(r"id,score\n" * 100)
        else:
            self.execute_sql(state, f"PRAGMA journal_mode = {journal_mode}")
            self.execute_sql(state, "CREATE TABLE predictions (id)")
        before = read_files(tmp_path)
        with pytest.raises(StateError, match=r"did not create|not a database"):
            StateStore(state)
        assert read_files(tmp_path) == before

    def test_a_newer_store_is_not_modified(self, state, tmp_path):
        StateStore(state).close()
        self.execute_sql(state, "UPDATE recall_monitor_version SET version_num = '9999'")
        before = read_files(tmp_path)
        with pytest.raises(StateError, match="newer"):
            StateStore(state)
        assert read_files(tmp_path) == before

    def test_threads_blocked_by_a_lock_share_one_timeout(self, state):
        errors = []

        def try_to_save(model):
            barrier.wait()
            try:
                save_model(store, FIRING_STATE, model=model)
            except StateError as error:
                errors.append(str(error))

        barrier = threading.Barrier(20)
        with StateStore(state) as store:
            with self.hold_write_lock(state):
                threads = [threading.Thread(target=try_to_save, args=(f"m{index}",)) for index in range(20)]
                for thread in threads:
                    thread.start()
                for thread in threads:
                    thread.join()
            assert len(errors) == 20 and all("locked" in error for error in errors)
            store.run_maintenance(NOW)
            assert len(store.load_alert_states()) == 20


def test_load_read_only_creates_and_modifies_no_file(state, tmp_path):
    assert load_read_only(state, "fraud") is None
    assert not read_files(tmp_path)
    with StateStore(state) as store:
        save_model(store, FIRING_STATE)
    before = read_files(tmp_path)
    assert load_read_only(state, "fraud").alerts == FIRING_STATE
    assert read_files(tmp_path) == before


def test_a_full_store_commits_atomically_and_retries_later(state):
    def limit_pages(count):
        with store._database.open_transaction(write=False) as connection:
            connection.exec_driver_sql(f"PRAGMA max_page_count = {count}")

    with StateStore(state) as store:
        save_model(store, make_alert_state(0))
        limit_pages(1)
        with pytest.raises(StateError, match="full"):
            save_model(
                store,
                FIRING_STATE,
                make_sync_result(COUNTS, rebuilt=True),
                messages=[OutboxMessage(index, "key", "{}") for index in (1, 2)],
            )
        assert (load_read_only(state, "fraud").alerts, store.load_messages()) == (make_alert_state(0), [])
        store.finish_messages([1])
        limit_pages(100_000)
        store.run_maintenance(NOW)
        assert (load_read_only(state, "fraud").alerts, store.load_messages()) == (
            FIRING_STATE,
            [OutboxMessage(2, "key", "{}")],
        )
        assert_same_counts(load_read_only(state, "fraud").counts, COUNTS)


def test_a_link_to_the_store_shares_its_lock(state, tmp_path):
    with StateStore(state):
        (tmp_path / "link.db").symlink_to(state.resolved_url.database)
        with pytest.raises(StateError, match="another daemon"):
            StateStore(State(url=f"sqlite:///{tmp_path}/link.db"))


def test_an_unusable_url_is_rejected_with_an_actionable_error(tmp_path):
    with pytest.raises(StateError, match="writable directory"):
        StateStore(State(url=f"sqlite:///{tmp_path}/missing/state.db"))
    with pytest.raises(StateError, match="unable to open"):
        StateStore(State(url=f"sqlite:///{tmp_path}"))
    for url in ("sqlite://", "mysql://127.0.0.1/state"):
        with pytest.raises(ConfigError, match=r"state\.url"):
            StateStore(State(url=url))


def test_every_migration_is_listed():
    scripts = ScriptDirectory(Path(__file__).parents[2] / "migrations").walk_revisions()
    assert tuple(script.revision for script in scripts)[::-1] == REVISIONS
