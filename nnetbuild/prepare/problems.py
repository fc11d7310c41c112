"""Telling a user what is wrong with their corpora, and the likely cause."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from pathlib import Path

from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.io.atomic import write_lines
from nnetbuild.prepare.survey import Survey

log = logging.getLogger(__name__)

_MOST_SHOWN = 10
_SHARE_EXPLAINED = 0.2  # Of the unknown words. A cause of fewer is not worth naming.


def report_problems(train: Survey, test: Survey, lexicon: Collection[str], listing: Path) -> None:
    """Write every problem to `listing`, warn of what can be left out, and raise for the rest."""
    mistakes = list(dict.fromkeys(train.mistakes + test.mistakes))  # They may be one corpus.
    write_lines(listing, dict.fromkeys(mistakes + train.unusable + test.unusable))
    _warn_of_unusable(train, "teach the model no words", listing)
    _warn_of_unusable(test, "cannot be scored or recognised in full", listing)

    unknown = train.unknown_words + test.unknown_words
    because = _cause_of_unknown_words(unknown, lexicon)
    if unknown:
        words = some_of([f"{word} ({times})" for word, times in unknown.most_common()], _MOST_SHOWN)
        log.warning("%d words are not in the lexicon%s: %s", len(unknown), because, words)
    if 2 * len(train.unusable) > len(train.corpus.utterances):
        mistakes.append(f"{train.corpus.path}: most utterances cannot be used{because}")
    if mistakes:
        raise InputError(f"the data cannot be used as it is:\n{_first_few(mistakes, listing)}")


def _warn_of_unusable(survey: Survey, consequence: str, listing: Path) -> None:
    if survey.unusable:
        log.warning(
            "%d of %d utterances of %s %s:\n%s",
            len(survey.unusable),
            len(survey.corpus.utterances),
            survey.corpus.path,
            consequence,
            _first_few(survey.unusable, listing),
        )


def _cause_of_unknown_words(unknown: Counter[str], lexicon: Collection[str]) -> str:
    """Return ", because ..." with an example of each cause, or "" if too little is explained."""
    spellings = {word.casefold(): word for word in lexicon}
    examples_by_cause: dict[str, Counter[str]] = defaultdict(Counter)
    for word, times in unknown.items():
        bare = _strip_punctuation(word)
        listed = spellings.get(bare.casefold())
        if bare != word and (not bare or listed):
            examples_by_cause["the transcripts have punctuation"][quoted(word)] += times
        if listed and bare not in lexicon:
            example = f"{quoted(bare)} and {quoted(listed)}"
            cause = "the transcripts and the lexicon differ in letter case"
            examples_by_cause[cause][example] += times
    explained = sum(examples.total() for examples in examples_by_cause.values())
    if explained <= _SHARE_EXPLAINED * unknown.total():
        return ""
    causes = []
    for cause, examples in examples_by_cause.items():
        [(commonest, _)] = examples.most_common(1)
        causes.append(f"{cause} ({commonest})")
    return f", because {' and '.join(causes)}"


def _strip_punctuation(word: str) -> str:
    """Return a word without the punctuation at its ends. An apostrophe is part of a word."""
    marks = [char for char in word if unicodedata.category(char).startswith("P") and char != "'"]
    return word.strip("".join(marks))


def _first_few(problems: list[str], listing: Path) -> str:
    """Return the first problems as indented lines, and where to find the rest."""
    lines = problems[:_MOST_SHOWN]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"... and {len(problems) - _MOST_SHOWN} more, in {listing}")
    return "\n".join(f"  {line}" for line in lines)
