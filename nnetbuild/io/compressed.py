"""Kaldi's three compressed matrix formats, for reading."""

import numpy as np
from numpy.typing import NDArray

COMPRESSED_KINDS = ("CM", "CM2", "CM3")

# In CM each column stores four quantiles. These byte values stand for them, with lines between.
_QUANTILE_CODES = (0, 64, 192, 255)
_QUANTILE_WEIGHTS = np.stack(
    [np.interp(np.arange(256), _QUANTILE_CODES, one_hot) for one_hot in np.eye(4)]
)


def payload_size(kind: str, rows: int, columns: int) -> int:
    return {"CM": columns * (8 + rows), "CM2": 2 * rows * columns, "CM3": rows * columns}[kind]


def decompress(
    kind: str, data: bytes, low: float, span: float, rows: int, columns: int
) -> NDArray[np.float32]:
    with np.errstate(all="ignore"):  # A damaged header gives NaN, which callers refuse.
        if kind == "CM":
            quantiles = low + span / 65535 * np.frombuffer(data, "<u2", 4 * columns).reshape(-1, 4)
            codes = np.frombuffer(data, np.uint8, offset=8 * columns).reshape(columns, rows)
            values = np.take_along_axis(quantiles @ _QUANTILE_WEIGHTS, codes, axis=1).T
        else:
            codes = np.frombuffer(data, "<u2" if kind == "CM2" else "u1").reshape(rows, columns)
            values = low + span / np.iinfo(codes.dtype).max * codes
        return np.ascontiguousarray(values, dtype=np.float32)
