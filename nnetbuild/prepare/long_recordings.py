"""Finding the recordings of a corpus that are too long to train on, and what can cut them."""

import logging
from dataclasses import replace
from pathlib import Path

from nnetbuild.data.audio import AudioReader
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.formats.selection import write_selection
from nnetbuild.errors import InputError, some_of
from nnetbuild.graph.settings import LangSettings
from nnetbuild.io.text import collecting_repeats
from nnetbuild.prepare.custom_recipe import PrepareJob
from nnetbuild.prepare.transcripts import ChangeList
from nnetbuild.prepare.vocabulary import Vocabulary
from nnetbuild.segment.plan import CuttingPlan, FirstModel
from nnetbuild.text.lexicon import write_lexicon
from nnetbuild.text.normalization import Normalizer

log = logging.getLogger(__name__)

_LONG_SECONDS = 60.0
_FEWEST_WORDS = 20  # With fewer, an utterance is taken to be short without opening its audio.
_FEWEST_SHORT_SECONDS = 60.0  # Of speech, to train a first model on.
_HIGHEST_RATE = 16000


def plan_cutting(job: PrepareJob, model: Path | None) -> CuttingPlan | None:
    """Return how to cut the training data's long recordings, or None if they stay as they are."""
    with collecting_repeats() as repeats:
        corpus = read_corpus(job.train, allow_pipes=job.allow_pipes)
    reader = AudioReader()
    try:
        long = [item.id for item in corpus.utterances if _is_long(item, reader)]
        short = [item for item in corpus.utterances if item.words and item.id not in long]
        needs_model = bool(long) and model is None
        short_seconds = sum(_seconds(item, reader) for item in short) if needs_model else 0
    except InputError:
        return None  # `prepare` reports it, with all other problems.
    if repeats:
        return None
    if not long:
        if model:
            log.warning("no recording is over %g s long, so --model is not used", _LONG_SECONDS)
        return None
    if corpus.shards or (needs_model and short_seconds < _FEWEST_SHORT_SECONDS):
        log.warning(
            "%d recordings are over a minute long, and are trained on whole: %s. To have them cut, "
            "give their files with --model, or with a minute or more of short utterances",
            len(long),
            some_of(long),
        )
        return None
    folder = job.work / "segmenting"
    return CuttingPlan(
        data=job.train,
        long=frozenset(long),
        model=model or _first_model(job, corpus, short, folder),
        folder=folder,
        text=job.text,
        allow_pipes=job.allow_pipes,
    )


def _is_long(utterance: Utterance, reader: AudioReader) -> bool:
    has_many_words = len(utterance.words or ()) >= _FEWEST_WORDS
    return has_many_words and _seconds(utterance, reader) > _LONG_SECONDS


def _seconds(utterance: Utterance, reader: AudioReader) -> float:
    return reader.seconds(utterance.audio) if utterance.audio else 0.0


def _first_model(
    job: PrepareJob, corpus: Corpus, short: list[Utterance], folder: Path
) -> FirstModel:
    """Write the normalized transcripts, and a lexicon that has their words."""
    vocabulary = Vocabulary.read(job.lexicon, None, matches_case=False)
    if job.text.applies(by_default=True):
        rules = vocabulary.text_rules(_words_in(corpus), job.text.language)
        corpus = ChangeList().in_corpus(corpus, Normalizer(rules, vocabulary.words))
    lexicon = vocabulary.lexicon_for(_words_in(corpus), set())
    audio = short[0].audio
    assert audio
    _, rate = AudioReader().read(replace(audio, end=audio.start))
    first = FirstModel(
        short=folder / "short",
        normalized=folder / "normalized",
        lexicon=folder / "lexicon.txt",
        lang=replace(LangSettings(), **lexicon.lang_settings(_words_in(corpus))),
        sample_rate=min(rate, _HIGHEST_RATE),
    )
    write_lexicon(first.lexicon, lexicon.entries)
    short_ids = {item.id for item in short}
    write_selection(first.short, job.train, (u for u in corpus.utterances if u.id in short_ids))
    write_selection(first.normalized, job.train, (u for u in corpus.utterances if u.words))
    return first


def _words_in(corpus: Corpus) -> set[str]:
    return {word for utterance in corpus.utterances for word in utterance.words or ()}
