"""Word error rates."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import chain
from typing import Any, NamedTuple

import kaldialign
import numpy as np

from nnetbuild.errors import InputError
from nnetbuild.io.text import words_of
from nnetbuild.search.settings import ScoreSettings

Transcripts = Mapping[str, Sequence[str]]  # The words of each utterance, by its id.

DETAILS_VERSION = 1
_NUM_RESAMPLINGS = 2000
_INTERVAL_PERCENTILES = (2.5, 97.5)
_NUM_COMMONEST_ERRORS = 100

_WordPair = tuple[str, str]  # What was said and what was recognised.
_NO_WORD = ""  # What is said in an insertion, and recognised in a deletion.


class _Tally(NamedTuple):
    errors: int
    words: int


@dataclass(frozen=True)
class Score:
    """The counts of errors in a test set. As a string, it is the line of Kaldi's compute-wer."""

    words: int
    insertions: int
    deletions: int
    substitutions: int
    utterances: int
    interval: Sequence[float] = field(default=(), compare=False)  # The WER's, at 95%.

    @property
    def errors(self) -> int:
        """The number of errors of all three kinds."""
        return self.insertions + self.deletions + self.substitutions

    @property
    def wer(self) -> float:
        """The word error rate, in percent."""
        return 100 * self.errors / self.words

    def as_json(self) -> dict[str, Any]:
        """Return the score as it is stored in results.json."""
        return {"wer": round(self.wer, 2), "errors": self.errors, **asdict(self)}

    @classmethod
    def from_json(cls, values: Mapping[str, Any]) -> "Score":
        """Return the score that `as_json` stored. Keys that are not fields are ignored."""
        names = {score_field.name for score_field in fields(cls)}
        return cls(**{name: value for name, value in values.items() if name in names})

    def __str__(self) -> str:
        return (
            f"%WER {self.wer:.2f} [ {self.errors} / {self.words}, {self.insertions} ins, "
            f"{self.deletions} del, {self.substitutions} sub ]"
        )


def score(references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings) -> Score:
    """Count the errors of the hypotheses. A reference with no hypothesis counts as deleted."""
    alignments = align_words(references, hypotheses, settings).values()
    tallies = [_tally(pairs) for pairs in alignments]
    num_words = sum(tally.words for tally in tallies)
    if not num_words:
        raise InputError("the transcripts hold no words to score against")
    errors = _errors_in(chain.from_iterable(alignments))
    insertions = sum(said == _NO_WORD for said, _ in errors)
    deletions = sum(recognised == _NO_WORD for _, recognised in errors)
    return Score(
        words=num_words,
        insertions=insertions,
        deletions=deletions,
        substitutions=len(errors) - insertions - deletions,
        utterances=len(references),
        interval=_confidence_interval(tallies),
    )


def details(
    references: Transcripts,
    hypotheses: Transcripts,
    speakers: Mapping[str, str],
    settings: ScoreSettings,
) -> dict[str, Any]:
    """Return the contents of details.json, given the speaker of each utterance.

    It has each speaker's error rate, the commonest errors, and the aligned words of every
    utterance that has an error.
    """
    alignments = align_words(references, hypotheses, settings)
    error_counts = Counter(_errors_in(chain.from_iterable(alignments.values())))
    commonest = error_counts.most_common(_NUM_COMMONEST_ERRORS)
    return {
        "version": DETAILS_VERSION,
        "speakers": _rates_by_speaker(alignments, speakers),
        "commonest_errors": [(said, recognised, count) for (said, recognised), count in commonest],
        "aligned_errors": {key: pairs for key, pairs in alignments.items() if _errors_in(pairs)},
    }


def align_words(
    references: Transcripts, hypotheses: Transcripts, settings: ScoreSettings
) -> dict[str, list[_WordPair]]:
    """Pair off the words of each utterance with the fewest errors."""
    groups = [words_of(group.replace("=", " ")) for group in settings.same_words]
    usual_spelling = {word: group[0] for group in groups for word in group}
    ignored = set(words_of(" ".join(settings.ignored_words)))

    def compared(words: Sequence[str]) -> list[str]:
        return [usual_spelling.get(word, word) for word in words if word not in ignored]

    return {
        key: kaldialign.align(compared(reference), compared(hypotheses.get(key, ())), _NO_WORD)
        for key, reference in references.items()
    }


def _errors_in(pairs: Iterable[_WordPair]) -> list[_WordPair]:
    return [(said, recognised) for said, recognised in pairs if said != recognised]


def _tally(pairs: Sequence[_WordPair]) -> _Tally:
    return _Tally(errors=len(_errors_in(pairs)), words=sum(said != _NO_WORD for said, _ in pairs))


def _rates_by_speaker(
    alignments: Mapping[str, list[_WordPair]], speakers: Mapping[str, str]
) -> dict[str, dict[str, float]]:
    pairs_by_speaker: dict[str, list[_WordPair]] = defaultdict(list)
    for key in alignments.keys() & speakers.keys():
        pairs_by_speaker[speakers[key]] += alignments[key]
    rates = {}
    for speaker in sorted(pairs_by_speaker):
        errors, words = _tally(pairs_by_speaker[speaker])
        wer = round(100 * errors / max(words, 1), 2)
        rates[speaker] = {"wer": wer, "errors": errors, "words": words}
    return rates


def _confidence_interval(tallies: Sequence[_Tally]) -> list[float]:
    """Return the WER's 95% interval, by resampling the utterances (Bisani and Ney, 2004)."""
    # Utterances with equal tallies are interchangeable, so only the number of each kind is drawn.
    kinds, counts = np.unique(tallies, axis=0, return_counts=True)
    random = np.random.default_rng(0)
    drawn_counts = random.multinomial(len(tallies), counts / len(tallies), _NUM_RESAMPLINGS)
    errors, words = (drawn_counts @ kinds).T
    rates = 100 * errors / np.maximum(words, 1)
    return [round(float(bound), 2) for bound in np.percentile(rates, _INTERVAL_PERCENTILES)]
