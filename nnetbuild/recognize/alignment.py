"""Forced alignment of a corpus, with a GMM or a network."""

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, located
from nnetbuild.features.cmvn import FeatureReader
from nnetbuild.features.ivector.tables import IvectorOptions, Ivectors
from nnetbuild.features.options import CmvnOptions, frame_seconds
from nnetbuild.graph.characters import TOKENS_FILE
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.cepstra import CEPSTRA_FILE, with_deltas
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present, write_bytes, write_lines
from nnetbuild.io.fst import Fst
from nnetbuild.io.guards import refuse_if_present
from nnetbuild.io.objects import reading_object
from nnetbuild.io.tables import read_entry, write_archive
from nnetbuild.io.writer import Writer
from nnetbuild.model_dir.subsampling import subsampling_in, write_subsampling
from nnetbuild.nnet.files.sources import folder_of, load, read_network
from nnetbuild.nnet.further_inputs import ivector_dim
from nnetbuild.nnet.inference import Evaluator
from nnetbuild.parallel.devices import own_device
from nnetbuild.parallel.team import spread
from nnetbuild.progress import tracked
from nnetbuild.recognize.aligned_times import AlignedTimes, TimeFormats
from nnetbuild.search.decoder import Decoder, Hypothesis
from nnetbuild.search.settings import SearchSettings

log = logging.getLogger(__name__)

_FAILURES_SHOWN = 10

Scorer = Callable[[Array, Array], Array]  # Features and the pdfs of interest to log likelihoods.
_ScorerWithVectors = Callable[[Mapping[str, Array], Array, Array], Array]


class Aligner:
    def __init__(self, transitions: TransitionModel, scorer: Scorer) -> None:
        self._transitions, self._scorer = transitions, scorer
        self._costs = transitions.costs()
        scale = 1.0 if transitions.topology.has_self_loop_classes else None
        self._search = SearchSettings(acoustic_scale=scale, min_active=20, max_active=2**31 - 1)

    def __call__(self, graph: Fst, features: Array) -> Hypothesis:
        if not len(features):
            raise InputError("it has no frames")
        pdfs = np.unique(self._transitions.pdf_of[graph.arcs["input"]])
        decoder = Decoder(graph, self._transitions, self._search, self._costs)
        return decoder.align(self._scorer(features, pdfs))


def require_most(failures: Sequence[str], total: int, corpus: Corpus) -> None:
    if 2 * len(failures) > total:
        raise InputError(
            f"{len(failures)} of {total} utterances cannot be aligned; the first is {failures[0]}",
            corpus.path,
        )


class _CorpusAligner:
    def __init__(
        self,
        corpus: Corpus,
        lang_folder: Path,
        model: Path,
        device: torch.device,
        options: IvectorOptions,
    ) -> None:
        self._ivectors, lang, folder = Ivectors(options), Lang(lang_folder), folder_of(model)
        transitions, scorer, dim = _load_model(model, own_device(device), self._ivectors)
        with located(model):
            if (folder / TOKENS_FILE).exists():
                raise InputError("a CTC model has no phones to align")
            lang.check_phones(transitions.topology, folder)
            self._graphs = TranscriptGraphs(lang, Hmms.beside(transitions, folder))
        self._features = FeatureReader(corpus, CmvnOptions.find(folder) or CmvnOptions(), dim)
        self._vectors: dict[str, Array] = {}  # Those of the current utterance.
        self._aligner = Aligner(transitions, partial(scorer, self._vectors))

    def __call__(self, utterance: Utterance) -> Hypothesis | str:
        """The alignment, or why there is none."""
        frames = self._features(utterance)
        with located(utterance.place, utterance.subject):
            self._vectors.update(
                self._ivectors.inputs(utterance.id, len(frames), utterance.speaker)
            )
        try:
            return self._aligner(self._graphs(utterance.transcript), frames)
        except InputError as error:
            return str(error)


def align(
    corpus: Corpus,
    lang: Lang,
    model: Path,
    directory: Path,
    device: torch.device,
    ivector_options: IvectorOptions | None = None,
    formats: TimeFormats | None = None,
) -> None:
    """Write a Kaldi alignment directory. Utterances that fail are named, counted and left out."""
    if directory.resolve() != model.resolve().parent and not (directory / "ali.1.gz").exists():
        refuse_if_present(directory, ["final.mdl"], "another model's directory")
    if others := sorted(set(directory.glob("ali.*.gz")) - {directory / "ali.1.gz"}):
        raise InputError("other alignments are here already; choose another --dir", others[0])
    options = ivector_options or IvectorOptions()
    make = partial(_CorpusAligner, corpus, lang.directory, model, device, options)
    results, total = spread(make, corpus.utterances), len(corpus.utterances)
    failures = []
    seconds = frame_seconds(corpus.path, folder_of(model)) * subsampling_in(folder_of(model))
    with ExitStack() as stack:
        add = stack.enter_context(write_archive(str(directory / "ali.1.gz"), None, Writer.integers))
        transitions = TransitionModel.load(model)
        times = AlignedTimes(
            directory, formats or TimeFormats(), lang.directory, transitions, seconds, stack
        )
        for utterance, result in zip(
            tracked(corpus.utterances, "aligning", total), results, strict=True
        ):
            if isinstance(result, str):
                failures.append(f"{utterance.subject}: {result}")
            else:
                add(utterance.id, result.alignment)
                times.add(utterance, result)
        require_most(failures, total, corpus)
    for failure in failures[:_FAILURES_SHOWN]:
        log.warning("%s", failure)
    write_lines(directory / "failed.txt", failures)
    write_lines(directory / "num_jobs", ["1"])
    write_bytes(directory / "final.mdl", model.read_bytes())
    write_subsampling(directory, subsampling_in(folder_of(model)))
    copy_present(("tree", "phones.txt", "cmvn_opts", CEPSTRA_FILE), folder_of(model), directory)
    log.info("aligned %d of %d utterances", total - len(failures), total)


def model_input_dim(path: Path) -> int:
    if (gmm := _read_head(path)[1]) is not None:
        return int(_cepstral_transform(path, gmm).shape[1])
    network = read_network([path], {}, allocate=False)
    return network.inputs[network.graph.main_input]


def _read_head(path: Path) -> tuple[TransitionModel, Gmm | None]:
    """Without a GMM, a network follows."""
    with reading_object(path) as reader:
        transitions = TransitionModel.read(reader)
        return transitions, Gmm.read(reader) if reader.peek_token() == "<DIMENSION>" else None


def _cepstral_transform(model: Path, gmm: Gmm) -> Array:
    path = model.parent / CEPSTRA_FILE
    return read_entry(str(path)) if path.exists() else np.eye(gmm.dim // 3, dtype=np.float32)


def _load_model(
    path: Path, device: torch.device, ivectors: Ivectors
) -> tuple[TransitionModel, _ScorerWithVectors, int]:
    transitions, gmm = _read_head(path)
    stride = subsampling_in(path.parent)
    if gmm is None:
        network = load(path)
        with located(path):
            ivectors.fit(ivector_dim(network, given=bool(ivectors)))
            evaluate = Evaluator(network, device, stride=stride, use_priors=True)
        ivectors.check_extractor(path.parent)
        return transitions, lambda vectors, rows, _: evaluate(rows, vectors), evaluate.input_dim
    if ivectors:
        raise InputError("i-vectors are given, but a GMM takes none", path)

    transform = _cepstral_transform(path, gmm)
    if gmm.dim != 3 * len(transform) or len(gmm.mixtures) != transitions.num_pdfs:
        raise InputError("this is not a GMM over cepstra with deltas and delta-deltas", path)

    def score(_: Mapping[str, Array], features: Array, pdfs: Array) -> Array:
        return gmm.log_likelihoods(with_deltas(features @ transform.T)[::stride], pdfs)

    return transitions, score, transform.shape[1]
