"""Making the objective from what is given: a trained model, alignments, a lang directory."""

import logging
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from nnetbuild.data.corpus import Corpus
from nnetbuild.errors import InputError
from nnetbuild.graph.characters import Alphabet
from nnetbuild.graph.lang import Lang, phones_differ
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.lfmmi.graphs import (
    ChainGraphs,
    flat_start_hmms,
    sample_phones,
)
from nnetbuild.lm.phone_lm import PhoneCounts
from nnetbuild.model_dir.directory import ModelDirectory
from nnetbuild.settings import changed_values
from nnetbuild.train.alignments import Alignments
from nnetbuild.train.objectives.base import Objective
from nnetbuild.train.objectives.cross_entropy import CrossEntropy
from nnetbuild.train.objectives.ctc import Ctc
from nnetbuild.train.objectives.lfmmi import Lfmmi
from nnetbuild.train.scratch import Scratch
from nnetbuild.train.settings import CHAIN_SUBSAMPLING, CTC_SUBSAMPLING, TrainSettings, TreeSettings
from nnetbuild.train.trees import build_tree, default_leaves

log = logging.getLogger(__name__)

_FRAMES_PER_PHONE = 10


@dataclass(frozen=True)
class Trained:
    """A model whose outputs keep their meaning."""

    transitions: TransitionModel
    directory: ModelDirectory

    @property
    def folder(self) -> Path:
        return self.directory.root

    @property
    def objective(self) -> str:
        if self.directory.is_ctc:
            return "ctc"
        return "lfmmi" if self.transitions.topology.has_self_loop_classes else "xent"


@dataclass(frozen=True)
class Sources:
    ali: Path | None
    lang: Path | None
    trained: Trained | None
    fixed_outputs: int  # The network's output dimension, unless that is $num_targets.


def resolved(settings: TrainSettings, sources: Sources) -> TrainSettings:
    """With the objective, and the defaults that depend on it, filled in and checked."""
    trained, ali, lang = sources.trained, sources.ali, sources.lang
    objective = settings.objective or (trained.objective if trained else "xent")
    if objective == "xent" and not ali:
        raise InputError(
            "give --ali for cross-entropy, or --objective lfmmi --lang LANG, or --objective ctc"
        )
    if trained and trained.objective != objective and not (objective == "xent" and ali):
        raise InputError(
            f"this is a model for {trained.objective}; to train it with {objective}, give "
            "--replace-output",
            trained.folder,
        )
    if objective == "lfmmi" and not lang and (not ali or settings.numerators == "transcripts"):
        raise InputError(
            "LF-MMI from transcripts needs --lang, a lang directory with the model's phones"
        )
    if objective != "lfmmi" and lang:
        raise InputError(f"--lang applies to LF-MMI only, and the objective is {objective}")
    if objective == "ctc" and ali:
        raise InputError("CTC takes no alignments; drop --ali")
    if settings.numerators == "alignments" and not ali:
        raise InputError("numerators=alignments needs --ali")
    return replace(settings, objective=objective).completed(
        aligned=bool(ali), fine_tuning=bool(trained)
    )


def make_objective(
    settings: TrainSettings, sources: Sources, corpus: Corpus, scratch: Scratch
) -> Objective:
    alignments = Alignments(sources.ali, corpus, scratch) if sources.ali else None
    if settings.objective == "xent":
        assert alignments
        _subsampling(settings, alignments.directory, 1)
        return CrossEntropy(alignments)
    trained = sources.trained
    if settings.numerators != "alignments" and not corpus.has_transcripts:
        raise InputError("there are no transcripts to train on", corpus.path)
    if settings.objective == "lfmmi":
        return _lfmmi(settings, sources, corpus, alignments)
    if trained:
        return Ctc(trained.directory.read_alphabet(), _subsampling(settings, trained.directory, 1))
    words = {word for utterance in corpus.utterances for word in utterance.words or ()}
    return Ctc(Alphabet.of(words), settings.frame_subsampling_factor or CTC_SUBSAMPLING)


def _subsampling(settings: TrainSettings, directory: ModelDirectory, usual: int) -> int:
    """That of a model or of alignments, which a setting may repeat but not change."""
    wanted = settings.frame_subsampling_factor
    folder, file = directory.root, directory.files.subsampling
    if usual > 1 and not file.exists():
        log.info("%s has no %s; it is taken as %d", folder, file.name, wanted or usual)
        return wanted or usual
    if (factor := directory.read_subsampling()) != (wanted or factor):
        raise InputError(f"the frame_subsampling_factor here is {factor}, not {wanted}", folder)
    return factor


def _lfmmi(
    settings: TrainSettings, sources: Sources, corpus: Corpus, alignments: Alignments | None
) -> Lfmmi:
    lang, trained = Lang(sources.lang) if sources.lang else None, sources.trained
    given = trained
    if alignments and not given and alignments.transitions.topology.has_self_loop_classes:
        given = Trained(alignments.transitions, alignments.directory)
    hmms, subsampling = None, settings.frame_subsampling_factor or CHAIN_SUBSAMPLING
    leaves = settings.leaves or sources.fixed_outputs
    if given:
        if settings.leaves:
            raise InputError("the tree here is used, so leaves does not apply", given.folder)
        hmms = given.directory.read_hmms(given.transitions)
        subsampling = _subsampling(settings, given.directory, CHAIN_SUBSAMPLING)
        _check_phones(given, lang, alignments)
    elif alignments:
        if not lang:
            raise InputError("building a chain tree from these needs --lang", alignments.folder)
        tree = TreeSettings(topology="chain", leaves=leaves, frame_subsampling_factor=subsampling)
        with tempfile.TemporaryDirectory() as name:
            build_tree(corpus, lang, alignments.folder, Path(name), tree)
            built = ModelDirectory.at(Path(name))
            hmms = built.read_hmms(built.read_transitions())

    if hmms and trained and trained.directory.files.denominator.exists():
        if unused := changed_values(settings).keys() & {"phone_lm_order", "phone_lm_states"}:
            raise InputError(f"den.fst is used, so {min(unused)} does not apply", trained.folder)
        log.info("using %s", trained.directory.files.denominator)
        graphs = ChainGraphs(
            hmms, trained.directory.read_denominator(hmms.transitions.num_pdfs), lang
        )
    else:
        counts = _phone_counts(settings, corpus, lang, alignments)
        if hmms is None:
            assert lang
            spoken = (u.words for u in corpus.utterances if u.words and not u.copy_of)
            frames = _FRAMES_PER_PHONE * sum(len(word) for words in spoken for word in words)
            hmms = flat_start_hmms(lang, counts, leaves or default_leaves(frames))
        graphs = ChainGraphs.estimated(hmms, counts.model(settings.phone_lm_states), lang)
        size = graphs.denominator.graph.num_states, len(graphs.denominator.graph.arcs)
        log.info("estimated the denominator graph: %d states and %d arcs", *size)
    if lang:
        return Lfmmi(graphs, alignments, subsampling, settings, lang.phones_file)
    assert given
    return Lfmmi(graphs, alignments, subsampling, settings, given.directory.files.phones)


def _check_phones(given: Trained, lang: Lang | None, alignments: Alignments | None) -> None:
    topology = given.transitions.topology
    if lang:
        given.directory.check_phones(topology, lang)
    if alignments and (
        alignments.transitions.topology.phones != topology.phones
        or phones_differ(alignments.directory.files.phones, given.directory.files.phones)
    ):
        raise InputError(f"these have other phones than {given.folder}", alignments.folder)


def _phone_counts(
    settings: TrainSettings, corpus: Corpus, lang: Lang | None, alignments: Alignments | None
) -> PhoneCounts:
    if alignments:
        counts = PhoneCounts(settings.phone_lm_order)
        for phones in alignments.phone_sequences():
            counts.add(phones)
        return counts
    assert lang
    transcripts = [u.words for u in corpus.utterances if u.words is not None]
    return sample_phones(lang, transcripts, settings.phone_lm_order)
