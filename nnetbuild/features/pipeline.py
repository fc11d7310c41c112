"""The one way from samples to a network's inputs.

    samples -> resampling -> dither -> filterbanks or MFCCs -+-> CMVN ------> frames
                                                             +-> extractor -> i-vectors

Pitch features, if the model has them, are appended before the fork, and the extractor skips them.
Features that were stored join it at the fork. I-vectors that were stored replace the extractor.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.stored_features import cmvn_statistics
from nnetbuild.errors import InputError
from nnetbuild.features.cmvn import SpeakerCmvn, UtteranceCmvn
from nnetbuild.features.feature_types import FEATURE_TYPES
from nnetbuild.features.ivector.tables import IVECTOR_NODE, FurtherInputs, Ivectors, Track
from nnetbuild.features.online_cmvn import OnlineCmvn, OnlineNormalization
from nnetbuild.features.options import NO_CMVN, CmvnOptions, FeatureOptions, OptionsWithPitch
from nnetbuild.features.pieces import Piece, Series, SideBySide
from nnetbuild.features.samples import Dither, resampler_for
from nnetbuild.features.speech import is_near_speech

if TYPE_CHECKING:  # It loads numba, which plain features can do without.
    from nnetbuild.features.ivector.online import OnlineExtractor


Normalization = CmvnOptions | OnlineNormalization


class NetworkInputs(NamedTuple):
    """All that a network is given for one utterance."""

    frames: Array  # (frames, dim)
    vectors: FurtherInputs


@dataclass(frozen=True, kw_only=True)
class FeaturePipeline:
    """How a model's inputs are made. It holds no state: each utterance gets pieces of its own."""

    options: FeatureOptions | None = None  # None if it is only ever given stored features.
    cmvn: Normalization = NO_CMVN
    ivectors: Ivectors = field(default_factory=Ivectors)
    extractor: "OnlineExtractor | None" = None  # It makes the i-vectors that no table holds.
    dim: int | None = None  # That of the network's input, if there is a network.

    def __post_init__(self) -> None:
        if self.options:
            FEATURE_TYPES[self.options.type].check(self.options)

    @property
    def can_stream(self) -> bool:
        """Whether a frame can be normalized before the rest of the recording has come."""
        return isinstance(self.cmvn, OnlineNormalization) or not self.cmvn.norm_means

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
        features = self.before_cmvn(sample_rate, utterance_id, speed)
        return Series([features, self.for_features(statistics)])

    def before_cmvn(self, sample_rate: float, utterance_id: str = "", speed: float = 1.0) -> Piece:
        """Start an utterance as `for_samples` does, and return the piece that ends at the fork."""
        options = self.options
        assert options, "this pipeline is for stored features"
        _check_rate(sample_rate, options)
        pieces: list[Piece] = []
        if sample_rate * speed != options.sample_frequency:
            name = options.resampler if speed == 1 else None  # Kaldi changes speed with sox too.
            pieces.append(resampler_for(name, sample_rate * speed, options.sample_frequency))
        dither = [Dither(options.dither, utterance_id)] if options.dither else []
        features: Piece = Series([*dither, FEATURE_TYPES[options.type](options)])
        if isinstance(options, OptionsWithPitch):
            from nnetbuild.features.pitch.features import PitchFeatures  # It loads numba.

            features = SideBySide([features, PitchFeatures(options.pitch, utterance_id)])
        return Series([*pieces, features])

    def for_features(self, statistics: Array | None = None) -> Piece:
        """Start an utterance of stored features, (frames, dim), and return its piece.

        CMVN uses the speaker's `statistics`, (2, dim + 1), or else the utterance's own. For online
        CMVN they are those of the speaker's earlier utterances, if there were any.
        """
        if isinstance(self.cmvn, OnlineNormalization):
            return Series([OnlineCmvn(self.cmvn.options, self.cmvn.global_statistics, statistics)])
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

    def inputs_of_recording(self, samples: Array, sample_rate: float) -> NetworkInputs:
        """Return the inputs for a whole recording of a new speaker. There may be no frames.

        The speaker's mean is taken over the speech, however much else there is.
        """
        assert self.options, "this pipeline is for stored features"
        features = self.before_cmvn(sample_rate).run(samples)
        statistics = None
        if len(features) and not self.can_stream:
            times = np.arange(len(features)) * self.options.frame_shift / 1000
            is_speech = is_near_speech(samples, sample_rate, times)
            statistics = cmvn_statistics(features[is_speech])
        frames = self.for_features(statistics).run(features)
        if not self.extractor or not len(frames):
            return self.inputs(frames)
        track = Track(self.extractor.start().run(features), self.extractor.options.ivector_period)
        return NetworkInputs(frames, {IVECTOR_NODE: track})


def _check_rate(sample_rate: float, options: FeatureOptions) -> None:
    wanted = options.sample_frequency
    may_resample = options.allow_downsample if sample_rate > wanted else options.allow_upsample
    if sample_rate != wanted and not may_resample:
        raise InputError(
            f"the audio is at {sample_rate} Hz, and resampling to {wanted:g} is turned off"
        )
