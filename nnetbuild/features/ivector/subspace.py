"""The model of speakers that gives an i-vector its meaning, which Kaldi stores as final.ie.

An utterance has a hidden vector w, drawn from N(prior_offset e_0, I), where e_0 is the first unit
vector. Those of its frames that belong to the UBM's Gaussian g are drawn from N(M_g w, P_g^-1).
Given that g has a count n_g of frames, whose sum is f_g, w is normal with

    precision          A = I                + sum_g n_g M_g' P_g M_g
    precision x mean   b = prior_offset e_0 + sum_g M_g' P_g f_g

The i-vector is that mean, less the prior's.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from nnetbuild.arrays import Array

_GAUSSIANS_AT_ONCE = 32


@dataclass(frozen=True, eq=False)
class Subspace:
    """The parameters M_g, P_g and prior_offset, and the products of them that are used."""

    projections: Array  # M: (Gaussians, dim, i-vector dim)
    precisions: Array  # P: (Gaussians, dim, dim)
    prior_offset: float

    @property
    def ivector_dim(self) -> int:
        """The dimension of an i-vector."""
        return int(self.projections.shape[2])

    @property
    def prior_mean(self) -> Array:
        """The mean of w before any frame, (i-vector dim,)."""
        mean = np.zeros(self.ivector_dim)
        mean[0] = self.prior_offset
        return mean

    @cached_property
    def linear_terms(self) -> Array:
        """P_g M_g, as (Gaussians, dim, i-vector dim). Single precision halves the time to read."""
        terms: Array = (self.precisions @ self.projections).astype(np.float32)
        return terms

    @cached_property
    def quadratic_terms(self) -> Array:
        """M_g' P_g M_g, packed, with a row for each Gaussian, in single precision."""
        terms = []
        for start in range(0, len(self.projections), _GAUSSIANS_AT_ONCE):
            some = slice(start, start + _GAUSSIANS_AT_ONCE)
            projections = self.projections[some]
            products = projections.swapaxes(1, 2) @ (self.precisions[some] @ projections)
            terms.append(packed(products).astype(np.float32))
        return np.concatenate(terms)


def packed(matrices: Array) -> Array:
    """Return the lower triangles, row by row, of symmetric matrices (..., size, size)."""
    size = matrices.shape[-1]
    rows, columns = np.tril_indices(size)
    flat = matrices.reshape(*matrices.shape[:-2], -1)
    triangles: Array = flat.take(rows * size + columns, axis=-1)
    return triangles


def unpacked(triangles: Array, size: int) -> Array:
    """Return the symmetric matrices, (..., size, size), that `packed` made these of."""
    return triangles.take(_places_in_triangle(size), axis=-1)


@cache
def _places_in_triangle(size: int) -> Array:
    rows, columns = np.tril_indices(size)
    places = np.empty((size, size), np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return places
