"""Diagonal Gaussian mixtures, one for each pdf, in the format of Kaldi's GMM models."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.reader import Reader
from nnetbuild.io.writer import Writer

_FRAMES_PER_GAUSSIAN = 40
_FEWEST_FRAMES = 10
_SPLIT_DISTANCE = 0.2  # In standard deviations.
_ABSENT = -1e10


def with_moments(features: Array) -> Array:
    """Rows of (x, x^2, 1), in which a Gaussian's log density is linear."""
    return np.hstack([features, np.square(features), np.ones_like(features[:, :1])])


@dataclass(frozen=True)
class Mixture:
    weights: Array
    means: Array
    variances: Array

    @classmethod
    def single(cls, features: Array) -> "Mixture":
        variance = np.maximum(features.var(0, dtype=np.float64), 1e-6)
        return cls(np.ones(1), features.mean(0, dtype=np.float64)[None], variance[None])

    @cached_property
    def coefficients(self) -> Array:
        """One row for each Gaussian, to multiply `with_moments` by."""
        spread = np.log(2 * np.pi * self.variances) + self.means**2 / self.variances
        constants = np.log(self.weights) - 0.5 * spread.sum(1)
        columns = self.means / self.variances, -0.5 / self.variances, constants[:, None]
        return np.hstack(columns).astype(np.float32)

    def reestimated(self, features: Array, variance_floor: Array) -> "Mixture":
        """One step of expectation-maximization. Gaussians with too little data are dropped."""
        if len(features) < _FEWEST_FRAMES:
            return self
        moments = with_moments(features)
        scores = moments @ self.coefficients.T
        posteriors = np.exp(scores - scores.max(1, keepdims=True))
        sums = ((posteriors / posteriors.sum(1, keepdims=True)).T @ moments).astype(np.float64)
        sums = sums[sums[:, -1] >= min(_FEWEST_FRAMES, sums[:, -1].max())]
        means, squares = np.split(sums[:, :-1] / sums[:, -1:], 2, axis=1)
        variances = np.maximum(squares - means**2, variance_floor)
        return Mixture(sums[:, -1] / sums[:, -1].sum(), means, variances)

    def grown(self, size: int, frames: int, random: np.random.Generator) -> "Mixture":
        """Split the heaviest Gaussians, up to `size` or to what `frames` can support."""
        extra = min(size, frames // _FRAMES_PER_GAUSSIAN) - len(self.weights)
        if extra <= 0:
            return self
        heaviest = np.argsort(-self.weights, kind="stable")[:extra]
        weights, means = self.weights.copy(), self.means.copy()
        spread = self.variances[heaviest]
        shift = _SPLIT_DISTANCE * np.sqrt(spread) * random.standard_normal(spread.shape)
        weights[heaviest] /= 2
        means[heaviest] += shift
        return Mixture(
            np.concatenate([weights, weights[heaviest]]),
            np.concatenate([means, means[heaviest] - 2 * shift]),
            np.concatenate([self.variances, spread]),
        )


@dataclass(frozen=True)
class Gmm:
    mixtures: tuple[Mixture, ...]

    @property
    def dim(self) -> int:
        return int(self.mixtures[0].means.shape[1])

    @cached_property
    def _padded(self) -> Array:
        """(Gaussians, pdfs, coefficients), so that all pdfs are scored by one product."""
        size = max(len(mixture.weights) for mixture in self.mixtures)
        padded = np.zeros((size, len(self.mixtures), 2 * self.dim + 1), np.float32)
        padded[:, :, -1] = _ABSENT
        for pdf, mixture in enumerate(self.mixtures):
            padded[: len(mixture.weights), pdf] = mixture.coefficients
        return padded

    def log_likelihoods(self, features: Array, pdfs: Array) -> Array:
        """(frames, all pdfs), with only the columns `pdfs` filled in."""
        chosen = self._padded[:, pdfs]
        scores = chosen.reshape(-1, chosen.shape[2]) @ with_moments(features).T
        scores = scores.reshape(len(chosen), len(pdfs), len(features))
        best = scores.max(0)
        result = np.zeros((len(features), len(self.mixtures)), np.float32)
        # The floor keeps exp away from denormal numbers, which are slow.
        result[:, pdfs] = (best + np.log(np.exp(np.maximum(scores - best, -30)).sum(0))).T
        return result

    @classmethod
    def read(cls, reader: Reader) -> "Gmm":
        reader.expect("<DIMENSION>")
        dim = reader.size()
        reader.expect("<NUMPDFS>")
        mixtures = []
        for _ in range(reader.size()):
            reader.expect("<DiagGMM>")
            if reader.accept("<GCONSTS>"):
                reader.vector()
            reader.expect("<WEIGHTS>")
            weights = reader.vector()
            reader.expect("<MEANS_INVVARS>")
            scaled_means = reader.matrix()
            reader.expect("<INV_VARS>")
            precisions = reader.matrix()
            reader.expect("</DiagGMM>")
            shapes_agree = scaled_means.shape == precisions.shape == (len(weights), dim)
            if not (
                shapes_agree and len(weights) and (precisions > 0).all() and (weights > 0).all()
            ):
                raise reader.error("a Gaussian mixture is damaged")
            mixtures.append(Mixture(weights, scaled_means / precisions, 1 / precisions))
        if not mixtures:
            raise reader.error("the GMM has no pdfs")
        return cls(tuple(mixtures))

    def write(self, writer: Writer) -> None:
        writer.token("<DIMENSION>")
        writer.integer(self.dim)
        writer.token("<NUMPDFS>")
        writer.integer(len(self.mixtures))
        for mixture in self.mixtures:
            writer.token("<DiagGMM> <GCONSTS>")
            writer.vector(mixture.coefficients[:, -1])
            writer.token("<WEIGHTS>")
            writer.vector(mixture.weights)
            writer.token("<MEANS_INVVARS>")
            writer.matrix(mixture.means / mixture.variances)
            writer.token("<INV_VARS>")
            writer.matrix(1 / mixture.variances)
            writer.token("</DiagGMM>")
