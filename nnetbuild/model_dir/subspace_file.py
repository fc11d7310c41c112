"""The format of final.ie, in binary and in text."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import quoted
from nnetbuild.features.ivector.subspace import Subspace, packed, unpacked
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

_TRIANGLE_TYPES = {"FP": "<f4", "DP": "<f8"}
_LARGEST_VALUE = 1e10  # Products of three values must fit in single precision.


def read_subspace(reader: Reader) -> Subspace:
    """Read and check the object that Kaldi calls an IvectorExtractor."""
    reader.expect("<IvectorExtractor>")
    reader.expect("<w>")
    if reader.matrix().size:
        raise reader.error(
            "the Gaussians' weights depend on the i-vector, which rules out online i-vectors; "
            "train the extractor with --use-weights=false"
        )
    reader.expect("<w_vec>")
    reader.vector()  # The UBM's weights, which play no part.
    reader.expect("<M>")
    matrices = [reader.matrix() for _ in range(reader.size())]
    if len({matrix.shape for matrix in matrices}) != 1 or not matrices[0].size:
        raise reader.error("the projections are empty, or differ in size; the file is damaged")
    projections = np.array(matrices, np.float64)
    num_gaussians, dim, _ = projections.shape
    reader.expect("<SigmaInv>")
    triangles = np.array([_read_triangle(reader, dim) for _ in range(num_gaussians)], np.float64)
    reader.expect("<IvectorOffset>")
    prior_offset = reader.real()
    reader.expect("</IvectorExtractor>")

    for values in (projections, triangles, prior_offset):
        if not np.abs(values).max() < _LARGEST_VALUE:
            raise reader.error("a value is huge or not a number; the file is damaged")
    precisions = unpacked(triangles, dim)
    try:
        np.linalg.cholesky(precisions)
    except np.linalg.LinAlgError:
        raise reader.error("a covariance is not positive definite; the file is damaged") from None
    return Subspace(projections, precisions, prior_offset)


def _read_triangle(reader: Reader, size: int) -> Array:
    """Read the lower triangle, row by row, of a symmetric matrix of a known size."""
    if reader.binary:
        kind = reader.token()
        if kind not in _TRIANGLE_TYPES:
            raise reader.error(f"expected a symmetric matrix, found {quoted(kind, 20)}")
        triangle = reader.array(_TRIANGLE_TYPES[kind], _triangle_length(reader.size()))
    else:
        triangle = reader.vector()
    if len(triangle) != _triangle_length(size):
        raise reader.error(f"a covariance is not {size} x {size}; the file is damaged")
    return triangle


def _triangle_length(size: int) -> int:
    return size * (size + 1) // 2


def write_subspace(writer: Writer, subspace: Subspace, ubm_weights: Array) -> None:
    """Write what `read_subspace` reads, in binary."""
    num_gaussians, dim, _ = subspace.projections.shape
    writer.token("<IvectorExtractor> <w>")
    writer.matrix(np.zeros((0, 0)), double=True)
    writer.token("<w_vec>")
    writer.vector(ubm_weights, double=True)
    writer.token("<M>")
    writer.integer(num_gaussians)
    for projection in subspace.projections:
        writer.matrix(projection, double=True)
    writer.token("<SigmaInv>")
    for triangle in packed(subspace.precisions):
        writer.token("DP")
        writer.integer(dim)
        writer.raw(triangle.astype(_TRIANGLE_TYPES["DP"]).tobytes())
    writer.token("<IvectorOffset>")
    writer.real(subspace.prior_offset, double=True)
    writer.token("</IvectorExtractor>")
