"""Time columns: detects their storage format from a sample, and builds the SQL that converts and filters them.

All times in this module's arguments are epoch seconds.
"""

import re
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from functools import cache
from math import ceil, floor
from typing import Any, Literal
from zoneinfo import ZoneInfo

from monitor.errors import DataError
from monitor.sources.sql.dialects.base import Dialect
from monitor.time_utils import SECONDS_PER_DAY, SECONDS_PER_HOUR

# Policy: a time outside this range is a placeholder, such as 1970. The range also determines the unit of an epoch.
MIN_VALID_TIMESTAMP = datetime(1990, 1, 1, tzinfo=UTC).timestamp()
MAX_VALID_TIMESTAMP = datetime(2100, 1, 1, tzinfo=UTC).timestamp()
# Policy: the values that exports write for a missing time, and the fraction of a sample that may have another format.
NULL_TIME_VALUES = ("", 0, "0", "NaT", "NULL", "0000-00-00 00:00:00")
_MAX_MISMATCH_FRACTION = 0.01
# Derived: the range of the UTC offsets in use.
MIN_UTC_OFFSET_HOURS, MAX_UTC_OFFSET_HOURS = -12, 14
_ISO_8601_PATTERN = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d+)?)? ?(Z|UTC|[+-]\d\d(:?\d\d)?)?)?")
_DECIMAL_PATTERN = re.compile(r"\d+(\.\d*)?")


@dataclass(frozen=True, kw_only=True)
class TimeFormat:
    """How a column stores times. It is stored in the cursor.

    epoch, epoch_text   a number of `units_per_second` since 1970; the same as text
    instant, local      a timestamp type with a time zone; one without, which is in the source's `timezone`
    text                ISO 8601, with or without a UTC offset
    """

    kind: Literal["epoch", "epoch_text", "instant", "local", "text"]
    units_per_second: int = 1
    # The character between date and time, if all recent text has the same one and no negative UTC offset.
    # A lower bound on such text can be exact to the minute.
    separator: str | None = None


def detect_time_format(values: list[Any], is_instant: bool, name: str) -> TimeFormat | None:
    """Return the format of the sampled `values`, or None if all are in NULL_TIME_VALUES.

    `is_instant` is the result of `Dialect.is_instant_type`. Raises DataError, which starts with `name`, if the most
    common format is unsupported, or if more than one value and more than 1% have another format.
    """
    values = [value for value in values if value not in NULL_TIME_VALUES]
    if not values:
        return None
    formats = [_detect_value_format(value, is_instant) for value in values]
    modal_format = max(set(formats), key=formats.count)
    mismatches = [value for value, value_format in zip(values, formats, strict=True) if value_format != modal_format]
    if modal_format is None or len(mismatches) > max(1, _MAX_MISMATCH_FRACTION * len(values)):
        example = mismatches[0] if modal_format else values[formats.index(None)]
        problem = "in a different format than its other values" if modal_format else "not a supported time format"
        raise DataError(
            f"{name} contains {str(example)[:40]!r}, which is {problem}. "
            "Use timestamps, ISO 8601 text such as 2026-03-04 12:00:00, or epoch seconds or milliseconds; "
            "a `query` can convert the column."
        )
    return modal_format


@dataclass(frozen=True)
class TimeColumn:
    """Builds SQL for the column or expression `sql`."""

    sql: str
    format: TimeFormat
    dialect: Dialect
    time_range: tuple[float, float]  # local times are converted with the UTC offset transitions of this range's years

    @property
    def epoch_sql(self) -> str:
        """The column's value in epoch seconds."""
        kind, dialect = self.format.kind, self.dialect
        if kind in ("epoch", "epoch_text"):
            value = self.sql if kind == "epoch" else dialect.build_number_sql(self.sql, is_text=True)
            divisor = self.format.units_per_second
            return value if divisor == 1 else f"({value} / {dialect.build_literal(float(divisor))})"
        value = dialect.build_text_epoch_sql(self.sql) if kind == "text" else dialect.build_epoch_sql(self.sql)
        if kind == "instant" or dialect.source.timezone == "UTC":
            return value
        offset = self._build_utc_offset_sql(value)
        if kind == "text":
            offset = f"CASE WHEN {self._build_time_contains_condition('Z', '+', '-', 'UTC')} THEN 0 ELSE {offset} END"
        return f"({value} - {offset})"

    def build_range_condition(self, start: float | None, end: float | None, *, is_recent: bool = False) -> str:
        """Return the exact condition `start <= time < end`, in a form that can use an index or partition pruning."""
        coarse, kind = self.build_coarse_range_condition(start, end, is_recent=is_recent), self.format.kind
        is_utc_timestamp = kind in ("instant", "local") and self.dialect.source.timezone == "UTC"
        if (kind == "epoch" or is_utc_timestamp) and all((bound or 0) % 1 == 0 for bound in (start, end)):
            return coarse
        exact_conditions = [
            f"{self.epoch_sql} {operator} {self.dialect.build_literal(float(bound))}"
            for operator, bound in ((">=", start), ("<", end))
            if bound
        ]
        return " AND ".join([coarse, *exact_conditions])

    def build_coarse_range_condition(self, start: float | None, end: float | None, *, is_recent: bool = False) -> str:
        """Return a condition on the unconverted column that matches a superset of `[start, end)`.

        A bound of None is omitted. With `is_recent`, the lower bound relies on `TimeFormat.separator`.
        """
        conditions = []
        if start is not None:
            literal = self._build_bound_literal(floor(start), is_upper=False, is_recent=is_recent)
            conditions.append(f"{self.sql} >= {literal}")
        if end is not None:
            conditions.append(f"{self.sql} < {self._build_bound_literal(ceil(end), is_upper=True)}")
        return " AND ".join(conditions)

    def build_unsortable_condition(self, separator: str) -> str:
        """Return a condition for the text that would make `separator` invalid as `TimeFormat.separator`."""
        return f"(SUBSTR({self.sql}, 11, 1) <> '{separator}' OR {self._build_time_contains_condition('-')})"

    def _build_time_contains_condition(self, *substrings: str) -> str:
        """Return whether the text after the date contains any of `substrings`."""
        return " OR ".join(f"SUBSTR({self.sql}, 12) LIKE '%{substring}%'" for substring in substrings)

    def _build_bound_literal(self, time: int, *, is_upper: bool, is_recent: bool = False) -> str:
        """Return `time` in the column's format, widened by any uncertainty in the UTC offset."""
        kind, units_per_second = self.format.kind, self.format.units_per_second
        if kind == "epoch":
            return str(time * units_per_second)
        if kind == "epoch_text":
            digit_count = len(str(int(MAX_VALID_TIMESTAMP) * units_per_second))
            return f"'{time * units_per_second:0{digit_count}d}'"
        zone = "UTC" if kind == "instant" else self.dialect.source.timezone
        offsets = [_get_utc_offset(zone, time + shift) for shift in (-SECONDS_PER_DAY, SECONDS_PER_DAY)]
        if kind != "text":
            local_time = datetime.fromtimestamp(time + (max(offsets) if is_upper else min(offsets)), UTC)
            return self.dialect.build_timestamp_literal(local_time)
        if is_recent and self.format.separator:
            return f"'{datetime.fromtimestamp(time + min(0, *offsets), UTC):%Y-%m-%d{self.format.separator}%H:%M}'"
        # Text sorts by its local date, whatever its UTC offset.
        offset = SECONDS_PER_HOUR * (MAX_UTC_OFFSET_HOURS if is_upper else MIN_UTC_OFFSET_HOURS)
        return f"'{datetime.fromtimestamp(time + offset + SECONDS_PER_DAY * is_upper, UTC):%Y-%m-%d}'"

    def _build_utc_offset_sql(self, local_epoch: str) -> str:
        """Return the source zone's UTC offset at a local time. An ambiguous time is read as its first occurrence."""
        zone, (start, end) = self.dialect.source.timezone, self.time_range
        years = range(
            datetime.fromtimestamp(start - SECONDS_PER_DAY, UTC).year,
            datetime.fromtimestamp(end + SECONDS_PER_DAY, UTC).year + 1,
        )
        transitions = [transition for year in years for transition in _find_offset_transitions(zone, year)]
        cases = [
            f"WHEN {local_epoch} >= {time + max(old_offset, new_offset)} THEN {new_offset}"
            for time, old_offset, new_offset in reversed(transitions)
        ]
        initial_offset = next((old_offset for _, old_offset, _ in transitions), _get_utc_offset(zone, start))
        return f"CASE {' '.join(cases)} ELSE {initial_offset} END" if cases else f"({initial_offset})"


def _detect_value_format(value: Any, is_instant: bool) -> TimeFormat | None:
    if isinstance(value, date):
        return TimeFormat(kind="instant" if is_instant or getattr(value, "tzinfo", None) else "local")
    if isinstance(value, str) and _ISO_8601_PATTERN.fullmatch(value.rstrip()):
        return TimeFormat(kind="text")
    if isinstance(value, int | float | Decimal) or (isinstance(value, str) and _DECIMAL_PATTERN.fullmatch(value)):
        for units in (1, 10**3, 10**6, 10**9):
            if MIN_VALID_TIMESTAMP <= float(value) / units < MAX_VALID_TIMESTAMP:
                return TimeFormat(kind="epoch_text" if isinstance(value, str) else "epoch", units_per_second=units)
    return None


def _get_utc_offset(zone: str, time: float) -> int:
    """Return the offset in seconds."""
    return int((datetime.fromtimestamp(time, ZoneInfo(zone)).utcoffset() or timedelta()).total_seconds())


@cache
def _find_offset_transitions(zone: str, year: int) -> list[tuple[int, int, int]]:
    """Return the time, the old offset and the new offset of each transition."""
    start, end = (int(datetime(year + years, 1, 1, tzinfo=UTC).timestamp()) for years in (0, 1))
    transitions = []
    for midnight in range(start, end, SECONDS_PER_DAY):
        old_offset, new_offset = _get_utc_offset(zone, midnight), _get_utc_offset(zone, midnight + SECONDS_PER_DAY)
        if old_offset != new_offset:
            quarter_hours = range(midnight, midnight + SECONDS_PER_DAY + 1, SECONDS_PER_HOUR // 4)
            time = next(time for time in quarter_hours if _get_utc_offset(zone, time) == new_offset)
            transitions.append((time, old_offset, new_offset))
    return transitions
