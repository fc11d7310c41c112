"""Noticing a network's output that has every input frame, where a chain model takes every third."""

import logging
from collections.abc import Sequence

import numpy as np

from nnetbuild.graph.numerator import Numerator

log = logging.getLogger(__name__)

# Counted as below, a few utterances of AN4 or LibriSpeech have 3 to 6 frames of 30 ms a phone.
_MOST_FRAMES_PER_PHONE = 7
_SILENCE_IN_PHONES = 8  # What is allowed for the silence in each sequence.
_SEQUENCES_TO_WATCH = 64


class FrameRateCheck:
    """Warns once if the first sequences have too many frames for their phones."""

    def __init__(self) -> None:
        self._sequences_left = _SEQUENCES_TO_WATCH
        self._frames = 0
        self._phones = _SILENCE_IN_PHONES  # So that one slow utterance is not enough.

    def observe(self, numerators: Sequence[Numerator], frame_counts: Sequence[int]) -> None:
        """Count the sequences of one minibatch."""
        if self._sequences_left <= 0:
            return
        for numerator, frames in zip(numerators, frame_counts, strict=True):
            phones = _fewest_frames(numerator)
            if phones > 1:  # An empty transcript says nothing of the pace.
                self._sequences_left -= 1
                self._frames += frames
                self._phones += phones + _SILENCE_IN_PHONES
        if self._frames > _MOST_FRAMES_PER_PHONE * self._phones:
            self._sequences_left = 0
            log.warning(
                "the output has far more frames than speech at 30 ms a frame would for these "
                "transcripts, so it seems not to be subsampled; give the loss every third frame, "
                "as net.compute(..., frame_subsampling_factor=3) does, and each sequence's "
                "lengths=. If the rate is as you want it, make the loss with check_frame_rate=False"
            )


def _fewest_frames(numerator: Numerator) -> int:
    """Return the length of the shortest path, which takes a frame a phone, or 0 if it has none."""
    arcs = numerator.arcs
    is_reached = np.arange(len(numerator.is_final)) == 0
    for frames in range(len(is_reached)):
        if (is_reached & numerator.is_final).any():
            return frames
        is_reached[arcs["target"][is_reached[arcs["source"]]]] = True
    return 0
