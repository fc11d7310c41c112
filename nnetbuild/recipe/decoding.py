"""Decoding a corpus with a model and a graph."""

import logging
import tempfile
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from nnetbuild.data.corpus import Corpus, Utterance, read_corpus
from nnetbuild.data.extraction import extract_features
from nnetbuild.data.feature_options import CmvnOptions, FeatureOptions, recorded_options
from nnetbuild.data.ivectors import IvectorOptions, Ivectors
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.data.subsampling import subsampling_in
from nnetbuild.errors import InputError, located, some_of
from nnetbuild.graph.characters import TOKENS_FILE, Alphabet
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import write_json, write_lines
from nnetbuild.io.flags import read_flags
from nnetbuild.io.fst import read_fst
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.io.reader import Array
from nnetbuild.io.text import read_symbols
from nnetbuild.nnet.files import folder_of, load
from nnetbuild.nnet.further_inputs import ivector_dim, warn_of_unused_context
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.progress import tracked
from nnetbuild.runtime import own_device
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.scoring import Score, score
from nnetbuild.search.settings import USUAL_ACOUSTIC_SCALE, ScoreSettings, SearchSettings
from nnetbuild.team import spread

log = logging.getLogger(__name__)

SEARCH_FILE = "decode.conf"
RESULTS_VERSION = 1
_GROUP_SIZE = 24  # Utterances that go to one worker, and may share calls of the network.
_CONTEXT_SETTINGS = ("extra_left_context", "extra_right_context")

_Search = Callable[[Array], tuple[list[str], bool]]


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
    only: Collection[str] | None = None  # Utterance ids.


class Recognizer:
    """A model and a graph, with the options that lie beside the model."""

    def __init__(
        self,
        model: Path,
        graph: Path | None,
        device: torch.device,
        search: Mapping[str, Any],
        ivectors: Ivectors,
    ) -> None:
        network = load(model)
        self.provenance, self.ivectors = network.provenance, ivectors
        self.folder = folder_of(model)
        if network.transitions is None:
            raise InputError("decoding needs a .mdl, with its transition model", model)
        if (self.folder / "online_cmvn").exists():
            raise InputError("a model trained with online CMVN is not supported yet", self.folder)
        self.cmvn = CmvnOptions.find(self.folder) or CmvnOptions()
        if not (self.folder / "cmvn_opts").exists():
            log.warning("%s has no cmvn_opts; each speaker's mean is subtracted", self.folder)
        stored = self.folder / SEARCH_FILE
        values = read_flags(stored, SearchSettings) if stored.exists() else {}
        usual = {"acoustic_scale": 1.0 if network.priors is None else USUAL_ACOUSTIC_SCALE}
        self.settings = SearchSettings(**{**usual, **values, **search})
        extra = self.settings.extra_left_context, self.settings.extra_right_context
        warn_of_unused_context(network, extra)
        with located(model):
            ivectors.fit(ivector_dim(network, given=bool(ivectors)))
            stride = subsampling_in(self.folder)
            self.evaluate = Evaluator(
                network, device, stride=stride, use_priors=True, extra_context=extra
            )
        ivectors.check_extractor(self.folder)
        if graph:
            self._search: _Search = _GraphSearch(graph, network.transitions, self.settings)
        else:
            self._search = _greedy_search(self.folder, search)

    def search(self, output: Array) -> tuple[list[str], bool]:
        """The words, and whether the search reached the end of a sentence."""
        return self._search(output) if len(output) else ([], False)


def _greedy_search(folder: Path, given: Collection[str]) -> _Search:
    if not (folder / TOKENS_FILE).exists():
        raise InputError(
            f"give --graph; only a CTC model, with its {TOKENS_FILE}, needs none", folder
        )
    if unused := [name for name in given if name not in _CONTEXT_SETTINGS]:
        raise InputError(f"{unused[0]} does not apply to greedy decoding; give --graph")
    alphabet = Alphabet.load(folder)
    return lambda output: (alphabet.decode(output.argmax(1).tolist()), True)


class _GraphSearch:
    def __init__(self, graph: Path, transitions: TransitionModel, settings: SearchSettings) -> None:
        graph_file = graph if graph.is_file() else graph / "HCLG.fst"
        fst = read_fst(graph_file)
        self._words = {n: word for word, n in read_symbols(graph_file.parent / "words.txt").items()}
        with located(graph_file):
            if unknown := set(np.unique(fst.arcs["output"]).tolist()) - {0, *self._words}:
                raise InputError(f"the graph has the word {min(unknown)}, which words.txt lacks")
            self._decoder = Decoder(fst, transitions, settings)

    def __call__(self, output: Array) -> tuple[list[str], bool]:
        hypothesis = self._decoder.decode(output)
        return [self._words[word] for word in hypothesis.words], hypothesis.is_complete


@contextmanager
def _with_features(job: DecodeJob, model_folder: Path, dim: int) -> Iterator[Corpus]:
    corpus = read_corpus(job.data, prefer_audio=job.features is not None)
    if corpus.has_features and job.features is None:
        _compare_features(recorded_options(corpus.path), recorded_options(model_folder))
        yield corpus
        return
    options = job.features or FeatureOptions.of_model(model_folder, dim)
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

    def __call__(self, utterances: Sequence[Utterance]) -> list[tuple[list[str], bool]]:
        results = []
        for utterance, output in self._recognize.evaluate.many(map(self._inputs, utterances)):
            with located(utterance.place, utterance.subject):
                results.append(self._recognize.search(output))
        return results

    def _inputs(self, utterance: Utterance) -> tuple[Utterance, Array, dict[str, Array]]:
        with located(utterance.place, utterance.subject):
            frames, ivectors = self._features(utterance), self._recognize.ivectors
            return utterance, frames, ivectors.inputs(utterance.id, len(frames), utterance.speaker)


def decode(job: DecodeJob) -> Score | None:
    """Write `text` and `results.json`, and return the score if there are transcripts."""
    refuse_if_present(job.directory, ("wav.scp", "feats.scp", "utt2spk"), "a data directory")
    recognize = _recognizer(job)
    hypotheses, unfinished = {}, []
    with _with_features(job, recognize.folder, recognize.evaluate.input_dim) as corpus:
        utterances = [u for u in corpus.utterances if job.only is None or u.id in job.only]
        make = partial(_CorpusDecoder, job, corpus)
        groups = [utterances[n : n + _GROUP_SIZE] for n in range(0, len(utterances), _GROUP_SIZE)]
        results = chain.from_iterable(spread(make, groups, make(recognize)))
        for utterance, found in zip(
            tracked(utterances, "decoding", len(utterances)), results, strict=True
        ):
            hypotheses[utterance.id], is_complete = found
            if not is_complete:
                unfinished.append(utterance.id)
    if unfinished:
        log.warning(
            "%d utterances reached no end of a sentence, and keep their best partial path: %s",
            *(len(unfinished), some_of(unfinished)),
        )
    write_lines(job.directory / "text", (" ".join([k, *words]) for k, words in hypotheses.items()))

    references = {u.id: u.words for u in utterances if u.words is not None}
    if references and len(references) < len(utterances):
        log.warning("only %d of %d utterances have transcripts", len(references), len(utterances))
    result = score(references, hypotheses, job.scoring) if any(references.values()) else None
    report = {"version": RESULTS_VERSION, **(result.as_json() if result else {})}
    settings = asdict(job.scoring) | (asdict(recognize.settings) if job.graph else {})
    write_json(job.directory / "results.json", report | recognize.provenance | settings)
    return result
