"""LF-MMI's numerator: the sequences of pdfs that fit one utterance."""

from dataclasses import dataclass

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.errors import InputError
from nnetbuild.io.fst import Fst

# An arc may be taken at the frames from `first` up to `end`.
TIMED_ARC = np.dtype([(name, "<i4") for name in ("source", "target", "pdf", "first", "end")])
ANY_TIME = 2**30


@dataclass(frozen=True)
class Numerator:
    """A graph without weights. It starts at state 0, and its arcs are sorted by source."""

    arcs: Array
    is_final: Array

    @classmethod
    def of(cls, graph: Fst, first: Array | int = 0, end: Array | int = ANY_TIME) -> "Numerator":
        """From a graph whose inputs are pdfs plus one, with the frames that each arc may take."""
        numbers = np.arange(graph.num_states)
        numbers[[0, graph.start]] = graph.start, 0
        arcs = np.empty(len(graph.arcs), TIMED_ARC)
        arcs["source"], arcs["target"] = numbers[graph.sources], numbers[graph.arcs["target"]]
        arcs["pdf"], arcs["first"], arcs["end"] = graph.arcs["input"] - 1, first, end
        order = np.argsort(arcs["source"], kind="stable")
        return cls(arcs[order], np.isfinite(graph.final_costs)[numbers])

    def fitted(self, frames: int) -> "Numerator":
        """With each arc limited to the frames at which a path of this length can take it."""
        arcs = self.arcs.copy()
        if not (usable := narrow(arcs, self.is_final, frames)).any():
            raise InputError(f"its {frames} output frames are too few for its transcript")
        return Numerator(arcs[usable], self.is_final)

    @property
    def frames(self) -> int:
        """Of a numerator that has been fitted."""
        return int(self.arcs["end"].max())

    def chunk(self, start: int, length: int) -> "Numerator":
        """Some frames of a fitted numerator. Paths begin and end wherever they may be then."""
        if not start and length >= self.frames:
            return self
        return Numerator(*_chunk(self.arcs, len(self.is_final), start, length))

    def packed(self) -> Array:
        return np.concatenate([[len(self.is_final)], self.is_final, self.arcs.view("<i4")])

    @classmethod
    def unpacked(cls, values: Array) -> "Numerator":
        end = 1 + values[0]
        return cls(values[end:].astype("<i4").view(TIMED_ARC), values[1:end].astype(bool))


@compiled
def _chunk(whole: Array, states: int, start: int, length: int) -> tuple[Array, Array]:
    arcs, is_used = (
        whole[(whole["end"] > start) & (whole["first"] < start + length)],
        np.zeros(states, np.int32),
    )
    for arc in arcs:
        is_used[arc["source"]] = is_used[arc["target"]] = 1
    numbers = np.cumsum(is_used)  # From 1, since the start is new.
    is_final = np.zeros(numbers[-1] + 1, np.bool_)
    chunk, entries = np.empty(2 * len(arcs), arcs.dtype), 0
    for arc in arcs:
        arc["source"], arc["target"] = numbers[arc["source"]], numbers[arc["target"]]
        arc["first"], arc["end"] = max(arc["first"] - start, 0), min(arc["end"] - start, length)
        is_final[arc["target"]] |= arc["end"] == length
        is_entry = arc["first"] == 0
        for other in chunk[: entries if is_entry else 0]:
            is_entry &= other["target"] != arc["target"] or other["pdf"] != arc["pdf"]
        if is_entry:
            chunk[entries] = arc
            chunk[entries]["source"], chunk[entries]["end"] = 0, 1
            entries += 1
    for index, arc in enumerate(arcs):
        chunk[entries + index] = arc
    return chunk[: entries + len(arcs)], is_final


@compiled
def narrow(arcs: Array, is_final: Array, frames: int) -> Array:
    """Limit the arcs' frames in place, and return which arcs still have any."""
    reached = np.zeros((frames + 1, len(is_final)), np.bool_)
    reached[0, 0] = True
    for frame in range(frames):
        for arc in arcs:
            if arc["first"] <= frame < arc["end"] and reached[frame, arc["source"]]:
                reached[frame + 1, arc["target"]] = True
    first, end = np.zeros(len(arcs), np.int32), np.zeros(len(arcs), np.int32)
    finishes = is_final.copy()
    for frame in range(frames - 1, -1, -1):
        earlier = np.zeros(len(is_final), np.bool_)
        for index, arc in enumerate(arcs):
            allowed = arc["first"] <= frame < arc["end"]
            if allowed and reached[frame, arc["source"]] and finishes[arc["target"]]:
                earlier[arc["source"]] = True
                first[index], end[index] = frame, max(end[index], frame + 1)
        finishes = earlier
    for index, arc in enumerate(arcs):
        arc["first"], arc["end"] = first[index], end[index]
    usable: Array = first < end
    return usable
