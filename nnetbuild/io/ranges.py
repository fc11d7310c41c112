"""The range that can end an scp entry: `[0:99]` for rows, or `[0:99,0:12]` for columns too."""

import re

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted

_WITH_RANGE = re.compile(r"(.*)\[([^\[\]]*)\]")
_SPAN = re.compile(r"([0-9]{1,9}):([0-9]{1,9})")
# Kaldi's segment scripts round times, so a range may end this many frames late.
_ROW_TOLERANCE = 3


def split_range(entry: str) -> tuple[str, str | None]:
    """Return the entry without its range, and the text between the brackets if there are any."""
    match = entry.endswith("]") and _WITH_RANGE.fullmatch(entry)
    return (match[1], match[2]) if match else (entry, None)


def select_range(value: Array, range_text: str) -> Array:
    """Return the part of a matrix or vector that a range names. Both ends are included."""
    spans = range_text.split(",")
    if len(spans) > value.ndim:
        raise InputError("the range has too many parts")
    rows = _slice_of(spans[0], len(value), "rows", _ROW_TOLERANCE)
    if len(spans) == 1:
        return value[rows]
    return value[rows, _slice_of(spans[1], value.shape[1], "columns", tolerance=0)]


def _slice_of(span: str, size: int, unit: str, tolerance: int) -> slice:
    if span == ":":
        return slice(None)
    match = _SPAN.fullmatch(span)
    if not match or int(match[1]) > int(match[2]):
        raise InputError(f"a range is written first:last, not {quoted(span)}")
    first, last = map(int, match.groups())
    if first >= size or last >= size + tolerance:
        raise InputError(f"the range {span} goes past the end: there are {size} {unit}")
    return slice(first, last + 1)
