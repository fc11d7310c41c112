"""Decoding a corpus with a model and a graph, and scoring the result."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import FeatureOptions
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.io.atomic import write_json, write_lines
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph import GraphDirectory
from nnetbuild.parallel.devices import worker_device
from nnetbuild.parallel.team import Team
from nnetbuild.progress import tracked
from nnetbuild.recognize.corpora import output_frame_seconds, with_features
from nnetbuild.recognize.decode_outputs import Decoded, describe, output_files
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.search.scoring import Score, Transcripts, details, score
from nnetbuild.search.settings import OutputSettings, ScoreSettings

log = logging.getLogger(__name__)

RESULTS_VERSION = 1
_GROUP_SIZE = 24  # Utterances that go to one worker, and may share calls of the network.


@dataclass(frozen=True, kw_only=True)
class DecodeJob:
    """What to decode, with what, and where to write it."""

    model: Path
    graph: Path | None  # Without one, a CTC model is decoded greedily.
    data: Path
    directory: Path
    device: torch.device
    search: Mapping[str, Any] = field(default_factory=dict)  # On top of the model's own settings.
    scoring: ScoreSettings = field(default_factory=ScoreSettings)
    features: FeatureOptions | None = None  # In place of the model's own.
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    outputs: OutputSettings = field(default_factory=OutputSettings)
    only: Collection[str] | None = None  # The ids of the utterances to decode, if not all.
    allow_pipes: bool = False


def decode(job: DecodeJob, team: Team) -> Score | None:
    """Write `text` and `results.json`, and return the score if there are transcripts."""
    refuse_if_present(job.directory, ("wav.scp", "feats.scp", "utt2spk"), "a data directory")
    recognizer = _load_recognizer(job, team)
    if job.outputs.need_lattices and not job.graph:
        raise InputError("lattices, n-best lists, times and a sweep need --graph")
    given = read_corpus(
        job.data, prefer_audio=job.features is not None, allow_pipes=job.allow_pipes
    )
    with with_features(given, recognizer.model, team, job.features) as corpus:
        utterances = [
            utterance
            for utterance in corpus.utterances
            if job.only is None or utterance.id in job.only
        ]
        references = {
            utterance.id: utterance.words for utterance in utterances if utterance.words is not None
        }
        if job.outputs.sweep and not any(references.values()):
            raise InputError("a sweep needs transcripts to score against", job.data)
        results = _decode_in_team(job, recognizer, corpus, utterances, team)
        hypotheses = _write_outputs(job, utterances, results, references)
    return _write_results(job, recognizer, utterances, references, hypotheses)


class _GroupDecoder:
    """Decodes one group of utterances after another, on one worker."""

    def __init__(self, recognizer: Recognizer, corpus: Corpus, wanted: OutputSettings) -> None:
        self._recognizer = recognizer
        self._features = CorpusFeatures(corpus, recognizer.model.pipeline)
        self._wanted = wanted
        self._frame_seconds = output_frame_seconds(corpus, recognizer.model)

    def __call__(self, utterances: Sequence[Utterance]) -> list[Decoded]:
        requests = ((utterance, *self._features.inputs(utterance)) for utterance in utterances)
        results = []
        for utterance, output in self._recognizer.model.evaluator.streamed(requests):
            with located(utterance.place, utterance.subject):
                best = self._recognizer.search(output, lattice=self._wanted.need_lattices)
                results.append(describe(best, self._recognizer, self._wanted, self._frame_seconds))
        return results


def _load_recognizer(job: DecodeJob, team: Team) -> Recognizer:
    return Recognizer(
        ModelDirectory.find(job.model),
        GraphDirectory(job.graph) if job.graph else None,
        worker_device(job.device, team),
        job.search,
        Ivectors(job.ivectors, allow_pipes=job.allow_pipes),
    )


def _decoder_of_worker(job: DecodeJob, corpus: Corpus, team: Team) -> _GroupDecoder:
    return _GroupDecoder(_load_recognizer(job, team), corpus, job.outputs)


def _decode_in_team(
    job: DecodeJob,
    recognizer: Recognizer,
    corpus: Corpus,
    utterances: Sequence[Utterance],
    team: Team,
) -> Iterator[Decoded]:
    starts = range(0, len(utterances), _GROUP_SIZE)
    groups = [utterances[start : start + _GROUP_SIZE] for start in starts]
    leaders_decoder = _GroupDecoder(recognizer, corpus, job.outputs)
    results = team.spread(partial(_decoder_of_worker, job, corpus), groups, leaders_decoder)
    return chain.from_iterable(results)


def _write_outputs(
    job: DecodeJob,
    utterances: Sequence[Utterance],
    results: Iterator[Decoded],
    references: Transcripts,
) -> Transcripts:
    """Write the text and the further outputs as the results come in, and return the text."""
    hypotheses = {}
    unfinished = []
    with output_files(job.directory, job.outputs) as files:
        progress = tracked(utterances, "decoding", len(utterances))
        for utterance, decoded in zip(progress, results, strict=True):
            hypotheses[utterance.id] = decoded.words
            files.add(utterance.id, decoded)
            if not decoded.is_complete:
                unfinished.append(utterance.id)
        files.finish(references, job.scoring)
    if unfinished:
        log.warning(
            "%d utterances reached no end of a sentence, and keep their best partial path: %s",
            len(unfinished),
            some_of(unfinished),
        )
    lines = (" ".join([key, *words]) for key, words in hypotheses.items())
    write_lines(job.directory / "text", lines)
    return hypotheses


def _write_results(
    job: DecodeJob,
    recognizer: Recognizer,
    utterances: Sequence[Utterance],
    references: Transcripts,
    hypotheses: Transcripts,
) -> Score | None:
    """Write results.json, and details.json if there is anything to score against."""
    if references and len(references) < len(utterances):
        log.warning("only %d of %d utterances have transcripts", len(references), len(utterances))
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
    write_json(job.directory / "results.json", record)
    return result
