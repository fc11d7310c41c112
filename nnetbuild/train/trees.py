"""`nnetbuild tree`: from alignments to a context-dependent tree, with alignments to match."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus, Utterance
from nnetbuild.errors import InputError, some_of
from nnetbuild.features.options import CmvnOptions
from nnetbuild.features.pipeline import FeaturePipeline
from nnetbuild.features.sources import CorpusFeatures
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.cepstra import cepstral_transform, with_deltas
from nnetbuild.hmm.clustering import (
    TreeStatistics,
    cluster_phones,
    gaussian_of,
    grow_tree,
    variance_floor,
)
from nnetbuild.hmm.context import Hmms, Segments, windows_of
from nnetbuild.hmm.gmm import Gmm, Mixture
from nnetbuild.hmm.topology import Topology
from nnetbuild.io.atomic import write_lines
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.progress import tracked
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.scratch import scratch_in
from nnetbuild.train.settings import CHAIN_SUBSAMPLING, TreeSettings

log = logging.getLogger(__name__)

_WINDOWS = {"monophone": (1, 0), "biphone": (2, 1), "triphone": (3, 1)}  # Width and centre.
_SAMPLED_UTTERANCES = 100
_LEAVES_FILE = "num_pdfs"


def default_leaves(frames: float) -> int:
    """About 200 for an hour of speech, and 4000 for 300 hours."""
    return round(0.4 * math.sqrt(frames))


def build_tree(
    corpus: Corpus, lang: Lang, ali: Path, directory: Path, settings: TreeSettings
) -> None:
    """Write `tree`, converted alignments, and a final.mdl with one Gaussian for each pdf."""
    if settings.frame_subsampling_factor and settings.topology != "chain":
        raise InputError("a tree's frame_subsampling_factor needs topology=chain")
    if directory.resolve() == ali.resolve():
        raise InputError("the new alignments would overwrite these; choose another --dir", ali)
    output = AlignmentDirectory.at(directory)
    if not (directory / _LEAVES_FILE).exists():
        output.refuse_to_replace(output.first_archive)
    directory.mkdir(parents=True, exist_ok=True)
    with scratch_in(directory) as scratch:
        old = Alignments(ali, corpus, scratch)
        old.directory.check_phones(old.transitions.topology, lang)
        builder = _Builder(corpus, old, settings)
        statistics = builder.statistics()
        hmms = builder.grow(statistics, lang)
        counts = np.zeros(hmms.transitions.num_ids + 1)
        with output.writing_alignments() as add:
            for utterance, alignment in builder.converted(hmms):
                add(utterance.id, alignment)
                np.add.at(counts, alignment, 1)
    transitions = hmms.transitions if builder.is_chain else hmms.transitions.reestimated(counts)
    write_lines(directory / _LEAVES_FILE, [str(transitions.num_pdfs)])
    output.write_subsampling(builder.subsampling)
    gmm = _gaussians(statistics, hmms)
    output.write_gmm(Hmms(hmms.tree, transitions), gmm, builder.transform, lang)
    log.info("a %s tree with %d pdfs", builder.context, transitions.num_pdfs)


class _Builder:
    def __init__(self, corpus: Corpus, old: Alignments, settings: TreeSettings) -> None:
        self._old, self._settings = old, settings
        self.is_chain = settings.topology == "chain"
        self.context = settings.context or ("biphone" if self.is_chain else "triphone")
        self._window = _WINDOWS[self.context]
        self._topology, self.subsampling = old.transitions.topology, old.subsampling
        if self.is_chain:
            self._topology = Topology.chain(self._topology.phones)
            self.subsampling = settings.frame_subsampling_factor or CHAIN_SUBSAMPLING
        self._features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions())).frames
        sample = old.utterances[:: 1 + len(old.utterances) // _SAMPLED_UTTERANCES]
        frames = [own for own in map(self._features, sample) if len(own)]
        self.transform = cepstral_transform(np.concatenate(frames))
        self._lengths: dict[Utterance, int] = {}

    def _paths(self, utterance: Utterance, frames: int) -> tuple[Array, Array, Array]:
        """For each new frame: its window of phones, its HMM state, and which transition it is."""
        old = self._old
        if self.is_chain:
            segments = old.segments(utterance, frames).subsampled(self.subsampling)
            targets = [target for target, _ in self._topology.hmms[0][0].transitions]
            states = np.zeros(segments.bounds[-1], int)
            choices = np.full(len(states), targets.index(0))
            choices[segments.bounds[:-1]] = targets.index(1)
        else:
            alignment, transitions = old.of(utterance, frames), old.transitions
            segments, owners = Segments.of(alignment, transitions), transitions.state_of[alignment]
            states = np.array([transitions.states[n - 1].hmm_state for n in owners.tolist()])
            choices = alignment - transitions.first_id[owners - 1]
        windows = np.array(windows_of(segments.phones, *self._window))
        return windows[segments.owners], states, choices

    def _pdf_class(self, phone: int, number: int, choice: int) -> int:
        state = self._topology[phone][number]
        loops = state.transitions[choice][0] == number
        return state.self_loop_class if loops else state.forward_class

    def statistics(self) -> TreeStatistics:
        statistics, too_short = TreeStatistics(), []
        for utterance in tracked(self._old.utterances, "tree", len(self._old.utterances)):
            features = self._features(utterance)
            self._old.of(utterance, len(features))
            try:
                windows, states, choices = self._paths(utterance, len(features))
            except InputError:
                too_short.append(utterance.id)
                continue
            self._lengths[utterance] = len(features)
            columns = windows[:, self._window[1]].tolist(), states.tolist(), choices.tolist()
            events = np.column_stack([windows, list(map(self._pdf_class, *columns))])
            statistics.add(events, with_deltas(features @ self.transform.T)[:: self.subsampling])
        if not self._lengths:
            raise InputError("every utterance has more phones than output frames", self._old.folder)
        if too_short:
            log.warning(
                "%d utterances have more phones than output frames, and are left out: %s",
                *(len(too_short), some_of(too_short)),
            )
        return statistics

    def grow(self, statistics: TreeStatistics, lang: Lang) -> Hmms:
        centre, sets, settings = self._window[1], lang.phone_sets(), self._settings
        questions = cluster_phones(statistics, centre, sets)
        questions += map(frozenset, lang.extra_questions())
        originals = [n for u, n in self._lengths.items() if not u.copy_of]
        frames = sum(originals or self._lengths.values())
        leaves = settings.leaves or max(default_leaves(frames), 3 * len(sets))
        if leaves < len(sets):
            raise InputError(f"leaves is {leaves}, but there are {len(sets)} phones")
        tree = grow_tree(statistics, centre, sets, questions, leaves, settings.min_frames)
        return Hmms(tree, tree.transitions(self._topology))

    def converted(self, hmms: Hmms) -> Iterator[tuple[Utterance, Array]]:
        for utterance, frames in self._lengths.items():
            windows, states, choices = self._paths(utterance, frames)
            pairs = zip(map(tuple, windows.tolist()), states.tolist(), strict=True)
            yield utterance, choices + [hmms.first_ids(window)[state] for window, state in pairs]


def _gaussians(statistics: TreeStatistics, hmms: Hmms) -> Gmm:
    events, sums = statistics.arrays()
    totals = np.zeros((hmms.transitions.num_pdfs, sums.shape[1]))
    np.add.at(totals, [hmms.tree.pdf(event[:-1], event[-1]) for event in events.tolist()], sums)
    totals[totals[:, -1] < 2] = sums.sum(0)
    means, variances = gaussian_of(totals)
    floored = np.maximum(variances, variance_floor(sums))
    return Gmm(
        tuple(Mixture(np.ones(1), m[None], v[None]) for m, v in zip(means, floored, strict=True))
    )
