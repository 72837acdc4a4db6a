"""The state store and a source, through a real PgBouncer."""

from contextlib import contextmanager

import psycopg
import pytest

from monitor.config.daemon import State
from monitor.errors import SourceError, StateError
from monitor.state.store import StateStore, load_read_only
from tests.state.contract import FIRING_STATE, StoreContract, save_model
from tests.support.alerting import NOW, make_alert_state
from tests.support.postgres import run_pgbouncer
from tests.support.servers import wait_until
from tests.support.stores import Store

SCHEMA_OPTION = "?options=-csearch_path%3Dmonitoring"
SESSION_STATE = """
    SELECT pg_backend_pid(), (SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()),
        ARRAY(SELECT name FROM pg_prepared_statements),
        ARRAY(SELECT name || '=' || setting FROM pg_settings WHERE name <> 'application_name' ORDER BY name)
"""


def execute_sql(url, statement):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement)
        return cursor.description and cursor.fetchall()


@pytest.fixture(params=["session", "transaction"])
def pool_mode(request):
    return request.param


@pytest.fixture
def direct_url(postgres):
    url = postgres.create_database()
    execute_sql(url, "CREATE SCHEMA monitoring")
    return url


@pytest.fixture
def single_session_url(postgres, direct_url, pool_mode):
    """All clients of this URL share one server session."""
    with run_pgbouncer(postgres, pool_mode, pool_size=1) as convert_url:
        yield convert_url(direct_url)


class TestStateStore(StoreContract):
    @pytest.fixture
    def state(self, postgres, direct_url, pool_mode):
        self.direct_url = direct_url + SCHEMA_OPTION
        with run_pgbouncer(postgres, pool_mode) as convert_url:
            yield State(url=convert_url(direct_url) + SCHEMA_OPTION)

    def execute_sql(self, state, statement):
        return execute_sql(self.direct_url, statement)

    @contextmanager
    def hold_write_lock(self, state):
        with psycopg.connect(self.direct_url) as connection:
            connection.execute("LOCK recall_monitor_journal")
            yield

    def test_lock_survives_commits_and_failed_writes(self, state):
        with StateStore(state) as store:
            for hour in range(10):  # psycopg would prepare a statement at its sixth use
                save_model(store, make_alert_state(hour))
            self.execute_sql(state, "ALTER TABLE recall_monitor_models RENAME TO renamed")
            with pytest.raises(StateError, match="does not exist"):
                save_model(store, FIRING_STATE)
            self.execute_sql(state, "ALTER TABLE renamed RENAME TO recall_monitor_models")
            for url in (state.url.get_secret_value(), self.direct_url):
                with pytest.raises(StateError, match="another daemon"):
                    StateStore(State(url=url))
            store.run_maintenance(NOW)
            # The idle transaction holds no snapshot and no transaction id, so it does not delay VACUUM.
            activity = "SELECT backend_xmin, backend_xid FROM pg_stat_activity JOIN pg_locks USING (pid)"
            condition = "locktype = 'advisory' AND datname = current_database()"
            assert self.execute_sql(state, f"{activity} WHERE {condition}") == [(None, None)]
        assert load_read_only(state, "fraud").alerts == FIRING_STATE
        assert self.execute_sql(state, "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename ~ '^recall'") == [
            ("monitoring",)
        ]

    def test_writes_resume_after_the_database_was_read_only(self, state, postgres):
        alter = f"ALTER DATABASE {state.resolved_url.database}"
        execute_sql(postgres.get_url(), f"{alter} SET default_transaction_read_only = on")
        with StateStore(state) as store:
            with pytest.raises(StateError, match="read-only"):
                save_model(store, FIRING_STATE)
            execute_sql(postgres.get_url(), f"{alter} RESET default_transaction_read_only")
            wait_until(lambda: store.run_maintenance(NOW) is None, timeout_seconds=20)
        assert load_read_only(state, "fraud").alerts == FIRING_STATE

    def test_lock_is_acquired_again_after_the_session_ends(self, state):
        holders = "FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory'"
        holders += " AND datname = current_database()"
        with StateStore(state) as store:
            self.execute_sql(state, f"SELECT pg_terminate_backend(pid) {holders}")
            wait_until(lambda: not self.execute_sql(state, f"SELECT pid {holders}"))
            save_model(store, FIRING_STATE)
            with pytest.raises(StateError, match="another daemon"):
                StateStore(state)


def test_state_store_leaves_nothing_in_a_pooled_session(single_session_url):
    state = State(url=single_session_url + SCHEMA_OPTION)
    (expected,) = execute_sql(single_session_url, SESSION_STATE)
    with StateStore(state) as store:
        save_model(store, FIRING_STATE)
    assert load_read_only(state, "fraud").alerts == FIRING_STATE
    assert execute_sql(single_session_url, SESSION_STATE)[0][1:] == expected[1:]


def test_missing_schema_is_refused(single_session_url):
    with pytest.raises(StateError, match="search_path=missing names none that exists"):
        StateStore(State(url=single_session_url + "?options=-csearch_path%3Dmissing"))


def test_source_is_read_only_and_leaves_nothing_in_a_pooled_session(single_session_url, direct_url):
    execute_sql(direct_url, "CREATE TABLE monitoring.scores AS SELECT 7 AS id; CREATE SEQUENCE monitoring.ids")
    expected = execute_sql(single_session_url, SESSION_STATE)
    with Store(single_session_url + SCHEMA_OPTION).open_database() as database:
        for _ in range(10):
            assert database.fetch_value("SELECT id FROM scores") == 7
            assert database.is_index_missing(None, "scores", "id")
    assert execute_sql(single_session_url, SESSION_STATE) == expected

    with Store(single_session_url + SCHEMA_OPTION).open_database(timeout="1s") as database:
        with pytest.raises(SourceError, match="read-only transaction"):
            database.fetch_value("SELECT nextval('ids')")
        with pytest.raises(SourceError, match="statement timeout"):
            database.fetch_value("SELECT pg_sleep(60)")
    assert execute_sql(single_session_url, SESSION_STATE)[0][1:] == expected[0][1:]


def test_source_keeps_the_prepared_statements_of_other_clients(postgres, direct_url):
    with run_pgbouncer(postgres, "transaction", pool_size=1) as convert_url:
        url = convert_url(direct_url)
        execute_sql(url, "PREPARE theirs AS SELECT 1")
        with Store(url).open_database() as database:
            assert [database.fetch_value("SELECT 2") for _ in range(10)] == [2] * 10
        assert execute_sql(url, "EXECUTE theirs") == [(1,)]


def test_statement_pooling_is_refused(postgres, direct_url):
    with run_pgbouncer(postgres, "statement") as convert_url:
        with pytest.raises(StateError, match="not allowed in statement pooling mode"):
            StateStore(State(url=convert_url(direct_url)))
        with (
            Store(convert_url(direct_url)).open_database() as database,
            pytest.raises(SourceError, match="statement pool"),
        ):
            database.fetch_value("SELECT 1")


def test_other_startup_options_are_refused(single_session_url):
    with pytest.raises(StateError, match="unsupported startup parameter"):
        StateStore(State(url=single_session_url + SCHEMA_OPTION + "%20-cwork_mem%3D8MB"))


@pytest.mark.parametrize(
    "options",
    [
        "-csearch_path%3Da,b",
        "-c%20search_path%3Da%20-c%20geqo%3Doff",
        "-cgeqo%3Doff%20--search-path%3Da%20-cSEARCH_PATH%3Db",
        "-csearch_path%3D%22it's%5C%20100%25%22,%5C%20public",
        "-cgeqo%3Doff",
    ],
)
def test_options_have_the_same_effect_as_at_startup(postgres, options):
    url = f"{postgres.get_url()}?options={options}"
    query = "SELECT current_setting('search_path'), current_setting('geqo')"
    with Store(url).open_database() as database:
        assert database.fetch_rows(query) == execute_sql(url, query)
