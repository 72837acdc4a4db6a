"""Every slice, label and decision value is counted separately on each engine, and excess slice values are pooled."""

from collections import Counter

import numpy as np
import pandas as pd
import pytest

from monitor.counts import Counts, Layout
from monitor.counts.slice_names import MAX_SLICE_VALUES, POOLED_SLICE
from monitor.sources.backfill import introspect_source
from monitor.sources.sql import introspection, query_result
from monitor.time_utils import Period
from tests.sources.streams import (
    REPORT_TIME,
    add_class_scores,
    assert_matches_oracle,
    count_faults,
    generate_rows,
    make_joined_model,
    read_counts,
)
from tests.support.rows import make_model
from tests.support.stores import Store

UNESCAPED_VALUES = [
    *("", " ", "0", "1", "NULL", "None", "(empty)", "(Other)", "(other) ", "(other)\n", "4dfc6e", "M?n", "M\ufffdn"),
    *(
        "it's",
        'a "b"',
        "back\\",
        "\\x41",
        "A",
        "100%",
        "%s",
        "%(name)s",
        ":name",
        "{name:String}",
        "?",
        "$1",
        "<script>",
    ),
    *("line\nbreak", "line\r\nbreak", "-- x", "/* x", "a; b", "x insert into y", "x limit 0"),
    *("web", "Web", "web ", "wéb", "we\u0301b", "東京", "😀", "😁", "x" * 5000 + "a", "x" * 5000 + "b"),
]
TEXT_NAMES = {value: value for value in UNESCAPED_VALUES} | {
    None: "(null)",
    "(null)": r"\(null)",
    "(other)": r"\(other)",
    r"\(other)": r"\\(other)",
    "(bytes:M%FCn)": r"\(bytes:M%FCn)",
}
NUL_NAMES = {value: value for value in ("\0", "web\0", "web\0a", "web\0b", "'\0" * 1500)}
BYTES_NAMES = {b"M\xfcn": "(bytes:M%FCn)", b"M\xfdn": "(bytes:M%FDn)", b"\xff\0'": "(bytes:%FF%00%27)"}
# From hexadecimal digits, so that the stored values do not depend on `Dialect.build_literal`.
FROM_HEX_SQL = {
    "sqlite": "CAST(X'{}' AS TEXT)",
    "duckdb": "DECODE(UNHEX('{}'))",
    "postgresql": "CONVERT_FROM(DECODE('{}', 'hex'), 'SQL_ASCII')",
    "mysql": "X'{}'",
    "clickhousedb": "unhex('{}')",
    "trino": "FROM_UTF8(X'{}')",
}
CASE_INSENSITIVE_TYPES = {
    "sqlite": "TEXT COLLATE NOCASE",
    "duckdb": "VARCHAR COLLATE NOCASE.NOACCENT",
    "postgresql": "TEXT COLLATE insensitive",
    "mysql": "TEXT",
    "clickhousedb": "String",
    "trino": "VARCHAR",
}


def build_value_sql(store, value):
    if value is None:
        return "NULL"
    return FROM_HEX_SQL[store.engine].format((value.encode() if isinstance(value, str) else value).hex())


def get_storable_names(store):
    names = TEXT_NAMES | ({} if store.engine == "postgresql" else NUL_NAMES)
    return names | (BYTES_NAMES if store.engine in ("sqlite", "clickhousedb") else {})


def create_lookup_table(store, name, values, column_type, fillers=()):
    """Numbers `values`, and then `fillers`: plain text, which is faster to insert."""
    table = pd.DataFrame({"id": len(values) + np.arange(len(fillers)), "value": pd.Series(fillers, dtype=object)})
    store.create_table(name, table, {"value": column_type})
    tuples = ", ".join(f"({index}, {build_value_sql(store, value)})" for index, value in enumerate(values))
    store.execute(f"INSERT INTO {name} VALUES {tuples}")


def load_regions(store, row_counts, fillers=(), column_type=None):
    """Stores `row_counts[value]` predictions with each value, and one with each of `fillers`."""
    if store.engine == "postgresql" and not column_type:
        store.execute(
            "CREATE COLLATION insensitive (provider = icu, locale = 'und-u-ks-level1', deterministic = false)"
        )
    value_ids = np.repeat(np.arange(len(row_counts) + len(fillers)), [*row_counts.values(), *[1] * len(fillers)])
    table = generate_rows().sample(len(value_ids), replace=True, random_state=0, ignore_index=True)
    store.load_stream(table.assign(id=table.index, value_id=value_ids))
    create_lookup_table(store, "regions", row_counts, column_type or CASE_INSENSITIVE_TYPES[store.engine], fillers)


def create_region_model(region_sql="r.value"):
    query = (
        f"SELECT p.id AS id, scored_at, score, {region_sql} AS region "
        "FROM predictions p JOIN regions r ON r.id = p.value_id"
    )
    return make_joined_model({"table": None, "query": query}, slices=["region"])


def get_row_counts(counts):
    names, slices = counts.layout.slices["region"], counts.get_slices(counts.span)
    assert len(set(names)) == len(names)
    row_counts = np.bincount(slices["value"], slices["row_count"], len(names))
    return {name: row_count for name, row_count in zip(names, row_counts.tolist(), strict=True) if row_count}


def assert_values_are_counted(store, names, is_pooled, column_type=None):
    """Each of `names` has its own row count. With `is_pooled`, 1,100 other values have one row each."""
    expected = Counter({name: 2 + index for index, name in enumerate(names.values())})
    fillers = [f"filler {index}" for index in range(1100 * is_pooled)]
    load_regions(store, {value: expected[name] for value, name in names.items()}, fillers, column_type)
    kept_count = MAX_SLICE_VALUES - len(names)
    expected += Counter(sorted(fillers)[:kept_count]) + Counter({"(other)": len(fillers[kept_count:])})
    assert get_row_counts(read_counts(store, create_region_model())) == expected


@pytest.mark.parametrize("is_pooled", [False, True])
def test_each_text_value_has_its_own_count(store, is_pooled):
    assert_values_are_counted(store, get_storable_names(store), is_pooled)


@pytest.mark.parametrize("is_pooled", [False, True])
def test_each_binary_value_has_its_own_count(store, is_pooled, monkeypatch):
    """PostgreSQL and DuckDB have a text form of their own for bytes. Trino has none, so a query must convert them."""
    column_type, value_sql, names = {
        "sqlite": ("BLOB", "X'{}'", BYTES_NAMES.values()),
        "duckdb": ("BLOB", "UNHEX('{}')", [r"M\xFCn", r"M\xFDn", r"\xFF\x00\x27"]),
        "postgresql": ("BYTEA", "DECODE('{}', 'hex')", [r"\x4dfc6e", r"\x4dfd6e", r"\xff0027"]),
        "mysql": ("VARBINARY(20)", "X'{}'", BYTES_NAMES.values()),
        "clickhousedb": ("String", "unhex('{}')", BYTES_NAMES.values()),
        "trino": ("VARBINARY", "X'{}'", ["4DFC6E", "4DFD6E", "FF0027"]),
    }[store.engine]
    monkeypatch.setitem(FROM_HEX_SQL, store.engine, value_sql)
    fillers = [str(index) for index in range(1100 * is_pooled)]
    load_regions(store, dict(zip(BYTES_NAMES, [2, 3, 4], strict=True)), fillers, column_type)
    model = create_region_model("TO_HEX(r.value)" if store.engine == "trino" else "r.value")
    actual = get_row_counts(read_counts(store, model))
    assert [actual[name] for name in names] == [2, 3, 4]
    assert actual.get("(other)") == (103 if is_pooled else None)


def test_kept_values_may_exceed_the_maximum_statement_length(store):
    fillers = [f"{index:04}" for index in range(1100)]
    load_regions(store, {"large": 5}, fillers)
    padding = "x" * 2500
    region_sql = f"CONCAT('{padding}', r.value)" if store.engine == "mysql" else f"'{padding}' || r.value"
    expected = {padding + filler: 1 for filler in fillers[:999]} | {f"{padding}large": 5, "(other)": 101}
    assert get_row_counts(read_counts(store, create_region_model(region_sql))) == expected


def test_pooled_layout_from_another_engine_is_usable(store):
    """A literal `(other)` that is not among the kept values is pooled like any other."""
    load_regions(store, {"web": 1, "(other)": 2, "new": 4, None: 8})
    names = ["web", "(null)", *NUL_NAMES.values(), *BYTES_NAMES.values()]
    names += [*map(str, range(MAX_SLICE_VALUES - len(names))), POOLED_SLICE]
    period = Period(int(REPORT_TIME.timestamp()) // 3600 - 200, int(REPORT_TIME.timestamp()) // 3600)
    with store.open_database() as database:
        reader, _ = introspect_source(
            database,
            create_region_model(),
            period.start,
            REPORT_TIME.timestamp(),
            REPORT_TIME.timestamp(),
            previous_counts=Counts(Layout(slices={"region": tuple(names)})),
        )
        assert get_row_counts(reader.read_counts(period)) == {"web": 1, "(other)": 6, "(null)": 8}


def test_pooled_utf16_sqlite_database(sqlite, monkeypatch):
    sqlite.execute("PRAGMA encoding = 'UTF-16le'", "CREATE TABLE first_table (id)")
    monkeypatch.setattr(
        f"{__name__}.build_value_sql",
        lambda store, value: "NULL" if value is None else f"CAST(X'{value.encode('utf-16le').hex()}' AS TEXT)",
    )
    assert_values_are_counted(sqlite, TEXT_NAMES | NUL_NAMES, is_pooled=True)


@pytest.mark.service
@pytest.mark.parametrize("is_pooled", [False, True])
def test_invalid_utf8_in_a_sql_ascii_postgres_database(postgres, is_pooled):
    store = Store(postgres.create_database("ENCODING 'SQL_ASCII' TEMPLATE template0") + "?client_encoding=utf8")
    names = TEXT_NAMES | {b"M\xfcn": "(bytes:M%FCn)", b"M\xfdn": "(bytes:M%FDn)"}
    assert_values_are_counted(store, names, is_pooled, "TEXT")


def load_with_label_values(store, table, label_values, column_type):
    """Return a query for `table` in which `label` and `flagged` are replaced by their elements of `label_values`."""
    store.load_stream(table, joined=False)
    create_lookup_table(store, "label_values", label_values, column_type)
    return (
        "SELECT scored_at, labelled_at, l.value AS label, d.value AS flagged FROM predictions p "
        "LEFT JOIN label_values l ON l.id = p.label JOIN label_values d ON d.id = p.flagged"
    )


def test_any_text_is_a_class(store):
    classes = ["resume", "résumé", "(other)", "(null)", "it's \\", "%s :name", "x insert into y", "line\nbreak"]
    classes += [] if store.engine == "postgresql" else ["resume\0", "resume\0a"]
    table = add_class_scores(generate_rows(), classes).drop(columns=classes)
    query = load_with_label_values(store, table, classes, "VARCHAR(100)")
    predictions = {"score": None, "decision": "flagged"}
    model = make_model(predictions | {"table": None, "query": query}, classes=classes, background="resume")
    assert_matches_oracle(store, model, table)


def test_unusual_label_is_counted_as_unrecognised(store):
    unusual = [value for value in get_storable_names(store) if value and value.strip() and value not in ("0", "1")]
    table = generate_rows().astype({"label": int, "flagged": int})
    indexes = table.index[table["labelled_at"] < REPORT_TIME.timestamp()][: len(unusual)]
    table.loc[indexes, "label"] = 2 + np.arange(len(unusual))
    column_type = "TEXT" if store.engine in ("mysql", "postgresql") else "VARCHAR"
    query = load_with_label_values(store, table, ["ok", "fraud", *unusual], column_type)
    predictions = {"table": None, "query": query, "score": None, "decision": "flagged"}
    counts = read_counts(store, make_model(predictions, {"positive": "fraud", "negative": "ok"}))
    assert count_faults(counts) == {"label_unrecognised": len(unusual)}


def test_most_frequent_slice_values_are_kept_and_the_rest_pooled(store):
    table = pd.concat([generate_rows()] * 3, ignore_index=True).assign(id=lambda t: t.index)
    table["region"] = np.where(table.index >= 1700, "it's \\ large", table.index.astype(str))
    store.load_stream(table)
    actual = read_counts(store, make_joined_model(slices=["region"]))
    values, slices = actual.layout.slices["region"], actual.get_slices(actual.span)
    row_counts = dict(zip(values, np.bincount(slices["value"], slices["row_count"]), strict=True))
    assert len(values) == MAX_SLICE_VALUES + 1
    assert (row_counts["it's \\ large"], row_counts["(other)"], sum(row_counts.values())) == (100, 701, 1800)


def test_frequent_slice_value_outside_the_sample_is_kept(store, monkeypatch):
    monkeypatch.setattr(introspection, "VALUE_SAMPLE_ROWS", 200)
    monkeypatch.setattr(query_result, "_MAX_CHUNK_GROUPS", 200)
    table = pd.concat([generate_rows()] * 3).sort_values("scored_at", ignore_index=True).assign(id=lambda t: t.index)
    table["region"] = np.where(table.index >= 1700, "late", table.index.astype(str))
    store.load_stream(table)
    actual = read_counts(store, make_joined_model(slices=["region"]))
    slices = actual.get_slices(actual.span)
    row_counts = dict(
        zip(actual.layout.slices["region"], np.bincount(slices["value"], slices["row_count"]), strict=True)
    )
    assert (row_counts["late"], row_counts["(other)"], actual.row_count) == (100, 701, 1800)
