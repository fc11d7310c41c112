"""LF-MMI's numerator: the sequences of pdfs that fit one utterance."""

from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.io.fst import Fst

# An arc may be taken at the frames from `first` up to `end`.
TIMED_ARC = np.dtype([(name, "<i4") for name in ("source", "target", "pdf", "first", "end")])
_NO_END = 2**30


@dataclass(frozen=True)
class Numerator:
    """A graph without weights, in which each arc takes a frame. It starts at state 0.

    `arcs` holds `TIMED_ARC` records, sorted by source. `is_final` has shape (states,).
    """

    arcs: Array
    is_final: Array

    @classmethod
    def of(cls, graph: Fst, first: Array | int = 0, end: Array | int = _NO_END) -> "Numerator":
        """Convert a graph whose inputs are pdfs plus one, given the frames each arc may take."""
        renumbered = np.arange(graph.num_states)  # The start and state 0 swap their numbers.
        renumbered[0] = graph.start
        renumbered[graph.start] = 0
        arcs = np.empty(len(graph.arcs), TIMED_ARC)
        arcs["source"] = renumbered[graph.sources]
        arcs["target"] = renumbered[graph.arcs["target"]]
        arcs["pdf"] = graph.arcs["input"] - 1
        arcs["first"] = first
        arcs["end"] = end
        by_source = np.argsort(arcs["source"], kind="stable")
        return cls(arcs[by_source], np.isfinite(graph.final_costs)[renumbered])

    def fitted(self, frames: int) -> "Numerator":
        """Limit each arc to the frames at which a path of this length can take it."""
        arcs = self.arcs.copy()
        is_usable = narrow_frames(arcs, self.is_final, frames)
        if not is_usable.any():
            raise InputError(f"its {frames} output frames are too few for its transcript")
        return Numerator(arcs[is_usable], self.is_final)

    @property
    def frames(self) -> int:
        """The length of the paths of a numerator that has been fitted."""
        return int(self.arcs["end"].max())

    def chunk(self, start: int, length: int) -> "Numerator":
        """Return some frames of a fitted numerator. Paths begin and end wherever they are then."""
        if start == 0 and length >= self.frames:
            return self
        arcs, is_final = _chunk(self.arcs, len(self.is_final), start, length)
        return Numerator(arcs, is_final)

    def packed(self) -> Array:
        """Return one vector of integers: the number of states, `is_final`, and the arcs."""
        return np.concatenate([[len(self.is_final)], self.is_final, self.arcs.view("<i4")])

    @classmethod
    def unpacked(cls, values: Array) -> "Numerator":
        """Return the numerator that was `packed` as these values."""
        arcs_start = 1 + values[0]
        is_final = values[1:arcs_start].astype(bool)
        return cls(values[arcs_start:].astype("<i4").view(TIMED_ARC), is_final)


@compiled
def _chunk(all_arcs: Array, num_states: int, start: int, length: int) -> tuple[Array, Array]:
    """Return the arcs and the `is_final` of a chunk, which has a new start state."""
    arcs = all_arcs[(all_arcs["end"] > start) & (all_arcs["first"] < start + length)]
    is_used = np.zeros(num_states, np.int32)
    for arc in arcs:
        is_used[arc["source"]] = 1
        is_used[arc["target"]] = 1
    renumbered = np.cumsum(is_used)  # From 1, which leaves 0 for the start.

    is_final = np.zeros(renumbered[-1] + 1, np.bool_)
    for arc in arcs:
        arc["source"] = renumbered[arc["source"]]
        arc["target"] = renumbered[arc["target"]]
        arc["first"] = max(arc["first"] - start, 0)
        arc["end"] = min(arc["end"] - start, length)
        if arc["end"] == length:
            is_final[arc["target"]] = True

    # The start gets a copy of each arc that can take the first frame, but no two alike.
    chunk = np.empty(2 * len(arcs), arcs.dtype)
    num_entries = 0
    for arc in arcs:
        if arc["first"] == 0 and not _has_arc(chunk[:num_entries], arc["target"], arc["pdf"]):
            chunk[num_entries] = arc
            chunk[num_entries]["source"] = 0
            chunk[num_entries]["end"] = 1
            num_entries += 1
    for index, arc in enumerate(arcs):
        chunk[num_entries + index] = arc
    return chunk[: num_entries + len(arcs)], is_final


@compiled
def _has_arc(arcs: Array, target: int, pdf: int) -> bool:
    for arc in arcs:  # noqa: SIM110 (numba cannot compile a generator expression)
        if arc["target"] == target and arc["pdf"] == pdf:
            return True
    return False


@compiled
def narrow_frames(arcs: Array, is_final: Array, frames: int) -> Array:
    """Limit each arc in place to the frames at which a whole path of this length can take it.

    Return which arcs still have any frame, (arcs,).
    """
    num_states = len(is_final)
    is_reached = np.zeros((frames + 1, num_states), np.bool_)
    is_reached[0, 0] = True
    for frame in range(frames):
        for arc in arcs:
            if arc["first"] <= frame < arc["end"] and is_reached[frame, arc["source"]]:
                is_reached[frame + 1, arc["target"]] = True

    first = np.zeros(len(arcs), np.int32)
    end = np.zeros(len(arcs), np.int32)
    can_finish = is_final.copy()  # After the frame in hand.
    for frame in range(frames - 1, -1, -1):
        could_finish_before = np.zeros(num_states, np.bool_)
        for index, arc in enumerate(arcs):
            is_allowed = arc["first"] <= frame < arc["end"]
            if is_allowed and is_reached[frame, arc["source"]] and can_finish[arc["target"]]:
                could_finish_before[arc["source"]] = True
                first[index] = frame
                end[index] = max(end[index], frame + 1)
        can_finish = could_finish_before

    for index, arc in enumerate(arcs):
        arc["first"] = first[index]
        arc["end"] = end[index]
    is_usable: Array = first < end
    return is_usable
