"""Looking a user's corpus over, to report all of its problems at once."""

import logging
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.stored_features import StoredFeatures
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.io.text import collecting_repeats
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

_SHOWN = 10
_FRAME_SECONDS = 0.01
_SHARE_EXPLAINED = 0.2


@dataclass
class Survey:
    corpus: Corpus
    mistakes: list[str]  # Nothing can be trained until these are put right.
    unusable: list[str] = field(default_factory=list)  # Left out, or trained as silence.
    usable: list[Utterance] = field(default_factory=list)
    unknown_words: Counter[str] = field(default_factory=Counter)
    seconds_by_rate: dict[int, float] = field(default_factory=dict)  # Features count as rate 0.

    @property
    def hours(self) -> float:
        return sum(self.seconds_by_rate.values()) / 3600


def survey(data: Path, lexicon: Collection[str], *, allow_pipes: bool) -> Survey:
    with collecting_repeats() as repeats:
        corpus = read_corpus(data, allow_pipes=allow_pipes)
    found, audio = Survey(corpus, repeats), AudioReader()
    features = StoredFeatures()
    for utterance in tracked(corpus.utterances, "checking", len(corpus.utterances)):
        where = f"{utterance.place}: {utterance.subject}"
        try:
            if utterance.audio:
                samples, rate = audio.read(utterance.audio)
                seconds = len(samples) / rate
            else:
                rate, seconds = 0, _FRAME_SECONDS * len(features.read(utterance))
        except InputError as error:
            found.mistakes.append(str(error) if error.where else f"{where}: {error}")
            rate, seconds = 0, 0
        if not utterance.words:
            found.unusable.append(
                f"{where} has {'no' if utterance.words is None else 'an empty'} transcript"
            )
        elif unknown := [word for word in utterance.words if word not in lexicon]:
            found.unknown_words.update(unknown)
            found.unusable.append(
                f"{where} has words not in the lexicon: {some_of(list(map(quoted, unknown)))}"
            )
        elif seconds:
            found.usable.append(utterance)
            found.seconds_by_rate[rate] = found.seconds_by_rate.get(rate, 0) + seconds
    return found


def report_problems(train: Survey, test: Survey, lexicon: Collection[str], listing: Path) -> None:
    """Warn of what can be left out, and raise for the rest. `listing` has them all."""
    mistakes = list(dict.fromkeys(train.mistakes + test.mistakes))
    for own in (train, test):
        if own.unusable:
            counts = len(own.unusable), len(own.corpus.utterances), own.corpus.path
            fate = (
                "teach the model no words"
                if own is train
                else "cannot be scored or recognised in full"
            )
            log.warning(
                "%d of %d utterances of %s %s:\n%s", *counts, fate, _first(own.unusable, listing)
            )
    unknown = train.unknown_words + test.unknown_words
    cause = _cause(unknown, lexicon)
    if unknown:
        words = some_of([f"{word} ({times})" for word, times in unknown.most_common()], _SHOWN)
        log.warning("%d words are not in the lexicon%s: %s", len(unknown), cause, words)
    if 2 * len(train.unusable) > len(train.corpus.utterances):
        mistakes.append(f"{train.corpus.path}: most utterances cannot be used{cause}")
    if mistakes:
        raise InputError(f"the data cannot be used as it is:\n{_first(mistakes, listing)}")


def _cause(unknown: Counter[str], lexicon: Collection[str]) -> str:
    """What explains a good share of the unknown words, with an example of each."""
    spellings, found = (
        {word.casefold(): word for word in lexicon},
        defaultdict[str, Counter[str]](Counter),
    )
    for word, times in unknown.items():
        marks = (mark for mark in word if unicodedata.category(mark)[0] == "P" and mark != "'")
        bare = word.strip("".join(marks))
        if bare != word and (not bare or bare.casefold() in spellings):
            found["the transcripts have punctuation"][quoted(word)] += times
        if bare not in lexicon and (listed := spellings.get(bare.casefold())):
            example = f"{quoted(bare)} and {quoted(listed)}"
            found["the transcripts and the lexicon differ in letter case"][example] += times
    if sum(map(Counter.total, found.values())) <= _SHARE_EXPLAINED * unknown.total():
        return ""
    causes = (f"{cause} ({examples.most_common(1)[0][0]})" for cause, examples in found.items())
    return f", because {' and '.join(causes)}"


def _first(problems: list[str], listing: Path) -> str:
    more = [f"... and {len(problems) - _SHOWN} more, in {listing}"] * (len(problems) > _SHOWN)
    return "\n".join(f"  {line}" for line in problems[:_SHOWN] + more)
