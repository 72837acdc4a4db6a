"""Load rows into a database of any engine, and compare counts with the oracle's."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
from sqlalchemy import NullPool, create_engine

from monitor.config import Source
from monitor.counts import aggregate_table
from monitor.counts.tables import get_key_columns, get_sum_columns
from monitor.sources.sql.database import Database
from monitor.sources.sql.dialects import create_dialect

_SQL_TYPES = {"i": "BIGINT", "f": "DOUBLE PRECISION", "b": "BOOLEAN"}


class Store:
    """A source database. Subclasses override the DDL and literal syntax of their engine."""

    types = {}
    table_options = ""
    has_indexes = True

    def __init__(self, url):
        self.url = url
        self.dialect = create_dialect(self.make_source())
        self.engine = self.make_source().resolved_url.get_backend_name()
        self.column_types = {}

    def make_source(self, **settings):
        return Source(url=self.url, **settings)

    def open_database(self, **settings):
        return Database(self.make_source(**settings))

    @contextmanager
    def open_cursor(self):
        connection = create_engine(self.make_source().resolved_url, poolclass=NullPool).raw_connection()
        try:
            yield connection.cursor()
            connection.commit()
        finally:
            connection.close()

    def execute(self, *statements):
        with self.open_cursor() as cursor:
            for statement in statements:
                cursor.execute(statement)

    def create_table(self, name, rows, types=None, indexes=()):
        """`types` maps column names to SQL types, overriding the default for their dtype."""
        quote = self.dialect.quote_identifier
        column_types = {
            column: (types or {}).get(column) or _SQL_TYPES.get(rows[column].dtype.kind, "VARCHAR(100)")
            for column in rows
        }
        self.column_types[name] = {
            column: self.types.get(sql_type, sql_type) for column, sql_type in column_types.items()
        }
        columns = ", ".join(
            f"{quote(column)} {self.format_column_type(sql_type)}"
            for column, sql_type in self.column_types[name].items()
        )
        self.execute(
            f"DROP TABLE IF EXISTS {quote(name)}",
            f"CREATE TABLE {quote(name)} ({columns}){self.table_options}",
            *(
                f"CREATE INDEX {quote(f'{name}_{column}')} ON {quote(name)} ({quote(column)})"
                for column in (indexes if self.has_indexes else ())
            ),
        )
        self.insert_rows(name, rows)

    def format_column_type(self, sql_type):
        return sql_type

    def insert_rows(self, name, rows):
        column_types = [self.column_types[name][column] for column in rows]
        tuples = [
            f"({', '.join(map(self.format_value, row, column_types))})"
            for row in rows.astype(object).itertuples(index=False)
        ]
        prefix = f"INSERT INTO {self.dialect.quote_identifier(name)} VALUES "
        self.execute(*(prefix + ", ".join(tuples[i : i + 2000]) for i in range(0, len(tuples), 2000)))

    def format_value(self, value, sql_type):
        if pd.isna(value):
            return "NULL"
        return repr(value) if isinstance(value, float) else self.dialect.build_literal(value)

    def load_stream(self, rows, *, joined=True, indexed=True, types=None):
        """Create the table `predictions`. The labels are in `outcomes` if `joined`, else in the same table."""
        is_numeric = rows["label"].dtype.kind in "if"
        rows = rows.assign(label=rows["label"].astype(object).where(rows["labelled_at"].notna()))
        types = {"label": "INTEGER" if is_numeric else "VARCHAR(100)"} | (types or {})
        if not joined:
            self.create_table("predictions", rows, types, ["scored_at", "labelled_at"] * indexed)
            return
        self.create_table(
            "predictions", rows.drop(columns=["label", "labelled_at"]), types, ["id", "scored_at"] * indexed
        )
        self.create_table("outcomes", extract_outcomes(rows), types, ["prediction_id", "labelled_at"] * indexed)


class DuckDBStore(Store):
    has_indexes = False


JOINED = {"table": "outcomes", "id": "prediction_id"}


def extract_outcomes(rows):
    labelled_rows = rows[rows["labelled_at"].notna()]
    return labelled_rows[["id", "label", "labelled_at"]].rename(columns={"id": "prediction_id"})


def assert_same_counts(actual, expected):
    """Ignores the numbering of slice values, and compares score bounds after aggregating over `truth`."""
    assert actual.span == expected.span
    assert actual.layout.grid == expected.layout.grid
    if actual.span is None:
        return
    span = actual.span
    slices = actual.get_slices(span).copy()
    for column, (name, values) in enumerate(actual.layout.slices.items()):
        is_in_column = slices["column"] == column
        expected_indexes = pd.Index(expected.layout.slices[name]).get_indexer(values)
        slices["value"][is_in_column] = expected_indexes[slices["value"][is_in_column]]
    pairs = [
        (getattr(actual, f"get_{name}")(span), getattr(expected, f"get_{name}")(span))
        for name in ("labels", "scores", "faults")
    ]
    for actual_table, expected_table in [*pairs, (aggregate_table(slices), expected.get_slices(span))]:
        for name in [*get_key_columns(actual_table), "row_count"]:
            np.testing.assert_array_equal(actual_table[name], expected_table[name], err_msg=name)
        for name in get_sum_columns(actual_table):
            np.testing.assert_allclose(actual_table[name], expected_table[name], rtol=1e-5, atol=1e-7, err_msg=name)
    actual_table, expected_table = (aggregate_table(table, over=["truth"]) for table in pairs[1])
    for name in ("low", "high"):
        np.testing.assert_allclose(actual_table[name], expected_table[name], rtol=1e-7, err_msg=name)
