"""Which utterances training holds out."""

import zlib
from collections import defaultdict
from collections.abc import Sequence

from nnetbuild.data.corpus import Utterance

_MOST_HELD_OUT = 300
_FEWEST_SPEAKERS = 10  # With fewer, whole speakers are too much to spare.


def held_out_ids(utterances: Sequence[Utterance], fraction: float) -> set[str]:
    """Of originals, and not of their perturbed copies. They are the same for every seed."""
    by_id = {utterance.id: utterance for utterance in utterances}
    originals = {
        key: by_id[key].speaker if key in by_id else key
        for key in (utterance.copy_of or utterance.id for utterance in utterances)
    }
    by_speaker = len(set(originals.values())) >= _FEWEST_SPEAKERS
    groups = defaultdict(list)
    for key, speaker in originals.items():
        groups[speaker if by_speaker else key].append(key)

    wanted, chosen = min(fraction * len(originals), _MOST_HELD_OUT), set[str]()
    for name in sorted(groups, key=lambda name: (zlib.crc32(name.encode()), name))[:-1]:
        if len(chosen) >= wanted:
            break
        if len(groups[name]) <= 3 * wanted + 1:
            chosen.update(groups[name])
    return chosen
