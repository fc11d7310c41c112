"""Training the model of speakers by EM. features/ivector/subspace.py defines it and its symbols.

With expectations over each segment's w, a round sets

    M_g    = (sum f_g E[w]') (sum n_g E[w w'])^-1
    P_g^-1 = (sum x x' - M_g (sum f_g E[w]')') / sum n_g

and then changes the basis of w, so that the prior fits the segments' mean and covariance.
"""

import logging
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.ivector.posteriors import Posteriors
from nnetbuild.features.ivector.subspace import Subspace, packed, unpacked
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

_SEGMENTS_AT_ONCE = 128
_FIRST_PRIOR_OFFSET = 100.0  # So large that the first dimension hardly varies, and holds the means.
_FIRST_SPREAD = 0.3  # How far speakers move a Gaussian at the start, in standard deviations.
_COVARIANCE_FLOOR = 0.1  # As a share of the average covariance.
_SMALLEST_VARIANCE = 1e-4  # The frames have been whitened.
# Each Gaussian gets this count of imagined frames that no speaker affects. One that has few real
# frames then says little about the speaker, and one with none is still well defined.
_IMAGINED_COUNT = 1.0


class AssignedSegment(NamedTuple):
    """A segment's frames, (frames, dim), with the Gaussians that they count for."""

    frames: Array
    posteriors: Posteriors


class _FrameTotals(NamedTuple):
    """What all the frames, real and imagined, add up to. EM does not change it."""

    counts: Array  # (Gaussians,)
    means: Array  # (Gaussians, dim)
    scatters: Array  # The sums of x x': (Gaussians, dim, dim).


class _Expectations(NamedTuple):
    """The result of the E step."""

    correlations: Array  # The sums of f_g E[w]': (Gaussians, dim, i-vector dim).
    weighted_moments: Array  # The sums of n_g E[w w'], packed, with a row for each Gaussian.
    mean: Array  # Of w, over the segments.
    covariance: Array
    log_evidence: float  # The part of the log likelihood that depends on the segments' w.


def train_subspace(
    segments: Sequence[AssignedSegment],
    num_gaussians: int,
    ivector_dim: int,
    num_rounds: int,
    random: np.random.Generator,
) -> Subspace:
    """Return the model after `num_rounds` of EM from a random start."""
    totals = _add_up_frames(segments, num_gaussians)
    subspace = _random_subspace(totals, ivector_dim, random)
    for number in tracked(range(1, num_rounds + 1), "extractor", num_rounds):
        expectations = _expect(subspace, segments)
        score = _log_likelihood(subspace, totals, expectations)
        log.info("extractor, round %d: log likelihood %.3f a frame", number, score)
        subspace = _maximize(subspace, totals, expectations)
        subspace = _with_fitted_prior(subspace, totals, expectations)
    return subspace


def _add_up_frames(segments: Sequence[AssignedSegment], num_gaussians: int) -> _FrameTotals:
    dim = segments[0].frames.shape[1]
    # The products of (x, 1) with itself hold the scatter, the sum and the count.
    products = np.zeros((num_gaussians, dim + 1, dim + 1))
    for start in range(0, len(segments), _SEGMENTS_AT_ONCE):
        _add_products(products, segments[start : start + _SEGMENTS_AT_ONCE])
    counts = products[:, -1, -1] + _IMAGINED_COUNT
    means = products[:, -1, :-1] / counts[:, None]
    scatters = products[:, :-1, :-1]
    within = (scatters.sum(0) - (counts * means.T) @ means) / counts.sum()
    imagined = within + _SMALLEST_VARIANCE * np.eye(dim) + _outer_products(means)
    return _FrameTotals(counts, means, scatters + _IMAGINED_COUNT * imagined)


def _add_products(products: Array, segments: Sequence[AssignedSegment]) -> None:
    frames = np.concatenate([segment.frames for segment in segments])
    gaussians = np.concatenate([segment.posteriors.gaussians for segment in segments])
    counts = np.concatenate([segment.posteriors.counts for segment in segments])
    rows, ranks = np.nonzero(counts)
    owners = gaussians[rows, ranks]
    ends = np.cumsum(np.bincount(owners, minlength=len(products)))
    for gaussian, entries in enumerate(np.split(np.argsort(owners, kind="stable"), ends[:-1])):
        extended = np.column_stack([frames[rows[entries]], np.ones(len(entries))])
        products[gaussian] += (counts[rows[entries], ranks[entries]] * extended.T) @ extended


def _random_subspace(
    totals: _FrameTotals, ivector_dim: int, random: np.random.Generator
) -> Subspace:
    covariances = totals.scatters / totals.counts[:, None, None] - _outer_products(totals.means)
    precisions = _floored_precisions(covariances, totals.counts)
    noise = random.standard_normal((*totals.means.shape, ivector_dim))
    deviations = np.linalg.cholesky(np.linalg.inv(precisions))
    projections = _FIRST_SPREAD / np.sqrt(ivector_dim) * deviations @ noise
    projections[:, :, 0] = totals.means / _FIRST_PRIOR_OFFSET
    return Subspace(projections, precisions, _FIRST_PRIOR_OFFSET)


def _expect(subspace: Subspace, segments: Sequence[AssignedSegment]) -> _Expectations:
    num_gaussians, _, ivector_dim = subspace.projections.shape
    linear_terms = subspace.linear_terms.reshape(-1, ivector_dim).astype(np.float64)
    quadratic_terms = subspace.quadratic_terms.astype(np.float64)
    correlations = np.zeros(linear_terms.shape)
    weighted_moments = np.zeros(quadratic_terms.shape)
    sum_of_means = np.zeros(ivector_dim)
    sum_of_moments = np.zeros((ivector_dim, ivector_dim))
    log_evidence = 0.0
    for start in range(0, len(segments), _SEGMENTS_AT_ONCE):
        counts, sums = _statistics_of(segments[start : start + _SEGMENTS_AT_ONCE], num_gaussians)
        precisions = unpacked(counts @ quadratic_terms, ivector_dim) + np.eye(ivector_dim)
        targets = sums @ linear_terms + subspace.prior_mean
        covariances = np.linalg.inv(precisions)
        means = (covariances @ targets[:, :, None])[:, :, 0]
        moments = covariances + _outer_products(means)

        correlations += sums.T @ means
        weighted_moments += counts.T @ packed(moments)
        sum_of_means += means.sum(0)
        sum_of_moments += moments.sum(0)
        fits = (means * targets).sum(1) - subspace.prior_offset**2
        log_evidence += 0.5 * (fits - np.linalg.slogdet(precisions)[1]).sum()

    mean = sum_of_means / len(segments)
    return _Expectations(
        correlations=correlations.reshape(subspace.projections.shape),
        weighted_moments=weighted_moments,
        mean=mean,
        covariance=sum_of_moments / len(segments) - np.outer(mean, mean),
        log_evidence=log_evidence,
    )


def _statistics_of(segments: Sequence[AssignedSegment], num_gaussians: int) -> tuple[Array, Array]:
    """Return n, (segments, Gaussians), and f, (segments, Gaussians * dim).

    They are computed anew in each round, because they can be far larger than the frames.
    """
    dim = segments[0].frames.shape[1]
    counts = np.empty((len(segments), num_gaussians))
    sums = np.empty((len(segments), num_gaussians, dim))
    for index, (frames, posteriors) in enumerate(segments):
        shares = np.zeros((len(frames), num_gaussians), np.float32)
        np.put_along_axis(shares, posteriors.gaussians, posteriors.counts, axis=1)
        counts[index] = shares.sum(0)
        sums[index] = shares.T @ frames
    return counts, sums.reshape(len(segments), -1)


def _log_likelihood(subspace: Subspace, totals: _FrameTotals, expectations: _Expectations) -> float:
    """Return the average log density of a frame given its Gaussian, with w integrated out."""
    dim = totals.means.shape[1]
    log_normalizers = np.linalg.slogdet(subspace.precisions)[1] - dim * np.log(2 * np.pi)
    distances = np.vdot(subspace.precisions, totals.scatters)
    # The imagined frames' w is not inferred, but drawn from the prior.
    centres = subspace.projections @ subspace.prior_mean
    fit = np.einsum("gd,gde,ge->", 2 * totals.means - centres, subspace.precisions, centres)
    distances -= _IMAGINED_COUNT * (fit - np.vdot(subspace.projections, subspace.linear_terms))
    total = 0.5 * (totals.counts @ log_normalizers - distances) + expectations.log_evidence
    return float(total / totals.counts.sum())


def _maximize(subspace: Subspace, totals: _FrameTotals, expectations: _Expectations) -> Subspace:
    # An imagined frame lies about its Gaussian's mean, whatever the w that it comes with.
    mean = expectations.mean
    imagined_moments = _IMAGINED_COUNT * (expectations.covariance + np.outer(mean, mean))
    correlations = expectations.correlations + _IMAGINED_COUNT * totals.means[:, :, None] * mean
    projections = np.empty_like(correlations)
    for gaussian, triangle in enumerate(expectations.weighted_moments):
        moments = unpacked(triangle, len(mean)) + imagined_moments
        projections[gaussian] = np.linalg.solve(moments, correlations[gaussian].T).T
    unexplained = totals.scatters - projections @ correlations.swapaxes(1, 2)
    precisions = _floored_precisions(unexplained / totals.counts[:, None, None], totals.counts)
    return Subspace(projections, precisions, subspace.prior_offset)


def _floored_precisions(covariances: Array, counts: Array) -> Array:
    """Return the inverses of covariances, once each is at least the floor in every direction."""
    floor = _COVARIANCE_FLOOR * np.average(covariances, axis=0, weights=counts)
    variances, directions = np.linalg.eigh(floor)
    whitening = directions / np.sqrt(np.maximum(variances, _SMALLEST_VARIANCE))
    # In the basis where the floor is I, it is enough to raise the eigenvalues to 1.
    variances, directions = np.linalg.eigh(whitening.T @ covariances @ whitening)
    roots = whitening @ directions / np.sqrt(np.maximum(variances, 1))[:, None, :]
    precisions: Array = roots @ roots.swapaxes(1, 2)
    return precisions


def _with_fitted_prior(
    subspace: Subspace, totals: _FrameTotals, expectations: _Expectations
) -> Subspace:
    """Return the model in a basis of w where the segments have covariance I and a mean along e_0.

    The other dimensions are put in falling order of their effect on the frames.
    """
    root = np.linalg.cholesky(expectations.covariance)
    whitened_mean = np.linalg.solve(root, expectations.mean)
    prior_offset = float(np.linalg.norm(whitened_mean))
    rotation, _ = np.linalg.qr(whitened_mean[:, None], mode="complete")
    others = root @ rotation[:, 1:]

    weighted = totals.counts[:, None, None] * (subspace.precisions @ subspace.projections)
    effect = np.tensordot(subspace.projections, weighted, axes=([0, 1], [0, 1]))
    _, rising = np.linalg.eigh(others.T @ effect @ others)
    basis = np.column_stack([expectations.mean / prior_offset, others @ rising[:, ::-1]])
    return Subspace(subspace.projections @ basis, subspace.precisions, prior_offset)


def _outer_products(vectors: Array) -> Array:
    products: Array = vectors[:, :, None] * vectors[:, None, :]
    return products
