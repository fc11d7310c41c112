"""Setting aside a test set, for a corpus that comes without one."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, some_of

log = logging.getLogger(__name__)

_SHARE = 0.1
_MOST_UTTERANCES = 2000
_FEWEST_SPEAKERS = 3
_LEEWAY = 1.5  # Times the number of utterances that is wanted.


def split_off_test(corpus: Corpus) -> tuple[Corpus, Corpus]:
    """Return the transcribed utterances as a training set, and about a tenth as a test set.

    That has whole speakers if there are enough. It is the same for every seed, and a perturbed
    copy of one of its utterances is in neither set.
    """
    transcribed = [utterance for utterance in corpus.utterances if utterance.words is not None]
    originals = [utterance for utterance in transcribed if not utterance.copy_of]
    if len(originals) < 2:
        raise InputError("fewer than two utterances have transcripts; give --test", corpus.path)
    speakers = defaultdict(list)
    for utterance in originals:
        speakers[utterance.speaker].append(utterance)
    has_speakers = any(utterance.speaker != utterance.id for utterance in originals)
    by_speaker = has_speakers and len(speakers) >= _FEWEST_SPEAKERS
    groups = speakers if by_speaker else {utterance.id: [utterance] for utterance in originals}
    names = _choose(groups, min(_SHARE * len(originals), _MOST_UTTERANCES))
    ids = {utterance.id for name in names for utterance in groups[name]}
    if by_speaker:
        log.info("the test set is the %d utterances of %s", len(ids), some_of(sorted(names)))
    else:
        log.warning(
            "%s names fewer than %d speakers, so the test set is %d utterances of voices that "
            "training hears too; expect more errors on a new voice",
            corpus.path,
            _FEWEST_SPEAKERS,
            len(ids),
        )
    train = tuple(item for item in transcribed if (item.copy_of or item.id) not in ids)
    test = tuple(item for item in transcribed if item.id in ids)
    return replace(corpus, utterances=train), replace(corpus, utterances=test)


def _choose(groups: Mapping[str, Sequence[Utterance]], wanted: float) -> list[str]:
    """Return the names of some groups with about `wanted` utterances, or else the smallest."""
    names = sorted(groups, key=lambda name: (zlib.crc32(name.encode()), name))
    chosen = []
    total = 0
    for name in names:
        if total < wanted and total + len(groups[name]) <= _LEEWAY * wanted:
            chosen.append(name)
            total += len(groups[name])
    return chosen or [min(names, key=lambda name: len(groups[name]))]
