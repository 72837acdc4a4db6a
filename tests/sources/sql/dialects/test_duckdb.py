"""A DuckDB file is read while a writer process uses it, and neither fails."""

import gc
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from datetime import timedelta

import duckdb
import pytest

from monitor.errors import SourceError
from monitor.sources import sync
from tests.sources.streams import (
    STREAM,
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
)
from tests.support.parameters import limit_quick_cases
from tests.support.rows import aggregate_rows, make_model
from tests.support.stores import DuckDBStore, assert_same_counts

# Each transaction keeps SUM(amount) at 0 and appends 100 entries. It never retries, and stops when stdin closes.
WRITER = """
import select, sys, duckdb
path, mode = sys.argv[1:]
connection, commit_count = duckdb.connect(path), 0
while not select.select([sys.stdin], [], [], 0.002)[0]:
    connection.execute(
        "BEGIN; UPDATE ledger SET amount = amount + 1 WHERE id < 500; INSERT INTO entries SELECT * FROM range(100);"
        "UPDATE ledger SET amount = amount - 1 WHERE id >= 199500; COMMIT"
    )
    commit_count += 1
    if commit_count == 1:
        print("ready", flush=True)
    if mode == "checkpoint":
        connection.execute("CHECKPOINT")
    if mode == "reconnect":
        connection.close()
        connection = duckdb.connect(path)
print(commit_count)
"""
LEDGER_STATE = "SELECT SUM(amount), MAX(amount), (SELECT COUNT(*) FROM entries) FROM ledger"


@pytest.fixture
def temp_directory(tmp_path, monkeypatch):
    directory = tmp_path / "temp"
    directory.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    monkeypatch.setenv("TMPDIR", str(directory))
    return directory


@pytest.fixture
def file_store(tmp_path, temp_directory):
    store = DuckDBStore(f"duckdb:///{tmp_path}/source.duckdb")
    store.execute(
        "CREATE TABLE ledger AS SELECT range AS id, 0 AS amount, HASH(range) AS padding FROM range(200000)",
        "CREATE TABLE entries (id BIGINT)",
    )
    return store


@contextmanager
def start_writer(store, mode):
    command = [sys.executable, "-c", WRITER, store.make_source().resolved_url.database, mode]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as writer:
        try:
            assert writer.stdout.readline() == "ready\n"
            yield writer
        finally:
            writer.kill()


@pytest.mark.parametrize("mode", limit_quick_cases(["checkpoint", "hold", "reconnect"], 1))
def test_backfill_and_ticks_run_concurrently_with_a_writer(file_store, mode):
    file_store.load_stream(generate_rows())
    model, synced, commit_counts = make_joined_model(), None, []

    with start_writer(file_store, mode) as writer, file_store.open_database() as database:

        def read_commit_count():
            [(balance, commit_count, entry_count)] = database.fetch_rows(LEDGER_STATE)
            assert (balance, entry_count) == (0, 100 * commit_count)
            return commit_count

        for hours in (100, 101, 103):
            now = STREAM.start + timedelta(hours=hours)
            synced = sync.refresh_counts(database, model, synced, now, None)
            commit_counts += [read_commit_count() for _ in range(3)]
        output, _ = writer.communicate()
        assert writer.returncode == 0
        assert read_commit_count() == int(output) > commit_counts[0]
    assert commit_counts == sorted(commit_counts)
    assert_same_counts(synced.counts, aggregate_rows(generate_rows(), model, now, synced.counts.layout))


def test_writer_can_open_the_file_during_a_query(file_store):
    script = "import duckdb, sys; duckdb.connect(sys.argv[1]).execute('INSERT INTO entries VALUES (1)')"
    connection = file_store.dialect.build_engine().raw_connection()
    connection.cursor().execute("BEGIN; SELECT * FROM ledger")
    subprocess.run([sys.executable, "-c", script, file_store.make_source().resolved_url.database], check=True)
    with file_store.open_database() as database:  # a second statement at the same time sees the new row
        assert database.fetch_value("SELECT COUNT(*) FROM source.entries") == 1
    connection.close()


def test_replaced_file_is_read(file_store, tmp_path):
    with file_store.open_database() as database:
        assert database.fetch_value("SELECT COUNT(*) FROM entries") == 0
        with duckdb.connect(tmp_path / "new.duckdb", config={"default_block_size": 16384}) as connection:
            connection.execute("CREATE TABLE entries AS SELECT HASH(range) FROM range(70000)")
        (tmp_path / "new.duckdb").replace(tmp_path / "source.duckdb")
        assert database.fetch_value("SELECT COUNT(*) FROM entries") == 70000


def test_failed_queries_release_their_snapshot(file_store):
    with file_store.open_database(timeout="5s") as database:
        for _ in range(3):
            with pytest.raises(SourceError, match="missing"):
                database.fetch_rows("SELECT * FROM missing")
        assert database.fetch_value("SELECT COUNT(*) FROM ledger") == 200000


def test_snapshots_are_removed_also_after_a_kill(file_store, temp_directory):
    script = (
        "import os, sys; from pathlib import Path; from monitor.sources.sql.dialects.duckdb import FileSnapshot; "
        "snapshot = FileSnapshot(Path(sys.argv[1])); snapshot.refresh_copy(lambda: None); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", script, file_store.make_source().resolved_url.database], check=True)
    [orphan] = temp_directory.iterdir()
    with file_store.open_database() as database:
        database.fetch_rows("SELECT 1")
        assert not orphan.exists()
        assert len(list(temp_directory.iterdir())) == 1
    del database
    gc.collect()
    assert not list(temp_directory.iterdir())


def test_snapshot_false_reads_the_file_in_place(file_store, temp_directory):
    file_store.load_stream(generate_rows())
    assert_matches_oracle(DuckDBStore(f"{file_store.url}?snapshot=false"), make_joined_model(), generate_rows())
    assert not list(temp_directory.iterdir())


def test_invalid_file_is_named(tmp_path):
    (tmp_path / "text.duckdb").write_text("not a database")
    store = DuckDBStore(f"duckdb:///{tmp_path}/text.duckdb")
    with store.open_database() as database, pytest.raises(SourceError, match=f"{tmp_path}/text.duckdb"):
        database.fetch_rows("SELECT 1")


def test_url_search_path_is_applied(file_store):
    file_store.execute("CREATE SCHEMA logs", "CREATE TABLE logs.entries AS SELECT 7 AS id")
    with DuckDBStore(f"{file_store.url}?search_path=logs").open_database() as database:
        assert database.fetch_rows("SELECT * FROM entries") == [(7,)]


@pytest.mark.parametrize("is_in_memory", [False, True])
def test_url_settings_are_applied(file_store, is_in_memory):
    url = "duckdb:///:memory:" if is_in_memory else file_store.url
    settings = "memory_limit=300MiB&threads=3&default_order=DESC&access_mode=read_write&TimeZone=Asia/Tokyo"
    sql = "SELECT " + ", ".join(f"current_setting('{name}')" for name in ("memory_limit", "threads", "TimeZone"))
    with DuckDBStore(f"{url}?{settings}").open_database() as database:
        assert database.fetch_rows(sql) == [("300.0 MiB", 3, "UTC")]
        assert database.fetch_value("SELECT * FROM range(3) ORDER BY 1") == 2
    with (
        DuckDBStore(f"{url}?memory_limt=1GB").open_database() as database,
        pytest.raises(SourceError, match="memory_limt"),
    ):
        database.fetch_rows("SELECT 1")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_parquet_and_csv_files_are_read(tmp_path, monkeypatch, suffix):
    writer = DuckDBStore(f"duckdb:///{tmp_path}/writer.duckdb")
    writer.load_stream(generate_rows(), joined=False)
    writer.execute(f"COPY predictions TO '{tmp_path}/log.{suffix}'")
    monkeypatch.chdir(tmp_path)
    model = make_model({"table": None, "query": f"SELECT * FROM 'log.{suffix}'"})
    assert_matches_oracle(DuckDBStore("duckdb:///:memory:"), model, generate_rows())
