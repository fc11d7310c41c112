"""Training a GMM from transcripts alone, for the first alignments."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import threadpoolctl

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.data.utterances import evenly_picked
from nnetbuild.errors import InputError
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.recorded import recorded_options
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.cepstra import cepstral_transform, with_deltas
from nnetbuild.hmm.clustering import TreeStatistics
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm, Mixture
from nnetbuild.hmm.state_paths import CONTEXTS, StatePath
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.fst import Fst
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.parallel.team import ALONE, Team
from nnetbuild.progress import tracked
from nnetbuild.recognize.aligner import Aligner, require_most_aligned
from nnetbuild.train.settings import GmmSettings
from nnetbuild.train.trees import tree_of

log = logging.getLogger(__name__)

_VARIANCE_FLOOR = 0.01  # Times the variance of all frames.
_EM_STEPS = 2  # For each alignment.
_MONOPHONE_UTTERANCES = 500  # If triphones follow.
_TRIPHONE_ROUNDS = 4
_FEWEST_FRAMES_TO_SHARE = 300_000  # With fewer, forking for each round costs about what it saves.
_FEWEST_LEAF_FRAMES = 100


@dataclass(frozen=True)
class _Sample:
    """An utterance that the GMM is trained on."""

    features: Array  # (frames, dim)
    words: Sequence[str]
    graph: Fst  # All ways to say its transcript.
    phones: list[int]  # One way to say it, with silence at both ends.


class _Model(NamedTuple):
    hmms: Hmms
    gmm: Gmm


def train_gmm(
    corpus: Corpus,
    lang: Lang,
    directory: Path,
    settings: GmmSettings,
    seed: int,
    team: Team = ALONE,
) -> None:
    """Train a GMM by rounds of alignment and re-estimation, and write its model directory.

    Only the leader calls this. It uses the cores of a team of one, and no further workers.
    """
    team = team if team.size == 1 else ALONE
    output = ModelDirectory.at(directory)
    if not output.files.cepstral_transform.exists():
        output.refuse_to_replace()
    transitions = _tied(lang.topology, lang.phone_sets())
    samples = _read_samples(corpus, lang, transitions, settings.max_utterances)
    transform = cepstral_transform(np.concatenate([sample.features for sample in samples]))
    samples = [
        replace(sample, features=with_deltas(sample.features @ transform.T)) for sample in samples
    ]
    # The products are small, and on a busy machine NumPy's threads spin while they wait.
    with threadpoolctl.threadpool_limits(1, user_api="blas"):
        if settings.leaves:
            shortest = _shortest(samples)
            monophones = _train_monophones(shortest, lang, transitions, settings, seed, team)
            hmms, gmm = _train_triphones(samples, lang, monophones, settings, seed, team)
        else:
            hmms, gmm = _train_monophones(samples, lang, transitions, settings, seed, team)

    output.write_gmm(hmms, gmm, transform, lang)
    output.copy_feature_options(recorded_options(corpus.path))
    gaussians = sum(len(mixture.weights) for mixture in gmm.mixtures)
    frames = sum(len(sample.features) for sample in samples)
    log.info("%d pdfs and %d Gaussians, from %d frames", len(gmm.mixtures), gaussians, frames)


def _train_monophones(
    samples: Sequence[_Sample],
    lang: Lang,
    transitions: TransitionModel,
    settings: GmmSettings,
    seed: int,
    team: Team,
) -> _Model:
    estimator = _Estimator(samples, seed)
    pdfs = np.concatenate([_spread_evenly(sample, transitions) for sample in samples])
    gmm = estimator.started(pdfs, transitions.num_pdfs)
    for iteration in tracked(range(settings.iterations), "GMM", settings.iterations):
        labels = np.concatenate(_align(samples, transitions, gmm, team))
        if settings.position_frames and iteration == settings.iterations // 2:
            phones = transitions.phone_of[labels]
            counts = np.bincount(phones, minlength=max(lang.topology.phones) + 1)
            is_common = counts >= settings.position_frames
            transitions, gmm = _untied(transitions, gmm, lang.phone_sets(), is_common)
        transitions = _fitted_to(labels, transitions)
        pdfs = transitions.pdf_of[labels]
        gmm = estimator.reestimated(gmm, pdfs, gaussians=_mixture_size(iteration, settings))
    return _Model(Hmms(Tree.monophone(transitions), transitions), gmm)


def _train_triphones(
    samples: Sequence[_Sample],
    lang: Lang,
    monophones: _Model,
    settings: GmmSettings,
    seed: int,
    team: Team,
) -> _Model:
    """Grow a tree from the monophones' alignments, and train a mixture for each of its leaves."""
    old = monophones.hmms.transitions
    alignments = _align(samples, old, monophones.gmm, team)
    paths = [StatePath.of(alignment, old) for alignment in alignments]
    statistics = TreeStatistics()
    context = CONTEXTS["triphone"]
    for sample, path in zip(samples, paths, strict=True):
        statistics.add(path.events(old.topology, context), sample.features)
    tree = tree_of(statistics, lang, context, settings.leaves, _FEWEST_LEAF_FRAMES)
    transitions = tree.transitions(old.topology)
    hmms = Hmms(tree, transitions)
    graphs = TranscriptGraphs(lang, hmms)
    samples = [replace(sample, graph=graphs(sample.words)) for sample in samples]

    estimator = _Estimator(samples, seed)
    labels = np.concatenate([path.alignment(hmms) for path in paths])
    gmm = estimator.started(transitions.pdf_of[labels], transitions.num_pdfs)
    for number in tracked(range(_TRIPHONE_ROUNDS), "triphones", _TRIPHONE_ROUNDS):
        if number:
            labels = np.concatenate(_align(samples, transitions, gmm, team))
        transitions = _fitted_to(labels, transitions)
        gaussians = round(settings.gaussians_per_pdf ** ((number + 1) / _TRIPHONE_ROUNDS))
        gmm = estimator.reestimated(gmm, transitions.pdf_of[labels], gaussians)
    return _Model(Hmms(tree, transitions), gmm)


def _fitted_to(labels: Array, transitions: TransitionModel) -> TransitionModel:
    return transitions.reestimated(np.bincount(labels, minlength=transitions.num_ids + 1))


def _shortest(samples: Sequence[_Sample]) -> list[_Sample]:
    """Return those on which monophones find their way most easily."""
    return sorted(samples, key=lambda sample: len(sample.features))[:_MONOPHONE_UTTERANCES]


def _read_samples(
    corpus: Corpus, lang: Lang, transitions: TransitionModel, limit: int
) -> list[_Sample]:
    """Read up to `limit` utterances, and leave out those that cannot be aligned."""
    originals = [utterance for utterance in corpus.utterances if not utterance.copy_of]
    utterances = evenly_picked(originals or corpus.utterances, limit)
    features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions()))
    pronunciations = lang.pronunciations()
    graphs = TranscriptGraphs(lang, Hmms(Tree.monophone(transitions), transitions))
    samples = []
    failures = []
    for utterance in utterances:
        frames = features.frames(utterance)
        try:
            words = utterance.transcript
            graph = graphs(words)
            phones = [phone for word in lang.encode(words) for phone in pronunciations[word][0]]
            emitting_states = sum(len(lang.topology[phone]) - 1 for phone in phones or lang.silence)
            if len(frames) < emitting_states:
                raise InputError(f"its {len(frames)} frames are too few for its transcript")
        except InputError as error:
            failures.append(f"{utterance.subject}: {error}")  # Alignment will name it.
        else:
            samples.append(_Sample(frames, words, graph, [*lang.silence, *phones, *lang.silence]))
    require_most_aligned(failures, len(utterances), corpus)
    return samples


def _align(
    samples: Sequence[_Sample], transitions: TransitionModel, gmm: Gmm, team: Team
) -> list[Array]:
    """Return the transition-ids of each sample."""
    aligner = Aligner(transitions)
    if sum(len(sample.features) for sample in samples) < _FEWEST_FRAMES_TO_SHARE:
        team = ALONE

    def alignment_of(sample: _Sample) -> Array:
        return aligner.align(sample.graph, partial(gmm.log_likelihoods, sample.features)).alignment

    first = alignment_of(samples[0])  # Here, so that no fork has to load the compiled search.
    return [first, *team.map(alignment_of, samples[1:])]


def _mixture_size(iteration: int, settings: GmmSettings) -> int:
    """Return the most Gaussians in a pdf. They multiply in the middle half of the rounds."""
    growth: float = np.clip(2 * (iteration + 1) / settings.iterations - 0.5, 0, 1)
    size: float = settings.gaussians_per_pdf**growth
    return round(size)


def _tied(topology: Topology, groups: Sequence[Sequence[int]]) -> TransitionModel:
    """Return a model in which the phones of each group share their pdfs."""
    first_pdfs: dict[int, int] = {}
    next_pdf = 0
    for group in groups:
        first_pdfs |= dict.fromkeys(group, next_pdf)
        states = topology[group[0]]
        next_pdf += 1 + max(max(state.forward_class, state.self_loop_class) for state in states)
    return TransitionModel.monophone(topology, first_pdfs)


def _untied(
    old: TransitionModel, gmm: Gmm, phone_sets: Sequence[Sequence[int]], is_common: Array
) -> tuple[TransitionModel, Gmm]:
    """Give each common variant of a phone its own pdfs. Rare ones stay with its first."""
    groups = []
    for variants in phone_sets:
        separate = [phone for phone in variants if is_common[phone]][1:]
        groups.append([phone for phone in variants if phone not in separate])
        groups += [[phone] for phone in separate]
    new = _tied(old.topology, groups)
    old_pdf_of = dict(zip(new.pdf_of[1:], old.pdf_of[1:], strict=True))
    mixtures = tuple(gmm.mixtures[old_pdf_of[pdf]] for pdf in range(new.num_pdfs))
    return TransitionModel(old.topology, new.states, old.log_probs), Gmm(mixtures)


def _spread_evenly(sample: _Sample, transitions: TransitionModel) -> Array:
    """Return a first guess at the pdfs, (frames,): each HMM state gets an equal share."""
    by_phone: dict[int, list[int]] = {}
    for state in transitions.states:
        by_phone.setdefault(state.phone, []).append(state.forward_pdf)
    pdfs = np.array([pdf for phone in sample.phones for pdf in by_phone[phone]])
    return pdfs[np.arange(len(sample.features)) * len(pdfs) // len(sample.features)]


class _Estimator:
    """Fits GMMs to the frames of some samples. `pdfs` are those of all frames, end to end."""

    def __init__(self, samples: Sequence[_Sample], seed: int) -> None:
        self._frames = np.concatenate([sample.features for sample in samples])
        self._flat = Mixture.single(self._frames)
        self._variance_floor = _VARIANCE_FLOOR * self._flat.variances[0]
        self._random = np.random.default_rng(seed)

    def started(self, pdfs: Array, num_pdfs: int) -> Gmm:
        """Return one Gaussian for each pdf. One with too few frames gets that of all frames."""
        return self.reestimated(Gmm((self._flat,) * num_pdfs), pdfs, gaussians=1)

    def reestimated(self, gmm: Gmm, pdfs: Array, gaussians: int) -> Gmm:
        """Return the GMM with each mixture grown, and fitted to the frames that have its pdf."""
        ends = np.cumsum(np.bincount(pdfs, minlength=len(gmm.mixtures)))
        frames_by_pdf = np.split(self._frames[np.argsort(pdfs, kind="stable")], ends[:-1])
        mixtures = []
        for mixture, frames in zip(gmm.mixtures, frames_by_pdf, strict=True):
            mixture = mixture.grown(gaussians, len(frames), self._random)
            for _ in range(_EM_STEPS):
                mixture = mixture.reestimated(frames, self._variance_floor)
            mixtures.append(mixture)
        return Gmm(tuple(mixtures))
