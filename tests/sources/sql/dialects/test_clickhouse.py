"""ClickHouse gives complete counts or an error, under any profile and any sharding.

chdb applies a URL's parameters to the session, which is how these tests give a user a profile.
"""

from datetime import timedelta
from urllib.parse import urlencode

import pytest

from monitor.errors import SourceError
from monitor.sources import sync
from tests.sources.streams import (
    STREAM,
    assert_matches_oracle,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.clickhouse import ClickHouseStore
from tests.support.rows import aggregate_rows
from tests.support.stores import assert_same_counts

pytestmark = pytest.mark.service

NUMBERS = "(SELECT number AS n FROM numbers(200000))"
# The mode, the limit that triggers it, and a query that exceeds the limit.
OVERFLOWS = [
    ("read_overflow_mode=break", "max_rows_to_read=70000", f"SELECT SUM(n) FROM {NUMBERS}"),
    ("group_by_overflow_mode=any", "max_rows_to_group_by=9000", f"SELECT n, COUNT(*) FROM {NUMBERS} GROUP BY n"),
    ("group_by_overflow_mode=break", "max_rows_to_group_by=9000", f"SELECT n, COUNT(*) FROM {NUMBERS} GROUP BY n"),
    ("sort_overflow_mode=break", "max_rows_to_sort=9000", f"SELECT n FROM {NUMBERS} ORDER BY sipHash64(n)"),
    ("result_overflow_mode=break", "max_result_rows=9000", f"SELECT n FROM {NUMBERS}"),
    ("set_overflow_mode=break", "max_rows_in_set=9000", f"SELECT COUNT(*) FROM {NUMBERS} WHERE n + 1 IN {NUMBERS}"),
    ("join_overflow_mode=break", "max_rows_in_join=9000", f"SELECT SUM(n) FROM {NUMBERS} a JOIN {NUMBERS} b USING n"),
    ("distinct_overflow_mode=break", "max_rows_in_distinct=9000", f"SELECT DISTINCT n FROM {NUMBERS}"),
    ("timeout_overflow_mode=break", "max_threads=1", "SELECT SUM(sipHash64(number)) FROM system.numbers"),
]
# As docs/databases.md lists it.
READONLY_PROFILE = (
    "join_use_nulls=1&prefer_column_name_to_alias=1&precise_float_parsing=1&session_timezone=UTC"
    "&distributed_product_mode=global&prefer_global_in_and_join=1"
)


def add_profile(store, *settings):
    return ClickHouseStore("&".join([store.url, *settings]))


def distribute_table(store, table, shard_expression, cluster="two_shards", options=""):
    """Replace `table` with a Distributed table. The shards share one engine, so each reads its rows through a view."""
    database = store.make_source().resolved_url.database
    store.execute(
        f"RENAME TABLE {table} TO {table}_all",
        f"CREATE VIEW {table}_shard AS SELECT * FROM {database}.{table}_all "
        f"WHERE ({shard_expression}) % 2 + 1 = shardNum()",
        f"CREATE TABLE {table} AS {table}_all ENGINE = Distributed({cluster}, {database}, {table}_shard) {options}",
    )


@pytest.mark.parametrize(("mode", "limit", "sql"), OVERFLOWS, ids=[mode for mode, _, _ in OVERFLOWS])
def test_exceeded_limit_is_an_error(clickhouse, mode, limit, sql):
    store = add_profile(clickhouse(), mode, limit)
    with store.open_database(timeout="1s" if "timeout" in mode else "1m") as database:
        assert database.fetch_value("SELECT 1") == 1
        with pytest.raises(SourceError, match=r"(?i)limit|exceeded"):
            database.fetch_rows(sql)


@pytest.mark.parametrize(
    "setting",
    [
        "limit=3",
        "offset=2",
        "query_limit=3",
        "join_default_strictness=ANY",
        "empty_result_for_aggregation_by_empty_set=1",
        "readonly=2",
    ],
)
def test_profile_does_not_change_counts(clickhouse, setting):
    store = clickhouse()
    store.load_stream(generate_rows())
    assert_matches_oracle(add_profile(store, setting), make_joined_model(), generate_rows())


def test_backfill_over_a_limit_is_an_error(clickhouse):
    store = clickhouse()
    store.load_stream(generate_rows())
    with pytest.raises(SourceError, match=r"(?i)limit"):
        read_counts(add_profile(store, "max_rows_in_join=10", "join_overflow_mode=break"), make_joined_model())


@pytest.mark.parametrize("setting", [*(mode for mode, _, _ in OVERFLOWS), "skip_unavailable_shards=1"])
def test_readonly_user_with_partial_results_is_rejected(clickhouse, setting):
    store = add_profile(clickhouse(), READONLY_PROFILE, setting, "readonly=1")
    with (
        store.open_database() as database,
        pytest.raises(SourceError, match=f"readonly = 2.*: {setting.split('=')[0]} = "),
    ):
        database.fetch_rows("SELECT 1")


def test_readonly_user_works_with_the_profile_that_the_error_lists(clickhouse):
    store = clickhouse()
    store.load_stream(generate_rows())
    with pytest.raises(SourceError, match="join_use_nulls = 1") as failure:
        read_counts(add_profile(store, "readonly=1"), make_joined_model())
    listed = str(failure.value).partition("profile: ")[2].partition(".")[0].replace("'", "").split(", ")
    profile = urlencode(dict(setting.split(" = ") for setting in listed))
    assert_matches_oracle(add_profile(store, profile, "readonly=1"), make_joined_model(), generate_rows())


@pytest.mark.parametrize("setting", ["limit=3", "offset=2"])
def test_readonly_user_never_gets_a_truncated_result(clickhouse, setting):
    """Whether such a user may reset `limit` and `offset` depends on the server's version."""
    store = add_profile(clickhouse(), READONLY_PROFILE, setting, "readonly=1")
    with store.open_database() as database:
        try:
            assert database.fetch_rows("SELECT * FROM numbers(10)") == [(number,) for number in range(10)]
        except SourceError as error:
            assert "readonly" in str(error)


def test_query_that_allows_partial_results_is_rejected(clickhouse):
    store = clickhouse()
    store.load_stream(generate_rows())
    query = "SELECT * FROM predictions SETTINGS max_rows_to_read = 10, read_overflow_mode = 'break'"
    with pytest.raises(SourceError, match="read_overflow_mode = break"):
        read_counts(store, make_joined_model({"table": None, "query": query}))
    query = "SELECT * FROM predictions WHERE region != 'skip_unavailable_shards = 1'"
    assert_matches_oracle(store, make_joined_model({"table": None, "query": query}), generate_rows())


@pytest.mark.parametrize("outcome_shard", ["prediction_id", "prediction_id + 1", "sipHash64(labelled_at)"])
@pytest.mark.parametrize("profile", ["distributed_product_mode=deny", "distributed_product_mode=local"])
def test_distributed_tables_give_exact_counts(clickhouse, outcome_shard, profile):
    store = clickhouse()
    store.load_stream(generate_rows())
    distribute_table(store, "predictions", "id")
    distribute_table(store, "outcomes", outcome_shard)
    store, model, synced = add_profile(store, profile), make_joined_model(slices=["region"]), None
    with store.open_database() as database:
        shards = database.fetch_rows("SELECT _shard_num, COUNT(*) FROM predictions GROUP BY 1")
        assert len(shards) == 2
        assert sum(row_count for _, row_count in shards) == len(generate_rows())
        for hours in (100, 103):
            now = STREAM.start + timedelta(hours=hours)
            synced = sync.refresh_counts(database, model, synced, now, None)
    assert not synced.is_rebuilt
    assert_same_counts(synced.counts, aggregate_rows(generate_rows(), model, now, synced.counts.layout))


@pytest.mark.parametrize("is_table_setting", [False, True])
def test_unavailable_shard_is_an_error(clickhouse, is_table_setting):
    store = clickhouse()
    store.load_stream(generate_rows())
    options = "SETTINGS skip_unavailable_shards = 1" if is_table_setting else ""
    distribute_table(store, "predictions", "id", "one_shard_down", options)
    store = store if is_table_setting else add_profile(store, "skip_unavailable_shards=1")
    with store.open_database() as database, pytest.raises(SourceError, match="connection tries failed"):
        database.fetch_rows("SELECT SUM(id) FROM predictions")
