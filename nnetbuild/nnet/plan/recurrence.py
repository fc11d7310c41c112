"""Running a recurrence.

Frames are computed in rounds, each as soon as those that it reads are ready. So a cycle with a
delay of 3 advances three frames at once, in whichever direction it runs. All that comes from
outside the cycle is read beforehand, and an affine layer multiplies it beforehand too.
"""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.config.descriptors import Term
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.components.spliced_product import RecurrentAffine
from nnetbuild.nnet.graph.availability import Availability, Summand
from nnetbuild.nnet.graph.frames import Frames, Piece, Selection, as_array, join, simplified
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode
from nnetbuild.nnet.plan.lowering import Action, Step
from nnetbuild.nnet.plan.reading import PartReader, summands_of

Cell = tuple[str, int]  # A value at one frame.
Results = Mapping[str, list[Tensor]]  # By value: what each of its rounds gave.


class _Run(NamedTuple):
    """Consecutive rows of one round's result, or zeros if the round is -1."""

    round: int
    start: int
    length: int


class Memory:
    """What the recurrences of one piece of a long input hand on to those of the next.

    The next piece starts early. Where it overlaps, its own values are replaced by the true ones.
    """

    def __init__(self, piece_frames: int) -> None:
        self._shift = piece_frames
        self._known: dict[Cell, Tensor] = {}
        self._next: dict[Cell, Tensor] = {}

    def exchange(self, name: str, frames: Frames, values: Tensor) -> Tensor:
        times = as_array(frames).tolist()
        if any((name, t) in self._known for t in times):
            rows = zip(times, values, strict=True)
            values = torch.stack([self._known.get((name, t), row) for t, row in rows])
        for row, t in enumerate(times):
            if 2 * t >= self._shift:
                self._next[name, t - self._shift] = values[row]
        return values

    def advance(self) -> None:
        self._known, self._next = self._next, {}


class Recurrence:
    def __init__(
        self,
        steps: Sequence[Step],
        needed: Mapping[str, Frames],
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self.steps = steps
        self.exported: set[str] = set()  # The values that anything outside reads.
        rounds: dict[str, list[list[int]]] = defaultdict(list)
        rows: dict[Cell, tuple[int, int]] = {}
        self._schedule: list[tuple[str, int]] = []
        for name, frames in _rounds(steps, needed, availability):
            self._schedule.append((name, len(rounds[name])))
            rows |= {(name, t): (len(rounds[name]), row) for row, t in enumerate(frames)}
            rounds[name].append(frames)
        self._members = {
            step.value: _Member(step, rounds, rows, held, availability) for step in steps
        }
        self.sources = [source for member in self._members.values() for source in member.sources]

    def run(
        self,
        components: Mapping[str, Component[Any]],
        values: Mapping[str, Tensor],
        like: Tensor,
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        results: dict[str, list[Tensor]] = {name: [] for name in self._members}
        compute = {
            name: member.prepare(components, values, results, like)
            for name, member in self._members.items()
        }
        for name, number in self._schedule:
            result = compute[name](number)
            if memory:
                result = memory.exchange(name, self._members[name].frames[number], result)
            results[name].append(result)
        return {
            name: join([member.in_time_order.pick(torch.cat(results[name]))])
            for name, member in self._members.items()
            if name in self.exported
        }


def _rounds(
    steps: Sequence[Step], needed: Mapping[str, Frames], availability: Availability | None
) -> list[tuple[str, list[int]]]:
    names = {step.value for step in steps}
    sources: dict[Cell, list[Cell]] = {}
    for step in steps:
        frames = as_array(needed[step.value])
        sources |= {(step.value, t): [] for t in frames.tolist()}
        for part in step.parts:
            for term, where in summands_of(part, frames, availability):
                if isinstance(term, Term) and term.node in names:
                    for t in (frames if where is None else frames[where]).tolist():
                        sources[step.value, t].append((term.node, term.frame(t)))
    sorter = graphlib.TopologicalSorter(sources)
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        name, frame = error.args[1][0]
        raise InputError(
            f"frame {frame} of {quoted(name)} depends on itself: the offsets around its "
            "recurrence must all lead one way",
            steps[0].node.place,
        ) from None
    rounds: list[tuple[str, list[int]]] = []
    while ready := sorter.get_ready():
        by_name = defaultdict(list)
        for name, frame in sorted(ready):
            by_name[name].append(frame)
        rounds += by_name.items()
        sorter.done(*ready)
    return rounds


class _Member:
    """One step of a recurrence. Its frames are kept in the order of its rounds."""

    def __init__(
        self,
        step: Step,
        rounds: Mapping[str, list[list[int]]],
        rows: Mapping[Cell, tuple[int, int]],
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self._step, self._dims = step, step.dims
        own = rounds[step.value]
        self.frames = [simplified(np.array(frames)) for frames in own]
        self._sizes = [len(frames) for frames in own]
        order = np.concatenate(own)
        self.in_time_order = Selection(range(len(order)), np.argsort(order))
        self._outside: list[PartReader | None] = []
        self._inside: list[list[tuple[Term, list[list[_Run]]]]] = []
        for part, dim in zip(step.parts, step.dims, strict=True):
            outside, inside = [], []
            for summand in summands_of(part, order, availability):
                if isinstance(term := summand.value, Term) and term.node in rounds:
                    inside.append((term, _runs(summand, term, own, rows)))
                else:
                    outside.append(summand)
            reads_outside = outside or not inside
            self._outside.append(PartReader(outside, dim, order, held) if reads_outside else None)
            self._inside.append(inside)
        self.sources = [source for reader in self._outside if reader for source in reader.sources]

    def prepare(
        self,
        components: Mapping[str, Component[Any]],
        values: Mapping[str, Tensor],
        results: Results,
        like: Tensor,
    ) -> Callable[[int], Tensor]:
        """Do what can be done for all frames at once, and return a function that does a round."""
        outside = [
            join([reader.read(values, like)]) if reader else None for reader in self._outside
        ]
        by_round = [None if x is None else x.split_with_sizes(self._sizes) for x in outside]
        indexes = range(len(outside))

        def read(index: int, number: int) -> Tensor:
            addends = [] if (chunks := by_round[index]) is None else [chunks[number]]
            for term, runs in self._inside[index]:
                rows = _gather(runs[number], results[term.node], like, self._dims[index])
                addends.append(rows if term.scale == 1 else rows * term.scale)
            return sum(addends[1:], addends[0])

        def pieces(number: int) -> list[Piece]:
            return [Piece(read(index, number)) for index in indexes]

        node = self._step.node
        if isinstance(node, DimRangeNode):
            return lambda number: read(0, number).narrow(2, node.dim_offset, node.dim)
        if self._step.action is Action.COPY or not isinstance(node, ComponentNode):
            return lambda number: join(pieces(number))
        component = components[node.component]
        if self._step.action is Action.HOISTED and (parameters := component.affine_map()):
            early = [None if self._inside[index] else outside[index] for index in indexes]
            late = [index for index in indexes if self._inside[index]]
            affine = RecurrentAffine(component, *parameters, early, self._dims, self._sizes, like)
            return lambda number: affine.advance([read(index, number) for index in late])
        return lambda number: component.forward_at(pieces(number), self.frames[number])


def _runs(
    summand: Summand, term: Term, own: list[list[int]], rows: Mapping[Cell, tuple[int, int]]
) -> list[list[_Run]]:
    """For each round, where the rows that a term reads are."""
    counts = iter([True] * sum(map(len, own)) if summand.where is None else summand.where.tolist())
    by_round = []
    for frames in own:
        runs: list[_Run] = []
        for t in frames:
            source, row = rows[term.node, term.frame(t)] if next(counts) else (-1, 0)
            last = runs[-1] if runs else None
            if last and last.round == source and (source < 0 or last.start + last.length == row):
                runs[-1] = last._replace(length=last.length + 1)
            else:
                runs.append(_Run(source, row, 1))
        by_round.append(runs)
    return by_round


def _gather(runs: Sequence[_Run], results: Sequence[Tensor], like: Tensor, dim: int) -> Tensor:
    blocks = []
    for number, start, length in runs:
        if number < 0:
            blocks.append(like.new_zeros(length, like.shape[1], dim))
        else:
            result = results[number]
            blocks.append(result if length == len(result) else result[start : start + length])
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
