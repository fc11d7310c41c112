"""Training a monophone GMM from transcripts alone, for the first alignments."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.graph.hclg import TranscriptGraphs
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.cepstra import cepstral_transform, with_deltas
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm, Mixture
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.fst import Fst
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.progress import tracked
from nnetbuild.recognize.aligner import Aligner, require_most_aligned
from nnetbuild.train.settings import GmmSettings

log = logging.getLogger(__name__)

_VARIANCE_FLOOR = 0.01  # Times the variance of all frames.
_EM_STEPS = 2  # For each alignment.


@dataclass(frozen=True)
class _Sample:
    """An utterance that the GMM is trained on."""

    features: Array  # (frames, dim)
    graph: Fst  # All ways to say its transcript.
    phones: list[int]  # One way to say it, with silence at both ends.


def train_gmm(
    corpus: Corpus, lang: Lang, directory: Path, settings: GmmSettings, seed: int
) -> None:
    """Train a GMM by rounds of alignment and re-estimation, and write its model directory."""
    output = ModelDirectory.at(directory)
    if not output.files.cepstral_transform.exists():
        output.refuse_to_replace()
    phone_sets = lang.phone_sets()
    transitions = _tied(lang.topology, phone_sets)
    samples = _read_samples(corpus, lang, transitions, settings.max_utterances)
    transform = cepstral_transform(np.concatenate([sample.features for sample in samples]))
    frames, samples = _as_cepstra(samples, transform)

    estimator = _Estimator(frames, seed)
    pdfs = np.concatenate([_spread_evenly(sample, transitions) for sample in samples])
    gmm = estimator.reestimated(Gmm((estimator.flat,) * transitions.num_pdfs), pdfs, gaussians=1)
    for iteration in tracked(range(settings.iterations), "GMM", settings.iterations):
        labels = _align(samples, transitions, gmm)
        if settings.position_frames and iteration == settings.iterations // 2:
            phones = transitions.phone_of[labels]
            counts = np.bincount(phones, minlength=max(lang.topology.phones) + 1)
            is_common = counts >= settings.position_frames
            transitions, gmm = _untied(transitions, gmm, phone_sets, is_common)
        transitions = transitions.reestimated(
            np.bincount(labels, minlength=transitions.num_ids + 1)
        )
        pdfs = transitions.pdf_of[labels]
        gmm = estimator.reestimated(gmm, pdfs, gaussians=_mixture_size(iteration, settings))

    output.write_gmm(Hmms(Tree.monophone(transitions), transitions), gmm, transform, lang)
    gaussians = sum(len(mixture.weights) for mixture in gmm.mixtures)
    log.info("%d pdfs and %d Gaussians, from %d frames", len(gmm.mixtures), gaussians, len(frames))


def _read_samples(
    corpus: Corpus, lang: Lang, transitions: TransitionModel, limit: int
) -> list[_Sample]:
    """Read up to `limit` utterances, and leave out those that cannot be aligned."""
    utterances = _evenly_picked(corpus, limit)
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
            samples.append(_Sample(frames, graph, [*lang.silence, *phones, *lang.silence]))
    require_most_aligned(failures, len(utterances), corpus)
    return samples


def _evenly_picked(corpus: Corpus, limit: int) -> list[Utterance]:
    """Return up to `limit` utterances from all over a corpus, and no copy if it has originals."""
    originals = [utterance for utterance in corpus.utterances if not utterance.copy_of]
    candidates = originals or corpus.utterances
    positions = np.linspace(0, len(candidates) - 1, min(limit, len(candidates)))
    return [candidates[index] for index in positions.round().astype(int)]


def _as_cepstra(samples: Sequence[_Sample], transform: Array) -> tuple[Array, list[_Sample]]:
    """Return all frames as cepstra with deltas, and samples whose features are views of those."""
    frames = np.concatenate([with_deltas(sample.features @ transform.T) for sample in samples])
    ends = np.cumsum([len(sample.features) for sample in samples])
    pairs = zip(samples, np.split(frames, ends[:-1]), strict=True)
    return frames, [replace(sample, features=features) for sample, features in pairs]


def _align(samples: Sequence[_Sample], transitions: TransitionModel, gmm: Gmm) -> Array:
    """Return the transition-ids of all the samples, end to end."""
    aligner = Aligner(transitions)
    alignments = [
        aligner.align(sample.graph, partial(gmm.log_likelihoods, sample.features)).alignment
        for sample in samples
    ]
    return np.concatenate(alignments)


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
    """Fits GMMs to one set of frames, (frames, dim). `flat` is a single Gaussian for them all."""

    def __init__(self, frames: Array, seed: int) -> None:
        self.flat = Mixture.single(frames)
        self._frames = frames
        self._variance_floor = _VARIANCE_FLOOR * self.flat.variances[0]
        self._random = np.random.default_rng(seed)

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
