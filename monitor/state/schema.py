"""The SQL tables as of the latest migration, and the check and upgrade of a store's schema revision."""

from pathlib import Path

from sqlalchemy import BigInteger, Column, Connection, Integer, LargeBinary, MetaData, Table, Text, inspect, text

from monitor.errors import StateError

TABLE_PREFIX = "recall_monitor_"  # lets the store share a PostgreSQL schema with other tables
VERSION_TABLE_NAME = f"{TABLE_PREFIX}version"

metadata = MetaData()

models_table = Table(
    f"{TABLE_PREFIX}models",
    metadata,
    Column("model", Text, primary_key=True),
    Column("stamp", Text, nullable=False),  # random for each write; compared before the next
    Column("removed_at", BigInteger),  # epoch seconds; when the model was first missing from the config
)
documents_table = Table(
    f"{TABLE_PREFIX}documents",
    metadata,
    Column("model", Text, primary_key=True),
    Column("kind", Text, primary_key=True),
    Column("content", Text, nullable=False),  # JSON
)
days_table = Table(
    f"{TABLE_PREFIX}days",
    metadata,
    Column("model", Text, primary_key=True),
    Column("day", Integer, primary_key=True),
    Column("cells", LargeBinary, nullable=False),
)
journal_table = Table(
    f"{TABLE_PREFIX}journal",
    metadata,
    Column("model", Text, primary_key=True),
    Column("position", Integer, primary_key=True),
    Column("cleared_start", BigInteger),
    Column("cleared_end", BigInteger),
    Column("cells", LargeBinary, nullable=False),
)
outbox_table = Table(
    f"{TABLE_PREFIX}outbox",
    metadata,
    Column("id", BigInteger, primary_key=True, autoincrement=False),
    Column("receiver", Text, nullable=False),  # a digest, never the URL
    Column("content", Text, nullable=False),  # JSON
)
rebaselines_table = Table(
    f"{TABLE_PREFIX}rebaselines",
    metadata,
    Column("model", Text, primary_key=True),
    Column("stamp", Text, nullable=False),
    Column("start_hour", Integer, nullable=False),
    Column("end_hour", Integer, nullable=False),
    Column("requested_at", BigInteger, nullable=False),  # epoch seconds
)

PER_MODEL_TABLES = (models_table, documents_table, days_table, journal_table, rebaselines_table)


# Every file in migrations/versions, oldest first. Listing them here avoids importing Alembic on most starts.
# `report` and `rebaseline` do not migrate, nor can a daemon on a full disk, so they must work on each revision.
REVISIONS = ("0001", "0002")


def read_schema_revision(connection: Connection, store_description: str) -> str | None:
    """Return None for an empty store. Raise StateError for foreign tables or a revision that is not in REVISIONS."""
    table_names = inspect(connection).get_table_names()
    if connection.dialect.name == "postgresql":
        table_names = [name for name in table_names if name.startswith(TABLE_PREFIX)]
    if not table_names:
        return None
    if VERSION_TABLE_NAME not in table_names:
        raise StateError(
            f"{store_description} contains tables that recall-monitor did not create, and was not modified. "
            "Point `state.url` at a separate file or schema."
        )
    revision: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE_NAME}"))
    if revision not in REVISIONS:
        raise StateError(
            f"{store_description} was written by a newer release of recall-monitor (revision {revision!r}), "
            "and was not modified. Upgrade, or point `state.url` at a new store."
        )
    return revision


def run_migrations(connection: Connection) -> None:
    from alembic import command
    from alembic.config import Config

    package_directory = Path(__file__).parent
    wheel_directory, checkout_directory = package_directory / "migrations", package_directory.parents[1] / "migrations"
    config = Config(attributes={"connection": connection})
    script_directory = wheel_directory if wheel_directory.is_dir() else checkout_directory
    config.set_main_option("script_location", str(script_directory).replace("%", "%%"))
    command.upgrade(config, "head")
