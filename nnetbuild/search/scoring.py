"""Word error rates."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import kaldialign
import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.io.text import words_of
from nnetbuild.search.settings import ScoreSettings

Transcripts = Mapping[str, Sequence[str]]

_RESAMPLINGS = 2000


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


def score(references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings) -> Score:
    """A reference with no hypothesis counts as deleted."""
    groups = [words_of(group.replace("=", " ")) for group in settings.same_words]
    merged = {word: group[0] for group in groups for word in group}
    totals, by_utterance = {"ins": 0, "del": 0, "sub": 0}, []
    for key, reference in references.items():
        pair = ([merged.get(w, w) for w in words] for words in (reference, hypotheses.get(key, ())))
        spoken, recognised = pair
        counts = {"ins": len(recognised)}
        if spoken:
            counts = kaldialign.edit_distance(spoken, recognised)
        for kind in totals:
            totals[kind] += counts.get(kind, 0)
        by_utterance.append((sum(counts.get(kind, 0) for kind in totals), len(spoken)))
    words = sum(map(len, references.values()))
    if not words:
        raise InputError("the transcripts hold no words to score against")
    return Score(
        words, totals["ins"], totals["del"], totals["sub"], len(references), _interval(by_utterance)
    )


def _interval(errors_and_words: Sequence[tuple[int, int]]) -> list[float]:
    """By resampling the utterances (Bisani and Ney, 2004)."""
    kinds, counts = np.unique(errors_and_words, axis=0, return_counts=True)
    random = np.random.default_rng(0)
    errors, words = (
        random.multinomial(counts.sum(), counts / counts.sum(), _RESAMPLINGS) @ kinds
    ).T
    rates = 100 * errors / np.maximum(words, 1)
    return [round(float(bound), 2) for bound in np.percentile(rates, (2.5, 97.5))]
