import gc

import pytest
from hypothesis import HealthCheck, settings

from tests.support.clickhouse import start_clickhouse
from tests.support.mysql import run_mysql_server
from tests.support.postgres import Postgres
from tests.support.stores import DuckDBStore, Store
from tests.support.trino import run_trino_cluster

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

ENGINES = [
    "sqlite",
    "duckdb",
    *(pytest.param(name, marks=pytest.mark.service) for name in ("postgres", "mariadb", "mysql", "clickhouse")),
    pytest.param("trino", marks=pytest.mark.cluster),
]


def pytest_collection_modifyitems(items):
    for item in items:
        if "integration" in item.path.parts and not item.get_closest_marker("cluster"):
            item.add_marker(pytest.mark.service)
        # `make test` runs these modules on SQLite only. Its conformance and dialect tests cover DuckDB.
        is_slow = item.path.name in ("test_codes.py", "test_query.py", "test_reader.py", "test_times.py")
        if is_slow and "duckdb" in item.name.partition("[")[2]:
            item.add_marker(pytest.mark.extended)


def pytest_collection_finish():
    gc.freeze()  # so that no garbage collection traverses the imported modules again


@pytest.fixture(scope="session")
def postgres():
    # A time zone other than UTC exposes any dependence on the session's time zone.
    with Postgres("timezone=Asia/Tokyo") as server:
        yield server


@pytest.fixture(scope="session")
def mariadb():
    with run_mysql_server("mariadb") as create_store:
        yield create_store


@pytest.fixture(scope="session")
def mysql():
    with run_mysql_server("mysql") as create_store:
        yield create_store


@pytest.fixture(scope="session")
def clickhouse(tmp_path_factory):
    with start_clickhouse(tmp_path_factory.mktemp("clickhouse")) as create_store:
        yield create_store


@pytest.fixture(scope="session")
def trino():
    with run_trino_cluster() as create_store:
        yield create_store


@pytest.fixture
def sqlite(tmp_path):
    return Store(f"sqlite:///{tmp_path}/source.db")


@pytest.fixture(params=ENGINES)
def store(request, tmp_path):
    """An empty database, parametrized over ENGINES."""
    if request.param == "duckdb":
        return DuckDBStore(f"duckdb:///{tmp_path}/source.duckdb")
    engine_fixture = request.getfixturevalue(request.param)
    if request.param == "postgres":
        return Store(engine_fixture.create_database())
    return engine_fixture if request.param == "sqlite" else engine_fixture()
