"""An in-process ClickHouse engine (chdb)."""

import itertools
from contextlib import contextmanager

from tests.support.servers import find_free_port
from tests.support.stores import Store

_database_numbers = itertools.count()


class ClickHouseStore(Store):
    types = {"TIMESTAMP": "DateTime64(6, 'UTC')", "TIMESTAMPTZ": "DateTime64(6, 'Asia/Tokyo')", "REAL": "Float32"}
    table_options = " ENGINE = MergeTree ORDER BY tuple()"
    has_indexes = False

    @classmethod
    def create_database(cls, directory):
        name = f"test_{next(_database_numbers)}"
        cls(f"clickhouse:///?interface=chdb&path={directory}").execute(f"CREATE DATABASE {name}")
        return cls(f"clickhouse:///{name}?interface=chdb&path={directory}")

    def execute(self, *statements):
        with self.open_cursor() as cursor:
            for statement in statements:
                cursor.client.command(statement, settings={"precise_float_parsing": 1})

    def format_column_type(self, sql_type):
        return sql_type.removesuffix(" NOT NULL") if sql_type.endswith(" NOT NULL") else f"Nullable({sql_type})"

    def format_value(self, value, sql_type):
        if sql_type.startswith("DateTime") and isinstance(value, str):
            return f"parseDateTime64BestEffort('{value}', 6, 'UTC')"
        return super().format_value(value, sql_type)


@contextmanager
def start_clickhouse(directory):
    """Yield a function that creates a store in a new database.

    The cluster `two_shards` has both shards in this process. The second shard of `one_shard_down` is a closed port.
    """
    from chdb.session import Session

    port = find_free_port()
    local_shard, closed_shard = (
        f"<shard><replica><host>127.0.0.1</host><port>{shard_port}</port></replica></shard>"
        for shard_port in (port, find_free_port())
    )
    config_path, data_directory = directory / "config.xml", directory / "data"
    config_path.write_text(
        f"<clickhouse><tcp_port>{port}</tcp_port><remote_servers><two_shards>{local_shard * 2}</two_shards>"
        f"<one_shard_down>{local_shard}{closed_shard}</one_shard_down></remote_servers></clickhouse>"
    )
    with Session(f"{data_directory}?config-file={config_path}"):  # keeps the engine up between connections
        yield lambda: ClickHouseStore.create_database(data_directory)
