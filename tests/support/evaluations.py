"""Evaluations of any size in which every metric is defined and has a distinct value."""

import itertools
from dataclasses import fields, is_dataclass, replace
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import get_args, get_origin, get_type_hints

from monitor.results import ClassMetrics, Evaluation, SliceMetrics, WindowMetrics

NOW = datetime(2026, 3, 1, tzinfo=UTC)
_get_cached_type_hints = cache(get_type_hints)


def make_full_evaluation(classes=("negative", "positive"), days=(1, 7, 28), slices=None, points=10):
    """The first class is the background. `slices` maps each column to its values, in ascending order of size."""
    numbers = itertools.count(1001)

    def make_value(value_type, **overrides):
        if is_dataclass(value_type):
            hints = _get_cached_type_hints(value_type)
            return value_type(
                **{f.name: make_value(hints[f.name]) for f in fields(value_type) if f.name not in overrides},
                **overrides,
            )
        if get_origin(value_type) is tuple:
            return tuple(make_value(get_args(value_type)[0]) for _ in range(points))
        if get_origin(value_type) is dict:
            return {classes[-1]: make_value(get_args(value_type)[1])}
        if get_args(value_type):
            return make_value(get_args(value_type)[0])
        return {bool: True, str: "text", datetime: NOW}.get(value_type) or next(numbers) + (value_type is float) / 3

    def make_slice():
        return make_value(SliceMetrics, classes={name: make_value(ClassMetrics, curve=()) for name in classes})

    def make_window(day_count):
        metrics = make_value(
            WindowMetrics,
            start=NOW - timedelta(days=day_count),
            classes={name: make_value(ClassMetrics) for name in classes},
            slices={column: {value: make_slice() for value in values} for column, values in (slices or {}).items()},
        )
        return replace(metrics, observed=None) if classes[2:] else metrics

    windows = {f"{day_count}d": make_window(day_count) for day_count in days}
    return make_value(Evaluation, minority_classes=tuple(classes[1:]), windows=windows)
