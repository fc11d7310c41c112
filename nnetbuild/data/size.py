"""Judging how much speech a corpus of audio has, without reading all of it."""

from contextlib import suppress

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.utterances import Corpus, evenly_picked
from nnetbuild.errors import InputError

_LARGE_HOURS = 20
_MEASURED_UTTERANCES = 30
_LONGEST_PLAUSIBLE_SECONDS = 600  # On average.


def is_large(corpus: Corpus) -> bool:
    """Say whether a corpus has so much speech that its features should be compressed."""
    seconds = 3600 * _LARGE_HOURS
    if corpus.shards:
        packed = corpus.shards.index.shards
        mean = sum(shard.duration for shard in packed) / sum(shard.utterances for shard in packed)
        return mean * len(corpus.utterances) > seconds
    if len(corpus.utterances) * _LONGEST_PLAUSIBLE_SECONDS <= seconds:
        return False
    reader = AudioReader()
    measured = 0.0
    for utterance in evenly_picked(corpus.utterances, _MEASURED_UTTERANCES):
        with suppress(InputError):  # Whoever needs the audio will say what is wrong with it.
            measured += reader.seconds(utterance.audio) if utterance.audio else 0
    return measured / _MEASURED_UTTERANCES * len(corpus.utterances) > seconds
