"""Which frames of a path are silence, and what they count for in an i-vector."""

from collections.abc import Sequence

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.graph.characters import BLANK, SPACE
from nnetbuild.model_dir.online import OnlineOptions
from nnetbuild.recognize.recognizer import Recognizer

_REVISED_FRAMES = 100  # Output frames. As in Kaldi, older ones keep their weights.


class Silence:
    """A model's silence. If no `phones` are given for it, they are found by their names."""

    def __init__(
        self, recognizer: Recognizer, options: OnlineOptions, phones: Sequence[int]
    ) -> None:
        model = recognizer.model
        phone_of = model.transitions.phone_of
        self._stride = model.subsampling
        self._longest_state = options.max_state_duration
        self._weight = options.silence_weight
        if model.directory.is_ctc:
            self._is_silence = np.isin(np.arange(len(phone_of)) - 1, (BLANK, SPACE))
            self._weight = 1.0  # Most frames of speech are blank too.
        else:
            self._is_silence = np.isin(phone_of, phones or recognizer.silence_phones)
        is_light = self._is_silence
        if options.weighted_phones:
            is_light = np.isin(phone_of, options.weighted_phones)
        self._weights = np.where(is_light, self._weight, 1.0)  # By transition-id.

    def trailing_frames(self, alignment: Array) -> int:
        """Return how many frames of silence a path's transition-ids end with."""
        speech = np.flatnonzero(~self._is_silence[alignment])
        return len(alignment) - (int(speech[-1]) + 1 if len(speech) else 0)

    def weights(self, alignment: Array, num_frames: int) -> tuple[int, Array]:
        """Return the first of an utterance's input frames to weigh, and the weights from there on.

        The search has not reached the last of the `num_frames`. Those are taken to go on as its
        path ends, and an utterance is taken to start with silence.
        """
        first = max(0, len(alignment) - _REVISED_FRAMES)
        recent = alignment[first:]
        weights = self._weights[recent] if len(recent) else np.array([self._weight])
        if self._longest_state > 0 and len(recent):
            runs = np.cumsum(np.diff(recent, prepend=recent[0]) != 0)
            weights[np.bincount(runs)[runs] >= self._longest_state] = self._weight
        outputs = np.arange(num_frames - first * self._stride) // self._stride
        return first * self._stride, weights.take(outputs, mode="clip")
