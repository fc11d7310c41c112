"""Running a recurrence.

Frames are computed in rounds, each as soon as those that it reads are ready. So a cycle with a
delay of 3 advances three frames at once, in whichever direction it runs. All that comes from
outside the cycle is read beforehand, and an affine layer multiplies it beforehand too.
"""

import graphlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Term
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.spliced_product import RecurrentAffine
from nnetbuild.nnet.frames import Frames, Piece, as_array, join, simplified
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.nodes import ComponentNode, ComponentsByName, DimRangeNode
from nnetbuild.nnet.plan.lowering import Action, Instruction
from nnetbuild.nnet.plan.memory import Memory
from nnetbuild.nnet.plan.reading import PartReader, sources_of, summands_of
from nnetbuild.nnet.plan.selection import Selection

_ValueAtFrame = tuple[str, int]
_NO_ROUND = -1


class _Rows(NamedTuple):
    """Consecutive rows of the result of one round, or zeros if that is `_NO_ROUND`."""

    round: int
    start: int
    length: int


class _InsideTerm(NamedTuple):
    """A term that reads a value of the cycle, with the rows that it reads in each round."""

    term: Term
    rows_by_round: list[list[_Rows]]


class Recurrence:
    """Computes the instructions of any cycle, round by round."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        needed: Mapping[str, Frames],
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        schedule = _Schedule(instructions, needed, availability)
        self._members = {
            instruction.value: _Member(instruction, schedule, held, availability)
            for instruction in instructions
        }
        self._turns = schedule.turns
        self._exported: list[str] = []
        self.sources = [source for member in self._members.values() for source in member.sources]

    def export(self, read_outside: Collection[str]) -> None:
        """Have `run` return those of the cycle's values that are among `read_outside`."""
        self._exported = [name for name in self._members if name in read_outside]

    def run(
        self,
        components: ComponentsByName,
        values: Mapping[str, Tensor],
        like: Tensor,
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        """Return the exported values by name. Each is (frames, sequences, dim)."""
        results: dict[str, list[Tensor]] = {name: [] for name in self._members}  # By round.
        compute = {
            name: member.prepare(components, values, results, like)
            for name, member in self._members.items()
        }
        for name, number in self._turns:
            result = compute[name](number)
            if memory:
                result = memory.exchange(name, self._members[name].frames_by_round[number], result)
            results[name].append(result)
        return {name: self._members[name].in_time_order(results[name]) for name in self._exported}


class _Schedule:
    """Which frames each value computes in each of its rounds, and in what order the rounds come."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        needed: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self.turns: list[tuple[str, int]] = []  # A value, and the number of its round.
        self.rounds: dict[str, list[list[int]]] = defaultdict(list)  # By value: each one's frames.
        self._round_and_row: dict[_ValueAtFrame, tuple[int, int]] = {}

        sorter = graphlib.TopologicalSorter(_dependencies(instructions, needed, availability))
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            name, frame = error.args[1][0]
            raise InputError(
                f"frame {frame} of {quoted(name)} depends on itself: the offsets around its "
                "recurrence must all lead one way",
                instructions[0].node.place,
            ) from None
        while ready := sorter.get_ready():
            frames_by_value = defaultdict(list)
            for name, frame in sorted(ready):
                frames_by_value[name].append(frame)
            for name, frames in frames_by_value.items():
                self._add_round(name, frames)
            sorter.done(*ready)

    def _add_round(self, name: str, frames: list[int]) -> None:
        number = len(self.rounds[name])
        self.turns.append((name, number))
        self.rounds[name].append(frames)
        for row, frame in enumerate(frames):
            self._round_and_row[name, frame] = number, row

    def rows_read(self, reader: str, term: Term, where: Array | None) -> list[list[_Rows]]:
        """Return the rows that a term of the value `reader` reads in each of its rounds.

        `where` masks the reader's frames, in the order of its rounds. The others get zeros.
        """
        is_read = repeat(True) if where is None else iter(where.tolist())
        rows_by_round = []
        for frames in self.rounds[reader]:
            rows: list[_Rows] = []
            for frame in frames:
                if next(is_read):
                    number, row = self._round_and_row[term.node, term.frame(frame)]
                    _append_row(rows, number, row)
                else:
                    _append_row(rows, _NO_ROUND, 0)
            rows_by_round.append(rows)
        return rows_by_round


def _dependencies(
    instructions: Sequence[Instruction],
    needed: Mapping[str, Frames],
    availability: Availability | None,
) -> dict[_ValueAtFrame, list[_ValueAtFrame]]:
    """Return what each needed frame of each value reads within the cycle."""
    members = {instruction.value for instruction in instructions}
    dependencies: dict[_ValueAtFrame, list[_ValueAtFrame]] = {}
    for instruction in instructions:
        name = instruction.value
        frames = as_array(needed[name])
        dependencies |= {(name, frame): [] for frame in frames.tolist()}
        for part in instruction.parts:
            for term, where in summands_of(part, frames, availability):
                if isinstance(term, Term) and term.node in members:
                    reading_frames = frames if where is None else frames[where]
                    for frame in reading_frames.tolist():
                        dependencies[name, frame].append((term.node, term.frame(frame)))
    return dependencies


def _append_row(rows: list[_Rows], number: int, row: int) -> None:
    """Add one row of round `number`, by lengthening the last entry if it follows on from that."""
    if rows:
        last = rows[-1]
        if last.round == number and (number == _NO_ROUND or last.start + last.length == row):
            rows[-1] = last._replace(length=last.length + 1)
            return
    rows.append(_Rows(number, row, 1))


class _Member:
    """One instruction of a recurrence. Its frames are kept in the order of its rounds."""

    def __init__(
        self,
        instruction: Instruction,
        schedule: _Schedule,
        held: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self._instruction = instruction
        rounds = schedule.rounds[instruction.value]
        self.frames_by_round = [simplified(np.array(frames)) for frames in rounds]
        self._round_sizes = [len(frames) for frames in rounds]
        frames = np.concatenate(rounds)
        self._time_order = Selection(range(len(frames)), np.argsort(frames))

        # Each part is the sum of what it reads outside the cycle, if anything, and inside.
        self._outside_readers: list[PartReader | None] = []
        self._inside_terms: list[list[_InsideTerm]] = []
        for part, dim in zip(instruction.parts, instruction.dims, strict=True):
            outside = []
            inside = []
            for summand in summands_of(part, frames, availability):
                term, where = summand
                if isinstance(term, Term) and term.node in schedule.rounds:
                    rows = schedule.rows_read(instruction.value, term, where)
                    inside.append(_InsideTerm(term, rows))
                else:
                    outside.append(summand)
            is_all_inside = inside and not outside
            reader = None if is_all_inside else PartReader(outside, dim, frames, held)
            self._outside_readers.append(reader)
            self._inside_terms.append(inside)
        self.sources = sources_of(self._outside_readers)

    def in_time_order(self, results: list[Tensor]) -> Tensor:
        """Join the results of the rounds into one tensor, whose frames rise."""
        return join([self._time_order.pick(torch.cat(results))])

    def prepare(
        self,
        components: ComponentsByName,
        values: Mapping[str, Tensor],
        results: Mapping[str, list[Tensor]],
        like: Tensor,
    ) -> Callable[[int], Tensor]:
        """Do what can be done for all frames at once, and return a function that does a round.

        That function takes the round's number, and reads the earlier rounds from `results`.
        """
        instruction = self._instruction
        outside = [
            join([reader.read(values, like)]) if reader else None
            for reader in self._outside_readers
        ]
        outside_by_round = [
            None if rows is None else rows.split_with_sizes(self._round_sizes) for rows in outside
        ]
        parts = range(len(instruction.parts))

        def read_part(part: int, number: int) -> Tensor:
            from_outside = outside_by_round[part]
            addends = [] if from_outside is None else [from_outside[number]]
            dim = instruction.dims[part]
            for term, rows_by_round in self._inside_terms[part]:
                rows = _gather(rows_by_round[number], results[term.node], like, dim)
                addends.append(rows if term.scale == 1 else rows * term.scale)
            return sum(addends[1:], addends[0])

        def read_pieces(number: int) -> list[Piece]:
            return [Piece(read_part(part, number)) for part in parts]

        node = instruction.node
        if isinstance(node, DimRangeNode):
            return lambda number: read_part(0, number).narrow(2, node.dim_offset, node.dim)
        if instruction.action is Action.COPY or not isinstance(node, ComponentNode):
            return lambda number: join(read_pieces(number))
        component = components[node.component]
        affine_map = component.affine_map() if instruction.action is Action.HOISTED else None
        if affine_map is None:
            frames = self.frames_by_round
            return lambda number: component.forward_at(read_pieces(number), frames[number])

        weight, bias = affine_map
        late_parts = [part for part in parts if self._inside_terms[part]]
        early = [None if part in late_parts else outside[part] for part in parts]
        affine = RecurrentAffine(
            component, weight, bias, early, instruction.dims, self._round_sizes, like
        )
        return lambda number: affine.advance([read_part(part, number) for part in late_parts])


def _gather(rows: Sequence[_Rows], results: Sequence[Tensor], like: Tensor, dim: int) -> Tensor:
    """Return the given rows of one value's results, as (rows, sequences, dim)."""
    blocks = []
    for number, start, length in rows:
        if number == _NO_ROUND:
            blocks.append(like.new_zeros(length, like.shape[1], dim))
        else:
            result = results[number]
            blocks.append(result if length == len(result) else result[start : start + length])
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks)
