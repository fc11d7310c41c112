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
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm, Mixture
from nnetbuild.hmm.state_paths import CONTEXTS, Context, StatePath
from nnetbuild.hmm.topology import Topology
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.atomic import write_lines
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.progress import tracked
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.scratch import scratch_in
from nnetbuild.train.settings import CHAIN_SUBSAMPLING, TreeSettings

log = logging.getLogger(__name__)

_SAMPLED_UTTERANCES = 100  # For the cepstral transform.
_LEAVES_PER_PHONE = 3  # The fewest that a tree gets by default.
_FEWEST_GAUSSIAN_FRAMES = 2
_LEAVES_FILE = "num_pdfs"


def default_leaves(frames: float) -> int:
    """Return the pdfs for so many frames: about 200 for an hour, and 4000 for 300 hours."""
    return round(0.4 * math.sqrt(frames))


def tree_of(
    statistics: TreeStatistics, lang: Lang, context: Context, leaves: int, min_frames: int
) -> Tree:
    """Return a tree with the roots of a lang directory, and up to `leaves` pdfs."""
    roots = lang.phone_sets()
    questions = cluster_phones(statistics, context.centre, roots)
    questions += map(frozenset, lang.extra_questions())
    return grow_tree(statistics, context.centre, roots, questions, leaves, min_frames)


def build_tree(
    corpus: Corpus, lang: Lang, ali: Path, directory: Path, settings: TreeSettings
) -> None:
    """Write a tree, converted alignments, and a model with one Gaussian for each pdf."""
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
        counts = _write_alignments(output, builder, hmms)
    transitions = hmms.transitions if builder.is_chain else hmms.transitions.reestimated(counts)
    write_lines(directory / _LEAVES_FILE, [str(transitions.num_pdfs)])
    output.write_subsampling(builder.subsampling)
    gmm = _gaussians(statistics, hmms)
    output.write_gmm(Hmms(hmms.tree, transitions), gmm, builder.transform, lang)
    log.info("a %s tree with %d pdfs", builder.context, transitions.num_pdfs)


class _Builder:
    """Gathers statistics from old alignments, grows a tree, and converts them to it."""

    def __init__(self, corpus: Corpus, old: Alignments, settings: TreeSettings) -> None:
        self._old = old
        self._settings = settings
        self.is_chain = settings.topology == "chain"
        self.context = settings.context or ("biphone" if self.is_chain else "triphone")
        self._window = CONTEXTS[self.context]
        self._topology = old.transitions.topology
        self.subsampling = old.subsampling
        if self.is_chain:
            self._topology = Topology.chain(self._topology.phones)
            self.subsampling = settings.frame_subsampling_factor or CHAIN_SUBSAMPLING
        self._features = CorpusFeatures(corpus, FeaturePipeline(cmvn=CmvnOptions()))
        self.transform = self._estimate_transform()
        self._lengths: dict[Utterance, int] = {}  # The input frames of those that are used.

    def _estimate_transform(self) -> Array:
        utterances = self._old.utterances
        sample = utterances[:: 1 + len(utterances) // _SAMPLED_UTTERANCES]
        matrices = [matrix for matrix in map(self._features.frames, sample) if len(matrix)]
        return cepstral_transform(np.concatenate(matrices))

    def statistics(self) -> TreeStatistics:
        """Return the statistics of the cepstra, by window of phones and pdf class."""
        statistics = TreeStatistics()
        too_short = []
        for utterance in tracked(self._old.utterances, "tree", len(self._old.utterances)):
            features = self._features.frames(utterance)
            self._old.of(utterance, len(features))  # A length that does not fit is an error.
            try:
                path = self._path(utterance, len(features))
            except InputError:
                too_short.append(utterance.id)
                continue
            self._lengths[utterance] = len(features)
            events = path.events(self._topology, self._window)
            statistics.add(events, with_deltas(features @ self.transform.T)[:: self.subsampling])
        if not self._lengths:
            raise InputError("every utterance has more phones than output frames", self._old.folder)
        if too_short:
            log.warning(
                "%d utterances have more phones than output frames, and are left out: %s",
                len(too_short),
                some_of(too_short),
            )
        return statistics

    def grow(self, statistics: TreeStatistics, lang: Lang) -> Hmms:
        """Return a tree for the statistics, with its untrained transition model."""
        leaves = self._count_leaves(len(lang.phone_sets()))
        tree = tree_of(statistics, lang, self._window, leaves, self._settings.min_frames)
        return Hmms(tree, tree.transitions(self._topology))

    def converted(self, hmms: Hmms) -> Iterator[tuple[Utterance, Array]]:
        """Yield each utterance of the statistics with its transition-ids in the new model."""
        for utterance, frames in self._lengths.items():
            yield utterance, self._path(utterance, frames).alignment(hmms)

    def _count_leaves(self, phones: int) -> int:
        lengths = self._lengths
        originals = [frames for utterance, frames in lengths.items() if not utterance.copy_of]
        frames = sum(originals or lengths.values())
        leaves = self._settings.leaves or max(default_leaves(frames), _LEAVES_PER_PHONE * phones)
        if leaves < phones:
            raise InputError(f"leaves is {leaves}, but there are {phones} phones")
        return leaves

    def _path(self, utterance: Utterance, frames: int) -> StatePath:
        """Return an utterance's alignment in the new topology, at the new frame rate."""
        if self.is_chain:
            segments = self._old.segments(utterance, frames).subsampled(self.subsampling)
            return StatePath.of_chain(segments, self._topology)
        return StatePath.of(self._old.of(utterance, frames), self._old.transitions)


def _write_alignments(output: AlignmentDirectory, builder: _Builder, hmms: Hmms) -> Array:
    """Write the converted alignments, and return how often each transition-id is in them."""
    counts = np.zeros(hmms.transitions.num_ids + 1)
    with output.writing_alignments() as add:
        for utterance, alignment in builder.converted(hmms):
            add(utterance.id, alignment)
            np.add.at(counts, alignment, 1)
    return counts


def _gaussians(statistics: TreeStatistics, hmms: Hmms) -> Gmm:
    """Return one Gaussian for each pdf. A pdf with hardly any frames gets that of all frames."""
    events, sums = statistics.arrays()
    pdfs = [hmms.tree.pdf(window, pdf_class) for *window, pdf_class in events.tolist()]
    totals = np.zeros((hmms.transitions.num_pdfs, sums.shape[1]))
    np.add.at(totals, pdfs, sums)
    counts = totals[:, -1]
    totals[counts < _FEWEST_GAUSSIAN_FRAMES] = sums.sum(0)
    means, variances = gaussian_of(totals)
    variances = np.maximum(variances, variance_floor(sums))
    mixtures = (
        Mixture(np.ones(1), mean[None], variance[None])
        for mean, variance in zip(means, variances, strict=True)
    )
    return Gmm(tuple(mixtures))
