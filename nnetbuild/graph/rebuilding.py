"""Making further graphs for a finished model, from pronunciations and with no lang directory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from nnetbuild.graph.algorithms.lookahead import with_lookahead
from nnetbuild.graph.algorithms.self_loops import with_self_loops
from nnetbuild.graph.hclg import without_self_loops
from nnetbuild.graph.lexicon import disambiguated, disambiguation_symbols, lexicon_fst
from nnetbuild.hmm.context import Hmms
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.io.fst import ARC, Fst
from nnetbuild.io.lookahead_fst import LookaheadFst
from nnetbuild.lm.arpa import BACKOFF
from nnetbuild.text.lexicon import Pronunciation

Sounds = Mapping[int, Sequence[tuple[int, ...]]]  # The sequences of phones of each output label.

_SILENCE_PROBABILITY = 0.5
_SAMPLED_ARCS = 10_000
_ROUNDING = 1e-4


@dataclass(frozen=True)
class GraphBuilder:
    """Builds graphs for a model, whose optional silence is the phone `silence`."""

    hmms: Hmms
    silence: int
    self_loop_scale: float | None

    def hclg(self, sounds: Sounds, grammar: Fst) -> Fst:
        """Return HCLG for a grammar whose outputs are words, and 0 where it backs off."""
        backoff = int(max(max(sounds), grammar.arcs["output"].max(initial=0))) + 1
        arcs = grammar.arcs.copy()
        arcs["input"] = np.where(arcs["output"], arcs["output"], backoff)
        return self._finished(self._compiled(sounds, replace(grammar, arcs=arcs), backoff))

    def hcl(self, sounds: Sounds, final_label: int) -> LookaheadFst:
        """Return the graph of any words in any order, to compose with a grammar on demand."""
        loops = np.zeros(len(sounds), ARC)
        loops["input"] = loops["output"] = sorted(sounds)
        any_words = Fst(0, np.array([0, len(loops)]), loops, np.zeros(1, np.float32))
        graph = self._compiled(sounds, any_words, backoff=max(sounds) + 1)
        return with_lookahead(self._finished(_with_least_costs_first(graph)), final_label)

    def _compiled(self, sounds: Sounds, grammar: Fst, backoff: int) -> Fst:
        phones = self.hmms.transitions.topology.phones
        names = {phone: str(phone) for phone in phones}
        entries = [
            Pronunciation(str(label), tuple(names[phone] for phone in way))
            for label, ways in sounds.items()
            for way in ways
        ]
        entries = disambiguated(entries, names[self.silence])
        symbols = {
            name: n for n, name in enumerate(disambiguation_symbols(entries), max(phones) + 1)
        }
        lexicon = lexicon_fst(
            entries,
            {name: phone for phone, name in names.items()} | symbols,
            {str(label): label for label in sounds} | {BACKOFF: backoff},
            silence_phone=names[self.silence],
            silence_probability=_SILENCE_PROBABILITY,
            passes_backoff=True,
        )
        del entries
        return without_self_loops(lexicon, list(symbols.values()), grammar, self.hmms)

    def _finished(self, graph: Fst) -> Fst:
        transitions = self.hmms.transitions
        return with_self_loops(graph, transitions, transitions.costs(self.self_loop_scale))


def self_loop_scale_of(graph: Fst, transitions: TransitionModel) -> float | None:
    """Return the self-loop scale that a graph was made with, if its loops show it."""
    places = np.arange(0, len(graph.arcs), (len(graph.arcs) // _SAMPLED_ARCS) | 1)
    arcs = graph.arcs[places]
    unscaled = -transitions.log_probs[arcs["input"]]
    is_loop = transitions.is_self_loop[arcs["input"]] & (unscaled > 0)
    is_loop &= arcs["target"] == graph.first_arc.searchsorted(places, "right") - 1
    scales = arcs["cost"][is_loop] / unscaled[is_loop]
    return round(float(np.median(scales)), 3) if len(scales) else None


def either(first: Fst, second: Fst, costs: tuple[float, float]) -> Fst:
    """Return the graph whose paths are those of one or the other, with these further costs."""
    offsets = 1, 1 + first.num_states
    entries = np.zeros(2, ARC)
    entries["cost"] = costs
    entries["target"] = first.start + offsets[0], second.start + offsets[1]
    arcs = np.concatenate([entries, first.arcs, second.arcs])
    seam = len(entries) + len(first.arcs)
    arcs["target"][len(entries) : seam] += offsets[0]
    arcs["target"][seam:] += offsets[1]
    first_arc = np.concatenate([[0], first.first_arc[:-1] + len(entries), second.first_arc + seam])
    final_costs = np.concatenate(
        [[np.inf], first.final_costs, second.final_costs], dtype=np.float32
    )
    return Fst(0, first_arc, arcs, final_costs)


def _with_least_costs_first(graph: Fst) -> Fst:
    """Move costs so that each state's best way to the end is free. No cycle may be negative.

    Determinizing made an arc the cheaper the more words it begins, which looking ahead does too.
    """
    sources, targets, costs = graph.sources, graph.arcs["target"], graph.arcs["cost"]
    leaving = np.flatnonzero(np.diff(graph.first_arc))
    to_end = graph.final_costs.astype(np.float64)
    while True:
        best = np.minimum.reduceat(costs + to_end[targets], graph.first_arc[leaving])
        is_better = best < to_end[leaving] - _ROUNDING
        if not is_better.any():
            break
        to_end[leaving[is_better]] = best[is_better]
    arcs = graph.arcs.copy()
    arcs["cost"] += to_end[targets] - to_end[sources]
    final_costs = graph.final_costs - to_end + to_end[graph.start]
    return replace(graph, arcs=arcs, final_costs=final_costs.astype(np.float32))
