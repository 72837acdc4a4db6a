"""The base class of config sections, and the value types with their parsers."""

import re
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from typing import Annotated, Any, TypeVar
from zoneinfo import ZoneInfo, available_timezones

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    WithJsonSchema,
)

from monitor.time_utils import SECONDS_PER_DAY, SECONDS_PER_HOUR

MAX_DURATION = timedelta(days=3660)  # Policy: about ten years.
_UNIT_SECONDS = {
    "ms": 0.001,
    "s": 1,
    "m": 60,
    "h": SECONDS_PER_HOUR,
    "d": SECONDS_PER_DAY,
    "w": 7 * SECONDS_PER_DAY,
    "y": 365 * SECONDS_PER_DAY,
}
_UNIT_ALIASES = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hr": "h", "hour": "h"}
_UNIT_ALIASES |= {"day": "d", "week": "w", "year": "y"}
_DURATION_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([a-zA-Z]+) ?")
_TRUE_WORDS = ("1", "true", "t", "yes", "y")
_FALSE_WORDS = ("0", "false", "f", "no", "n")


class Section(BaseModel):
    """An immutable section of the config that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,
        defer_build=True,
    )


def parse_duration(value: object) -> timedelta:
    """Parse `90s`, `15m`, `1h30m`, `7 days` or `0`."""
    if isinstance(value, timedelta):
        return value
    text = str(value).strip()
    if text == "0":
        return timedelta(0)
    parts = _DURATION_PART.findall(text[:100])
    # A capital M may mean months or minutes, so it is rejected.
    units = [
        _UNIT_ALIASES.get(unit.lower().removesuffix("s"), unit if unit == "M" else unit.lower()) for _, unit in parts
    ]
    if not parts or _DURATION_PART.sub("", text) or not set(units) <= _UNIT_SECONDS.keys():
        raise ValueError("write a number and a unit (s, m, h, d or w), such as 15m or 30d")
    seconds = sum(float(number) * _UNIT_SECONDS[unit] for (number, _), unit in zip(parts, units, strict=True))
    if seconds > MAX_DURATION.total_seconds():
        raise ValueError(f"the maximum duration is {MAX_DURATION.days}d")
    return timedelta(seconds=seconds)


def parse_time(value: object) -> datetime:
    """Parse an ISO 8601 date or time into a UTC datetime. A time without an offset is taken as UTC."""
    text = value.isoformat() if isinstance(value, date) else str(value).strip()
    try:
        time = datetime.fromisoformat(text.upper().removesuffix("UTC").strip())
    except ValueError:
        raise ValueError("write the year first, such as 2026-03-04 or 2026-03-04T12:00:00Z") from None
    if not 1970 < time.year < 2200:
        raise ValueError("the year must lie between 1971 and 2199")
    return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)


def normalize_label(value: object) -> str:
    """Return the canonical form of a label value: `Fraud ` becomes `fraud`; 1.0, `t` and true become `1`."""
    text = str(value).strip().casefold()
    if number := re.fullmatch(r"\+?(-?[0-9]+)(?:\.0*)?", text):
        text = number[1]
    return "1" if text in _TRUE_WORDS else "0" if text in _FALSE_WORDS else text


def _validate_positive_duration(duration: timedelta) -> timedelta:
    if not duration:
        raise ValueError("must be longer than 0")
    return duration


def _validate_window_name(name: str) -> str:
    duration = _validate_positive_duration(parse_duration(name))
    if duration % timedelta(hours=1):
        raise ValueError("a window is a whole number of hours, such as 6h or 7d")
    return name


def _normalize_timezone(name: str) -> str:
    try:
        ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        zones_by_folded_name = {zone.casefold(): zone for zone in available_timezones()}
        if name.casefold() not in zones_by_folded_name:
            raise ValueError("not a time zone; use an IANA name such as UTC or Europe/Berlin") from None
        return zones_by_folded_name[name.casefold()]
    return name


def resolve_config_path(path: Path, info: ValidationInfo) -> Path:
    """Resolve `path` against the directory of the config file, or the working directory if there is no file."""
    base_directory: Path = (info.context or {}).get("base_directory", Path.cwd())
    return base_directory / path.expanduser()


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_Item = TypeVar("_Item")
_TEXT_OR_NUMBER = WithJsonSchema({"type": ["string", "number"]})

OneOrMore = Annotated[tuple[_Item, ...], BeforeValidator(_wrap_in_list)]
Name = Annotated[str, Field(min_length=1, max_length=256)]
Proportion = Annotated[float, Field(gt=0, lt=1)]
Duration = Annotated[timedelta, BeforeValidator(parse_duration), _TEXT_OR_NUMBER]
Interval = Annotated[Duration, AfterValidator(_validate_positive_duration), _TEXT_OR_NUMBER]
Time = Annotated[datetime, BeforeValidator(parse_time), WithJsonSchema({"type": "string"})]
WindowName = Annotated[str, AfterValidator(_validate_window_name)]
Timezone = Annotated[str, AfterValidator(_normalize_timezone)]
FilePath = Annotated[Path, AfterValidator(resolve_config_path)]
LabelValue = Annotated[str, BeforeValidator(normalize_label), WithJsonSchema({"type": ["string", "number", "boolean"]})]
