"""Generates the demo's predictions and outcomes, and writes them to a database in real time.

A fraud model is healthy for several weeks, then a release lowers all its scores: recall collapses while accuracy barely
changes. Times are seconds since the demo's first start, so the scenario does not depend on the date.
"""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache

import numpy as np
import pandas as pd
import sqlalchemy as sa
from pydantic import ValidationError

from monitor.config.database import DatabaseAddress
from monitor.demo.stream import Incident, Stream
from monitor.errors import ConfigError, SourceError
from monitor.time_utils import EPOCH, SECONDS_PER_DAY, Clock

log = logging.getLogger(__name__)

# Policy: the scenario. Days are relative to the first start.
HISTORY_DAYS = 42
COLLAPSE_DAY = -8
_ROWS_PER_DAY = 2500
_MAX_LAG_DAYS = 4

_TABLES = sa.MetaData()
_PREDICTIONS = sa.Table(
    "demo_predictions",
    _TABLES,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("scored_at", sa.BigInteger, index=True),
    sa.Column("score", sa.Double),
    sa.Column("region", sa.Text),
)
_OUTCOMES = sa.Table(
    "demo_outcomes",
    _TABLES,
    sa.Column("prediction_id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("is_fraud", sa.SmallInteger),
    sa.Column("labelled_at", sa.BigInteger, index=True),
)
# Records the position from which a restart resumes. Its presence shows that the demo created the other two tables.
_PROGRESS = sa.Table(
    "recall_monitor_demo",
    _TABLES,
    sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    sa.Column("started_at", sa.BigInteger),
    sa.Column("seconds_written", sa.BigInteger),
)


class DemoFeed:
    """Writes the demo's rows to the SQLite or PostgreSQL database at `url`."""

    def __init__(self, url: str) -> None:
        try:
            self._database = DatabaseAddress.model_validate({"url": url})
        except ValidationError:
            raise ConfigError("--feed takes a URL such as postgresql://user@host/db.") from None
        if self._database.resolved_url.get_backend_name() not in ("sqlite", "postgresql"):
            raise ConfigError("--feed writes to PostgreSQL or SQLite only.")
        try:
            self._engine = sa.create_engine(self._database.resolved_url, poolclass=sa.NullPool)
        except (ImportError, sa.exc.NoSuchModuleError):
            raise ConfigError("The driver is missing: pip install 'recall-monitor[postgres]'.") from None

    def initialize_tables(self, now: datetime) -> None:
        """Create the tables, or reuse those of an earlier run, and write the rows up to `now`."""
        with self._open_transaction() as connection:
            inspector = sa.inspect(connection)
            existing_tables = [name for name in _TABLES.tables if inspector.has_table(name)]
            if existing_tables and _PROGRESS.name not in existing_tables:
                raise ConfigError(
                    f"The database has a table {existing_tables[0]} that the demo did not create. "
                    "Nothing was written. Pass another database to --feed."
                )
            if not existing_tables and connection.dialect.name == "sqlite":
                connection.exec_driver_sql("PRAGMA journal_mode=WAL")
            _PROGRESS.create(connection, checkfirst=True)
            _TABLES.create_all(connection)
            if connection.execute(_PROGRESS.select()).first() is None:
                history_start = -HISTORY_DAYS * SECONDS_PER_DAY
                connection.execute(_PROGRESS.insert().values((1, int(now.timestamp()), history_start)))
        self.write_new_rows(now)

    def write_new_rows(self, now: datetime) -> None:
        with self._open_transaction() as connection:
            # This no-op update acquires the write lock, so a concurrent feed cannot write the same rows.
            connection.execute(_PROGRESS.update().values(id=1))
            _, origin, start = connection.execute(_PROGRESS.select()).one()
            end = int(now.timestamp()) - origin
            if end <= start:
                return
            predictions, outcomes = generate_predictions(start, end), generate_outcomes(start, end)
            _insert_rows(
                connection,
                _PREDICTIONS,
                predictions.id,
                predictions.scored_at + origin,
                predictions.score,
                predictions.region,
            )
            _insert_rows(connection, _OUTCOMES, outcomes.id, outcomes.label, outcomes.labelled_at + origin)
            connection.execute(_PROGRESS.update().values(seconds_written=end))

    def run_until_stopped(self, clock: Clock, stop_event: threading.Event) -> None:
        while not stop_event.wait(1):
            try:
                self.write_new_rows(clock())
            except SourceError as error:
                log.warning("writing the demo rows failed; retrying", extra={"error": str(error)})

    @contextmanager
    def _open_transaction(self) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                yield connection
        except sa.exc.SQLAlchemyError as error:
            reason = self._database.redact_secrets(str(getattr(error, "orig", error))).partition("\n")[0]
            raise SourceError(f"Cannot write the demo's tables: {reason}") from None


def generate_predictions(start: int, end: int) -> pd.DataFrame:
    """Return the rows scored in `[start, end)`."""
    return _generate_interval_rows("scored_at", start, end, first_day=start // SECONDS_PER_DAY)


def generate_outcomes(start: int, end: int) -> pd.DataFrame:
    """Return the rows labelled in `[start, end)`."""
    return _generate_interval_rows("labelled_at", start, end, first_day=start // SECONDS_PER_DAY - _MAX_LAG_DAYS)


def _generate_interval_rows(time_column: str, start: int, end: int, first_day: int) -> pd.DataFrame:
    days = [_generate_day_rows(day) for day in range(max(first_day, -HISTORY_DAYS), end // SECONDS_PER_DAY + 1)]
    rows = pd.concat(days)
    return rows[rows[time_column].between(start, end, inclusive="left")]


@lru_cache(maxsize=HISTORY_DAYS + 1)
def _generate_day_rows(day: int) -> pd.DataFrame:
    day_number = day + HISTORY_DAYS
    rows = Stream(
        start=EPOCH,
        days=1,
        rows_per_day=_ROWS_PER_DAY,
        prior=0.02,
        threshold=0.2,
        flagged_lag_hours=1,
        unflagged_lag_hours=12,
        incidents=(Incident(0, shift=-7),) if day >= COLLAPSE_DAY else (),
        seed=day_number,
    ).generate_rows()
    lag = np.minimum(rows.labelled_at - rows.scored_at, _MAX_LAG_DAYS * SECONDS_PER_DAY).astype(np.int64)
    # Squaring concentrates the rows at the start of each day, so traffic is highest just after the demo starts.
    scored_at = day * SECONDS_PER_DAY + rows.scored_at**2 // SECONDS_PER_DAY
    return rows.assign(id=rows.id + day_number * _ROWS_PER_DAY, scored_at=scored_at, labelled_at=scored_at + lag)


def _insert_rows(connection: sa.Connection, table: sa.Table, *columns: pd.Series) -> None:
    # The driver's executemany with tuples is several times faster than `Table.insert`.
    placeholders = ", ".join(["?" if connection.dialect.paramstyle == "qmark" else "%s"] * len(columns))
    if rows := list(zip(*(column.tolist() for column in columns), strict=True)):
        connection.exec_driver_sql(f"INSERT INTO {table.name} VALUES ({placeholders})", rows)
