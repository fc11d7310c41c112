"""A model's scores for a recording of any length, of which only a block is held at a time."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.audio import AudioReader
from nnetbuild.data.utterances import Audio
from nnetbuild.features.options import FeatureOptions
from nnetbuild.recognize.acoustic_model import AcousticModel

_BLOCK_SECONDS = 30.0
_MARGIN_SECONDS = 1.5  # Of context on each side.


class BlockScores:
    """Scores each block as a recording of its own, so the mean follows a change of speaker."""

    def __init__(self, model: AcousticModel, options: FeatureOptions) -> None:
        self.frame_seconds = options.frame_shift / 1000 * model.subsampling
        self._model = model
        self._pipeline = replace(model.pipeline, options=options)
        self._channel = options.channel
        self.reader = AudioReader()

    def __call__(self, audio: Audio, seconds: float) -> Iterator[Array]:
        """Yield the log likelihoods, (frames, pdfs), of audio that lasts so many seconds."""
        num_frames = math.ceil(seconds / self.frame_seconds)
        num_blocks = max(1, round(seconds / _BLOCK_SECONDS))
        width = max(1, math.ceil(num_frames / num_blocks))
        margin = round(_MARGIN_SECONDS / self.frame_seconds)
        pdfs = np.arange(self._model.transitions.num_pdfs)
        for first in range(0, num_frames, width):
            before = min(margin, first)
            start = audio.start + (first - before) * self.frame_seconds
            end = audio.start + min(seconds, (first + width + margin) * self.frame_seconds)
            samples, rate = self.reader.read(replace(audio, start=start, end=end), self._channel)
            inputs = self._pipeline.inputs_of_recording(samples, rate)
            if len(inputs.frames):
                yield self._model.log_likelihoods(inputs, pdfs)[before : before + width]
