"""What the streams of a model share, and when each of them takes its steps.

A stream moves in steps, whose times depend only on the audio, and never on how it is cut up.
During speech they are those of Vosk when it is given 0.2 s at a time: at each such tick, it takes
the whole chunks that have come. Where silence could end the utterance sooner, a step is put in, so
that its words are not kept waiting.
"""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.errors import InputError, located
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.model_dir.online import OnlineOptions
from nnetbuild.nnet.streaming.evaluator import StreamingNetwork, obstacle_to_streaming
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.second_pass import SecondPass

_TICK_SECONDS = 0.2
_SHORTEST_STEP_SECONDS = 0.09  # A step reads all the weights, however few its frames.


class Step(NamedTuple):
    """When a step is taken, and how far it goes, in frames of features."""

    num_heard: int
    num_inputs: int  # Those that the network is given.


def why_it_cannot_stream(model: NetworkModel) -> str | None:
    """Return what keeps a model from streaming, and the setting that would let it, if anything."""
    if not model.pipeline.can_stream:
        return (
            "it needs each speaker's mean, which is not known until the audio has ended; train "
            "one with --norm-means=false, which in a recipe is train.norm_means=false"
        )
    return obstacle_to_streaming(model.network.graph)


class StreamingModel:
    """All that a model's streams share. None of them changes it."""

    def __init__(
        self,
        recognizer: Recognizer,
        pipeline: FeaturePipeline,
        options: OnlineOptions,
        second_pass: SecondPass,
    ) -> None:
        model = recognizer.model
        if obstacle := why_it_cannot_stream(model):
            raise InputError(f"this model cannot stream: {obstacle}", model.directory.root)
        if recognizer.settings.int8:
            raise InputError("int8 is for whole recordings, and not for streams")
        features = pipeline.options
        assert features, "a stream makes its own features"
        with located(model.directory.root):
            model.evaluator.check(np.empty((1, features.dim)))
        self.recognizer = recognizer
        self.pipeline = pipeline
        self.options = options
        self.second_pass = second_pass
        self.stride = model.subsampling
        extra_left = recognizer.settings.extra_left_context or options.extra_left_context_initial
        self.network = StreamingNetwork(model.network, self.stride, extra_left)
        self.chunk = math.ceil(options.frames_per_chunk / self.stride) * self.stride
        self.frame_seconds = features.frame_shift / 1000 * self.stride  # Of an output frame.
        self._tick = max(1, round(_TICK_SECONDS * 1000 / features.frame_shift))
        # A frame is longer than its shift, so the last few of a tick are not yet complete.
        overhang = math.ceil(features.frame_length / features.frame_shift) - 1
        self._incomplete = overhang if features.snip_edges else overhang // 2

    def next_step(self, num_outputs: int, silence_to_go: float = math.inf) -> Step:
        """Return the step that follows `num_outputs` frames, given the seconds to an endpoint."""
        look_ahead = self.network.look_ahead
        chunk_end = (num_outputs * self.stride // self.chunk + 1) * self.chunk
        ticks = math.ceil((chunk_end + look_ahead + self._incomplete) / self._tick)
        num_heard = ticks * self._tick - self._incomplete
        if silence_to_go < math.inf:
            frames_to_go = max(silence_to_go, _SHORTEST_STEP_SECONDS) / self.frame_seconds
            last_output = num_outputs + max(1, math.ceil(round(frames_to_go, 6))) - 1
            needed = last_output * self.stride + look_ahead + 1
            if needed < num_heard:
                return Step(needed, needed)
        return Step(num_heard, num_heard - (num_heard - look_ahead) % self.chunk)
