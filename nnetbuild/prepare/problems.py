"""Telling a user what is wrong with their corpora, and what is done about it."""

import logging
from collections import Counter
from collections.abc import Iterator, Set
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.io.atomic import write_lines
from nnetbuild.prepare.survey import Survey
from nnetbuild.prepare.vocabulary import Lexicon
from nnetbuild.text.tags import is_tag

log = logging.getLogger(__name__)

_MOST_SHOWN = 10


def report_problems(
    train: Survey, test: Survey, lexicon: Lexicon, repeats: list[str], listing: Path
) -> None:
    """Write every problem to `listing`, warn of what can be borne, and raise for the rest."""
    known = lexicon.words
    mistakes = list(dict.fromkeys(repeats + train.mistakes + test.mistakes))  # May be one corpus.
    unsaid = _lines_about_words(train.corpus, known, "cannot be pronounced")
    unheard = _lines_about_words(test.corpus, known, "cannot be recognised")
    write_lines(
        listing, dict.fromkeys([*mistakes, *train.unusable, *test.unusable, *unsaid, *unheard])
    )
    _warn_of_unusable(train, "teach the model no words", listing)
    _warn_of_unusable(test, "have no words to score", listing)

    if lexicon.given and lexicon.made:
        examples = some_of([entry.word for entry in lexicon.made], _MOST_SHOWN)
        log.info("%d words get learned pronunciations: %s", len(lexicon.made), examples)
    said = _count_words(train.corpus)
    unknown = Counter({word: times for word, times in said.items() if word not in known})
    _warn_of_words(unknown, "training words cannot be pronounced, and are trained as noise")
    tested = _count_words(test.corpus)
    unseen = Counter({word: times for word, times in tested.items() if word not in known})
    _warn_of_words(unseen, "test words are not in the vocabulary, and cannot be recognised")

    if 2 * len(train.unusable) > len(train.corpus.utterances):
        mistakes.append(f"{train.corpus.path}: most utterances cannot be used")
    elif 2 * unknown.total() > said.total():
        mistakes.append(
            f"{train.corpus.path}: most words cannot be pronounced, since they have letters that "
            "the lexicon lacks, or digits that --language does not spell out"
        )
    elif not said:
        mistakes.append(f"{train.corpus.path}: the transcripts have no words")
    if mistakes:
        raise InputError(f"the data cannot be used as it is:\n{_first_few(mistakes, listing)}")


def _count_words(corpus: Corpus) -> Counter[str]:
    words = Counter(word for utterance in corpus.utterances for word in utterance.words or ())
    return Counter({word: times for word, times in words.items() if not is_tag(word)})


def _lines_about_words(corpus: Corpus, known: Set[str], problem: str) -> Iterator[str]:
    for utterance in corpus.utterances:
        words = [word for word in utterance.words or () if word not in known and not is_tag(word)]
        if words:
            examples = some_of([quoted(word) for word in words])
            yield f"{utterance.place}: {utterance.subject} has words that {problem}: {examples}"


def _warn_of_words(words: Counter[str], problem: str) -> None:
    if words:
        commonest = [f"{word} ({times})" for word, times in words.most_common()]
        log.warning("%d %s: %s", len(words), problem, some_of(commonest, _MOST_SHOWN))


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


def _first_few(problems: list[str], listing: Path) -> str:
    """Return the first problems as indented lines, and where to find the rest."""
    lines = problems[:_MOST_SHOWN]
    if len(problems) > _MOST_SHOWN:
        lines.append(f"... and {len(problems) - _MOST_SHOWN} more, in {listing}")
    return "\n".join(f"  {line}" for line in lines)
