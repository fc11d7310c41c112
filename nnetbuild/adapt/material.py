"""What the user gives to adapt with: reading it, spelling it as the model does, and dividing it."""

import hashlib
import logging
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Self

from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.held_out import held_out_ids
from nnetbuild.errors import InputError, quoted, some_of
from nnetbuild.io.reads import time_of_change
from nnetbuild.text.lexicon import Pronunciation, read_lexicon
from nnetbuild.text.normalization import Normalizer, Words
from nnetbuild.text.sentences import read_sentences
from nnetbuild.text.tags import UNKNOWN_WORD, is_tag
from nnetbuild.train.objectives.sources import require_transcripts

log = logging.getLogger(__name__)

UNKNOWN_WORDS_FILE = "unknown_words.txt"


@dataclass(frozen=True)
class Material:
    """The user's speech, text and new words. Any may be missing or empty."""

    corpus: Corpus | None
    sentences: list[Words]
    lexicon: list[Pronunciation]
    text_file: Path | None

    @classmethod
    def read(cls, corpus: Corpus | None, text: Path | None, lexicon: Path | None) -> Self:
        """Check the corpus, and read the files that are given."""
        if corpus:
            if corpus.has_features:
                raise InputError(
                    "adapting needs the audio, and this has only features", corpus.path
                )
            require_transcripts(corpus)
        sentences = [tuple(words) for words in read_sentences(text)] if text else []
        return cls(corpus, sentences, read_lexicon(lexicon) if lexicon else [], text)

    @property
    def transcripts(self) -> list[Words]:
        """The words of each utterance that has a transcript."""
        utterances = self.corpus.utterances if self.corpus else ()
        return [utterance.words for utterance in utterances if utterance.words is not None]

    def digest(self) -> str:
        """Return a digest of it all, in which audio counts by its file's place and date."""
        utterances = self.corpus.utterances if self.corpus else ()
        speech = ((one.id, one.speaker, one.words, _place_of_audio(one)) for one in utterances)
        digest = hashlib.sha256()
        for item in chain(speech, self.sentences, self.lexicon):
            digest.update(repr(item).encode())
        return digest.hexdigest()

    def spelled(self, normalizer: Normalizer, vocabulary: Collection[str]) -> Self:
        """Return it with the transcripts and the text in the spelling of these words."""

        def is_kept(word: str) -> bool:
            """A noise that the model has no word for is left to its silence."""
            return word in vocabulary or word == UNKNOWN_WORD or not is_tag(word)

        corpus = self.corpus
        if corpus:
            utterances = (
                replace(one, words=one.words and tuple(filter(is_kept, normalizer(one.words))))
                for one in corpus.utterances
            )
            corpus = replace(corpus, utterances=tuple(utterances))
        sentences = list(filter(None, map(normalizer.spoken, self.sentences)))
        return replace(self, corpus=corpus, sentences=sentences)

    def unknown_words(self, vocabulary: Collection[str]) -> list[str]:
        """Warn of the words that the vocabulary lacks, and return them, the commonest first."""
        if self.text_file and not self.sentences:
            raise InputError("there are no words; expected a sentence on each line", self.text_file)
        counts = _count_unknown(self.sentences, vocabulary, self.text_file)
        if self.corpus:
            counts += _count_unknown(self.transcripts, vocabulary, self.corpus.path)
        return [word for word, _ in counts.most_common()]


def divide(corpus: Corpus, fraction: float) -> tuple[list[Utterance], list[Utterance]]:
    """Return the utterances to train on, and those to hold out. Copies of these are in neither."""
    chosen = held_out_ids(corpus.utterances, fraction)
    training = [one for one in corpus.utterances if (one.copy_of or one.id) not in chosen]
    held_out = [one for one in corpus.utterances if one.id in chosen]
    if not training or not any(spoken(one.transcript) for one in held_out):
        raise InputError(
            "there is too little here both to train on and to hold out some words; "
            "give more utterances, or a higher --held-out-fraction",
            corpus.path,
        )
    return training, held_out


def spoken(words: Iterable[str]) -> Words:
    """Return the words that are scored: all but tags, such as [unk] and [noise]."""
    return tuple(word for word in words if not is_tag(word))


def _place_of_audio(utterance: Utterance) -> str:
    audio = utterance.audio
    assert audio
    source = str(audio.source.resolve() if isinstance(audio.source, Path) else audio.source)
    return f"{source} {time_of_change(source)} {audio.start} {audio.end} {audio.channel}"


def _count_unknown(
    sentences: Sequence[Words], vocabulary: Collection[str], where: Path | None
) -> Counter[str]:
    words = chain.from_iterable(sentences)
    counts = Counter(spoken(word for word in words if word not in vocabulary))
    total = sum(map(len, sentences))
    examples = some_of([quoted(word) for word, _ in counts.most_common()])
    problem = f"the model lacks {counts.total()} of these {total} words: {examples}"
    if 2 * counts.total() > total:
        raise InputError(f"{problem}; add them with --lexicon, or choose another model", where)
    if counts:
        log.warning("%s: %s. %s lists them, for --lexicon", where, problem, UNKNOWN_WORDS_FILE)
    return counts
