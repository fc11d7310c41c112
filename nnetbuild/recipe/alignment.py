"""Forced alignment of a corpus, with a GMM or a network."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.data.feature_options import CmvnOptions
from nnetbuild.data.normalization import FeatureReader
from nnetbuild.errors import InputError, located
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.cepstra import with_deltas
from nnetbuild.hmm.gmm import Gmm
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present, write_bytes, write_lines
from nnetbuild.io.fst import Fst
from nnetbuild.io.reader import Array, Reader
from nnetbuild.io.streams import open_file
from nnetbuild.io.tables import read_entry, write_archive
from nnetbuild.io.writer import Writer
from nnetbuild.nnet.files import load
from nnetbuild.nnet.inference import Evaluator, require_single_input
from nnetbuild.progress import tracked
from nnetbuild.search.decoder import Decoder
from nnetbuild.search.settings import SearchSettings

log = logging.getLogger(__name__)

CEPSTRA_FILE = "cepstra.mat"
_SEARCH = SearchSettings(min_active=20, max_active=2**31 - 1)
_SELF_LOOP_SCALE = 0.1
_FAILURES_SHOWN = 10

Scorer = Callable[[Array, Array], Array]  # Features and the pdfs of interest to log likelihoods.


class Aligner:
    def __init__(self, transitions: TransitionModel, scorer: Scorer) -> None:
        self._transitions, self._scorer = transitions, scorer
        self._costs = transitions.costs(_SELF_LOOP_SCALE)

    def __call__(self, graph: Fst, features: Array) -> Array:
        if not len(features):
            raise InputError("it has no frames")
        pdfs = np.unique(self._transitions.pdf_of[graph.arcs["input"]])
        decoder = Decoder(graph, self._transitions, _SEARCH, self._costs)
        return decoder.align(self._scorer(features, pdfs)).alignment


def transcript_of(utterance: Utterance) -> Sequence[str]:
    if utterance.words is None:
        raise InputError("it has no transcript")
    return utterance.words


def require_most(failures: Sequence[str], total: int, corpus: Corpus) -> None:
    if 2 * len(failures) > total:
        raise InputError(
            f"{len(failures)} of {total} utterances cannot be aligned; the first is {failures[0]}",
            corpus.path,
        )


def align(corpus: Corpus, lang: Lang, model: Path, directory: Path, device: torch.device) -> None:
    """Write a Kaldi alignment directory. Utterances that fail are named, counted and left out."""
    transitions, scorer, dim = _load_model(model, device)
    with located(model):
        graphs = TranscriptGraphs(lang, transitions)
    features = FeatureReader(corpus, CmvnOptions.find(model.parent) or CmvnOptions(), dim)
    aligner, total = Aligner(transitions, scorer), len(corpus.utterances)
    if others := sorted(set(directory.glob("ali.*.gz")) - {directory / "ali.1.gz"}):
        raise InputError("other alignments are here already; choose another --dir", others[0])
    failures = []
    with write_archive(str(directory / "ali.1.gz"), None, Writer.integers) as add:
        for utterance in tracked(corpus.utterances, "aligning", total):
            frames = features(utterance)
            try:
                alignment = aligner(graphs(transcript_of(utterance)), frames)
            except InputError as error:
                failures.append(f"{utterance.subject}: {error}")
            else:
                add(utterance.id, alignment)
        require_most(failures, total, corpus)
    for failure in failures[:_FAILURES_SHOWN]:
        log.warning("%s", failure)
    write_lines(directory / "failed.txt", failures)
    write_lines(directory / "num_jobs", ["1"])
    write_bytes(directory / "final.mdl", model.read_bytes())
    copy_present(("tree", "phones.txt", "cmvn_opts", CEPSTRA_FILE), model.parent, directory)
    log.info("aligned %d of %d utterances", total - len(failures), total)


def _load_model(path: Path, device: torch.device) -> tuple[TransitionModel, Scorer, int]:
    with open_file(path) as file:
        reader = Reader(file, str(path))
        reader.start_object()
        transitions = TransitionModel.read(reader)
        gmm = Gmm.read(reader) if reader.peek_token() == "<DIMENSION>" else None
    if gmm is None:
        network = load(path)
        with located(path):
            require_single_input(network)
            evaluate = Evaluator(network, device, use_priors=True)
        return transitions, lambda features, _: evaluate(features), evaluate.input_dim

    transform_file = path.parent / CEPSTRA_FILE
    transform = np.eye(gmm.dim // 3, dtype=np.float32)
    if transform_file.exists():
        transform = read_entry(str(transform_file))
    if gmm.dim != 3 * len(transform) or len(gmm.mixtures) != transitions.num_pdfs:
        raise InputError("this is not a GMM over cepstra with deltas and delta-deltas", path)

    def score(features: Array, pdfs: Array) -> Array:
        return gmm.log_likelihoods(with_deltas(features @ transform.T), pdfs)

    return transitions, score, transform.shape[1]
