"""The part of a corpus that an extractor is trained on."""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.features.sources import PlainFeatures
from nnetbuild.progress import tracked

_LONGEST_SEGMENT = 2000  # In frames. Each segment has one i-vector.
_NUM_MEASURED = 50


class Segment(NamedTuple):
    """An utterance, or a part of a long one."""

    speaker: str
    features: Array  # (frames, dim), without CMVN.


def read_subset(
    corpus: Corpus, source: PlainFeatures, max_frames: int, random: np.random.Generator
) -> list[Segment]:
    """Return segments of random utterances, in the corpus's order, of at most `max_frames`.

    A few utterances are measured to see how many will fit. The chosen ones are then read in
    order, so that a shard or a recording is opened once.
    """
    utterances = corpus.utterances
    order = random.permutation(len(utterances))
    lengths = [len(source.read(utterances[index])) for index in sorted(order[:_NUM_MEASURED])]
    longest = max_frames
    if np.mean(lengths) * len(utterances) > max_frames:
        # Long recordings get equal shares, so that the first does not take all the room.
        longest = max(max_frames // len(utterances), _LONGEST_SEGMENT)
        order = order[: math.ceil(max_frames / np.minimum(lengths, longest).mean())]

    segments = []
    room = max_frames
    for index in tracked(sorted(order), "features", len(order)):
        utterance = utterances[index]
        features = source.read(utterance)[: min(longest, room)]
        room -= len(features)
        if len(features):
            parts = np.array_split(features, math.ceil(len(features) / _LONGEST_SEGMENT))
            segments += [Segment(utterance.speaker, part.copy()) for part in parts]
        if not room:
            break
    return segments
