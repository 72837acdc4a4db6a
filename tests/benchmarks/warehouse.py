"""Rows scanned and cells returned by a tick on ClickHouse: `python -m tests.benchmarks.warehouse [ROWS_A_DAY ...]`.

Ten days of predictions and outcomes, partitioned by day; labels come a median 12 hours late. The tick covers
15 minutes, and comes half-way through an hour.
"""

import sys
import tempfile
from collections import Counter
from datetime import timedelta

from chdb.session import Session

from monitor.demo.stream import Stream
from monitor.sources import sync
from monitor.sources.sql.dialects.clickhouse import ClickHouse
from tests.sources.streams import make_joined_model
from tests.support.clickhouse import ClickHouseStore

DAYS = 10
NOW = Stream.start + timedelta(days=DAYS - 1, hours=23, minutes=30)


def create_tables(store, rows_per_day):
    def build_create_statement(name, time, columns):
        return (
            f"CREATE TABLE {name} ENGINE = MergeTree PARTITION BY toDate({time}) ORDER BY {time} AS "
            f"SELECT {columns} FROM (SELECT number AS id, number % 100 = 0 AS label, "
            f"toDateTime({int(Stream.start.timestamp())} + intDiv(number * 86400, {rows_per_day}), 'UTC') AS scored_at "
            f"FROM numbers({DAYS * rows_per_day})) WHERE {time} < toDateTime({int(NOW.timestamp())})"
        )

    score = "1 / (1 + exp(13 - 4.1 * (randNormal(0, 1) + 4.1 * label))) AS score"
    labelled_at = "scored_at + toInt32(-62325 * ln((cityHash64(id) % 1000000 + 1) / 1e6)) AS labelled_at"
    store.execute(
        build_create_statement("predictions", "scored_at", f"id, scored_at, {score}"),
        build_create_statement("outcomes", "labelled_at", f"id AS prediction_id, label, {labelled_at}"),
    )


class MeteredClickHouse(ClickHouse):
    usage = Counter()

    def _execute_undecoded(self, cursor, sql):  # both `execute_query` and `stream_rows` call it
        def get_scanned_row_count():
            return cursor.client.command("SELECT SUM(value) FROM system.events WHERE event = 'SelectedRows'")

        initial_count, result = get_scanned_row_count(), super()._execute_undecoded(cursor, sql)
        self.usage.update(statements=1, scanned=get_scanned_row_count() - initial_count, returned=len(result.rows))
        return result


def main(daily_row_counts):
    with tempfile.TemporaryDirectory() as directory, Session(directory):
        for rows_per_day in daily_row_counts:
            store = ClickHouseStore.create_database(directory)
            create_tables(store, rows_per_day)
            with store.open_database() as database:
                database.dialect, sync_result = MeteredClickHouse(database.source), None
                for name, now in [("cold start", NOW - timedelta(minutes=15)), ("tick", NOW)]:
                    MeteredClickHouse.usage.clear()
                    sync_result = sync.refresh_counts(database, make_joined_model(), sync_result, now, None)
                    summary = ", ".join(f"{count:,} {unit}" for unit, count in MeteredClickHouse.usage.items())
                    print(f"{rows_per_day:,} rows a day, {name}: {summary}", flush=True)


if __name__ == "__main__":
    main([int(argument) for argument in sys.argv[1:]] or [100_000, 1_000_000, 5_000_000])
