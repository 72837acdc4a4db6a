import sqlite3
from contextlib import closing
from datetime import UTC, datetime, timedelta

import pytest

from monitor.demo import feed as feed_module
from monitor.demo.feed import DemoFeed
from monitor.errors import ConfigError, SourceError
from tests.support.servers import find_free_port

NOW = datetime(2026, 3, 29, 1, 30, tzinfo=UTC)


@pytest.fixture(autouse=True)
def shorten_history(monkeypatch):
    monkeypatch.setattr(feed_module, "HISTORY_DAYS", 2)
    feed_module._generate_day_rows.cache_clear()
    yield
    feed_module._generate_day_rows.cache_clear()


def fetch_rows(path, sql):
    with closing(sqlite3.connect(path)) as connection:
        return connection.execute(sql).fetchall()


def test_restarts_write_the_same_rows_as_one_run_and_no_future_rows(tmp_path):
    continuous, restarted = tmp_path / "a.db", tmp_path / "b.db"
    end = NOW + timedelta(hours=30)
    feed = DemoFeed(f"sqlite:///{continuous}")
    feed.initialize_tables(NOW)
    feed.write_new_rows(end)
    for hours in (0, 0.001, 7, 3, 24, 30):
        DemoFeed(f"sqlite:///{restarted}").initialize_tables(NOW + timedelta(hours=hours))
    for table, time in (("demo_predictions", "scored_at"), ("demo_outcomes", "labelled_at")):
        assert fetch_rows(continuous, f"SELECT * FROM {table}") == fetch_rows(restarted, f"SELECT * FROM {table}")
        [(latest,)] = fetch_rows(continuous, f"SELECT max({time}) FROM {table}")
        assert end.timestamp() - 600 < latest < end.timestamp()


def test_a_database_with_a_conflicting_table_is_not_modified(tmp_path):
    path = tmp_path / "existing.db"
    fetch_rows(path, "CREATE TABLE demo_outcomes (value)")
    before = path.read_bytes()
    with pytest.raises(ConfigError, match="demo_outcomes that the demo did not create"):
        DemoFeed(f"sqlite:///{path}").initialize_tables(NOW)
    assert path.read_bytes() == before


def test_errors_do_not_contain_the_password():
    for url in ("hunter2", "mysql://me:hunter2@127.0.0.1/db"):
        with pytest.raises(ConfigError, match="--feed"):
            DemoFeed(url)
    with pytest.raises(SourceError) as error:
        DemoFeed(f"postgresql://me:hunter2@127.0.0.1:{find_free_port()}/db").initialize_tables(NOW)
    assert "hunter2" not in str(error.value)
