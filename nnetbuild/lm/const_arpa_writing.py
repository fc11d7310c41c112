"""Writing Kaldi's `G.carpa`, whose form `const_arpa.py` describes."""

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError
from nnetbuild.io.objects import writing_object
from nnetbuild.io.writer import Writer
from nnetbuild.lm.const_arpa import ConstArpa

_HEAD_CELLS = 3  # A node's log probability, its back-off weight and its number of children.
_MOST_CELLS = 2**30  # Beyond this, a link could not hold the distance to a child.
_LONG_INTEGER = struct.Struct("<bq")


class NgramTree(NamedTuple):
    """N-grams, numbered order by order. The children of each are adjacent, and sorted by word.

    `backoffs` and `first_child` leave out the highest order, and the latter ends with the total.
    """

    words: Array  # The last of each n-gram.
    log_probabilities: Array
    backoffs: Array
    first_child: Array
    num_unigrams: int
    order: int
    start_word: int
    end_word: int
    unknown_word: int | None


def write_const_arpa(path: Path, tree: NgramTree) -> None:
    """Write a model that Kaldi and Vosk can rescore with."""
    cells, positions = _cells_of(tree)
    unigram_words = tree.words[: tree.num_unigrams]
    unigrams = np.zeros(unigram_words.max() + 1, np.int64)
    unigrams[unigram_words] = positions[: tree.num_unigrams] + 1
    facts = tree.start_word, tree.end_word, tree.unknown_word or -1, tree.order
    _write(path, facts, [cells], unigrams, far_nodes=unigrams[:0])


def add_unigrams(path: Path, words: Sequence[int], cost: float) -> None:
    """Rewrite a model with those of the words that it lacks, as unigrams of this cost."""
    model = ConstArpa(path)
    facts, cells, unigrams, far_nodes = model.stored()
    missing = np.array([word for word in words if not model.has_word(word)], np.int64)
    if not len(missing):
        return
    nodes = np.zeros((len(missing), _HEAD_CELLS), np.float32)
    nodes[:, 0] = -cost
    unigrams = np.pad(unigrams, (0, max(missing.max() + 1 - len(unigrams), 0)))
    unigrams[missing] = len(cells) + _HEAD_CELLS * np.arange(len(missing)) + 1
    _write(path, facts, [cells, nodes.ravel()], unigrams, far_nodes)


def _write(
    path: Path, facts: Sequence[int], cells: Sequence[Array], unigrams: Array, far_nodes: Array
) -> None:
    with writing_object(path) as writer:
        writer.token("<ConstArpaLm>")
        writer.token("<LmInfo>")
        for value in facts:
            writer.integer(value)
        writer.token("</LmInfo>")
        _write_array(writer, "LmStates", _LONG_INTEGER.pack(8, sum(map(len, cells))), *cells)
        _write_array(writer, "LmUnigram", struct.pack("<bi", 4, len(unigrams)), unigrams)
        _write_array(writer, "LmOverflow", struct.pack("<bi", 4, len(far_nodes)), far_nodes)
        writer.token("</ConstArpaLm>")


def _cells_of(tree: NgramTree) -> tuple[Array, Array]:
    """Return the cells, and where each n-gram's node starts in them if it has one."""
    count = len(tree.words)
    highest = count - len(tree.backoffs)
    backoffs = np.pad(tree.backoffs, (0, highest))
    num_children = np.pad(np.diff(tree.first_child), (0, highest))
    has_node = (num_children > 0) | (backoffs != 0)
    has_node[: tree.num_unigrams] = True
    sizes = has_node * (_HEAD_CELLS + 2 * num_children)
    if sizes.sum() > _MOST_CELLS:
        raise InputError("its G.carpa would exceed 4 GB; prune it, or give one that Kaldi made")
    positions = np.cumsum(sizes) - sizes

    cells = np.zeros(sizes.sum(), np.int32)
    probability_bits = tree.log_probabilities.view(np.int32)
    for cell, values in enumerate([probability_bits, backoffs.view(np.int32), num_children]):
        cells[positions[has_node] + cell] = values[has_node]

    children = np.arange(tree.num_unigrams, count)
    parents = np.repeat(np.arange(count), num_children)
    word_cells = positions[parents] + _HEAD_CELLS + 2 * (children - tree.first_child[parents])
    distances = positions[children] - positions[parents]
    cells[word_cells] = tree.words[children]
    cells[word_cells + 1] = np.where(
        has_node[children], 2 * distances + 1, probability_bits[children] & ~1
    )
    return cells, positions


def _write_array(writer: Writer, name: str, count: bytes, *pieces: Array) -> None:
    writer.token(f"<{name}>")
    writer.raw(count)
    for piece in pieces:
        writer.raw(piece.tobytes())
    writer.token(f"</{name}>")
