"""The layout of Kaldi's three compressed matrix formats.

Each starts with a header that gives the lowest value, the span of the values and the shape. CM2
and CM3 then hold, row by row, codes of two bytes or one that divide the span evenly. CM holds four
quantiles for each column as two-byte codes, and then, column by column, one-byte codes that
interpolate between those quantiles.
"""

import struct
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.kaldiio_bridge import expand_evenly, quantile_weights

COMPRESSED_KINDS = ("CM", "CM2", "CM3")
HEADER_FORMAT = struct.Struct("<ffII")

_EVEN_CODES = {"CM2": "<u2", "CM3": "u1"}
_COLUMN_QUANTILES = np.dtype(("<u2", 4))
_QUANTILE_WEIGHTS = quantile_weights()


class CompressedHeader(NamedTuple):
    """The fields of `HEADER_FORMAT`, which follows the token that names the kind."""

    lowest: float
    span: float
    rows: int
    columns: int


def payload_size(kind: str, rows: int, columns: int) -> int:
    """Return the number of bytes that follow the header."""
    if kind == "CM":
        return columns * (_COLUMN_QUANTILES.itemsize + rows)
    return rows * columns * np.dtype(_EVEN_CODES[kind]).itemsize


def expand(kind: str, header: CompressedHeader, payload: bytes) -> Array:
    """Return the float32 matrix, (rows, columns), that a whole payload stands for."""
    with np.errstate(all="ignore"):  # A damaged header gives NaN, which callers refuse.
        if kind == "CM":
            values = _expand_by_column(header, payload)
        else:
            codes = np.frombuffer(payload, _EVEN_CODES[kind]).reshape(header.rows, header.columns)
            values = expand_evenly(codes, header.lowest, header.span)
        return np.ascontiguousarray(values, dtype=np.float32)


def _expand_by_column(header: CompressedHeader, payload: bytes) -> Array:
    """Expand CM, by looking each code up in a table of the 256 values that its column can hold."""
    quantile_codes = np.frombuffer(payload, _COLUMN_QUANTILES, header.columns)
    quantiles = expand_evenly(quantile_codes, header.lowest, header.span)
    codes = np.frombuffer(payload, np.uint8, offset=quantile_codes.nbytes)
    codes = codes.reshape(header.columns, header.rows)
    return np.take_along_axis(quantiles @ _QUANTILE_WEIGHTS, codes, axis=1).T
