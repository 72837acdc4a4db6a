"""Connection errors, secrets, and the pool of SQLite worker processes."""

import multiprocessing
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from monitor.config import Source
from monitor.counts import Layout
from monitor.errors import ConfigError, SourceError
from monitor.sources.sql.database import Database
from monitor.sources.sql.query_result import ResultFormat
from tests.sources.streams import (
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.servers import wait_until
from tests.support.stores import Store


@pytest.mark.parametrize("backend", ["sqlite", "duckdb"])
def test_missing_file_is_not_created(tmp_path, backend):
    with pytest.raises(SourceError, match="does not exist"):
        read_counts(Store(f"{backend}:///{tmp_path}/typo.db"), make_joined_model())
    assert not list(tmp_path.iterdir())


def test_error_names_the_unknown_dialect_or_missing_driver():
    with pytest.raises(ConfigError, match="'oracle'"):
        Database(Source(url="oracle://scott@127.0.0.1/db"))
    with pytest.raises(ConfigError, match=r"\[postgres\]"):
        Database(Source(url="postgresql+pg8000://scott@127.0.0.1/db"))


@pytest.mark.service
def test_password_with_special_characters_works_and_is_redacted(postgres):
    store, password = Store(postgres.create_database()), "p:a@s/s%40"
    store.load_stream(generate_rows())
    store.execute(f"CREATE ROLE reader LOGIN PASSWORD '{password}'", "GRANT pg_read_all_data TO reader")
    hba_path = postgres.directory / "data/pg_hba.conf"
    hba_path.write_text("host all reader 127.0.0.1/32 scram-sha-256\n" + hba_path.read_text())
    store.execute("SELECT pg_reload_conf()", "SELECT pg_sleep(0.2)")
    reader = Store(store.url.replace("postgres@", "reader@"))
    assert_matches_oracle(reader, make_joined_model(), generate_rows(), password=password)
    with pytest.raises(SourceError, match="password authentication failed"):
        read_counts(reader, make_joined_model(), password="wrong")
    with pytest.raises(SourceError) as failure:
        read_counts(reader, make_joined_model({"table": None, "query": f'SELECT "{password}"'}), password=password)
    assert password not in str(failure.value)


def test_sqlite_worker_imports_no_large_library():
    script = "import sys, monitor.sources.sql.sqlite_worker; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "numpy" in modules
    assert not {"sqlalchemy", "pydantic", "pandas", "scipy"}.intersection(modules)


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_failed_or_cancelled_parallel_read_stops_its_worker_processes(sqlite, is_cancelled):
    sqlite.execute("CREATE TABLE predictions (id)")
    endless_sql = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT 0, COUNT(*) FROM n"
    result_format = ResultFormat(layout=Layout(), scored_classes=(), sum_columns=(), is_row_level=False)
    statements = [(sql, result_format) for sql in (endless_sql if is_cancelled else "SELECT missing", endless_sql)]
    other_processes = set(multiprocessing.active_children())
    with ThreadPoolExecutor() as executor, sqlite.open_database(timeout="1m") as database:
        future = executor.submit(list, database.iter_aggregates(statements, parallel=True))
        if is_cancelled:
            wait_until(lambda: database.oldest_statement_seconds)
            database.cancel_statements()
        with pytest.raises(SourceError, match="cancelled$" if is_cancelled else "no such column: missing"):
            future.result()
    assert set(multiprocessing.active_children()) <= other_processes
