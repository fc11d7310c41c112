"""A word lattice, which Kaldi calls a `CompactLattice`: one path for each sequence of words."""

import itertools
import struct
from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.io.fst import vector_header
from nnetbuild.search.decoder import Hypothesis
from nnetbuild.search.lattice import Lattice, Sentence

WORD_ARC = np.dtype(
    [
        ("source", "<i4"),
        ("target", "<i4"),
        ("output", "<i4"),  # The word.
        ("graph", "<f4"),
        ("acoustic", "<f4"),  # It is not scaled.
        ("frame", "<i4"),  # Where the graph has the word's label, which is only near the word.
        ("first_id", "<i8"),  # The arc's part of the lattice's `transition_ids`.
        ("end_id", "<i8"),
    ]
)
END = 0  # In place of the word, on an arc that ends a sentence.

# As Kaldi stores the parts of a state. The transition-ids follow their weight.
_WEIGHT = struct.Struct("<ffi")  # The graph cost, the acoustic cost, the number of transition-ids.
_NUM_ARCS = struct.Struct("<q")
_LABELS = struct.Struct("<ii")
_TARGET = struct.Struct("<i")
_NOT_FINAL = _WEIGHT.pack(np.inf, np.inf, 0)


@dataclass(frozen=True)
class WordLattice(Lattice):
    """A lattice of `WORD_ARC` records, in which no two arcs of a state have the same word.

    Every path ends with an arc that has `END` for its word and leads to the last state, the only
    final one. The transition-ids along a path are its alignment, but those of one arc need not
    be those of its word.
    """

    transition_ids: Array

    @classmethod
    def of(cls, arcs: Array, transition_ids: Array) -> "WordLattice":
        """Return the lattice of arcs in any order, whose states all lie on paths from state 0."""
        final_costs = np.full(arcs["target"].max() + 1, np.inf)
        final_costs[arcs["target"][arcs["output"] == END]] = 0
        lattice = Lattice.from_unsorted(arcs, final_costs)
        return cls(lattice.arcs, lattice.final_costs, transition_ids)

    def to_bytes(self) -> bytes:
        """Return the lattice as Kaldi stores a `CompactLattice` in a binary table.

        Kaldi has no last state: an arc that ends a sentence is its source's final weight.
        """
        id_bytes = self.transition_ids.astype("<i4").tobytes()
        arcs = self.arcs[["target", "output", "graph", "acoustic", "first_id", "end_id"]].tolist()
        num_states = len(self.final_costs) - 1
        pieces = [vector_header(b"compactlattice44", 0, num_states)]
        for first_arc, end_arc in itertools.pairwise(self.first_arcs()[:-1].tolist()):
            final_weight = _NOT_FINAL
            stored_arcs = []
            for target, word, graph, acoustic, first_id, end_id in arcs[first_arc:end_arc]:
                weight = _WEIGHT.pack(graph, acoustic, end_id - first_id)
                weight += id_bytes[4 * first_id : 4 * end_id]
                if word == END:
                    final_weight = weight
                else:
                    stored_arcs.append(_LABELS.pack(word, word) + weight + _TARGET.pack(target))
            pieces += [final_weight, _NUM_ARCS.pack(len(stored_arcs)), *stored_arcs]
        return b"".join(pieces)

    def path_of(self, words: tuple[int, ...]) -> Array:
        """Return the arcs of a sentence that the lattice has, (words + 1,)."""
        first_arc = self.first_arcs()
        path = []
        state = 0
        for word in (*words, END):
            choices = self.arcs["output"][first_arc[state] : first_arc[state + 1]]
            path.append(first_arc[state] + choices.tolist().index(word))
            state = self.arcs["target"][path[-1]]
        return self.arcs.take(path)

    def alignment_of(self, path: Array) -> Array:
        """Return the transition-ids of a path's arcs, (frames,)."""
        return np.concatenate(
            [self.transition_ids[arc["first_id"] : arc["end_id"]] for arc in path]
        )

    def best_hypothesis(self, acoustic_scale: float, *, is_complete: bool) -> Hypothesis:
        """Return the cheapest path, as a search would give it, with this lattice."""
        [sentence] = self.best(self.costs(acoustic_scale), 1)
        return self.hypothesis_of(sentence, is_complete=is_complete)

    def hypothesis_of(self, sentence: Sentence, *, is_complete: bool) -> Hypothesis:
        """Return one of the lattice's sentences, as a search would give it, with this lattice."""
        path = self.path_of(sentence.words)
        return Hypothesis(
            words=list(sentence.words),
            alignment=self.alignment_of(path),
            cost=sentence.cost,
            is_complete=is_complete,
            word_frames=np.maximum.accumulate(path["frame"][:-1]).tolist(),
            lattice=self,
        )
