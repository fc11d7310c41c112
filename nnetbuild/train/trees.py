"""`nnetbuild tree`: from alignments to a context-dependent tree, with alignments to match."""

import hashlib
import logging
import math
import pickle
from functools import partial
from pathlib import Path

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.data.utterances import evenly_picked
from nnetbuild.errors import InputError, some_of
from nnetbuild.graph.lang import Lang
from nnetbuild.hmm.clustering import (
    TreeStatistics,
    cluster_phones,
    gaussian_of,
    grow_tree,
    variance_floor,
)
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.gmm import Gmm, Mixture
from nnetbuild.hmm.state_paths import Context
from nnetbuild.hmm.tree import Tree
from nnetbuild.io.atomic import write_lines
from nnetbuild.model_dir.alignments import AlignmentDirectory
from nnetbuild.parallel.team import Team
from nnetbuild.piecework.kept import KeptWork, digest_of, keeping_work
from nnetbuild.piecework.sharing import Task, any_workers, results_of
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.conversion import Conversion, GroupSums
from nnetbuild.train.settings import TreeSettings

log = logging.getLogger(__name__)

_GROUPS = 32  # Of utterances. Each one's statistics are stored, and may have most of the events.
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
    corpus: Corpus, lang: Lang, ali: Path, directory: Path, settings: TreeSettings, team: Team
) -> None:
    """Write a tree, converted alignments, and a model with one Gaussian for each pdf."""
    if settings.frame_subsampling_factor and settings.topology != "chain":
        raise InputError("a tree's frame_subsampling_factor needs topology=chain")
    if directory.resolve() == ali.resolve():
        raise InputError("the new alignments would overwrite these; choose another --dir", ali)
    output = AlignmentDirectory.at(directory)
    if not (directory / _LEAVES_FILE).exists():
        output.refuse_to_replace(output.first_archive)
    with keeping_work(directory, [settings, digest_of(corpus.utterances)]) as kept:
        old = Alignments(ali, corpus, kept)
        old.directory.check_phones(old.transitions.topology, lang)
        conversion = Conversion(corpus, old, settings)
        statistics, frames = _gather_statistics(conversion, settings.max_utterances, team, kept)
        leaves = _count_leaves(settings, len(lang.phone_sets()), frames)
        tree = tree_of(statistics, lang, conversion.window, leaves, settings.min_frames)
        hmms = Hmms(tree, tree.transitions(conversion.topology))
        counts = _write_alignments(output, conversion, hmms, team, kept)
        transitions = hmms.transitions
        if not conversion.is_chain:
            transitions = transitions.reestimated(counts)
        output.write_subsampling(conversion.subsampling)
        gmm = _gaussians(statistics, hmms)
        output.write_gmm(Hmms(tree, transitions), gmm, conversion.transform, lang)
    log.info("a %s tree with %d pdfs", conversion.context, transitions.num_pdfs)


def _gather_statistics(
    conversion: Conversion, limit: int, team: Team, kept: KeptWork
) -> tuple[TreeStatistics, float]:
    """Return the statistics of a subset, and about how many input frames all originals have."""
    utterances = conversion.old.utterances
    chosen = evenly_picked(utterances, limit)
    size = -(-len(chosen) // _GROUPS)
    groups = [chosen[start : start + size] for start in range(0, len(chosen), size)]
    task = Task(
        name="statistics", make_function=any_workers(conversion.sums_of), result_type=GroupSums
    )
    statistics = TreeStatistics()
    frames = original_frames = 0
    for group in results_of(task, groups, team, kept):
        if group.frames:
            statistics.add_sums(group.events, group.sums)
        frames += group.frames
        original_frames += group.original_frames
    if not frames:
        problem = "every utterance has more phones than output frames"
        raise InputError(problem, conversion.old.folder)
    return statistics, (original_frames or frames) * len(utterances) / len(chosen)


def _count_leaves(settings: TreeSettings, phones: int, frames: float) -> int:
    leaves = settings.leaves or max(default_leaves(frames), _LEAVES_PER_PHONE * phones)
    if leaves < phones:
        raise InputError(f"leaves is {leaves}, but there are {phones} phones")
    return leaves


def _write_alignments(
    output: AlignmentDirectory, conversion: Conversion, hmms: Hmms, team: Team, kept: KeptWork
) -> Array:
    """Write the converted alignments, and return how often each transition-id is in them."""
    utterances = conversion.old.utterances
    task = Task(
        name="converting",
        settings=hashlib.sha256(pickle.dumps(hmms.tree)).hexdigest(),
        make_function=any_workers(partial(conversion.alignment_of, hmms)),
        result_type=Array,
        reads_data=conversion.needs_lengths,
    )
    results = results_of(task, utterances, team, kept)
    counts = np.zeros(hmms.transitions.num_ids + 1)
    too_short = []
    with output.writing_alignments() as add:
        for utterance, alignment in zip(utterances, results, strict=True):
            if len(alignment):
                add(utterance.id, alignment)
                np.add.at(counts, alignment, 1)
            else:
                too_short.append(utterance.id)
        write_lines(output.root / _LEAVES_FILE, [str(hmms.transitions.num_pdfs)])
    if too_short:
        log.warning(
            "%d utterances have more phones than output frames, and are left out: %s",
            len(too_short),
            some_of(too_short),
        )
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
