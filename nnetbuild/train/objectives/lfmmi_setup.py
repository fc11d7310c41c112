"""Finding or building the tree and the denominator graph that LF-MMI trains with.

The tree is a trained model's, or that of chain alignments, or is built from other alignments. With
none of these, it is built from the transcripts alone: a flat start.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from nnetbuild.arrays import Array
from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.graph.lang import Lang, phones_differ
from nnetbuild.hmm.context import Hmms
from nnetbuild.lfmmi.graphs import ChainGraphs, flat_start_hmms, sample_phones
from nnetbuild.lm.phone_lm import PhoneCounts
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.model_dir.graph_recovery import hmms_of
from nnetbuild.settings import changed_values
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.sources import (
    Material,
    Sources,
    TrainedModel,
    inherited_subsampling,
)
from nnetbuild.train.settings import CHAIN_SUBSAMPLING, TrainSettings, TreeSettings
from nnetbuild.train.trees import build_tree, default_leaves

log = logging.getLogger(__name__)

_FRAMES_PER_LETTER = 10


class ChainSetup(NamedTuple):
    """The graphs of LF-MMI, with the frame rate and the phones that they are for."""

    graphs: ChainGraphs
    subsampling: int
    phones_file: Path


def set_up_chain(settings: TrainSettings, sources: Sources, material: Material) -> ChainSetup:
    """Return the graphs of a trained model as far as it has them, and build the others."""
    lang = Lang(sources.lang) if sources.lang else None
    alignments = material.alignments
    owner = _owner_of_tree(sources.trained, alignments)
    if not owner:
        return _with_new_tree(settings, sources.fixed_outputs, material, lang)

    directory = owner.directory
    if settings.leaves:
        raise InputError("the tree here is used, so leaves does not apply", directory.root)
    hmms = hmms_of(directory, owner.transitions)
    subsampling = inherited_subsampling(
        directory, settings.frame_subsampling_factor, usual=CHAIN_SUBSAMPLING
    )
    _check_phones(owner, lang, alignments)
    if sources.trained and directory.files.denominator.exists():
        graphs = _stored_graphs(settings, hmms, directory, lang)
    else:
        counts = _phone_counts(settings, material, lang)
        graphs = _estimated_graphs(settings, hmms, counts, lang)
    return ChainSetup(graphs, subsampling, lang.phones_file if lang else directory.files.phones)


def _owner_of_tree(
    trained: TrainedModel | None, alignments: Alignments | None
) -> TrainedModel | None:
    """Return the chain model whose tree is kept, if there is one."""
    if not trained and alignments and alignments.transitions.topology.has_self_loop_classes:
        return TrainedModel(alignments.transitions, alignments.directory)
    return trained


def _with_new_tree(
    settings: TrainSettings, fixed_outputs: int, material: Material, lang: Lang | None
) -> ChainSetup:
    corpus, alignments = material.corpus, material.alignments
    if not lang:
        assert alignments
        raise InputError("building a chain tree from these needs --lang", alignments.folder)
    subsampling = settings.frame_subsampling_factor or CHAIN_SUBSAMPLING
    leaves = settings.leaves or fixed_outputs
    counts = _phone_counts(settings, material, lang)
    if alignments:
        tree = TreeSettings(topology="chain", leaves=leaves, frame_subsampling_factor=subsampling)
        hmms = _hmms_from_alignments(material, lang, alignments, tree)
    else:
        hmms = flat_start_hmms(lang, counts, leaves or default_leaves(_guess_frames(corpus)))
    graphs = _estimated_graphs(settings, hmms, counts, lang)
    return ChainSetup(graphs, subsampling, lang.phones_file)


def _hmms_from_alignments(
    material: Material, lang: Lang, alignments: Alignments, settings: TreeSettings
) -> Hmms:
    # From all utterances: a checkpoint does not hold its tree, so that must come out the same.
    settings = replace(settings, max_utterances=len(alignments.utterances))
    built = ModelDirectory.at(material.kept.root / "tree")

    def build(folder: Path) -> None:
        build_tree(material.corpus, lang, alignments.folder, folder, settings, material.team)

    material.kept.folder(built.root, settings, None, build)
    return built.read_hmms(built.read_transitions())


def _guess_frames(corpus: Corpus) -> int:
    """Return about how many frames of speech the transcripts stand for, without copies."""
    originals = (utterance for utterance in corpus.utterances if not utterance.copy_of)
    letters = sum(len(word) for utterance in originals for word in utterance.words or ())
    return _FRAMES_PER_LETTER * letters


def _stored_graphs(
    settings: TrainSettings, hmms: Hmms, directory: ModelDirectory, lang: Lang | None
) -> ChainGraphs:
    file = directory.files.denominator
    if unused := changed_values(settings).keys() & {"phone_lm_order", "phone_lm_states"}:
        raise InputError(f"{file.name} is used, so {min(unused)} does not apply", directory.root)
    log.info("using %s", file)
    return ChainGraphs(hmms, directory.read_denominator(hmms.transitions.num_pdfs), lang)


def _estimated_graphs(
    settings: TrainSettings, hmms: Hmms, counts: PhoneCounts, lang: Lang | None
) -> ChainGraphs:
    graphs = ChainGraphs.estimated(hmms, counts.model(settings.phone_lm_states), lang)
    graph = graphs.denominator.graph
    log.info(
        "estimated the denominator graph: %d states and %d arcs", graph.num_states, len(graph.arcs)
    )
    return graphs


def _check_phones(model: TrainedModel, lang: Lang | None, alignments: Alignments | None) -> None:
    """Refuse a lang directory or alignments with other phones than the model."""
    topology = model.transitions.topology
    if lang:
        model.directory.check_phones(topology, lang)
    if alignments and (
        alignments.transitions.topology.phones != topology.phones
        or phones_differ(alignments.directory.files.phones, model.directory.files.phones)
    ):
        raise InputError(f"these have other phones than {model.directory.root}", alignments.folder)


def _phone_counts(settings: TrainSettings, material: Material, lang: Lang | None) -> PhoneCounts:
    """Return the n-grams of the aligned phones, or else of ways to say the transcripts."""
    order = settings.phone_lm_order

    def count() -> Array:
        return _count_phones(order, material.corpus, lang, material.alignments).table()

    return PhoneCounts.of_table(order, material.kept.value("phones", order, Array, count))


def _count_phones(
    order: int, corpus: Corpus, lang: Lang | None, alignments: Alignments | None
) -> PhoneCounts:
    if alignments:
        counts = PhoneCounts(order)
        for phones in alignments.phone_sequences():
            counts.add(phones)
        return counts
    assert lang
    transcripts = [
        utterance.words for utterance in corpus.utterances if utterance.words is not None
    ]
    return sample_phones(lang, transcripts, order)
