"""Maps the stored label and decision values to small integer codes.

The aggregate query has a CASE branch for each known value. Any other value gets the code `get_unknown_code`, which
makes the reader fetch the column's distinct values again.
"""

import math
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from monitor.config import Model
from monitor.config.values import normalize_label
from monitor.counts.slice_names import format_bytes, parse_bytes
from monitor.errors import DataError
from monitor.sources.sql.dialects.base import Dialect, SqlValue
from monitor.sources.sql.query_result import FIRST_CLASS_CODE, NULL_CODE, UNRECOGNISED_CODE

# Policy: a column with more distinct values is not a label or decision column.
MAX_DISTINCT_LABELS = 200
# Policy: the results of `normalize_label` that need no configuration.
NULL_KEYS = ("", "nan")
_DEFAULT_POSITIVE_KEYS, _DEFAULT_NEGATIVE_KEYS = {"1", "positive"}, {"0", "-1", "negative"}
_NAN = "NaN"  # JSON has no NaN, so a cursor stores this text

ValueCodes = tuple[tuple[SqlValue, int], ...]


def get_unknown_code(model: Model) -> int:
    return FIRST_CLASS_CODE + len(model.class_names)


def has_every_class(codes: ValueCodes, model: Model) -> bool:
    return len({code for _, code in codes if code >= FIRST_CLASS_CODE}) == len(model.class_names)


def build_code_sql(dialect: Dialect, column: str, codes: ValueCodes, model: Model) -> str:
    """Return a CASE expression that maps `column` to its code."""
    is_numeric = any(not isinstance(value, str) for value, _ in codes)
    cases = [
        f"WHEN {dialect.build_is_nan_sql(dialect.build_double_sql(column))} THEN {code}"
        if value == _NAN and is_numeric and dialect.build_is_nan_sql(column) != "FALSE"
        else f"WHEN {_build_match_sql(dialect, column, value)} THEN {code}"
        for value, code in codes
    ]
    return f"CASE {' '.join(cases)} WHEN {column} IS NULL THEN {NULL_CODE} ELSE {get_unknown_code(model)} END"


def normalize_value(value: Any) -> SqlValue:
    """Convert a driver's value to one that can be both stored as JSON and written as an SQL literal."""
    if isinstance(value, bytes) and len(value) == 1:  # MySQL's BIT
        return value[0]
    if isinstance(value, bytes):
        return format_bytes(value) if value else ""
    if isinstance(value, float | Decimal):
        value = float(value)
        return _NAN if math.isnan(value) else int(value) if abs(value) < 1e15 and value.is_integer() else value
    return value if isinstance(value, int | str) else str(value)


def assign_label_codes(values: Sequence[SqlValue], model: Model, key: str = "outcomes.label") -> ValueCodes:
    """Raises DataError, which starts with `key`, if the config does not determine the class of every value."""
    if not model.is_binary:
        return _assign_class_codes(values, model, key)
    observed, outcomes = _get_label_keys(values), model.outcomes
    positive = set(outcomes.positive) or _DEFAULT_POSITIVE_KEYS - set(outcomes.negative)
    unmatched = observed - positive - set(outcomes.negative)
    is_ambiguous = unmatched and not (positive <= _DEFAULT_POSITIVE_KEYS and unmatched <= _DEFAULT_NEGATIVE_KEYS)
    prefix = f"{key} contains {_format_values(values)}"
    if is_ambiguous and not outcomes.positive and not (outcomes.negative and observed & positive):
        if not (observed & positive and observed & _DEFAULT_NEGATIVE_KEYS):
            raise DataError(f"{prefix}. Set `outcomes.positive` to the value of the rare class.")
    elif is_ambiguous and not observed & positive:
        raise DataError(f"{prefix}, and none matches `outcomes.positive`. Set it to the value of the rare class.")
    if len(values) > MAX_DISTINCT_LABELS:
        raise DataError(f"{prefix}: over {MAX_DISTINCT_LABELS} values. Name the column with the true class.")
    if len(unmatched) > 1 and not outcomes.negative:
        raise DataError(
            f"{prefix}, which is more than two classes. Set `outcomes.positive` and `outcomes.negative`; "
            "any other value then counts as unlabelled. For several classes, set `classes`."
        )
    return _assign_codes(values, dict.fromkeys(outcomes.negative or unmatched, 0) | dict.fromkeys(positive, 1))


def assign_decision_codes(values: Sequence[SqlValue], model: Model) -> ValueCodes:
    """Raises DataError if the config does not determine which of `values` mean flagged."""
    key = "predictions.decision"
    if not model.is_binary:
        return _assign_class_codes(values, model, key)
    observed, configured = _get_label_keys(values), set(model.predictions.flagged)
    positive, prefix = set(model.outcomes.positive), f"{key} contains {_format_values(values)}"
    if not configured and "0" in positive & observed:
        raise DataError(
            f"{prefix}, and `outcomes.positive` is 0 or false, so either could mean flagged. "
            "Set `predictions.flagged` to the value that does."
        )
    # `outcomes.positive` takes precedence over the defaults, because outlier detectors write -1 for the rare class.
    is_inverted = positive & observed & _DEFAULT_NEGATIVE_KEYS
    uses_defaults = observed <= _DEFAULT_POSITIVE_KEYS | _DEFAULT_NEGATIVE_KEYS and not is_inverted
    flagged = configured or (_DEFAULT_POSITIVE_KEYS if uses_defaults else positive)
    unflagged = observed - flagged
    is_known_negative = unflagged <= _DEFAULT_NEGATIVE_KEYS | set(model.outcomes.negative)
    is_unambiguous = len(unflagged) <= 1 and (configured or is_known_negative or observed & flagged)
    if len(values) > MAX_DISTINCT_LABELS or not (is_unambiguous or configured & observed):
        raise DataError(
            f"{prefix}. List the values that mean flagged under `predictions.flagged`. "
            "If they are several classes, name them under `classes` and remove `score`, or give `scores`."
        )
    return _assign_codes(values, dict.fromkeys(unflagged, 0) | dict.fromkeys(flagged, 1))


def _build_match_sql(dialect: Dialect, column: str, value: SqlValue) -> str:
    if isinstance(value, str) and not dialect.can_store_text(value):
        return "FALSE"
    condition = dialect.build_equality_sql(column, value)
    # `value` may be the escaped form of bytes that are not valid UTF-8.
    if isinstance(value, str) and (raw_bytes := parse_bytes(value)) and dialect.can_store_text(raw_bytes):
        return f"{condition} OR {dialect.build_text_sql(column)} = {dialect.build_text_literal(raw_bytes)}"
    return condition


def _assign_class_codes(values: Sequence[SqlValue], model: Model, key: str) -> ValueCodes:
    class_indexes = {normalize_label(name): index for index, name in enumerate(model.class_names)}
    if unknown_values := [value for value in values if normalize_label(value) not in (*class_indexes, *NULL_KEYS)]:
        raise DataError(
            f"{key} contains {_format_values(unknown_values)}, but the classes are "
            f"{_format_values(model.class_names)}. Add the missing classes, or map other values to NULL in a `query`."
        )
    return _assign_codes(values, class_indexes)


def _assign_codes(values: Iterable[SqlValue], class_indexes: dict[str, int]) -> ValueCodes:
    class_codes = {key: FIRST_CLASS_CODE + index for key, index in class_indexes.items()}
    codes = dict.fromkeys(NULL_KEYS, NULL_CODE) | class_codes
    return tuple((value, codes.get(normalize_label(value), UNRECOGNISED_CODE)) for value in values)


def _get_label_keys(values: Iterable[SqlValue]) -> set[str]:
    return {normalize_label(value) for value in values} - set(NULL_KEYS)


def _format_values(values: Sequence[SqlValue], max_count: int = 12) -> str:
    return ", ".join(repr(value)[:40] for value in values[:max_count]) + " and more" * (len(values) > max_count)
