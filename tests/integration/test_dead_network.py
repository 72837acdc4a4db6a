"""A database call times out, whichever of its requests is the first that the network drops."""

import threading
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing

import pytest
from sqlalchemy import make_url

from monitor.config.daemon import State
from monitor.daemon.worker import ReadCancelledError, SourceReader
from monitor.errors import SourceError, StateError
from monitor.sources.sql.database import Database
from monitor.state import postgres as state_backend
from monitor.state.store import load_read_only
from tests.support.relay import Relay
from tests.support.servers import wait_until
from tests.support.stores import Store

SERVERS = ["postgres", "mariadb"]
MONITOR_THREAD_NAMES = ("read", "cancel", "watchdog")


def assert_every_wait_ends(url, operation, error):
    """Assert that `operation(url)` returns True or raises `error`, if the network hangs after any request count."""
    port = make_url(url).port
    initial_threads = set(threading.enumerate())
    with closing(Relay(port)) as healthy_relay:
        assert operation(healthy_relay.convert_url(url)) is True
    # The relays close first, which unblocks any remaining operation.
    with ThreadPoolExecutor(healthy_relay.request_count) as pool, ExitStack() as stack:
        relays = [
            stack.enter_context(closing(Relay(port, request_limit)))
            for request_limit in range(healthy_relay.request_count)
        ]
        futures = [pool.submit(operation, relay.convert_url(url)) for relay in relays]
        wait(futures, timeout=45)
        assert [request_limit for request_limit, future in enumerate(futures) if not future.done()] == []
        wait_until(
            lambda: (
                not [
                    thread
                    for thread in set(threading.enumerate()) - initial_threads
                    if thread.name in MONITOR_THREAD_NAMES
                ]
            )
        )
    assert isinstance(futures[0].exception(), error)
    assert all(isinstance(future.exception(), error) or future.result() is True for future in futures)


def read_twice(database):
    """The second statement reuses the first one's connection."""
    return [database.fetch_value("SELECT 1"), database.fetch_value("SELECT 2")] == [1, 2]


@pytest.mark.parametrize("store", SERVERS, indirect=True)
def test_a_command_times_out_on_its_source(store, caplog):
    store.execute("CREATE TABLE scores (id integer)")

    def operation(url):
        with Database(Store(url).make_source(timeout="2s")) as database:
            return read_twice(database) and database.is_index_missing(None, "scores", "id")

    assert_every_wait_ends(store.url, operation, SourceError)
    assert not caplog.records  # a command would print them, tracebacks and all


@pytest.mark.parametrize("store", SERVERS, indirect=True)
def test_the_daemon_times_out_on_its_source(store):
    def operation(url):
        with closing(SourceReader(Store(url).make_source(timeout="2s"))) as reader:
            return reader.run_query(read_twice)

    assert_every_wait_ends(store.url, operation, SourceError)


@pytest.mark.parametrize("operation", [read_twice, lambda database: database.is_index_missing(None, "scores", "id")])
def test_a_pooler_that_only_accepts_logins_times_out(postgres, operation):
    with ThreadPoolExecutor() as pool, closing(Relay(postgres.port)) as relay:
        database = Store(relay.convert_url(postgres.get_url())).open_database(timeout="1s")
        assert read_twice(database)
        relay.blocks_statements = True
        with pytest.raises(SourceError, match="did not respond within its `timeout` of 1 s"):
            pool.submit(operation, database).result(timeout=45)


def test_no_query_starts_after_a_stop(postgres):
    outcomes = []

    def query(database):
        try:
            outcomes.append(database.fetch_value("SELECT 1"))
        except SourceError as error:
            outcomes.append(str(error))

    with ThreadPoolExecutor() as pool, closing(Relay(postgres.port)) as relay:
        reader = SourceReader(Store(relay.convert_url(postgres.get_url())).make_source())
        assert reader.run_query(read_twice)
        relay.blocks_statements = True
        read_future = pool.submit(reader.run_query, query)
        wait_until(lambda: relay.blocked_count)
        relay.blocks_statements = False
        reader.close()
        assert isinstance(read_future.exception(timeout=45), ReadCancelledError)
        assert wait_until(lambda: outcomes) == ["The source could not be read: the query was cancelled"]


def test_the_state_store_times_out(postgres, monkeypatch):
    monkeypatch.setattr(state_backend, "STATEMENT_TIMEOUT_SECONDS", 2.0)
    assert_every_wait_ends(
        postgres.create_database(), lambda url: load_read_only(State(url=url), "fraud") is None, StateError
    )
