"""Keeping the held-out transcripts out of the text that a scored language model is made from."""

from collections.abc import Iterable, Sequence

from nnetbuild.text.normalization import Words

_TELLING_WORDS = 4  # Fewer words than this may be in a longer line by chance.


def without_transcripts(
    sentences: Sequence[Words], held_out: Iterable[Words], trained_on: Iterable[Words]
) -> list[Words]:
    """Return the sentences, less those that repeat a held-out transcript or a stretch of one.

    What is also in the transcripts `trained_on` is no secret.
    """
    secrets = _stretches(held_out) - _stretches(trained_on)
    return [sentence for sentence in sentences if secrets.isdisjoint(_stretches([sentence]))]


def _stretches(sentences: Iterable[Words]) -> set[Words]:
    """Return every run of `_TELLING_WORDS` words, and each sentence that is shorter."""
    return {
        sentence[start : start + _TELLING_WORDS]
        for sentence in sentences
        for start in range(max(len(sentence) - _TELLING_WORDS + 1, 1))
    }
