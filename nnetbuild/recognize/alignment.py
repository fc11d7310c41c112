"""Forced alignment of a corpus, with a GMM or a network."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.placements import read_placements
from nnetbuild.errors import InputError
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.graph.extended_lang import ExtendedLang
from nnetbuild.graph.grammar import NOT_SPOKEN
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.io.atomic import write_lines
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph_recovery import hmms_of
from nnetbuild.parallel.devices import team_for, worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork, keeping_work
from nnetbuild.piecework.sharing import Task, results_of
from nnetbuild.recognize.acoustic_model import AcousticModel, load_acoustic_model
from nnetbuild.recognize.aligned_times import PathTimes, writing_times
from nnetbuild.recognize.aligner import TolerantAligner, require_most_aligned
from nnetbuild.recognize.alignment_scores import ScoreTable
from nnetbuild.recognize.corpora import output_frame_seconds, with_features, with_ivectors
from nnetbuild.recognize.fit import Fit
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.settings import AlignSettings, TimeFormats
from nnetbuild.text.lexicon import Pronunciation, write_lexicon
from nnetbuild.text.normalization import Normalizer
from nnetbuild.text.settings import TextSettings
from nnetbuild.text.tags import is_tag

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10
_AS_WRITTEN = TextSettings(normalize=False)


@dataclass(frozen=True, kw_only=True)
class AlignJob:
    """What to align, with what, and where to write it."""

    model: Path
    lang: Path
    data: Path
    directory: Path
    device: torch.device
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    formats: TimeFormats = field(default_factory=TimeFormats)
    settings: AlignSettings = field(default_factory=AlignSettings)
    text: TextSettings = _AS_WRITTEN
    learns_pronunciations: bool = False  # Of the words that the lexicon lacks.
    subsampling: int | None = None  # For a model whose directory does not say it.
    allow_pipes: bool = False
    channel: int | None = None  # Of the audio.


def align(job: AlignJob, team: Team) -> None:
    """Write a Kaldi alignment directory. Utterances that fail are named, counted and left out."""
    with keeping_work(job.directory, job) as kept:
        _align(job, team, kept)


def _align(job: AlignJob, team: Team, kept: KeptWork) -> None:
    lang = Lang(job.lang)
    model = _load_model(job, team)
    output = AlignmentDirectory.at(job.directory)
    output.check_writable(model.directory)
    given = read_corpus(job.data, allow_pipes=job.allow_pipes, channel=job.channel)
    if job.text.applies(by_default=True):
        given = _normalized(given, lang, model.directory, job.text.language)
    learned = []
    if job.learns_pronunciations:
        spoken = {word for utterance in given.utterances for word in utterance.words or ()}
        lang = ExtendedLang(job.lang, spoken)
        learned = lang.learned
    placements = read_placements(given) if job.formats.use_segments else None
    corpus = with_features(given, model, team, kept)
    job = replace(job, ivectors=with_ivectors(corpus, model, team, kept, job.ivectors))
    task = Task(
        name="aligning",
        make_function=partial(_aligner_of_worker, job, lang, corpus),
        result_type=_Aligned | str,
    )
    aligner = _CorpusAligner(model, lang, corpus, job.settings)
    results = results_of(task, corpus.utterances, team_for(job.device, team), kept, aligner)

    total = len(corpus.utterances)
    seconds = output_frame_seconds(corpus, model)
    path_times = PathTimes(lang, model.transitions, seconds)
    failures = []
    scores = ScoreTable(seconds)
    with (
        output.writing_alignments() as add_alignment,
        writing_times(job.directory, job.formats, placements, path_times) as times,
    ):
        for utterance, result in zip(corpus.utterances, results, strict=True):
            if isinstance(result, str):
                failures.append(f"{utterance.subject}: {result}")
                continue
            add_alignment(utterance.id, result.alignment)
            times.add(utterance, result.path())
            if not utterance.copy_of:
                scores.add(utterance, result.fit)
        require_most_aligned(failures, total, corpus)
    for failure in failures[:_FAILURES_SHOWN]:
        log.warning("%s", failure)
    write_lines(job.directory / "failed.txt", failures)
    _write_learned(learned, job.directory / "learned.txt")
    scores.write(job.directory)
    output.copy_aligning_model(model.directory)
    log.info("aligned %d of %d utterances", total - len(failures), total)


def _normalized(corpus: Corpus, lang: Lang, model: ModelDirectory, language: str | None) -> Corpus:
    """Return the corpus in the lexicon's spelling, less the tags that it has no word for."""
    normalizer = Normalizer.of(lang.words.keys() - NOT_SPOKEN, model.read_text_rules(), language)

    def respelled(words: Sequence[str]) -> tuple[str, ...]:
        return tuple(w for w in normalizer(words) if lang.oov or w in lang.words or not is_tag(w))

    utterances = (
        replace(utterance, words=respelled(utterance.words)) if utterance.words else utterance
        for utterance in corpus.utterances
    )
    return replace(corpus, utterances=tuple(utterances))


def _write_learned(learned: Sequence[Pronunciation], path: Path) -> None:
    if learned:
        write_lexicon(path, learned)
        log.info("%d words that the lexicon lacks are pronounced as in %s", len(learned), path)
    else:
        path.unlink(missing_ok=True)


class _Aligned(NamedTuple):
    """What is kept of an utterance's path, and how well it fits."""

    words: list[int]
    alignment: Array
    word_frames: list[int]
    fit: Fit

    def path(self) -> Hypothesis:
        return Hypothesis(self.words, self.alignment, 0.0, True, self.word_frames)


class _CorpusAligner:
    """Aligns one utterance after another, on one worker."""

    def __init__(
        self, model: AcousticModel, lang: Lang, corpus: Corpus, settings: AlignSettings
    ) -> None:
        model.directory.check_phones(model.transitions.topology, lang)
        self._graphs = TranscriptGraphs(lang, hmms_of(model.directory, model.transitions))
        self._features = CorpusFeatures(corpus, model.pipeline)
        self._aligner = TolerantAligner(model, lang, settings, output_frame_seconds(corpus, model))

    def __call__(self, utterance: Utterance) -> _Aligned | str:
        """Return the utterance's alignment and its fit, or the reason why it has none."""
        inputs = self._features.inputs(utterance)
        try:
            graph = self._graphs(utterance.transcript)
            if not len(inputs.frames):
                raise InputError("it has no frames")
            path, fit = self._aligner.align_and_judge(graph, inputs)
        except InputError as error:
            return str(error)
        return _Aligned(path.words, path.alignment, path.word_frames, fit)


def _aligner_of_worker(job: AlignJob, lang: Lang, corpus: Corpus, team: Team) -> _CorpusAligner:
    return _CorpusAligner(_load_model(job, team), lang, corpus, job.settings)


def _load_model(job: AlignJob, team: Team) -> AcousticModel:
    directory = ModelDirectory.find(job.model).with_subsampling(job.subsampling)
    if directory.is_ctc:
        raise InputError("a CTC model has no phones to align", directory.model_file)
    ivectors = Ivectors(job.ivectors, allow_pipes=job.allow_pipes)
    return load_acoustic_model(directory, worker_device(job.device, team), ivectors)
