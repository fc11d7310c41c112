"""The only module that imports kaldiio, which encodes, compresses and expands arrays for us.

kaldiio's readers unpickle records, return short data for a cut file, and take a failed command for
an empty table. So it is given arrays and never a file, a name or unchecked bytes.
"""

import io

import kaldiio
import numpy as np
from kaldiio.compression_header import GlobalHeader, PerColHeader, kAutomaticMethod

from nnetbuild.arrays import Array

BINARY_MARKER = b"\0B"

# The header holds the span of the values as a 32-bit float, and a constant matrix is given a span
# of 1 + |value|. Neither overflows below this.
_LARGEST_COMPRESSIBLE = np.finfo(np.float32).max / 4


def encode(array: Array) -> memoryview:
    """Return Kaldi's binary form of an array, without the marker that starts a binary object.

    The array is a vector or matrix of float32 or float64, or a vector of int32.
    """
    return _saved(array, compression_method=None)


def is_compressible(matrix: Array) -> bool:
    """Say whether a compressed form exists. It needs some values, all finite and none huge."""
    return bool(matrix.size and np.abs(matrix).max() <= _LARGEST_COMPRESSIBLE)


def compress(matrix: Array) -> memoryview:
    """As `encode`, but compress a float32 matrix as Kaldi's `copy-feats --compress=true` does.

    That takes one byte a value (CM), or two (CM2) in a matrix of up to eight rows.
    """
    # In single precision, the quantiles of a narrow column far from zero would fall together.
    return _saved(matrix.astype(np.float64), compression_method=kAutomaticMethod)


def _saved(array: Array, compression_method: int | None) -> memoryview:
    buffer = io.BytesIO()
    kaldiio.save_mat(buffer, array, compression_method=compression_method)
    return buffer.getbuffer()[len(BINARY_MARKER) :]


def expand_evenly(codes: Array, lowest: float, span: float) -> Array:
    """Return the float64 values of uint8 or uint16 codes that divide a span into equal steps."""
    # A checkpoint holds a digest of its features, so no bit of these values may change. Left alone,
    # kaldiio computes `codes * span / largest_code` in single precision. Arrays in the header
    # make that double, and a header that spans one code makes it `codes * step`.
    step = span / np.iinfo(codes.dtype).max
    header = GlobalHeader("CM2", np.array([lowest]), np.array([step]), rows=0, cols=0)
    header.c = 1.0
    values: Array = header.uint_to_float(codes)
    return values


def quantile_weights() -> Array:
    """Return the share, (4, 256), that each of a column's quantiles has in each code of CM."""
    one_quantile_each = np.eye(4)[:, :, None]
    weights: Array = PerColHeader(*one_quantile_each).char_to_float(np.arange(256))
    return weights
