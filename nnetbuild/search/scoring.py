"""Word error rates."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import kaldialign
import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.io.text import words_of
from nnetbuild.search.settings import ScoreSettings

Transcripts = Mapping[str, Sequence[str]]

DETAILS_VERSION = 1
_RESAMPLINGS = 2000
_COMMONEST = 100


@dataclass(frozen=True)
class Score:
    words: int
    insertions: int
    deletions: int
    substitutions: int
    utterances: int
    interval: Sequence[float] = field(default=(), compare=False)  # The WER's, at 95%.

    @property
    def errors(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def wer(self) -> float:
        return 100 * self.errors / self.words

    def as_json(self) -> dict[str, Any]:
        return {"wer": round(self.wer, 2), "errors": self.errors, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Score":
        return cls(**{own.name: values[own.name] for own in fields(cls) if own.name in values})

    def __str__(self) -> str:
        return (
            f"%WER {self.wer:.2f} [ {self.errors} / {self.words}, {self.insertions} ins, "
            f"{self.deletions} del, {self.substitutions} sub ]"
        )


def _aligned(
    references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings
) -> dict[str, list[tuple[str, str]]]:
    """Pairs of what was said and what was recognised, with "" for nothing."""
    groups = [words_of(group.replace("=", " ")) for group in settings.same_words]
    merged = {word: group[0] for group in groups for word in group}
    aligned = {}
    for key, reference in references.items():
        pair = ([merged.get(w, w) for w in words] for words in (reference, hypotheses.get(key, ())))
        aligned[key] = kaldialign.align(*pair, "")
    return aligned


def _errors_and_words(pairs: Sequence[tuple[str, str]]) -> tuple[int, int]:
    return sum(said != heard for said, heard in pairs), sum(bool(said) for said, _ in pairs)


def score(references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings) -> Score:
    """A reference with no hypothesis counts as deleted."""
    if not (words := sum(map(len, references.values()))):
        raise InputError("the transcripts hold no words to score against")
    aligned = _aligned(references, hypotheses, settings).values()
    errors = [pair for pairs in aligned for pair in pairs if pair[0] != pair[1]]
    insertions, deletions = (sum(not pair[side] for pair in errors) for side in (0, 1))
    substitutions, interval = (
        len(errors) - insertions - deletions,
        _interval(list(map(_errors_and_words, aligned))),
    )
    return Score(words, insertions, deletions, substitutions, len(references), interval)


def details(
    references: Transcripts,
    hypotheses: Transcripts,
    speakers: Mapping[str, str],
    settings: ScoreSettings,
) -> dict[str, Any]:
    aligned = _aligned(references, hypotheses, settings)
    by_speaker: dict[str, list[tuple[str, str]]] = defaultdict(list)
    for key in aligned.keys() & speakers.keys():
        by_speaker[speakers[key]] += aligned[key]
    counts = {speaker: _errors_and_words(by_speaker[speaker]) for speaker in sorted(by_speaker)}
    errors = Counter(pair for pairs in aligned.values() for pair in pairs if pair[0] != pair[1])
    return {
        "version": DETAILS_VERSION,
        "speakers": {
            speaker: {"wer": round(100 * wrong / max(words, 1), 2), "errors": wrong, "words": words}
            for speaker, (wrong, words) in counts.items()
        },
        "commonest_errors": [(*pair, times) for pair, times in errors.most_common(_COMMONEST)],
        "aligned_errors": {k: pairs for k, pairs in aligned.items() if _errors_and_words(pairs)[0]},
    }


def _interval(errors_and_words: Sequence[tuple[int, int]]) -> list[float]:
    """By resampling the utterances (Bisani and Ney, 2004)."""
    kinds, counts = np.unique(errors_and_words, axis=0, return_counts=True)
    random = np.random.default_rng(0)
    errors, words = (
        random.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLINGS) @ kinds
    ).T
    rates = 100 * errors / np.maximum(words, 1)
    return [round(float(bound), 2) for bound in np.percentile(rates, (2.5, 97.5))]
