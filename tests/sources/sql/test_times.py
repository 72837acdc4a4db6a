"""Time columns in each supported format."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor.errors import DataError
from monitor.sources import sync
from monitor.sources.sql import introspection
from monitor.sources.sql.schema import SourceTables
from monitor.sources.sql.times import MAX_VALID_TIMESTAMP, MIN_VALID_TIMESTAMP, detect_time_format
from tests.sources.streams import (
    REPORT_TIME,
    STREAM,
    assert_matches_oracle,
    format_times,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.rows import make_model
from tests.support.stores import Store, assert_same_counts

TEXT = "VARCHAR(100)"
TIME_FORMATS = {
    "timestamp": ("TIMESTAMP", lambda t: f"{t:%Y-%m-%d %H:%M:%S}"),
    "timestamptz": ("TIMESTAMPTZ", lambda t: f"{t:%Y-%m-%d %H:%M:%S}+00:00"),
    "space": (TEXT, lambda t: f"{t:%Y-%m-%d %H:%M:%S}"),
    "zulu": (TEXT, lambda t: f"{t:%Y-%m-%dT%H:%M:%S}Z"),
    "fraction": (TEXT, lambda t: f"{t.floor('h'):%Y-%m-%dT%H}:59:59.999999"),
    "east": (TEXT, lambda t: t.tz_convert("Asia/Kolkata").isoformat()),
    "mixed": (
        TEXT,
        lambda t: t.tz_convert(["Pacific/Kiritimati", "Etc/GMT+12"][t.second % 2]).isoformat(" T"[t.minute % 2]),
    ),
    "short offset": (TEXT, lambda t: f"{t + timedelta(hours=2):%Y-%m-%d %H:%M:%S}+02"),
    "offset without colon": (TEXT, lambda t: f"{t - timedelta(hours=3.5):%Y-%m-%dT%H:%M:%S}-0330"),
    "milliseconds": ("BIGINT", lambda t: t.value // 10**6 + 999),
    "seconds as text": (TEXT, lambda t: str(t.value // 10**9)),
}


def detect_tables(database, time_range):
    model = make_joined_model()
    schema = introspection.detect_schema(database, model)
    return SourceTables(dialect=database.dialect, model=model, schema=schema, time_range=time_range)


def load_with_time_format(store, table, column_type, format_time):
    store.load_stream(format_times(table, format_time), types={"scored_at": column_type, "labelled_at": column_type})


@pytest.mark.parametrize("format_name", TIME_FORMATS)
def test_every_format_gives_the_same_counts(store, format_name):
    load_with_time_format(store, generate_rows(), *TIME_FORMATS[format_name])
    assert_matches_oracle(store, make_joined_model(), generate_rows(), at=REPORT_TIME - timedelta(hours=61))


@pytest.mark.parametrize("format_name", TIME_FORMATS)
def test_ticks_read_every_format(sqlite, format_name):
    load_with_time_format(sqlite, generate_rows(), *TIME_FORMATS[format_name])
    synced, database = None, sqlite.open_database()
    for hours in (100, 100.5, 103, 121):
        now = STREAM.start + timedelta(hours=hours)
        synced = sync.refresh_counts(database, make_joined_model(), synced, now, None)
    assert_same_counts(synced.counts, sync.refresh_counts(database, make_joined_model(), None, now, None).counts)


@pytest.mark.parametrize("format_name", ["space", "east", "offset without colon", "timestamp"])
def test_boundary_times_of_any_range_are_exact(store, format_name):
    table, origin = generate_rows(), STREAM.start.timestamp()
    table = table[~table.scored_at.between(origin + 86400, origin + 4.5 * 86400)]
    load_with_time_format(store, table, *TIME_FORMATS[format_name])
    # Before the rows, at both ends of the gap and within it, and after them.
    boundaries = (origin + 86400 * np.array([-9, -0.2, 0.5, 1.1, 4.4, 4.9, 400])).tolist()
    with store.open_database() as database:
        tables = detect_tables(database, (boundaries[0], boundaries[-1]))
        for start, end in combinations(boundaries, 2):
            expected_times = table.scored_at[table.scored_at.between(start, end, inclusive="left")].tolist()
            actual = [
                introspection.find_boundary_time(database, tables, "predictions.time", start, end, last=last)
                for last in (False, True)
            ]
            assert actual == [min(expected_times, default=None), max(expected_times, default=None)]


def test_boundary_times_skip_unparsable_text(sqlite):
    table = format_times(generate_rows(), TIME_FORMATS["space"][1])
    table.loc[:1, "scored_at"] = ["2025-13-45 00:00:00", "2031-13-45 00:00:00"]
    sqlite.load_stream(table)
    database, span = sqlite.open_database(), (MIN_VALID_TIMESTAMP, MAX_VALID_TIMESTAMP)
    tables = detect_tables(database, span)
    actual = [
        introspection.find_boundary_time(database, tables, "predictions.time", *span, last=last)
        for last in (False, True)
    ]
    assert actual == [generate_rows().scored_at[2:].min(), generate_rows().scored_at[2:].max()]


def test_date_columns_are_read_as_midnight(store):
    table = generate_rows().assign(
        scored_at=lambda t: t.scored_at // 86400 * 86400, labelled_at=lambda t: t.labelled_at // 86400 * 86400
    )
    load_with_time_format(store, table, "DATE", lambda t: f"{t:%Y-%m-%d}")
    assert_matches_oracle(store, make_joined_model(), table, at=REPORT_TIME - timedelta(hours=61))


@pytest.mark.parametrize("start", [datetime(2026, 3, 26, tzinfo=UTC), datetime(2026, 10, 22, tzinfo=UTC)])
@pytest.mark.parametrize("column_type", ["TIMESTAMP", TEXT])
def test_local_times_are_converted_across_a_dst_transition(store, column_type, start):
    if store.engine == "clickhousedb" and column_type == "TIMESTAMP":
        column_type = TEXT  # its timestamps are always absolute
    table = replace(STREAM, start=start).generate_rows().astype({"region": str})
    load_with_time_format(store, table, column_type, lambda t: f"{t.tz_convert('Europe/Berlin'):%Y-%m-%d %H:%M:%S}")
    ambiguous_hour = datetime(2026, 10, 25, 1, tzinfo=UTC).timestamp() // 3600  # read as the previous hour
    for column in ("scored_at", "labelled_at"):
        table[column] -= 3600 * (table[column] // 3600 == ambiguous_hour)
    assert_matches_oracle(store, make_joined_model(), table, at=start + timedelta(days=5), timezone="Europe/Berlin")


@pytest.mark.parametrize("format_name", ["timestamptz", "east", "milliseconds"])
def test_source_time_zone_does_not_affect_absolute_times(store, format_name):
    load_with_time_format(store, generate_rows(), *TIME_FORMATS[format_name])
    assert_matches_oracle(store, make_joined_model(), generate_rows(), timezone="America/New_York")


@pytest.mark.parametrize("format_name", ["zulu", "timestamp", "milliseconds"])
def test_range_filter_uses_the_index(sqlite, format_name):
    load_with_time_format(sqlite, generate_rows(), *TIME_FORMATS[format_name])
    database, statements = sqlite.open_database(), []
    synced = sync.refresh_counts(database, make_joined_model(), None, REPORT_TIME - timedelta(days=2), None)
    query = database.fetch_result
    database.fetch_result = lambda sql: statements.append(sql) or query(sql)
    sync.refresh_counts(database, make_joined_model(), synced, REPORT_TIME - timedelta(days=1.9), None)
    steps = [step[3] for sql in statements if "WHERE" in sql for step in query(f"EXPLAIN QUERY PLAN {sql}").rows]
    assert any(step.startswith("SEARCH p") for step in steps)
    assert not [step for step in steps if step.startswith(("SCAN p ", "SCAN o ")) or step in ("SCAN p", "SCAN o")]


def test_outlier_times_are_dropped_and_future_rows_are_deferred(store):
    table = generate_rows()
    now = STREAM.start + timedelta(days=6)
    table.loc[:3, "scored_at"] = [0, 1700000000, int(now.timestamp()) + 290, int(now.timestamp()) + 3600]
    table.loc[:3, "labelled_at"] = None
    load_with_time_format(store, table, *TIME_FORMATS["timestamp"])
    with store.open_database() as database:
        synced = sync.refresh_counts(database, make_joined_model(), None, now, None)
        assert synced.counts.unassigned_row_counts == {"future": 1, "time_unreadable": 1}
        assert synced.counts.span.start == table.scored_at[4] // 3600
        assert synced.counts.get_labels(synced.counts.span)["row_count"].sum() == len(table) - 3
        later = sync.refresh_counts(database, make_joined_model(), synced, now + timedelta(hours=1), None).counts
    assert "future" not in later.unassigned_row_counts
    assert later.get_labels(later.span)["row_count"].sum() == len(table) - 2


@pytest.mark.parametrize("fraction", [1, 0.004])
def test_ambiguous_date_is_rejected(store, fraction):
    table = format_times(generate_rows(), TIME_FORMATS["space"][1])
    table.loc[table.index[-round(fraction * len(table)) :], "scored_at"] = "03/04/2026"
    store.load_stream(table)
    with pytest.raises(DataError, match=r"scored_at.*03/04/2026"):
        read_counts(store, make_joined_model())


@given(st.lists(st.one_of(st.text(), st.floats(), st.integers(), st.datetimes(), st.dates(), st.binary()), max_size=5))
def test_arbitrary_sample_gives_a_format_or_a_data_error(values):
    try:
        actual = detect_time_format(values, False, "the column")
    except DataError as error:
        assert "the column" in str(error)
    else:
        assert actual is None or actual.kind in ("epoch", "epoch_text", "instant", "local", "text")


def test_time_with_a_leading_space_is_rejected():
    with pytest.raises(DataError, match="' 2026-03-04"):  # it would sort before every time
        detect_time_format([" 2026-03-04 12:00:00"], False, "time")


@pytest.mark.parametrize("blank", ["", "NaT", "0"])
def test_format_is_detected_after_a_sample_of_blank_times(sqlite, blank):
    expected_rows = replace(STREAM, rows_per_day=300).generate_rows().astype({"region": str, "label": float})
    expected_rows.loc[(expected_rows.index < 1100) | expected_rows.labelled_at.isna(), ["label", "labelled_at"]] = None
    table = format_times(expected_rows, TIME_FORMATS["space"][1])
    sqlite.create_table("predictions", table.fillna({"labelled_at": blank}))
    assert_matches_oracle(sqlite, make_model(), expected_rows)


@pytest.mark.service
@pytest.mark.parametrize(
    ("format_name", "null_time"),
    [("timestamp", "-infinity"), ("timestamptz", "-infinity"), ("space", "0000-00-00 00:00:00")],
)
def test_postgres_times_outside_the_python_range_are_read_as_missing(postgres, format_name, null_time):
    store, expected_rows = Store(postgres.create_database()), generate_rows()
    load_with_time_format(store, expected_rows, *TIME_FORMATS[format_name])
    first = expected_rows.labelled_at.first_valid_index()
    store.execute(f"UPDATE outcomes SET labelled_at = '{null_time}' WHERE prediction_id = {expected_rows.id[first]}")
    expected_rows.loc[first, "labelled_at"] = expected_rows.scored_at[first]
    assert_matches_oracle(store, make_joined_model(), expected_rows)
