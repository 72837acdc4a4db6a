"""Conversions between datetimes and the time indexes of the counts: whole UTC hours and days since the Unix epoch."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta

EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
HOUR = timedelta(hours=1)
DAY = timedelta(days=1)

# Derived: unit conversions.
HOURS_PER_DAY = 24
DAYS_PER_WEEK = 7
HOURS_PER_WEEK = DAYS_PER_WEEK * HOURS_PER_DAY
SECONDS_PER_HOUR = 3600
SECONDS_PER_DAY = HOURS_PER_DAY * SECONDS_PER_HOUR

Clock = Callable[[], datetime]


def get_system_time() -> datetime:
    return datetime.now(UTC)


def floor_to_hour(time: datetime) -> int:
    """Return the index of the hour that contains `time`."""
    return (time - EPOCH) // HOUR


def ceil_to_hour(time: datetime) -> int:
    """Return the index of the first hour that starts at or after `time`."""
    return count_hours(time - EPOCH)


def count_hours(duration: timedelta) -> int:
    """Return `duration` in whole hours, rounded up."""
    return -(-duration // HOUR)


def hour_to_datetime(hour: int) -> datetime:
    return EPOCH + int(hour) * HOUR


def format_iso(time: datetime) -> str:
    return time.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


@dataclass(frozen=True)
class Period:
    """The half-open interval of hour indexes `[start, end)`."""

    start: int
    end: int

    @classmethod
    def from_covering_days(cls, start: datetime, end: datetime) -> "Period":
        """Return the shortest period of whole UTC days that contains `[start, end)`."""
        return cls(
            floor_to_hour(start) // HOURS_PER_DAY * HOURS_PER_DAY,
            -(-ceil_to_hour(end) // HOURS_PER_DAY) * HOURS_PER_DAY,
        )

    @classmethod
    def from_day(cls, day: int) -> "Period":
        """The hours of `day`, which is in days since the epoch."""
        return cls(day * HOURS_PER_DAY, (day + 1) * HOURS_PER_DAY)

    @property
    def hour_count(self) -> int:
        return self.end - self.start

    @property
    def day_range(self) -> range:
        """The indexes of the days that overlap the period."""
        return range(self.start // HOURS_PER_DAY, -(-self.end // HOURS_PER_DAY))
