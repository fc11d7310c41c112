"""Training a monophone GMM from transcripts alone, for the first alignments."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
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


@dataclass
class _Sample:
    features: Array
    graph: Fst
    phones: list[int]  # One way to say it, with silence at both ends.


def train_gmm(
    corpus: Corpus, lang: Lang, directory: Path, settings: GmmSettings, seed: int
) -> None:
    output = ModelDirectory.at(directory)
    if not output.files.cepstral_transform.exists():
        output.refuse_to_replace()
    topology, sets = lang.topology, lang.phone_sets()
    transitions = _tied(topology, sets)
    samples = _read_samples(corpus, lang, transitions, settings.max_utterances)
    transform = cepstral_transform(np.concatenate([sample.features for sample in samples]))
    frames = np.concatenate([with_deltas(sample.features @ transform.T) for sample in samples])
    ends = np.cumsum([len(sample.features) for sample in samples])
    for sample, features in zip(samples, np.split(frames, ends[:-1]), strict=True):
        sample.features = features

    random, flat = np.random.default_rng(seed), Mixture.single(frames)
    floor = _VARIANCE_FLOOR * flat.variances[0]
    pdfs = np.concatenate([_spread_evenly(sample, transitions) for sample in samples])
    gmm = _reestimated(Gmm((flat,) * transitions.num_pdfs), frames, pdfs, floor, 1, random)
    for iteration in tracked(range(settings.iterations), "GMM", settings.iterations):
        aligner = Aligner(transitions)
        labels = np.concatenate(
            [
                aligner.align(sample.graph, partial(gmm.log_likelihoods, sample.features)).alignment
                for sample in samples
            ]
        )
        if settings.position_frames and iteration == settings.iterations // 2:
            counts = np.bincount(transitions.phone_of[labels], minlength=max(topology.phones) + 1)
            transitions, gmm = _untied(transitions, gmm, sets, counts >= settings.position_frames)
        transitions = transitions.reestimated(
            np.bincount(labels, minlength=transitions.num_ids + 1)
        )
        # The mixtures grow from the first quarter of the rounds to the third.
        growth = np.clip(2 * (iteration + 1) / settings.iterations - 0.5, 0, 1)
        size = round(settings.gaussians_per_pdf**growth)
        gmm = _reestimated(gmm, frames, transitions.pdf_of[labels], floor, size, random)

    output.write_gmm(Hmms(Tree.monophone(transitions), transitions), gmm, transform, lang)
    gaussians = sum(len(mixture.weights) for mixture in gmm.mixtures)
    log.info("%d pdfs and %d Gaussians, from %d frames", len(gmm.mixtures), gaussians, len(frames))


def _read_samples(
    corpus: Corpus, lang: Lang, transitions: TransitionModel, limit: int
) -> list[_Sample]:
    originals = [u for u in corpus.utterances if not u.copy_of] or list(corpus.utterances)
    picks = np.linspace(0, len(originals) - 1, min(limit, len(originals))).round().astype(int)
    features, pronunciations = (
        CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions())),
        lang.pronunciations(),
    )
    graphs = TranscriptGraphs(lang, Hmms(Tree.monophone(transitions), transitions))
    samples, failures = [], []
    for utterance in (originals[index] for index in picks):
        frames = features.frames(utterance)
        try:
            words = utterance.transcript
            graph = graphs(words)
            phones = [phone for word in lang.encode(words) for phone in pronunciations[word][0]]
            if len(frames) < sum(len(lang.topology[p]) - 1 for p in phones or lang.silence):
                raise InputError(f"its {len(frames)} frames are too few for its transcript")
        except InputError as error:
            failures.append(f"{utterance.subject}: {error}")  # Alignment will name it.
        else:
            samples.append(_Sample(frames, graph, [*lang.silence, *phones, *lang.silence]))
    require_most_aligned(failures, len(picks), corpus)
    return samples


def _tied(topology: Topology, groups: Sequence[Sequence[int]]) -> TransitionModel:
    """A model in which the phones of each group share their pdfs."""
    first_pdfs: dict[int, int] = {}
    next_pdf = 0
    for group in groups:
        first_pdfs |= dict.fromkeys(group, next_pdf)
        next_pdf += 1 + max(max(s.forward_class, s.self_loop_class) for s in topology[group[0]])
    return TransitionModel.monophone(topology, first_pdfs)


def _untied(
    old: TransitionModel, gmm: Gmm, sets: Sequence[Sequence[int]], is_common: Array
) -> tuple[TransitionModel, Gmm]:
    """Give each common variant of a phone its own pdfs. Rare ones stay with its first."""
    groups = []
    for variants in sets:
        others = [phone for phone in variants if is_common[phone]][1:]
        groups += [[phone for phone in variants if phone not in others], *([p] for p in others)]
    new = _tied(old.topology, groups)
    source: Mapping[int, int] = dict(zip(new.pdf_of[1:], old.pdf_of[1:], strict=True))
    mixtures = tuple(gmm.mixtures[source[pdf]] for pdf in range(new.num_pdfs))
    return TransitionModel(old.topology, new.states, old.log_probs), Gmm(mixtures)


def _spread_evenly(sample: _Sample, transitions: TransitionModel) -> Array:
    """The first guess: each HMM state of the transcript gets an equal share of the frames."""
    by_phone: dict[int, list[int]] = {}
    for state in transitions.states:
        by_phone.setdefault(state.phone, []).append(state.forward_pdf)
    pdfs = np.array([pdf for phone in sample.phones for pdf in by_phone[phone]])
    return pdfs[np.arange(len(sample.features)) * len(pdfs) // len(sample.features)]


def _reestimated(
    gmm: Gmm, frames: Array, pdfs: Array, floor: Array, size: int, random: np.random.Generator
) -> Gmm:
    ends = np.cumsum(np.bincount(pdfs, minlength=len(gmm.mixtures)))
    groups = np.split(frames[np.argsort(pdfs, kind="stable")], ends[:-1])
    mixtures = (
        mixture.grown(size, len(own), random).reestimated(own, floor).reestimated(own, floor)
        for mixture, own in zip(gmm.mixtures, groups, strict=True)
    )
    return Gmm(tuple(mixtures))
