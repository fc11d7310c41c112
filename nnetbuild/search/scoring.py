"""Word error rates."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

import kaldialign

from nnetbuild.errors import InputError
from nnetbuild.io.text import words_of
from nnetbuild.search.settings import ScoreSettings

Transcripts = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Score:
    words: int
    insertions: int
    deletions: int
    substitutions: int
    utterances: int

    @property
    def errors(self) -> int:
        return self.insertions + self.deletions + self.substitutions

    @property
    def wer(self) -> float:
        return 100 * self.errors / self.words

    def as_json(self) -> dict[str, float]:
        return {"wer": round(self.wer, 2), "errors": self.errors, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Score":
        return cls(*(values[field.name] for field in fields(cls)))

    def __str__(self) -> str:
        return (
            f"%WER {self.wer:.2f} [ {self.errors} / {self.words}, {self.insertions} ins, "
            f"{self.deletions} del, {self.substitutions} sub ]"
        )


def score(references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings) -> Score:
    """A reference with no hypothesis counts as deleted."""
    groups = [words_of(group.replace("=", " ")) for group in settings.same_words]
    merged = {word: group[0] for group in groups for word in group}
    totals = {"ins": 0, "del": 0, "sub": 0}
    for key, reference in references.items():
        pair = ([merged.get(w, w) for w in words] for words in (reference, hypotheses.get(key, ())))
        spoken, recognised = pair
        counts = {"ins": len(recognised)}
        if spoken:
            counts = kaldialign.edit_distance(spoken, recognised)
        for kind in totals:
            totals[kind] += counts.get(kind, 0)
    words = sum(map(len, references.values()))
    if not words:
        raise InputError("the transcripts hold no words to score against")
    return Score(words, totals["ins"], totals["del"], totals["sub"], len(references))
