"""H: a graph from transition-ids to HMMs, which spells out each as a lexicon spells a word."""

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.graph.expansion import with_hmms
from nnetbuild.hmm.context import Hmms, Window
from nnetbuild.hmm.topology import NO_PDF
from nnetbuild.hmm.tree import PDF_CLASS, Split, Table, Tree
from nnetbuild.io.fst import Fst

_SYMBOL: Window = ()  # In place of a window, for a disambiguation symbol.


def hmm_lexicon(hmms: Hmms, first_window: int, windows: Array) -> tuple[Fst, Array]:
    """Return H without self-loops, and its output for each label of a graph in context.

    Label `first_window + i` stands for `windows[i]`. Windows with the same HMM get the same
    output. The lower labels are kept, and their inputs are above all transition-ids.
    """
    examples, hmm_of_window = _distinct_hmms(hmms, windows)
    meanings = [_SYMBOL] * first_window + [tuple(window) for window in windows[examples].tolist()]
    loops = [(0, 0, label, label, 0.0) for label in range(1, len(meanings))]
    lexicon = with_hmms(Fst.from_arcs(loops, {0: 0.0}), meanings, hmms)
    outputs = np.concatenate([np.arange(first_window), first_window + hmm_of_window])
    return lexicon, outputs.astype(np.int32)


def _distinct_hmms(hmms: Hmms, windows: Array) -> tuple[Array, Array]:
    """Return the index of a window for each HMM, and the index of each window's HMM."""
    states = [state for hmm in hmms.transitions.topology.hmms for state in hmm]
    classes = {state.forward_class for state in states} | {
        state.self_loop_class for state in states
    }
    phones = windows[:, hmms.tree.centre]
    _, examples, groups = np.unique(phones, return_index=True, return_inverse=True)
    for pdf_class in sorted(classes - {NO_PDF}):
        keys = (groups.astype(np.int64) << 32) + _pdfs(hmms.tree, windows, pdf_class)
        _, examples, groups = np.unique(keys, return_index=True, return_inverse=True)
    return examples, groups


def _pdfs(tree: Tree, windows: Array, pdf_class: int) -> Array:
    """Return `tree.pdf` of each of the windows, (windows, width), or `NO_PDF` where it has none."""
    pdfs = np.full(len(windows), NO_PDF)
    pending = [(tree.root, np.arange(len(windows)))]
    while pending:
        node, rows = pending.pop()
        if not isinstance(node, Split | Table):
            pdfs[rows] = NO_PDF if node is None else node
            continue
        if not len(rows):
            continue
        values = np.full(len(rows), pdf_class) if node.key == PDF_CLASS else windows[rows, node.key]
        if isinstance(node, Split):
            is_yes = np.isin(values, list(node.values))
            pending += [(node.yes, rows[is_yes]), (node.no, rows[~is_yes])]
        else:
            listed = np.unique(values[values < len(node.entries)])
            pending += [(node.entries[value], rows[values == value]) for value in listed]
    return pdfs
