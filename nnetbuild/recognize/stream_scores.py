"""The acoustic half of a stream: from samples to the scores that the search takes."""

import math
from collections.abc import Callable

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.features.ivector.following import FollowedSpeaker
from nnetbuild.features.pieces import NOTHING, joined
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.nnet.streaming.evaluator import StreamingNetwork

# Given how many frames there are, it returns the first whose weight may change, and those weights.
Weighting = Callable[[int], tuple[int, Array]]


class StreamScores:
    """Makes features as samples come, and runs the network when its output is asked for.

    As in Kaldi's online decoder, each `chunk` of frames shares the i-vector that is current when
    the network is given its first frame. A network without i-vectors runs on all that has come.
    """

    def __init__(
        self, pipeline: FeaturePipeline, network: StreamingNetwork, chunk: int, sample_rate: float
    ) -> None:
        self.speaker = FollowedSpeaker(pipeline.extractor) if pipeline.extractor else None
        self._pipeline = pipeline
        self._network = network
        self._chunk = chunk
        self._sample_rate = sample_rate
        self._cmvn = pipeline.for_features()
        self.restart()

    def restart(self) -> None:
        """Start on audio that does not follow on from the last, but has the same speaker."""
        self.num_frames = 0  # Of features, since then.
        self.num_outputs = 0  # That have been taken.
        self._features = self._pipeline.before_cmvn(self._sample_rate)
        self._run = self._network.start()
        self._frames = NOTHING  # Those that the network has not had.
        self._num_given = 0
        self._ivector = NOTHING
        self._output = NOTHING  # What the search has not had.
        if self.speaker:
            self.speaker.restart()

    def accept(self, samples: Array) -> None:
        """Take the next float32 samples, on the scale of 16 bits."""
        self._add(self._features.accept(samples))

    def finish(self) -> None:
        """Make the last features, as no more samples will come."""
        self._add(self._features.finish())
        if self.speaker:
            self.speaker.finish()

    def take(self, num_inputs: int, num_heard: int, weighting: Weighting) -> Array:
        """Return the new output, (frames, pdfs), that the first `num_inputs` frames allow.

        A new i-vector rests on the first `num_heard` frames.
        """
        network = self._network
        wanted = math.ceil((num_inputs - network.look_ahead) / network.stride) - self.num_outputs
        if len(self._output) < wanted:
            self._compute(num_inputs if self.speaker else self.num_frames, num_heard, weighting)
        output, self._output = self._output[:wanted], self._output[wanted:]
        self.num_outputs += len(output)
        return output

    def take_the_rest(self, weighting: Weighting) -> Array:
        """Return all the output that is left, once the stream is finished."""
        self._compute(self.num_frames, self.num_frames, weighting)
        output = joined([self._output, self._run.finish()])
        self._network.recycle(self._run)
        del self._run  # It may be another stream's by now.
        return output

    def _add(self, features: Array) -> None:
        if len(features):
            self.num_frames += len(features)
            self._frames = joined([self._frames, self._cmvn.accept(features)])
            if self.speaker:
                self.speaker.accept(features)

    def _compute(self, num_inputs: int, num_heard: int, weighting: Weighting) -> None:
        count = num_inputs - self._num_given
        if not count:
            return
        frames, self._frames = self._frames[:count], self._frames[count:]
        if self.speaker:
            earlier = self._ivector
            self._ivector = self.speaker.ivector(*weighting(num_heard - self.speaker.delay))
            dim = frames.shape[1]
            rows = np.empty((count, dim + len(self._ivector)), np.float32)
            rows[:, :dim] = frames
            rows[:, dim:] = self._ivector
            if rest_of_chunk := -self._num_given % self._chunk:
                rows[:rest_of_chunk, dim:] = earlier
            frames = rows
        self._num_given = num_inputs
        self._output = joined([self._output, self._run.accept(frames)])
