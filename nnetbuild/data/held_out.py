"""Which utterances training holds out."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

from nnetbuild.data.corpus import Utterance

_MOST_HELD_OUT = 300
_FEWEST_SPEAKERS = 10  # With fewer, whole speakers are too much to spare.
_LARGEST_GROUP = 3  # Times the number of utterances that is wanted.


def held_out_ids(utterances: Sequence[Utterance], fraction: float) -> set[str]:
    """Return the ids of about this fraction of the utterances, the same ones for every seed.

    They are the ids of originals, and never of perturbed copies.
    """
    groups = _groups_of_originals(utterances)
    wanted = min(fraction * sum(map(len, groups.values())), _MOST_HELD_OUT)
    names = sorted(groups, key=lambda name: (zlib.crc32(name.encode()), name))
    chosen: set[str] = set()
    for name in names[:-1]:  # One group is always left to train on.
        if len(chosen) >= wanted:
            break
        if len(groups[name]) <= _LARGEST_GROUP * wanted + 1:
            chosen.update(groups[name])
    return chosen


def _groups_of_originals(utterances: Sequence[Utterance]) -> dict[str, list[str]]:
    """Return the ids that are held out together: by speaker, or singly if speakers are few."""
    known_speakers = {utterance.id: utterance.speaker for utterance in utterances}
    originals = (utterance.copy_of or utterance.id for utterance in utterances)
    # An original that is present only in its copies counts as a speaker.
    speakers = {key: known_speakers.get(key, key) for key in originals}
    if len(set(speakers.values())) < _FEWEST_SPEAKERS:
        return {key: [key] for key in speakers}
    groups = defaultdict(list)
    for key, speaker in speakers.items():
        groups[speaker].append(key)
    return groups
