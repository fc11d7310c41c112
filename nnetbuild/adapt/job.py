"""`nnetbuild adapt`: from a finished model directory and the user's material to another."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np
import torch

from nnetbuild.adapt.candidate import Candidate
from nnetbuild.adapt.fine_tuning import FineTuning, moved_toward
from nnetbuild.adapt.judging import Judge
from nnetbuild.adapt.lang import write_lang
from nnetbuild.adapt.leaks import without_transcripts
from nnetbuild.adapt.material import UNKNOWN_WORDS_FILE, Material, divide, spoken
from nnetbuild.adapt.objective import graphs_for
from nnetbuild.adapt.outcome import Outcome
from nnetbuild.adapt.settings import FineTuningSettings, MixingSettings
from nnetbuild.adapt.speech import usable_speech
from nnetbuild.adapt.workplace import Workplace
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.errors import InputError, located
from nnetbuild.features.ivector.tables import Ivectors
from nnetbuild.graph.sampling import random_sentences
from nnetbuild.io.atomic import owned_directory, write_lines
from nnetbuild.io.streams import open_file
from nnetbuild.model_dir.copying import relocate_options
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.graph_recovery import recover
from nnetbuild.nnet.files.sources import model_bytes
from nnetbuild.nnet.network import Network
from nnetbuild.recognize.acoustic_model import NetworkModel
from nnetbuild.search.settings import ScoreSettings
from nnetbuild.text.normalization import Normalizer, Words
from nnetbuild.text.settings import TextSettings
from nnetbuild.train.examples import SKIPPED_FILE
from nnetbuild.train.job import HELD_OUT_FILE

log = logging.getLogger(__name__)


_GUESSED_WORDS_FILE = "guessed_words.txt"
_GENERAL_WORDS = 5000  # Drawn from the model's language model, for the denominator.


@dataclass(frozen=True, kw_only=True)
class AdaptJob:
    """Which model to adapt, with what, and where to write it."""

    model: Path
    directory: Path
    graph: Path | None = None  # For a model directory that has none.
    data: Path | None = None
    text: Path | None = None
    lexicon: Path | None = None
    fine_tuning: FineTuningSettings = field(default_factory=FineTuningSettings)
    mixing: MixingSettings = field(default_factory=MixingSettings)
    spelling: TextSettings = field(default_factory=TextSettings)
    scoring: ScoreSettings = field(default_factory=ScoreSettings)
    device: torch.device
    seed: int = 0
    allow_pipes: bool = False
    channel: int | None = None

    @property
    def output(self) -> Path:
        """The model directory that is written."""
        return Workplace(self.directory).model


def adapt(job: AdaptJob) -> Outcome:
    """Write the adapted model, going on from a killed run if there was one."""
    original = ModelDirectory.find(job.model)
    workplace = Workplace(job.directory)
    workplace.check_apart_from(original)
    corpus = None
    if job.data:
        corpus = read_corpus(
            job.data, prefer_audio=True, allow_pipes=job.allow_pipes, channel=job.channel
        )
    material = Material.read(corpus, job.text, job.lexicon)
    inputs = _digest(job, original, material)
    with owned_directory(job.directory):
        if outcome := workplace.finished(inputs):
            log.info("%s is up to date", workplace.model)
            return outcome
        adaptation = _Adaptation(job, original, material, workplace.begin(inputs))
        outcome = adaptation.run(Outcome(inputs=inputs))
        candidate = ModelDirectory.find(adaptation.candidate.root)
        relocate_options(candidate, original.root, workplace.model)
        workplace.finish(candidate.root, outcome, adaptation.reports)
    return outcome


def _digest(job: AdaptJob, original: ModelDirectory, material: Material) -> str:
    """Return what tells this run from any other."""
    settings = (job.fine_tuning, job.mixing, job.scoring, job.spelling, job.seed)
    digest = hashlib.sha256(original.read_model_bytes())
    digest.update(repr((original.root.resolve(), settings, material.digest())).encode())
    for path in filter(Path.exists, _graph_of(job, original).required_files()):
        with open_file(path) as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())  # type: ignore[call-overload]
    return digest.hexdigest()[:16]


def _graph_of(job: AdaptJob, original: ModelDirectory) -> GraphDirectory:
    has_own = original.files.graph.exists()
    if job.graph and has_own:
        raise InputError("the model has this graph, so --graph is not needed", original.files.graph)
    if not job.graph and not has_own:
        raise InputError("there is no graph here to adapt with; give --graph", original.root)
    return GraphDirectory(job.graph or original.files.graph)


class _Adaptation:
    """One run. It makes a model directory, `candidate`, and a folder of `reports` on it."""

    def __init__(
        self, job: AdaptJob, original: ModelDirectory, material: Material, folder: Path
    ) -> None:
        if original.is_ctc:
            raise InputError("a CTC model cannot be adapted; use 'nnetbuild train'", original.root)
        self._job = job
        self._original = original
        self._folder = folder
        self.reports = folder / "reports"
        self._model = NetworkModel(original, job.device, Ivectors())
        self._graph = _graph_of(job, original)
        log.info("reading the pronunciations out of the graph")
        recovered = recover(original, self._graph, self._model.transitions)
        self.candidate = Candidate(folder / "model", self._model, self._graph, recovered)

        with located(job.lexicon):
            self._recovered = recovered.with_words(material.lexicon)
        vocabulary = self._recovered.pronunciations
        if job.spelling.applies(by_default=True):
            normalizer = Normalizer.of(
                vocabulary, original.read_text_rules(), job.spelling.language
            )
            material = material.spelled(normalizer, vocabulary)
        if job.mixing.g2p:
            guessed = self._recovered.guessed(chain.from_iterable(material.sentences))
            self._recovered = self._recovered.with_words(guessed)
            material = replace(material, lexicon=material.lexicon + guessed)
            lines = (" ".join([entry.word, *entry.phones]) for entry in guessed)
            write_lines(self.reports / _GUESSED_WORDS_FILE, lines)
        self._material = material
        unknown = material.unknown_words(self._recovered.pronunciations)
        write_lines(self.reports / UNKNOWN_WORDS_FILE, unknown)

    def run(self, outcome: Outcome) -> Outcome:
        """Make the candidate, and return the outcome with all that was measured."""
        material = self._material
        self.candidate.reset()
        if material.corpus:
            return self._with_speech(material.corpus, outcome)
        self._add_language(material.sentences)
        return outcome

    def _with_speech(self, corpus: Corpus, outcome: Outcome) -> Outcome:
        job, material = self._job, self._material
        general = self._general_sentences()
        words = chain(*material.transcripts, *general)
        lang = write_lang(self._folder / "lang", words, self._recovered)
        speech = usable_speech(corpus, self._model, self._recovered)
        training, held_out = divide(speech.corpus, job.fine_tuning.held_out_fraction)
        transcripts = [utterance.transcript for utterance in training]
        judge = Judge(held_out, job.scoring, job.device)

        before = judge(self.candidate.root)
        log.info("before: %s", before)
        secrets = (spoken(utterance.transcript) for utterance in held_out)
        fair_text = without_transcripts(material.sentences, secrets, map(spoken, transcripts))
        with_new_graph = judge(self.candidate.root) if self._add_language(fair_text) else None
        outcome = replace(
            outcome,
            before=before,
            with_new_graph=with_new_graph,
            after=with_new_graph or before,
            held_out_speakers=_count_new_speakers(held_out, training),
            withheld_lines=len(material.sentences) - len(fair_text),
        )

        trained, skipped = FineTuning(
            model=self._model,
            graphs=graphs_for(self._recovered.hmms, lang, [*transcripts, *general]),
            corpus=replace(corpus, utterances=tuple(training)),
            seconds=sum(speech.seconds[utterance.id] for utterance in training),
            directory=self._folder / "train",
            settings=job.fine_tuning,
            device=job.device,
            seed=job.seed,
        ).run()
        write_lines(self.reports / SKIPPED_FILE, speech.skipped + skipped)
        write_lines(self.reports / HELD_OUT_FILE, (utterance.id for utterance in held_out))
        outcome, model = self._choose_network(trained, judge, outcome)
        if outcome.withheld_lines:
            self.candidate.reset()
            self._add_language(material.sentences)
        self.candidate.write_network(model)
        return outcome

    def _choose_network(
        self, trained: Network, judge: Judge, outcome: Outcome
    ) -> tuple[Outcome, bytes]:
        """Return the trained model if it is better, or else one nearer the original, or that."""
        to_beat = outcome.after
        assert to_beat
        asked = self._job.fine_tuning.original_weight
        for weight in (asked, (1 + asked) / 2):
            model = model_bytes(moved_toward(self._original.model_file, trained, 1 - weight))
            self.candidate.write_network(model)
            score = judge(self.candidate.root)
            log.info("fine-tuned, with the original at weight %g: %s", weight, score)
            outcome = replace(outcome, fine_tuned=outcome.fine_tuned or score)
            if score.errors < to_beat.errors:
                return replace(outcome, after=score, original_weight=weight), model
        return outcome, self._original.read_model_bytes()

    def _general_sentences(self) -> list[Words]:
        graph = self._graph
        fst, words = (
            (graph.read_grammar(), graph.read_words()) if graph.is_lookahead else graph.read()
        )
        return random_sentences(fst, words, _GENERAL_WORDS, np.random.default_rng(self._job.seed))

    def _add_language(self, sentences: Sequence[Words]) -> bool:
        weight = self._job.mixing.text_weight
        return self.candidate.add_language(sentences, weight, self._material.lexicon)


def _count_new_speakers(held_out: Sequence[Utterance], training: Sequence[Utterance]) -> int:
    """Return how many speakers are held out, or 0 if any is also trained on or is unnamed."""
    speakers = {utterance.speaker for utterance in held_out}
    is_named = speakers.isdisjoint(utterance.id for utterance in held_out)
    is_new = speakers.isdisjoint(utterance.speaker for utterance in training)
    return len(speakers) if is_named and is_new else 0
