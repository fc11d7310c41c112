"""Graphs from transition-ids to words: for decoding, and for aligning one transcript."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nnetbuild.errors import InputError, located
from nnetbuild.graph.lang import Lang
from nnetbuild.graph.operations import Transducer
from nnetbuild.graph.settings import GraphSettings
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.atomic import copy_present
from nnetbuild.io.fst import Arc, Fst, read_fst, write_fst
from nnetbuild.io.reader import Array


def hmm_transducer(transitions: TransitionModel, lang: Lang, costs: Array) -> Transducer:
    """H, with self-loops: transition-ids to phones. It also removes disambiguation symbols.

    As in Kaldi, a state's self-loops come after the transition that leaves it. So FST state i
    stands for "transition-id i was just taken", and state 0 for "between phones".
    """
    if not transitions.is_context_independent:
        raise InputError(
            "the model has phonetic context, and building graphs for such models is not "
            "supported yet; use the HCLG.fst and ali.*.gz that Kaldi made with it"
        )
    if transitions.topology.phones != lang.topology.phones:
        raise InputError(f"the model's phones are not those of {lang.directory}")
    leaving: dict[tuple[int, int], list[int]] = {state[:2]: [] for state in transitions.states}
    self_loops = {}
    for label in range(1, transitions.num_ids + 1):
        state = transitions.states[transitions.state_of[label] - 1][:2]
        if transitions.is_self_loop[label]:
            self_loops[state] = label
        else:
            leaving[state].append(label)

    arcs: list[Arc] = [(0, 0, 0, symbol, 0.0) for symbol in lang.disambiguation]
    for (phone, hmm_state), labels in leaving.items():
        loop = self_loops.get((phone, hmm_state))
        for label in labels:
            if hmm_state == 0:
                arcs.append((0, label, label, phone, costs[label]))
            if loop:
                arcs.append((label, label, loop, 0, costs[loop]))
            following = leaving.get((phone, transitions.target_of[label]))
            if following is None:
                arcs.append((label, 0, 0, 0, 0.0))
            else:
                arcs += [(label, after, after, 0, costs[after]) for after in following]
    return Transducer.of(Fst.from_arcs(arcs, {0: 0.0})).sorted_by_output()


def make_graph(lang: Lang, model: Path, directory: Path, settings: GraphSettings) -> None:
    transitions = TransitionModel.load(model)
    if not (lang.directory / "G.fst").exists():
        raise InputError("there is no G.fst; give --lm to 'nnetbuild lang'", lang.directory)
    with located(model):
        hmms = hmm_transducer(transitions, lang, transitions.costs(settings.self_loop_scale))
    lexicon, grammar = (
        Transducer.of(read_fst(lang.directory / name)) for name in ("L_disambig.fst", "G.fst")
    )
    with located(lang.directory):
        words = lexicon.sorted_by_output().compose(grammar)
        if words.is_empty:
            raise InputError("the lexicon can say no sentence of the grammar")
        write_fst(directory / "HCLG.fst", hmms.compose(words.optimized()).arrays())
    copy_present(("words.txt", "phones.txt"), lang.directory, directory)


class TranscriptGraphs:
    """Graphs for forced alignment. They carry no transition costs: the search adds those."""

    def __init__(self, lang: Lang, transitions: TransitionModel) -> None:
        self._lang = lang
        self._hmms = hmm_transducer(transitions, lang, np.zeros(transitions.num_ids + 1))
        self._lexicon = Transducer.of(read_fst(lang.directory / "L.fst")).sorted_by_output()

    def __call__(self, words: Sequence[str]) -> Fst:
        phones = self._lexicon.compose(Transducer.linear(self._lang.encode(words)))
        if phones.is_empty:
            raise InputError("the transcript has a symbol with no pronunciation, such as <s>")
        return self._hmms.compose(phones).arrays()
