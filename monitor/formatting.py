"""Formats numbers, times and names for alert texts, reports and the status page.

A number that is None or not finite is formatted as `UNKNOWN_TEXT`.
"""

import hashlib
import math
from datetime import UTC, datetime

from monitor.time_utils import HOURS_PER_DAY, Period, hour_to_datetime

UNKNOWN_TEXT = "unknown"
_EMPTY_VALUE = "(empty)"
# Policy: longer names and slice values are truncated.
_MAX_NAME_LENGTH = 60


def format_percent(value: float | None) -> str:
    """Format a fraction: `80%`, `4.2%`, `0.031%`, `99.2%`. Other values are not rounded to `0%` or `100%`."""
    if value is None or not math.isfinite(value):
        return UNKNOWN_TEXT
    percent = 100 * value
    distance_to_limit = round(min(abs(percent), abs(100 - percent)), 9)
    if distance_to_limit == 0 or distance_to_limit >= 10:
        return f"{percent:z,.0f}%"
    return _format_decimal(percent, max(1, _count_decimals(distance_to_limit, 2 if percent < 50 else 1))) + "%"


def format_number(value: float | None) -> str:
    """Format a count, rate or cost, with at least two significant digits: `12,345`, `42`, `3.5`, `0.25`."""
    if value is None or not math.isfinite(value):
        return UNKNOWN_TEXT
    return _format_decimal(value, _count_decimals(value, 2))


def format_count(value: float, noun: str, plural: str | None = None) -> str:
    """Format a count with its noun: `1 row`, `2,000 rows`. `plural` defaults to `noun` followed by s."""
    text = format_number(value)
    return f"{text} {noun if text == '1' else plural or noun + 's'}"


def format_threshold(value: float | None) -> str:
    """Format a score with enough digits for use in a config: `0.0476`, `0.5`, `0.99987`, `0.50012`."""
    if value is None or not math.isfinite(value):
        return UNKNOWN_TEXT
    # Scores concentrate near these values, so the distance to the nearest one gets two significant digits.
    distance = min(abs(value - boundary) for boundary in (0.5, 1, 50, 100))
    if 0 < abs(value) < 1e-6:
        return f"{value:.3g}"
    return _format_decimal(value, max(_count_decimals(value, 3), min(12, _count_decimals(distance, 2)))).replace(
        ",", ""
    )


def format_factor(value: float) -> str:
    """Format a multiplier: `3.1×`."""
    return f"{format_number(value)}×"


def format_duration(hours: float) -> str:
    """Format a duration in one rounded unit: `20 minutes`, `5 hours`, `3 days`."""
    if hours * 60 < 59.5:
        return format_count(round(hours * 60), "minute")
    if hours < 2 * HOURS_PER_DAY and hours != HOURS_PER_DAY:
        return format_count(round(hours), "hour")
    return format_count(round(hours / HOURS_PER_DAY), "day")


def format_date(time: datetime) -> str:
    """Format the UTC date: `4 Mar 2026`."""
    time = time.astimezone(UTC)
    return f"{time.day} {time:%b %Y}"


def format_datetime(time: datetime) -> str:
    """Format the UTC date and time: `4 Mar 2026 14:00 UTC`."""
    return f"{format_date(time)} {time.astimezone(UTC):%H:%M} UTC"


def format_period(period: Period) -> str:
    """Format the first and last day that overlap `period`: `1 Jan to 28 Jan 2026`."""
    first, last = format_date(hour_to_datetime(period.start)), format_date(hour_to_datetime(period.end - 1))
    return last if first == last else f"{first.removesuffix(last[-5:])} to {last}"


def escape_unprintable(text: str) -> str:
    """Replace newlines and other unprintable characters with Python escape sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def truncate_text(text: str, max_length: int) -> str:
    """Return at most `max_length` characters. A truncated result ends with an ellipsis."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def format_name(text: str) -> str:
    """Escape and truncate a class, column or model name."""
    return truncate_text(escape_unprintable(text), _MAX_NAME_LENGTH)


def format_slice_name(column: str, value: str) -> str:
    """Format a slice: `region = north`."""
    return f"{format_name(column)} = {format_slice_value(value)}"


def format_slice_value(value: str) -> str:
    """Escape and truncate `value`. Distinct values stay distinct even if whitespace is collapsed, as in HTML."""
    text = value or _EMPTY_VALUE
    if value == _EMPTY_VALUE or value.startswith('"') or not value.isprintable() or value != " ".join(value.split()):
        text = '"' + escape_unprintable(value.replace("\\", "\\\\")).replace("  ", r" \x20") + '"'
    if len(text) <= _MAX_NAME_LENGTH:
        return text
    suffix = f"…{hashlib.sha256(text.encode()).hexdigest()[:8]}"
    return text[: _MAX_NAME_LENGTH - len(suffix)] + suffix


def _count_decimals(value: float, significant_digits: int) -> int:
    """Return the number of decimal places that shows `significant_digits` digits of `value`."""
    return max(0, significant_digits - 1 - math.floor(math.log10(abs(value)))) if value else 0


def _format_decimal(value: float, decimals: int) -> str:
    text = f"{value:z,.{decimals}f}"
    return text.rstrip("0").rstrip(".") if decimals else text
