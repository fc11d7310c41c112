"""Decoding a corpus with a model and a graph."""

import logging
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.features.cmvn import FeatureReader
from nnetbuild.features.extraction import extract_features
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import (
    FeatureOptions,
    frame_seconds,
    recorded_options,
)
from nnetbuild.io.atomic import write_json, write_lines
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.parallel.devices import own_device
from nnetbuild.parallel.team import spread
from nnetbuild.progress import tracked
from nnetbuild.recognize.decode_outputs import Decoded, described, output_files
from nnetbuild.recognize.recognizer import Recognizer
from nnetbuild.search.scoring import Score, details, score
from nnetbuild.search.settings import (
    OutputSettings,
    ScoreSettings,
)

log = logging.getLogger(__name__)

RESULTS_VERSION = 1
_GROUP_SIZE = 24  # Utterances that go to one worker, and may share calls of the network.


@dataclass(frozen=True, kw_only=True)
class DecodeJob:
    model: Path
    graph: Path | None  # Without one, a CTC model is decoded greedily.
    data: Path
    directory: Path
    device: torch.device
    search: Mapping[str, Any] = field(default_factory=dict)  # On top of the model's decode.conf.
    scoring: ScoreSettings = field(default_factory=ScoreSettings)
    features: FeatureOptions | None = None
    ivectors: IvectorOptions = field(default_factory=IvectorOptions)
    outputs: OutputSettings = field(default_factory=OutputSettings)
    only: Collection[str] | None = None  # Utterance ids.


@contextmanager
def with_features(
    data: Path, given: FeatureOptions | None, model_folder: Path, dim: int
) -> Iterator[Corpus]:
    """The corpus, with the features that a model takes if it has only audio."""
    corpus = read_corpus(data, prefer_audio=given is not None)
    if corpus.has_features and given is None:
        _compare_features(recorded_options(corpus.path), recorded_options(model_folder))
        yield corpus
        return
    options = given or FeatureOptions.of_model(model_folder, dim)
    with tempfile.TemporaryDirectory() as scratch:
        extracted = extract_features(corpus, Path(scratch), options)
        pairs = zip(extracted.utterances, corpus.utterances, strict=True)
        # Messages should point to the user's file, and not to the temporary one.
        yield replace(
            extracted, utterances=tuple(replace(new, place=old.place) for new, old in pairs)
        )


def _compare_features(given: Path | None, trained_on: Path | None) -> None:
    if not (given and trained_on):
        return
    if given.stem != trained_on.stem:
        raise InputError(
            f"these are {given.stem} features, but the model takes {trained_on.stem}", given
        )
    try:
        ours, its = (asdict(FeatureOptions.read(path, path.stem)) for path in (given, trained_on))
    except InputError:
        return  # Kaldi has further options, and the features exist already.
    harmless = ("dither", "allow_downsample", "allow_upsample")
    if different := [name for name in ours if ours[name] != its[name] and name not in harmless]:
        log.warning("%s differs from the model's %s in %s", given, trained_on, some_of(different))


def _recognizer(job: DecodeJob) -> Recognizer:
    device = own_device(job.device)
    return Recognizer(job.model, job.graph, device, job.search, Ivectors(job.ivectors))


class _CorpusDecoder:
    def __init__(self, job: DecodeJob, corpus: Corpus, made: Recognizer | None = None) -> None:
        self._recognize = recognize = made or _recognizer(job)
        self._features = FeatureReader(corpus, recognize.cmvn, recognize.evaluate.input_dim)
        self._wanted = job.outputs
        self._seconds = frame_seconds(corpus.path, recognize.folder) * recognize.subsampling

    def __call__(self, utterances: Sequence[Utterance]) -> list[Decoded]:
        results = []
        for utterance, output in self._recognize.evaluate.streamed(map(self._inputs, utterances)):
            with located(utterance.place, utterance.subject):
                best = self._recognize.search(output, lattice=self._wanted.need_lattices)
                results.append(described(best, self._recognize, self._wanted, self._seconds))
        return results

    def _inputs(self, utterance: Utterance) -> tuple[Utterance, Array, dict[str, Array]]:
        with located(utterance.place, utterance.subject):
            frames, ivectors = self._features(utterance), self._recognize.ivectors
            return utterance, frames, ivectors.inputs(utterance.id, len(frames), utterance.speaker)


def decode(job: DecodeJob) -> Score | None:
    """Write `text` and `results.json`, and return the score if there are transcripts."""
    refuse_if_present(job.directory, ("wav.scp", "feats.scp", "utt2spk"), "a data directory")
    recognize = _recognizer(job)
    if job.outputs.need_lattices and not job.graph:
        raise InputError("lattices, n-best lists, times and a sweep need --graph")
    hypotheses, unfinished = {}, []
    with with_features(
        job.data, job.features, recognize.folder, recognize.evaluate.input_dim
    ) as corpus:
        utterances = [u for u in corpus.utterances if job.only is None or u.id in job.only]
        references = {u.id: u.words for u in utterances if u.words is not None}
        if job.outputs.sweep and not any(references.values()):
            raise InputError("a sweep needs transcripts to score against", job.data)
        make = partial(_CorpusDecoder, job, corpus)
        groups = [utterances[n : n + _GROUP_SIZE] for n in range(0, len(utterances), _GROUP_SIZE)]
        results = chain.from_iterable(spread(make, groups, make(recognize)))
        with output_files(job.directory, job.outputs) as files:
            for utterance, found in zip(
                tracked(utterances, "decoding", len(utterances)), results, strict=True
            ):
                hypotheses[utterance.id] = found.words
                files.add(utterance.id, found)
                if not found.is_complete:
                    unfinished.append(utterance.id)
            files.finish(references, job.scoring)
    if unfinished:
        log.warning(
            "%d utterances reached no end of a sentence, and keep their best partial path: %s",
            *(len(unfinished), some_of(unfinished)),
        )
    write_lines(job.directory / "text", (" ".join([k, *words]) for k, words in hypotheses.items()))

    if references and len(references) < len(utterances):
        log.warning("only %d of %d utterances have transcripts", len(references), len(utterances))
    result = score(references, hypotheses, job.scoring) if any(references.values()) else None
    (job.directory / "details.json").unlink(missing_ok=True)
    if result:
        speakers = {utterance.id: utterance.speaker for utterance in utterances}
        found_errors = details(references, hypotheses, speakers, job.scoring)
        write_json(job.directory / "details.json", found_errors | recognize.provenance)
    report = {"version": RESULTS_VERSION, **(result.as_json() if result else {})}
    settings = asdict(job.scoring) | (asdict(recognize.settings) if job.graph else {})
    write_json(job.directory / "results.json", report | recognize.provenance | settings)
    return result
