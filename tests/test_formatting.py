from datetime import datetime, timedelta, timezone

import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor import formatting
from monitor.time_utils import Period
from tests.support.simulation import MONDAY


@pytest.mark.parametrize(
    ("formatter", "value", "expected"),
    [
        (formatting.format_percent, 0.8, "80%"),
        (formatting.format_percent, 0.042, "4.2%"),
        (formatting.format_percent, 0.00031, "0.031%"),
        (formatting.format_percent, 0.992, "99.2%"),
        (formatting.format_percent, None, "unknown"),
        (formatting.format_number, 12345.6, "12,346"),
        (formatting.format_number, float("nan"), "unknown"),
        (formatting.format_threshold, 50 / 1050, "0.0476"),
        (formatting.format_threshold, 0.999871, "0.99987"),
        (formatting.format_threshold, 0.500123, "0.50012"),
        (formatting.format_threshold, -1234.4, "-1234"),
        (formatting.format_duration, 1 / 3, "20 minutes"),
        (formatting.format_duration, 1, "1 hour"),
        (formatting.format_duration, 72, "3 days"),
        (formatting.format_period, Period(MONDAY, MONDAY + 24 * 14), "5 Jan to 18 Jan 2026"),
        (formatting.format_period, Period(MONDAY - 24 * 7, MONDAY + 24), "29 Dec 2025 to 5 Jan 2026"),
        (
            formatting.format_datetime,
            datetime(2026, 3, 4, 1, tzinfo=timezone(timedelta(hours=2))),
            "3 Mar 2026 23:00 UTC",
        ),
        (formatting.format_name, "a\nb\x1b[0m é", "a\\nb\\x1b[0m é"),
    ],
)
def test_formatter_output(formatter, value, expected):
    assert formatter(value) == expected


@given(st.floats(1e-9, 1 - 1e-9))
def test_a_fraction_is_never_rounded_to_0_or_100_percent(value):
    assert 0 < float(formatting.format_percent(value).removesuffix("%")) < 100


@given(st.floats(-1e9, 1e9, allow_subnormal=False))
def test_a_formatted_threshold_parses_to_its_value(value):
    assert float(formatting.format_threshold(value)) == pytest.approx(value, rel=0.006)


@given(st.text())
def test_a_name_is_one_short_printable_line(text):
    assert formatting.format_name(text).isprintable()
    assert len(formatting.format_name(text)) <= 60


def test_slice_values_are_distinct_after_whitespace_is_collapsed():
    values = ["", " ", "  ", "(empty)", '"(empty)"', "a", "a ", '"a "', "a b", "a  b", r"a \x20b", "a\nb", r"a\nb"]
    values += ["a\0", r"a\x00", "\\\n", "\n\\", "x" * 100 + "a", "x" * 100 + "b"]
    texts = [formatting.format_slice_value(value) for value in values]
    assert len({" ".join(text.split()) for text in texts}) == len(values)
    assert all(text.isprintable() and 0 < len(text) <= 60 for text in texts)


@pytest.mark.parametrize("value", ["north", "New York", "it's", r"C:\data", "東京", "(other)", r"\(other)"])
def test_an_ordinary_slice_value_is_shown_unchanged(value):
    assert formatting.format_slice_value(value) == value
