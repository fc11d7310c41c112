"""From the search's lattice to a word lattice, which keeps the best path of each sentence.

This is determinization by subsets (see `subsets.py`), in order of regret: how much more than the
best sentence the best one through an arc costs. So it can stop at any time, and then has all
the sentences of a narrower beam.
"""

import heapq
import itertools
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.search import subsets
from nnetbuild.search.buffers import with_room
from nnetbuild.search.lattice import LATTICE_ARC, Lattice
from nnetbuild.search.word_lattice import END, WORD_ARC, WordLattice

# A word lattice can be exponentially larger than the search's, so the work has a limit. Its unit is
# a look at one arc of the search's lattice, which leaves at most 32 bytes behind.
_LEAST_WORK_LIMIT = 20_000_000
_WORK_LIMIT_PER_ARC = 20
_WORK_OF_A_WORD_ARC = 100
_ROUNDING_MARGIN = 1e-4


class Determinized(NamedTuple):
    """A word lattice, and the beam within which it has every sentence."""

    lattice: WordLattice
    beam: float


def determinize(
    lattice: Lattice, acoustic_scale: float, beam: float, work_limit: int | None = None
) -> Determinized:
    """Return the word lattice of the sentences that cost at most `beam` more than the best.

    It has some dearer ones too, where they are made of the same arcs. If the work would pass its
    limit, which by default grows in step with the lattice, the beam is narrowed.
    """
    if work_limit is None:
        work_limit = _LEAST_WORK_LIMIT + _WORK_LIMIT_PER_ARC * len(lattice.arcs)
    builder = _Builder(_workspace(lattice, acoustic_scale), beam)
    while builder.pending and builder.work < work_limit:
        builder.follow(heapq.heappop(builder.pending))
    reached_beam = min(beam, builder.pending[0].regret) if builder.pending else beam
    return Determinized(builder.word_lattice(), reached_beam)


class _PendingArc(NamedTuple):
    """A word that can follow a state. The first two fields order the arcs."""

    regret: float
    serial_number: int
    source: int
    word: int
    frame: int
    paths: Array  # Those of the source's subset, after they have taken the word.


class _Builder:
    """A word lattice under way, in which every state already lies on a whole path."""

    def __init__(self, space: subsets.Workspace, beam: float) -> None:
        self.pending: list[_PendingArc] = []  # A heap.
        self.work = 0
        self._space = space
        self._beam = beam + _ROUNDING_MARGIN
        self._num_nodes = 1
        self._serial_numbers = itertools.count()
        self._state_of_digest: dict[np.uint64, int] = {}
        self._frames_before: list[int] = []  # By state, the transition-ids on any path to it.
        self._arcs: list[tuple[int, int, int, float, float, int, int, int]] = []
        self._id_runs: list[Array] = []
        self._num_ids = 0

        # Nothing leads to the start, so its subset keeps all of its costs and transition-ids.
        empty_path = np.zeros(1, subsets.PATH)
        self.follow(self._add_state(self._closed(empty_path), frames_before=0, regret=0.0))

    def follow(self, arc: _PendingArc | None) -> None:
        """Add an arc, and the best way on from it as far as a state that is there already."""
        while arc:
            arc = self._add_arc(arc)

    def word_lattice(self) -> WordLattice:
        """Return what has been built."""
        return WordLattice.of(np.array(self._arcs, WORD_ARC), np.concatenate(self._id_runs))

    def _add_arc(self, arc: _PendingArc) -> _PendingArc | None:
        """Add an arc. If its target is new, return the best arc from there."""
        old_num_nodes = self._num_nodes
        subset = self._closed(arc.paths)
        first_frame = self._frames_before[arc.source]
        graph, acoustic, transition_ids, digest = subsets.split_off_common(
            subset, self._space.nodes, self._space.acoustic_scale, first_frame
        )
        num_states = len(self._frames_before)
        target = self._state_of_digest.setdefault(digest, num_states)

        first_id = self._num_ids
        self._num_ids += len(transition_ids)
        self._id_runs.append(transition_ids)
        self._arcs.append(
            (arc.source, target, arc.word, graph, acoustic, arc.frame, first_id, self._num_ids)
        )
        self.work += len(transition_ids)
        if target < num_states:
            self._num_nodes = old_num_nodes  # No path that is kept has the new ones.
            return None
        return self._add_state(subset, first_frame + len(transition_ids), arc.regret)

    def _closed(self, paths: Array) -> Array:
        """Return the subset that some paths lead to without a further word."""
        space = self._space
        needed = self._num_nodes + len(space.best_paths)
        if needed > len(space.nodes):
            self._space = space._replace(nodes=with_room(space.nodes, needed, self._num_nodes))
        subset, self._num_nodes, num_seen = subsets.close_subset(
            self._space, paths, self._num_nodes
        )
        self.work += num_seen
        return subset

    def _add_state(self, subset: Array, frames_before: int, regret: float) -> _PendingArc | None:
        """Add a state and return its best arc, if it has any. The others join the pending ones."""
        state = len(self._frames_before)
        self._frames_before.append(frames_before)
        choices, paths = subsets.next_words(self._space, subset, max(self._beam - regret, 0.0))
        self.work += len(paths) + _WORK_OF_A_WORD_ARC * len(choices)
        best_arc = None
        for added_regret, word, frame, first_path, end_path in choices.tolist():
            arc = _PendingArc(
                regret=regret + added_regret,
                serial_number=next(self._serial_numbers),
                source=state,
                word=word,
                frame=frame,
                paths=paths[first_path:end_path],
            )
            if best_arc is None and added_regret == 0:
                best_arc = arc
            else:
                heapq.heappush(self.pending, arc)
        return best_arc


def _workspace(lattice: Lattice, acoustic_scale: float) -> subsets.Workspace:
    """Return the lattice with its final costs as arcs, which take `END` to a new last state."""
    last_state = len(lattice.final_costs)
    final_states = np.flatnonzero(lattice.final_costs < np.inf)
    endings = np.zeros(len(final_states), LATTICE_ARC)
    endings["source"] = final_states
    endings["target"] = last_state
    endings["output"] = END
    endings["graph"] = lattice.final_costs[final_states]

    arcs = lattice.arcs.copy()
    arcs["output"][arcs["output"] == 0] = subsets.NO_WORD
    arcs = np.insert(arcs, lattice.first_arcs()[final_states], endings)
    ended = Lattice(arcs, np.append(np.full(last_state, np.inf), 0.0))

    best_paths = np.zeros(last_state + 1, subsets.PATH)
    best_paths["state"] = subsets.UNREACHED
    return subsets.Workspace(
        arcs=arcs,
        first_arc=ended.first_arcs(),
        costs_to_end=ended.costs_to_end(ended.costs(acoustic_scale)),
        acoustic_scale=float(acoustic_scale),
        best_paths=best_paths,
        nodes=np.zeros(1, subsets.NODE),  # Only the root, the alignment that has no frames.
    )
