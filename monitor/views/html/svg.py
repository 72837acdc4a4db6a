"""Axes and charts, as shapes that templates/chart.html renders to SVG.

Positions are percentages of the plot area, so a chart scales to any width while its text keeps its size.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from itertools import groupby
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from monitor import formatting
from monitor.stats.intervals import Estimate, Floats
from monitor.time_utils import DAY, EPOCH, HOUR

CLASS_COLOURS = ("blue", "orange", "teal", "purple", "pink", "olive")  # CSS classes; further classes are not drawn
# Policy: chosen for the plot width on a phone.
_MAX_TICKS, _CHARACTER_WIDTH_PERCENT = 5, 2.3
# Policy: keeps an alert of one hour visible on an axis of one year.
_MIN_BAR_WIDTH_PERCENT = 0.4
# Policy: a log-odds axis reaches 10 to the minus this power. Beyond it, values are drawn on the axis's ends.
_MAX_LOG_ODDS_DECADES = 12
# Policy: on a log-odds axis, 0 and 1 are drawn this many times closer to the limit than the nearest other value.
_LOG_ODDS_END_RATIO = 5
# Policy: a log-odds axis with fewer ticks is replaced by a linear one. A tick nearer to 1 has too long a label.
_MIN_LOG_ODDS_TICKS, _MIN_TICK_DISTANCE_FROM_ONE = 3, 1e-5
# Policy: a time axis has hourly ticks below the first length, monthly ticks above the second, and otherwise daily.
_MAX_HOURLY_AXIS, _MAX_DAILY_AXIS = 2 * DAY, 100 * DAY
# Derived: the viewBox in templates/chart.html has 1,000 units across the plot.
_PATH_UNITS_PER_PERCENT = 10
# Policy: path coordinates are clipped to 100 plot widths, which keeps them finite.
_MAX_PATH_COORDINATE = 1e5
_Values = Sequence[float | None]
TickFormatter = Callable[[float], str]
_Tick = TypeVar("_Tick")


@dataclass(frozen=True)
class Axis:
    title: str
    low: float
    high: float
    tick_labels: dict[float, str]
    transform: Callable[[Floats], Floats] = np.asarray

    def get_positions(self, values: ArrayLike) -> Floats:
        """Map `values` to 0 at `low` and 100 at `high`, without clipping. None and NaN give NaN."""
        origin, scale = self._origin_and_scale
        return (self.transform(np.asarray(values, float)) - origin) * scale

    def get_position(self, value: float) -> float:
        return _clip_position(float(self.get_positions(value)))

    @cached_property
    def _origin_and_scale(self) -> tuple[float, float]:
        low, high = self.transform(np.array([self.low, self.high])).tolist()
        return low, 100 / (high - low)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        return list(
            zip(
                map(_clip_position, self.get_positions(list(self.tick_labels)).tolist()),
                self.tick_labels.values(),
                strict=True,
            )
        )

    @property
    def non_overlapping_ticks(self) -> list[tuple[float, str]]:
        """The (position, label) pairs of `ticks`, without those whose labels would overlap on a phone."""
        visible_ticks, previous_end = [], -math.inf
        for position, label in sorted(self.ticks):
            half_width = _CHARACTER_WIDTH_PERCENT * (len(label) + 1) / 2
            if position - half_width >= previous_end:
                visible_ticks.append((position, label))
                previous_end = position + half_width
        return visible_ticks


def _clip_position(position: float) -> float:
    return round(min(100, max(0, position)), 2)


def filter_finite(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None and math.isfinite(value)]


def make_linear_axis(title: str, low: float, high: float, format_tick: TickFormatter) -> Axis:
    """Return an axis with ticks at round numbers. An empty range is widened."""
    if high - low <= 1e-9 * abs(high):
        high = low + (abs(low) or 1)
    unit = 10.0 ** math.floor(math.log10((high - low) / _MAX_TICKS))
    step = next(unit * multiple for multiple in (1, 2, 2.5, 5, 10, 20) if (high - low) / (unit * multiple) < _MAX_TICKS)
    ticks = [step * index for index in range(math.ceil(low / step), math.floor(high / step + 1e-9) + 1)]
    return Axis(title, low, high, {tick: format_tick(round(tick, 12)) for tick in ticks})


def make_percent_axis(title: str = "", high: float = 1) -> Axis:
    return make_linear_axis(title, 0, high, formatting.format_percent)


def make_log_odds_axis(title: str, values: Sequence[float], format_tick: TickFormatter, max_value: float = 1) -> Axis:
    """Return a log-odds axis for `values` in [0, `max_value`], or a linear one if their range is narrow."""
    epsilon = 10.0**-_MAX_LOG_ODDS_DECADES
    interior = [value for value in values if epsilon < value / max_value < 1 - epsilon] or [max_value / 2]
    low = min(interior) / (1 if min(values) in interior else _LOG_ODDS_END_RATIO)
    high = (
        max_value - (max_value - max(interior)) / _LOG_ODDS_END_RATIO if max(values) not in interior else max(interior)
    )

    def compute_log_odds(value: Floats) -> Floats:
        fraction = np.clip(value, low, high) / max_value
        return np.log(fraction / (1 - fraction))

    for stride in range(1, _MAX_LOG_ODDS_DECADES):
        tails = [10.0**-power for power in range(stride, _MAX_LOG_ODDS_DECADES, stride)]
        candidates = (*tails, 0.5, *(1 - tail for tail in tails if tail > _MIN_TICK_DISTANCE_FROM_ONE))
        ticks = [fraction * max_value for fraction in candidates if low <= fraction * max_value <= high]
        if len(ticks) <= _MAX_TICKS:
            break
    if len(set(interior)) == 1 or (stride == 1 and len(ticks) < _MIN_LOG_ODDS_TICKS):
        return make_linear_axis(title, min(values), max(values), format_tick)
    return Axis(title, low, high, {tick: format_tick(tick) for tick in ticks}, compute_log_odds)


def make_score_axis(title: str, values: Sequence[float], score_type: str | None) -> Axis:
    if score_type == "margin":
        return make_linear_axis(title, min(values), max(values), formatting.format_threshold)
    return make_log_odds_axis(title, values, formatting.format_threshold, 100 if score_type == "percent" else 1)


def make_log_axis(title: str, low: float, high: float, labels: dict[float, str]) -> Axis:
    ticks = _downsample_ticks([tick for tick in labels if low <= tick <= high])
    return Axis(title, low, high, {tick: labels[tick] for tick in ticks}, lambda x: np.log(np.maximum(x, low)))


def make_time_axis(start: datetime, end: datetime) -> Axis:
    """Return an axis whose values are Unix timestamps in seconds."""
    end = max(end, start + HOUR)
    step = HOUR if end - start < _MAX_HOURLY_AXIS else DAY
    ticks = [EPOCH + step * index for index in range(-((EPOCH - start) // step), (end - EPOCH) // step + 1)]
    if end - start > _MAX_DAILY_AXIS:
        labels = {
            tick.timestamp(): f"{tick:%b %Y}" for tick in _downsample_ticks([tick for tick in ticks if tick.day == 1])
        }
    else:
        labels = {
            tick.timestamp(): f"{tick:%H:%M}" if step == HOUR else f"{tick.day} {tick:%b}"
            for tick in _downsample_ticks(ticks)
        }
    return Axis("", start.timestamp(), end.timestamp(), labels)


def _downsample_ticks(ticks: list[_Tick]) -> list[_Tick]:
    return ticks[:: max(1, math.ceil(len(ticks) / _MAX_TICKS))]


class SvgShape(NamedTuple):
    css_class: str  # space-separated classes from templates/style.css
    text: str = ""
    x: float = 0
    y: float = 0
    width: float = 0
    path: str = ""  # in thousandths of the plot


@dataclass
class Chart:
    x_axis: Axis
    y_axis: Axis
    legend: dict[str, str] = field(default_factory=dict)  # the CSS class, by legend text
    spans: list[SvgShape] = field(default_factory=list)
    paths: list[SvgShape] = field(default_factory=list)
    vertical_lines: list[SvgShape] = field(default_factory=list)
    markers: list[SvgShape] = field(default_factory=list)
    lanes: dict[str, list[SvgShape]] = field(default_factory=dict)  # rows of bars under the plot

    def add_line(self, xs: _Values, ys: _Values, css_class: str, name: str = "") -> None:
        """Add a polyline, with a legend entry if `name` is given. None and NaN leave a gap."""
        # "h0" makes an isolated point visible.
        if path := "".join(f"M{' '.join(segment)}h0" for segment in self._split_into_segments(xs, ys)):
            self.paths.append(SvgShape(f"line {css_class}", path=path))
            self._add_legend_entry(name, f"line {css_class}")

    def add_band(self, xs: _Values, lows: _Values, highs: _Values, css_class: str, name: str = "") -> None:
        segments = zip(self._split_into_segments(xs, lows), self._split_into_segments(xs, highs), strict=False)
        if path := "".join(f"M{' '.join(low + high[::-1])}z" for low, high in segments):
            self.paths.insert(0, SvgShape(f"area {css_class}", path=path))
            self._add_legend_entry(name, f"area {css_class}")

    def add_estimates(self, xs: _Values, estimates: Sequence[Estimate], css_class: str, name: str) -> None:
        self.add_line(xs, [estimate.value for estimate in estimates], css_class, name)
        self.add_band(
            xs, [estimate.low for estimate in estimates], [estimate.high for estimate in estimates], css_class
        )

    def add_marker(self, x: float | None, y: float | None, css_class: str, name: str = "", tooltip: str = "") -> None:
        if x is not None and y is not None and math.isfinite(x + y):
            self.markers.append(
                SvgShape(
                    f"marker {css_class}",
                    tooltip or name,
                    self.x_axis.get_position(x),
                    100 - self.y_axis.get_position(y),
                )
            )
            self._add_legend_entry(name, f"marker {css_class}")

    def add_vertical_line(self, x: float, css_class: str, text: str) -> None:
        self.vertical_lines.append(SvgShape(f"line {css_class}", text, self.x_axis.get_position(x)))

    def add_span(self, start: float, end: float, css_class: str, name: str = "", tooltip: str = "") -> None:
        if start < self.x_axis.high and end > self.x_axis.low:
            self.spans.append(self._make_bar(start, end, f"area {css_class}", tooltip or name))
            self._add_legend_entry(name, f"area {css_class}")

    def add_lane_bar(self, name: str, start: float, end: float, css_class: str, tooltip: str) -> None:
        if start <= self.x_axis.high and end > self.x_axis.low:
            self.lanes.setdefault(name, []).append(self._make_bar(start, end, css_class, tooltip))

    def _make_bar(self, start: float, end: float, css_class: str, tooltip: str) -> SvgShape:
        left = min(self.x_axis.get_position(start), 100 - _MIN_BAR_WIDTH_PERCENT)
        return SvgShape(
            css_class, tooltip, left, width=round(max(_MIN_BAR_WIDTH_PERCENT, self.x_axis.get_position(end) - left), 2)
        )

    def _add_legend_entry(self, name: str, css_class: str) -> None:
        if name:
            self.legend[name] = css_class

    def _split_into_segments(self, xs: _Values, ys: _Values) -> list[list[str]]:
        """Return the "x,y" path coordinates of each sequence of consecutive defined points."""
        x_positions, y_positions = (
            self.x_axis.get_positions(np.array(xs, float)),
            self.y_axis.get_positions(np.array(ys, float)),
        )
        coordinates = _PATH_UNITS_PER_PERCENT * np.array([x_positions, 100 - y_positions])
        clipped = coordinates.clip(-_MAX_PATH_COORDINATE, _MAX_PATH_COORDINATE).tolist()
        points = [None if math.isnan(x + y) else f"{x:.0f},{y:.0f}" for x, y in zip(*clipped, strict=True)]
        distinct = (point for point, _ in groupby(points))
        return [list(filter(None, segment)) for is_defined, segment in groupby(distinct, bool) if is_defined]
