"""Which frames of each value a stream computes, worked out once for all time.

Each output frame moves every value on by the same number of input frames. So a value's frames lie
on a grid, it is always a fixed distance ahead of the output, and its readers look back over a
fixed number of its rows. Only the start is special: there, a value has a first frame, and an
IfDefined or a Failover has a frame at which it changes its choice.
"""

import graphlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.plan.lowering import Instruction
from nnetbuild.nnet.plan.reading import summands_of

FOREVER = 2**62  # Frames.


class Addend(NamedTuple):
    """`scale` times the value `source` at t + `offset`, for t from `start` up to `stop`."""

    source: str | None  # None stands for a row of ones.
    offset: int
    scale: float
    start: int = -FOREVER
    stop: int = FOREVER

    @property
    def is_plain(self) -> bool:
        """Whether it is a value at every frame, at any scale."""
        return self.source is not None and (self.start, self.stop) == (-FOREVER, FOREVER)


class Task(NamedTuple):
    """An instruction, with the addends of each of its parts, one tap after another."""

    instruction: Instruction
    parts: list[list[Addend]]

    @property
    def value(self) -> str:
        """The name of the value that it computes."""
        return self.instruction.value

    def reads(self) -> Iterator[tuple[str, Addend]]:
        """Yield each addend that reads a value, after that value's name."""
        for part in self.parts:
            yield from ((addend.source, addend) for addend in part if addend.source is not None)


@dataclass
class Grid:
    """The frames of one value: every `step`th from `first`, on to t + `lead` for output frame t."""

    lead: int
    step: int
    first: int
    history: int = 0  # How many rows from before the newest block are still read.


class Schedule:
    """The tasks that the main output needs, and the grid of every value and input that they use.

    The network must be causal. Its input starts at frame -`left_context`, and every `stride`th
    output frame from 0 is wanted. `groups` are in the order in which they run: each is one task,
    or those of a recurrence.
    """

    def __init__(
        self, graph: Graph, instructions: Sequence[Instruction], stride: int, left_context: int
    ) -> None:
        # By the last of these frames every choice has settled, and the input is far from its end.
        frames = range(-left_context - graph.reach, graph.reach + 1)
        offered = range(-left_context, frames.stop + 2 * graph.reach)
        availability = graph.availability(offered) if graph.has_choices else None
        tasks = [_task(instruction, frames, availability) for instruction in instructions]

        self.grids = {graph.main_output: Grid(lead=0, step=stride, first=0)}
        has_changed = True
        while has_changed:  # Only a recurrence changes in the second pass.
            has_changed = False
            for task in reversed(tasks):
                has_changed |= task.value in self.grids and self._widen_sources(task)
        tasks = [task for task in tasks if task.value in self.grids]
        for task in tasks:
            for source, addend in task.reads():
                rows_back = -self.first_row(task.value, source, addend.offset)
                self.grids[source].history = max(self.grids[source].history, rows_back)

        self.groups: list[list[Task]] = []
        for recurrence, members in groupby(tasks, lambda task: task.instruction.recurrence):
            if recurrence is None:
                self.groups += [[task] for task in members]
            else:
                self.groups.append(self._in_order_of_one_frame(list(members)))

    def first_row(self, reader: str, source: str, offset: int) -> int:
        """Return the row of `source` that a block's first row of `reader` reads at `offset`.

        Rows are counted from the first of the source's own block, so earlier ones are negative.
        """
        reading, read = self.grids[reader], self.grids[source]
        return (reading.lead + reading.step + offset - read.lead - read.step) // read.step

    def _widen_sources(self, task: Task) -> bool:
        """Give the task's sources all the frames that it reads. Return whether any changed."""
        has_changed = False
        for source, addend in task.reads():
            reader = self.grids[task.value]
            first = max(reader.first, addend.start)
            first += (reader.lead - first) % reader.step
            wanted = Grid(reader.lead + addend.offset, reader.step, first + addend.offset)
            if known := self.grids.get(source):
                wanted.step = math.gcd(wanted.step, known.step, wanted.lead - known.lead)
                wanted.lead = max(wanted.lead, known.lead)
                wanted.first = min(wanted.first, known.first)
            has_changed |= wanted != known
            self.grids[source] = wanted
        return has_changed

    def _in_order_of_one_frame(self, members: list[Task]) -> list[Task]:
        """Sort a recurrence so that each task follows those whose newest frame it reads."""
        by_value = {task.value: task for task in members}
        waits_for = {
            task.value: [
                source
                for source, addend in task.reads()
                if source in by_value
                and self.grids[task.value].lead + addend.offset == self.grids[source].lead
            ]
            for task in members
        }
        return [by_value[value] for value in graphlib.TopologicalSorter(waits_for).static_order()]


def _task(instruction: Instruction, frames: range, availability: Availability | None) -> Task:
    parts = [
        list(_addends(part, tap, frames, availability))
        for tap in instruction.taps
        for part in instruction.parts
    ]
    return Task(instruction, parts)


def _addends(
    part: Part, tap: int, frames: range, availability: Availability | None
) -> Iterator[Addend]:
    for value, where in summands_of(part, frames, availability):
        if isinstance(value, Term):
            # What is pinned is an i-vector, which a stream has afresh at every frame.
            addend = Addend(value.node, tap + (0 if value.pinned else value.offset), value.scale)
        else:
            addend = Addend(None, 0, value)
        if where is not None:
            chosen = frames.start + np.flatnonzero(where)
            addend = addend._replace(
                start=-FOREVER if where[0] else int(chosen[0]),
                stop=FOREVER if where[-1] else int(chosen[-1]) + 1,
            )
        yield addend
