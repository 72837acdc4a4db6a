"""An injective encoding of slice values as names, used in the layout and in every output.

A string is its own name, unless it has the form of a reserved name: then it is escaped with a leading backslash.
"""

import re
from urllib.parse import quote_from_bytes, unquote_to_bytes

MAX_SLICE_VALUES = 1000  # Policy: per column; bounds the size of the `slices` table.
NULL_SLICE = "(null)"
POOLED_SLICE = "(other)"  # aggregates all values beyond MAX_SLICE_VALUES
_BYTES_NAME_PATTERN = re.compile(r"\(bytes:([A-Za-z0-9%_.~-]+)\)")
_RESERVED_NAME_PATTERN = re.compile(rf"\\*(\(null\)|\(other\)|{_BYTES_NAME_PATTERN.pattern})")


def encode_slice_name(value: str | bytes | None) -> str:
    """Bytes that are valid UTF-8 have the name of their text, as some drivers return text undecoded."""
    if value is None:
        return NULL_SLICE
    try:
        text = value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError as error:
        return format_bytes(error.object)
    return f"\\{text}" if _RESERVED_NAME_PATTERN.fullmatch(text) else text


def decode_slice_name(name: str) -> str | bytes | None:
    """The inverse of `encode_slice_name`. `name` must not be POOLED_SLICE."""
    if name == NULL_SLICE:
        return None
    return parse_bytes(name) or (name[1:] if _RESERVED_NAME_PATTERN.fullmatch(name) else name)


def format_bytes(value: bytes) -> str:
    """Percent-encode `value`, as in `(bytes:M%FCnchen)`."""
    return f"(bytes:{quote_from_bytes(value, safe='')})"


def parse_bytes(text: str) -> bytes | None:
    """The inverse of `format_bytes`, or None if `text` has another form."""
    match = _BYTES_NAME_PATTERN.fullmatch(text)
    return unquote_to_bytes(match[1]) if match else None
