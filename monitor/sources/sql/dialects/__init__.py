"""One module for each database, with its connection setup and its deviations from standard SQL.

A module is imported on first use, so it may import its driver. The package extra that installs the driver has the
module's name.
"""

import importlib

from monitor.config import Source
from monitor.errors import ConfigError
from monitor.sources.sql.dialects.base import Dialect

# The class of each SQLAlchemy backend. Its module has the same name in lower case.
_CLASS_NAMES = {
    "sqlite": "SQLite",
    "postgresql": "Postgres",
    "mysql": "MySQL",
    "mariadb": "MySQL",
    "duckdb": "DuckDB",
    "clickhousedb": "ClickHouse",
    "trino": "Trino",
}


def get_dialect_name(source: Source) -> str:
    """Return the name of the dialect's class. Raises ConfigError for an unsupported backend."""
    if (backend := source.resolved_url.get_backend_name()) not in _CLASS_NAMES:
        raise ConfigError(
            f"The source backend {backend!r} is not supported. Start its `url` with sqlite, postgresql, mysql, "
            "mariadb, duckdb, clickhouse or trino; Trino can connect to most other databases."
        )
    return _CLASS_NAMES[backend]


def create_dialect(source: Source) -> Dialect:
    """Can raise ImportError if the driver is not installed."""
    name = get_dialect_name(source)
    dialect: Dialect = getattr(importlib.import_module(f"{__name__}.{name.lower()}"), name)(source)
    return dialect
