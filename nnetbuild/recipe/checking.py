"""Looking a user's corpus over, to report all of its problems at once."""

import logging
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.feature_options import CmvnOptions
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.io.text import collecting_repeats
from nnetbuild.progress import tracked

log = logging.getLogger(__name__)

_SHOWN = 10
_FRAME_SECONDS = 0.01


@dataclass
class Survey:
    corpus: Corpus
    mistakes: list[str]  # Nothing can be trained until these are put right.
    unusable: list[str] = field(
        default_factory=list
    )  # Utterances that are left out, or are silence.
    usable: list[Utterance] = field(default_factory=list)
    unknown_words: Counter[str] = field(default_factory=Counter)
    seconds_by_rate: dict[int, float] = field(default_factory=dict)  # Features count as rate 0.

    @property
    def hours(self) -> float:
        return sum(self.seconds_by_rate.values()) / 3600


def survey(data: Path, lexicon: Collection[str]) -> Survey:
    with collecting_repeats() as repeats:
        corpus = read_corpus(data)
    found, audio = Survey(corpus, repeats), AudioReader()
    features = FeatureReader(corpus, CmvnOptions(norm_means=False))
    for utterance in tracked(corpus.utterances, "checking", len(corpus.utterances)):
        where = f"{utterance.place}: {utterance.subject}"
        try:
            if utterance.audio:
                samples, rate = audio.read(utterance.audio)
                seconds = len(samples) / rate
            else:
                rate, seconds = 0, _FRAME_SECONDS * len(features.raw(utterance))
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
    if unknown := train.unknown_words + test.unknown_words:
        words = [f"{word} ({times})" for word, times in unknown.most_common()]
        log.warning("%d words are not in the lexicon: %s", len(words), some_of(words, _SHOWN))
    if 2 * len(train.unusable) > len(train.corpus.utterances):
        folded = {word.casefold() for word in lexicon}
        cause = ""
        if 2 * sum(n for word, n in unknown.items() if word.casefold() in folded) > unknown.total():
            cause = ", because the transcripts and the lexicon differ in letter case"
        elif (
            2 * sum(n for word, n in unknown.items() if word.strip('.,;:!?"').casefold() in folded)
            > unknown.total()
        ):
            cause = ", because the transcripts have punctuation"
        mistakes.append(f"{train.corpus.path}: most utterances cannot be used{cause}")
    if mistakes:
        raise InputError(f"the data has {len(mistakes)} mistakes:\n{_first(mistakes, listing)}")


def _first(problems: list[str], listing: Path) -> str:
    more = [f"... and {len(problems) - _SHOWN} more, in {listing}"] * (len(problems) > _SHOWN)
    return "\n".join(f"  {line}" for line in problems[:_SHOWN] + more)
