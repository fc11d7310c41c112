"""Decoding a corpus with a model and a graph, and scoring the result."""

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import torch

from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.placements import Placement, read_placements
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.graph.grammar import NOT_SPOKEN
from nnetbuild.io.atomic import write_json, write_lines
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.model_dir.model_text import normalizer_of
from nnetbuild.parallel.devices import team_for, worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork, keeping_work
from nnetbuild.piecework.sharing import Task, results_of
from nnetbuild.recognize.corpora import output_frame_seconds, with_features, with_ivectors
from nnetbuild.recognize.decode_outputs import Decoded, OutputFiles, describe
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.recognize.rescoring import Rescorer, Rescoring, own_rescoring
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.scoring import Score, Transcripts, details, score
from nnetbuild.search.settings import OutputSettings, ScoreSettings
from nnetbuild.text.settings import TextSettings

log = logging.getLogger(__name__)

RESULTS_VERSION = 1
_GROUP_SIZE = 24  # Utterances that go to one worker, and may share calls of the network.
_UNFINISHED = "reached no end of a sentence, and keep their best partial path"


@dataclass(frozen=True, kw_only=True)
class DecodeJob:
    """What to decode, with what, and where to write it."""

    model: Path
    graph: Path | None  # Without one, the model's own. A CTC model is then decoded greedily.
    data: Path
    directory: Path
    device: torch.device
    search: Mapping[str, Any] = field(default_factory=dict)  # On top of the model's own settings.
    scoring: ScoreSettings = field(default_factory=ScoreSettings)
    text: TextSettings = field(default_factory=TextSettings)  # Of the references.
    features: FeatureOptions | None = None  # In place of the model's own.
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    outputs: OutputSettings = field(default_factory=OutputSettings)
    only: Collection[str] | None = None  # The ids of the utterances to decode, if not all.
    allow_pipes: bool = False
    channel: int | None = None  # Of the audio.
    rescoring: Rescoring | None = None


def decode(job: DecodeJob, team: Team) -> Score | None:
    """Write `text` and `results.json`, and return the score if there are transcripts."""
    refuse_if_present(job.directory, ("wav.scp", "feats.scp", "utt2spk"), "a data directory")
    with keeping_work(job.directory, replace(job, only=None)) as kept:
        return _decode(_with_models_own(job), team, kept)


def _decode(job: DecodeJob, team: Team, kept: KeptWork) -> Score | None:
    recognizer = _load_recognizer(job, team)
    if job.outputs.need_lattices and not job.graph:
        raise InputError("lattices, n-best lists, times and a sweep need --graph")
    rescorer = _load_rescorer(job)
    if rescorer:
        rescorer.log_models()
    given = read_corpus(
        job.data,
        prefer_audio=job.features is not None,
        allow_pipes=job.allow_pipes,
        channel=job.channel,
    )
    placements = read_placements(given) if job.outputs.use_segments else None
    corpus = with_features(given, recognizer.model, team, kept, job.features)
    ivectors = with_ivectors(corpus, recognizer.model, team, kept, job.ivectors)
    utterances = [item for item in corpus.utterances if job.only is None or item.id in job.only]
    references, scoring = _references(job, recognizer.model.directory, utterances)
    job = replace(job, ivectors=ivectors, scoring=scoring)
    if job.outputs.sweep and not any(references.values()):
        raise InputError("a sweep needs transcripts to score against", job.data)
    leaders_decoder = _GroupDecoder(job, recognizer, rescorer, corpus)
    results = _decode_in_team(job, leaders_decoder, corpus, utterances, team, kept)
    first_text, final_text = _write_outputs(job, utterances, results, references, placements)

    if references and len(references) < len(utterances):
        log.warning("only %d of %d utterances have transcripts", len(references), len(utterances))
    record = _rescoring_record(rescorer, references, first_text, job.scoring) if rescorer else {}
    return _write_results(job, recognizer, utterances, references, final_text, record)


def _references(
    job: DecodeJob, model: ModelDirectory, utterances: Sequence[Utterance]
) -> tuple[Transcripts, ScoreSettings]:
    """Return the transcripts as the model would write them, and settings that leave out tags."""
    written = {item.id: item.words for item in utterances if item.words is not None}
    graph = GraphDirectory(job.graph) if job.graph else None
    if not written or not (normalizer := normalizer_of(model, graph, job.text)):
        return written, job.scoring
    tags = (tag for tag in normalizer.tags if tag not in NOT_SPOKEN)
    ignored = tuple(dict.fromkeys([*job.scoring.ignored_words, *tags]))
    references = {key: normalizer.spoken(words) for key, words in written.items()}
    return references, replace(job.scoring, ignored_words=ignored)


def _with_models_own(job: DecodeJob) -> DecodeJob:
    """Return the job with the model directory's graph and rescoring, where it names no others."""
    model = ModelDirectory.find(job.model)
    own_graph = model.files.graph
    has_own = model.files.is_deployed or (own_graph.is_dir() and not model.is_ctc)
    graph = job.graph or (own_graph if has_own else None)
    if not graph or GraphDirectory(graph).root.resolve() != own_graph.resolve():
        return job
    return replace(job, graph=graph, rescoring=own_rescoring(model, job.rescoring))


class _Passes(NamedTuple):
    """One utterance's results before and after rescoring. Without it, they are the same."""

    first_words: list[str]
    final: Decoded
    trouble: str = ""  # What to warn of, as it would be said of several utterances.


class _GroupDecoder:
    """Decodes one group of utterances after another, on one worker."""

    def __init__(
        self, job: DecodeJob, recognizer: Recognizer, rescorer: Rescorer | None, corpus: Corpus
    ) -> None:
        self._recognizer = recognizer
        self._rescorer = rescorer
        self._features = CorpusFeatures(corpus, recognizer.model.pipeline)
        self._wanted = job.outputs
        self._describe = partial(
            describe,
            recognizer=recognizer,
            wanted=job.outputs,
            frame_seconds=output_frame_seconds(corpus, recognizer.model),
        )

    def __call__(self, utterances: Sequence[Utterance]) -> list[_Passes]:
        requests = ((utterance, *self._features.inputs(utterance)) for utterance in utterances)
        needs_lattice = self._wanted.need_lattices or self._rescorer is not None
        results = []
        for utterance, output in self._recognizer.model.evaluator.streamed(requests):
            with located(utterance.place, utterance.subject):
                best = self._recognizer.search(output, lattice=needs_lattice)
                results.append(self._passes(best))
        return results

    def _passes(self, best: Hypothesis) -> _Passes:
        word_lattice = None
        trouble = ""
        if best.lattice and (self._wanted.lattices or self._rescorer):
            word_lattice, beam = self._recognizer.word_lattice(best.lattice)
            if beam < self._recognizer.settings.lattice_beam:
                trouble = "have so many paths that their word lattices have a narrower beam"
        if self._rescorer and word_lattice:
            if rescored := self._rescorer.rescore(best, word_lattice):
                scale = self._recognizer.acoustic_scale
                new_best = rescored.best_hypothesis(scale, is_complete=best.is_complete)
                first_words = self._recognizer.spell(best.words)
                return _Passes(first_words, self._describe(new_best, rescored), trouble)
            trouble = "have no sentence that both language models allow, and are not rescored"
        decoded = self._describe(best, word_lattice)
        return _Passes(decoded.words, decoded, trouble)


def _load_recognizer(job: DecodeJob, team: Team) -> Recognizer:
    return Recognizer(
        ModelDirectory.find(job.model),
        GraphDirectory(job.graph) if job.graph else None,
        worker_device(job.device, team),
        job.search,
        Ivectors(job.ivectors, allow_pipes=job.allow_pipes),
    )


def _load_rescorer(job: DecodeJob) -> Rescorer | None:
    if not job.rescoring:
        return None
    if not job.graph:
        raise InputError("rescoring needs --graph")
    return Rescorer(job.rescoring, GraphDirectory(job.graph))


def _decoder_of_worker(job: DecodeJob, corpus: Corpus, team: Team) -> _GroupDecoder:
    return _GroupDecoder(job, _load_recognizer(job, team), _load_rescorer(job), corpus)


def _decode_in_team(
    job: DecodeJob,
    leaders_decoder: _GroupDecoder,
    corpus: Corpus,
    utterances: Sequence[Utterance],
    team: Team,
    kept: KeptWork,
) -> Iterator[_Passes]:
    starts = range(0, len(utterances), _GROUP_SIZE)
    groups = [utterances[start : start + _GROUP_SIZE] for start in starts]
    task = Task(
        name="decoding",
        make_function=partial(_decoder_of_worker, job, corpus),
        result_type=list[_Passes],
    )
    results = results_of(task, groups, team_for(job.device, team), kept, leaders_decoder)
    return chain.from_iterable(results)


def _write_outputs(
    job: DecodeJob,
    utterances: Sequence[Utterance],
    results: Iterator[_Passes],
    references: Transcripts,
    placements: Mapping[str, Placement] | None,
) -> tuple[Transcripts, Transcripts]:
    """Write the outputs as the results come in, and return the first and the final pass's text."""
    first_text = {}
    final_text = {}
    troubled = defaultdict(list)
    with ExitStack() as stack:
        files = OutputFiles(job.directory, job.outputs, stack, placements)
        for utterance, (first_words, final, trouble) in zip(utterances, results, strict=True):
            first_text[utterance.id] = first_words
            final_text[utterance.id] = final.words
            files.add(utterance.id, final)
            if not final.is_complete:
                troubled[_UNFINISHED].append(utterance.id)
            if trouble:
                troubled[trouble].append(utterance.id)
        files.finish(references, job.scoring)
    for trouble, ids in troubled.items():
        log.warning("%d utterances %s: %s", len(ids), trouble, some_of(ids))
    lines = (" ".join([key, *words]) for key, words in final_text.items())
    write_lines(job.directory / "text", lines)
    return first_text, final_text


def _rescoring_record(
    rescorer: Rescorer, references: Transcripts, first_text: Transcripts, scoring: ScoreSettings
) -> dict[str, Any]:
    """Return what rescoring adds to results.json."""
    record: dict[str, Any] = {
        "rescore": str(rescorer.lm_file),
        "old_lm": str(rescorer.grammar_file),
    }
    if any(references.values()):
        first_score = score(references, first_text, scoring)
        log.info("before rescoring: %s", first_score)
        record["first_pass"] = first_score.as_json()
    return record


def _write_results(
    job: DecodeJob,
    recognizer: Recognizer,
    utterances: Sequence[Utterance],
    references: Transcripts,
    hypotheses: Transcripts,
    further_entries: Mapping[str, Any],
) -> Score | None:
    """Write results.json, and details.json if there is anything to score against."""
    result = score(references, hypotheses, job.scoring) if any(references.values()) else None
    provenance = recognizer.model.network.provenance
    record: dict[str, Any] = {"version": RESULTS_VERSION}
    (job.directory / "details.json").unlink(missing_ok=True)
    if result:
        speakers = {utterance.id: utterance.speaker for utterance in utterances}
        errors = details(references, hypotheses, speakers, job.scoring)
        write_json(job.directory / "details.json", errors | provenance)
        record |= result.as_json()
    record |= provenance | asdict(job.scoring)
    if job.graph:
        record |= asdict(recognizer.settings)
    record |= further_entries
    write_json(job.directory / "results.json", record)
    return result
