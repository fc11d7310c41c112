"""The one way from samples to a network's inputs.

    samples -> resampling -> dither -> filterbanks or MFCCs -> CMVN -> frames, with an i-vector

Features that were stored join it before CMVN.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.features.cmvn import SpeakerCmvn, UtteranceCmvn
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.ivector.tables import FurtherInputs, Ivectors
from nnetbuild.features.options import NO_CMVN, CmvnOptions, FeatureOptions
from nnetbuild.features.pieces import Piece, Series
from nnetbuild.features.samples import Dither, Resampler


class NetworkInputs(NamedTuple):
    """All that a network is given for one utterance."""

    frames: Array  # (frames, dim)
    vectors: FurtherInputs


@dataclass(frozen=True, kw_only=True)
class FeaturePipeline:
    """How a model's inputs are made. It holds no state: each utterance gets pieces of its own."""

    options: FeatureOptions | None = None  # None if it is only ever given stored features.
    cmvn: CmvnOptions = NO_CMVN
    ivectors: Ivectors = field(default_factory=Ivectors)
    dim: int | None = None  # That of the network's input, if there is a network.

    def __post_init__(self) -> None:
        if self.options:
            FEATURE_TYPES[self.options.type].check(self.options)

    def for_samples(
        self,
        sample_rate: float,
        *,
        utterance_id: str = "",
        speed: float = 1.0,
        statistics: Array | None = None,
    ) -> Piece:
        """Start an utterance of float32 samples on the 16-bit scale, and return its piece.

        The id seeds the dither, and a `speed` above 1 shortens the audio. `statistics` are as in
        `for_features`.
        """
        options = self.options
        assert options, "this pipeline is for stored features"
        _check_rate(sample_rate, options)
        pieces: list[Piece] = []
        if sample_rate * speed != options.sample_frequency:
            pieces.append(Resampler(sample_rate * speed, options.sample_frequency))
        if options.dither:
            pieces.append(Dither(options.dither, utterance_id))
        pieces.append(FEATURE_TYPES[options.type](options))
        pieces.append(self.for_features(statistics))
        return Series(pieces)

    def for_features(self, statistics: Array | None = None) -> Piece:
        """Start an utterance of stored features, (frames, dim), and return its piece.

        CMVN uses the speaker's `statistics`, (2, dim + 1), or else the utterance's own.
        """
        if not self.cmvn.norm_means:
            return Series([])
        if statistics is None:
            return Series([UtteranceCmvn(self.cmvn)])
        return Series([SpeakerCmvn(self.cmvn, statistics)])

    def inputs(
        self, frames: Array, utterance_id: str = "", speaker: str | None = None
    ) -> NetworkInputs:
        """Return a whole utterance's finished frames together with the network's further inputs."""
        return NetworkInputs(frames, self.ivectors.inputs(utterance_id, len(frames), speaker))


def _check_rate(sample_rate: float, options: FeatureOptions) -> None:
    wanted = options.sample_frequency
    may_resample = options.allow_downsample if sample_rate > wanted else options.allow_upsample
    if sample_rate != wanted and not may_resample:
        raise InputError(
            f"the audio is at {sample_rate} Hz, and resampling to {wanted:g} is turned off"
        )
