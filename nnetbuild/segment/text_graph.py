"""The graph of a long text, which a path may leave at any word and join again at any other.

The words follow each other as in a forced alignment. Beside them is one more state, the hub, which
takes any sound. It stands where a pause could, after every word and before every word.
"""

import math
from collections.abc import Sequence

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.graph.any_sound import AnySound, arcs_to
from nnetbuild.graph.expansion import with_hmms, with_self_loops
from nnetbuild.graph.operations import Transducer
from nnetbuild.hmm.context import Hmms, Window
from nnetbuild.io.fst import Arc, Fst

Spellings = Sequence[Sequence[int]]  # The ways to say a word, in phones. An unknown word has none.

# The output label of each phone says what it belongs to: the hub, a pause, or word number n.
HUB, PAUSE, FIRST_WORD = 1, 2, 3

_LEAVING_COST = 8.0
_JOINING_COST = 4.0  # Beyond that of choosing among all words.


def cost_of_a_jump(num_words: int) -> float:
    """Return what it costs a path to go through the hub."""
    return _LEAVING_COST + _JOINING_COST + math.log(num_words)


def text_graph(words: Sequence[Spellings], hmms: Hmms, pause: int, any_sound: AnySound) -> Fst:
    """Return the graph over the transition-ids of `any_sound`, without their costs."""
    contexts, windows = _in_context(_phone_graph(words, pause), hmms)
    labels = contexts.arcs["output"]
    follows_pause = np.isin(contexts.sources, contexts.arcs["target"][labels == PAUSE])
    # The hub will lead to these arcs, so they keep a mark while the states are numbered anew.
    labels[follows_pause] += np.where(labels[follows_pause] >= FIRST_WORD, len(words), 0)
    no_costs = np.zeros(hmms.transitions.num_ids + 1)
    graph = with_self_loops(with_hmms(contexts, windows, hmms), hmms.transitions, no_costs)
    is_entrance = graph.arcs["output"] >= FIRST_WORD + len(words)
    graph.arcs["output"][is_entrance] -= len(words)
    graph = _with_hub(graph, is_entrance, any_sound, cost_of_a_jump(len(words)) - _LEAVING_COST)

    unknown = [FIRST_WORD + number for number, spellings in enumerate(words) if not spellings]
    is_unknown = np.isin(graph.arcs["output"], unknown)
    return any_sound.with_detours(graph, graph.sources[is_unknown], graph.arcs[is_unknown])


def _phone_graph(words: Sequence[Spellings], pause: int) -> Fst:
    """Return the phones of the words, with optional pauses. An unknown word is a pause for now."""
    # State 2n is before word n and its pause, and 2n + 1 is between them.
    arcs: list[Arc] = [(2 * n, 2 * n + 1, pause, PAUSE, 0.0) for n in range(len(words) + 1)]
    last_state = 2 * len(words) + 1
    for number, spellings in enumerate(words):
        for phones in spellings or [(pause,)]:
            sources = [2 * number, 2 * number + 1]
            targets = [*range(last_state + 1, last_state + len(phones)), 2 * number + 2]
            last_state += len(phones) - 1
            for phone, target in zip(phones, targets, strict=True):
                arcs += [(source, target, phone, FIRST_WORD + number, 0.0) for source in sources]
                sources = [target]
    return Fst.from_arcs(arcs, dict.fromkeys([2 * len(words), 2 * len(words) + 1], 0.0))


def _in_context(phones: Fst, hmms: Hmms) -> tuple[Fst, list[Window]]:
    """Return the graph over windows, with each output label on the window of its own phone."""
    tree = hmms.tree
    contexts, windows = Transducer.of(phones).in_context(tree.width, tree.centre)
    graph = contexts.arrays()
    for _ in range(tree.width - tree.centre - 1):  # A window comes only after its last phone.
        waiting = np.zeros(graph.num_states, np.int32)
        waiting[graph.arcs["target"]] = graph.arcs["output"]
        graph.arcs["output"] = waiting[graph.sources]
    return graph, windows


def _with_hub(graph: Fst, is_entrance: Array, any_sound: AnySound, joining_cost: float) -> Fst:
    """Add the hub, and a new start from which it and the first word cost nothing."""
    hub, start = graph.num_states, graph.num_states + 1
    exits = np.unique(graph.sources[graph.arcs["output"] == PAUSE])
    entrances = graph.arcs[is_entrance]
    entrances["cost"] += joining_cost
    arcs_by_source = [
        (graph.sources, graph.arcs),
        (exits, arcs_to(np.full(len(exits), hub), any_sound.label, HUB, _LEAVING_COST)),
        (np.full(len(entrances), hub), entrances),
        ([hub], arcs_to(np.array([hub]), any_sound.label)),
        ([start], arcs_to(np.array([hub]), any_sound.label, HUB)),
        ([start], arcs_to(np.array([graph.start]))),
    ]
    sources, arcs = map(np.concatenate, zip(*arcs_by_source, strict=True))
    return Fst.from_arrays(start, sources, arcs, np.append(graph.final_costs, [0, np.inf]))
