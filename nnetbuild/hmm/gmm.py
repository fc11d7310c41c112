"""Diagonal Gaussian mixtures, one for each pdf, in the format of Kaldi's GMM models."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

_FRAMES_PER_GAUSSIAN = 40  # A mixture grows only while it has this many for each Gaussian.
_FEWEST_FRAMES = 10  # From which a Gaussian is estimated.
_SPLIT_DISTANCE = 0.2  # In standard deviations.
_FIRST_VARIANCE_FLOOR = 1e-6
_LOG_ZERO = -1e10
_LOWEST_RELATIVE_SCORE = -30  # It keeps exp away from denormal numbers, which are slow.


def with_moments(features: Array) -> Array:
    """Return rows of (x, x^2, 1), (frames, 2 * dim + 1), in which a log density is linear."""
    return np.hstack([features, np.square(features), np.ones_like(features[:, :1])])


@dataclass(frozen=True)
class Mixture:
    """The density of one pdf. `weights` is (Gaussians,), and the others are (Gaussians, dim)."""

    weights: Array
    means: Array
    variances: Array

    @classmethod
    def single(cls, features: Array) -> "Mixture":
        """Fit one Gaussian to features of shape (frames, dim)."""
        mean = features.mean(0, dtype=np.float64)
        variance = np.maximum(features.var(0, dtype=np.float64), _FIRST_VARIANCE_FLOOR)
        return cls(np.ones(1), mean[None], variance[None])

    @cached_property
    def coefficients(self) -> Array:
        """A row for each Gaussian, whose product with `with_moments` is its weighted log density.

        That is x mean / variance - x^2 / (2 variance) + a constant.
        """
        normalizers = np.log(2 * np.pi * self.variances) + self.means**2 / self.variances
        constants = np.log(self.weights) - 0.5 * normalizers.sum(1)
        columns = [self.means / self.variances, -0.5 / self.variances, constants[:, None]]
        return np.hstack(columns).astype(np.float32)

    def reestimated(self, features: Array, variance_floor: Array) -> "Mixture":
        """Return the mixture after one step of expectation-maximization on its frames.

        Gaussians with too little data are dropped.
        """
        if len(features) < _FEWEST_FRAMES:
            return self
        moments = with_moments(features)
        scores = moments @ self.coefficients.T
        likelihoods = np.exp(scores - scores.max(1, keepdims=True))
        posteriors = likelihoods / likelihoods.sum(1, keepdims=True)
        sums = (posteriors.T @ moments).astype(np.float64)

        is_kept = sums[:, -1] >= min(_FEWEST_FRAMES, sums[:, -1].max())
        sums = sums[is_kept]
        occupancies = sums[:, -1]
        means, mean_squares = np.split(sums[:, :-1] / occupancies[:, None], 2, axis=1)
        variances = np.maximum(mean_squares - means**2, variance_floor)
        return Mixture(occupancies / occupancies.sum(), means, variances)

    def grown(self, size: int, frames: int, random: np.random.Generator) -> "Mixture":
        """Split the heaviest Gaussians, up to `size` in all or to what `frames` can support."""
        num_splits = min(size, frames // _FRAMES_PER_GAUSSIAN) - len(self.weights)
        if num_splits <= 0:
            return self
        heaviest = np.argsort(-self.weights, kind="stable")[:num_splits]
        variances = self.variances[heaviest]
        shift = _SPLIT_DISTANCE * np.sqrt(variances) * random.standard_normal(variances.shape)
        weights = self.weights.copy()
        weights[heaviest] /= 2
        means = self.means.copy()
        means[heaviest] += shift
        return Mixture(
            np.concatenate([weights, weights[heaviest]]),
            np.concatenate([means, means[heaviest] - 2 * shift]),
            np.concatenate([self.variances, variances]),
        )

    @classmethod
    def read(cls, reader: Reader, dim: int) -> "Mixture":
        """Read Kaldi's `DiagGmm`, which must be of dimension `dim`."""
        reader.expect("<DiagGMM>")
        if reader.accept("<GCONSTS>"):
            reader.vector()  # They follow from the rest.
        reader.expect("<WEIGHTS>")
        weights = reader.vector()
        reader.expect("<MEANS_INVVARS>")
        scaled_means = reader.matrix()
        reader.expect("<INV_VARS>")
        precisions = reader.matrix()
        reader.expect("</DiagGMM>")
        shapes_agree = scaled_means.shape == precisions.shape == (len(weights), dim)
        are_positive = (precisions > 0).all() and (weights > 0).all()
        if not (len(weights) and shapes_agree and are_positive):
            raise reader.error("a Gaussian mixture is damaged")
        return cls(weights, scaled_means / precisions, 1 / precisions)

    def write(self, writer: Writer) -> None:
        """Write Kaldi's `DiagGmm`."""
        writer.token("<DiagGMM> <GCONSTS>")
        writer.vector(self.coefficients[:, -1])
        writer.token("<WEIGHTS>")
        writer.vector(self.weights)
        writer.token("<MEANS_INVVARS>")
        writer.matrix(self.means / self.variances)
        writer.token("<INV_VARS>")
        writer.matrix(1 / self.variances)
        writer.token("</DiagGMM>")


@dataclass(frozen=True)
class Gmm:
    """An acoustic model with a mixture for each pdf."""

    mixtures: tuple[Mixture, ...]

    @property
    def dim(self) -> int:
        """The dimension of the features that it scores."""
        return int(self.mixtures[0].means.shape[1])

    @cached_property
    def _coefficients(self) -> Array:
        """Those of all mixtures, (Gaussians, pdfs, 2 * dim + 1), so that one product scores all.

        The smaller mixtures are padded with Gaussians of no weight.
        """
        most_gaussians = max(len(mixture.weights) for mixture in self.mixtures)
        padded = np.zeros((most_gaussians, len(self.mixtures), 2 * self.dim + 1), np.float32)
        padded[:, :, -1] = _LOG_ZERO
        for pdf, mixture in enumerate(self.mixtures):
            padded[: len(mixture.weights), pdf] = mixture.coefficients
        return padded

    def log_likelihoods(self, features: Array, pdfs: Array) -> Array:
        """Return the log likelihoods, (frames, all pdfs), of features of shape (frames, dim).

        Only the columns `pdfs` are computed. The others are zero.
        """
        coefficients = self._coefficients[:, pdfs]
        num_gaussians, _, num_moments = coefficients.shape
        scores = coefficients.reshape(-1, num_moments) @ with_moments(features).T
        scores = scores.reshape(num_gaussians, len(pdfs), len(features))
        best = scores.max(0)
        relative = np.exp(np.maximum(scores - best, _LOWEST_RELATIVE_SCORE))
        result = np.zeros((len(features), len(self.mixtures)), np.float32)
        result[:, pdfs] = (best + np.log(relative.sum(0))).T
        return result

    @classmethod
    def read(cls, reader: Reader) -> "Gmm":
        """Read what follows the transition model in one of Kaldi's GMM models."""
        reader.expect("<DIMENSION>")
        dim = reader.size()
        reader.expect("<NUMPDFS>")
        num_pdfs = reader.size()
        if not num_pdfs:
            raise reader.error("the GMM has no pdfs")
        return cls(tuple(Mixture.read(reader, dim) for _ in range(num_pdfs)))

    def write(self, writer: Writer) -> None:
        """Write what `read` reads."""
        writer.token("<DIMENSION>")
        writer.integer(self.dim)
        writer.token("<NUMPDFS>")
        writer.integer(len(self.mixtures))
        for mixture in self.mixtures:
            mixture.write(writer)
