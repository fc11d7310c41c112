"""Recognising the recurrence that `fast-lstm-layer` and `fast-lstmp-layer` make.

It is found by its wiring, whatever its names:

    gates   = affine(inputs from outside, r(t + delay))
    (c, m)  = cell(gates, c(t + delay), dropout masks from outside if any)
    r       = the first columns of projection(m), or m itself if there is no projection

c and r are fed back through one BackpropTruncationComponent.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.components.backprop_truncation import BackpropTruncationComponent
from nnetbuild.nnet.components.lstm import LstmNonlinearityComponent
from nnetbuild.nnet.frames import Frames, as_array
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.nodes import ComponentNode, ComponentsByName, DimRangeNode, component_of
from nnetbuild.nnet.plan.lowering import Action, Instruction
from nnetbuild.nnet.plan.reading import summands_of

_NUM_GATES = 4


class Columns(NamedTuple):
    """The columns from `first` up to `end` of a value, `offset` frames later."""

    value: str
    first: int
    end: int
    offset: int = 0


class LstmMembers(NamedTuple):
    """The instructions of an LSTM that apply a component."""

    affine: Instruction
    cell: Instruction
    truncation: Instruction
    projection: Instruction | None


class LstmPattern(NamedTuple):
    """An LSTM that was found, and the frames that it runs over."""

    members: LstmMembers
    values: set[str]  # The names of all the cycle's values.
    frames: range
    lag: int  # The delay, counted in positions of `frames`.
    is_backward: bool
    exports: dict[str, Columns]  # What is read outside, as columns of the cell or the projection.


def find_lstm(
    instructions: Sequence[Instruction],
    components: ComponentsByName,
    needed: Mapping[str, Frames],
    availability: Availability | None,
    read_outside: Collection[str],
) -> LstmPattern | None:
    """Return the LSTM that the instructions of one recurrence form, or None if they form none.

    `read_outside` names the values that the rest of the plan reads.
    """
    try:
        return _Matcher(instructions, components, needed, availability).match(read_outside)
    except _NotAnLstmError:
        return None


class _NotAnLstmError(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _NotAnLstmError


class _Matcher:
    """Compares a recurrence with the pattern, and raises _NotAnLstmError where it differs."""

    def __init__(
        self,
        instructions: Sequence[Instruction],
        components: ComponentsByName,
        needed: Mapping[str, Frames],
        availability: Availability | None,
    ) -> None:
        self._instructions = {instruction.value: instruction for instruction in instructions}
        self._components = components
        self._needed = needed
        self._availability = availability

    def match(self, read_outside: Collection[str]) -> LstmPattern:
        members = self._find_members()
        frames = self._needed[members.cell.value]
        if not isinstance(frames, range):
            raise _NotAnLstmError
        delay = self._check_cell_input(members)
        self._check_feedback(members, delay)
        lag = self._check_frames(members, frames, delay)
        return LstmPattern(
            members=members,
            values=set(self._instructions),
            frames=frames,
            lag=lag,
            is_backward=delay > 0,
            exports=self._find_exports(members, read_outside),
        )

    def _find_members(self) -> LstmMembers:
        """Give each component its role. Besides them, the cycle may hold only dim-range nodes."""
        affines = {}
        cells = []
        truncations = []
        for name, instruction in self._instructions.items():
            if instruction.action is Action.HOISTED:
                affines[name] = instruction
            elif self._applies(instruction, LstmNonlinearityComponent):
                cells.append(instruction)
            elif self._applies(instruction, BackpropTruncationComponent):
                truncations.append(instruction)
            else:
                _require(instruction.action is Action.NARROW)
        _require(len(cells) == 1 and len(truncations) == 1 and len(affines) <= 2)
        gates = self._inputs(cells[0])[0]
        if gates is None or gates.value not in affines:
            raise _NotAnLstmError
        affine = affines.pop(gates.value)
        projection = next(iter(affines.values()), None)
        return LstmMembers(affine, cells[0], truncations[0], projection)

    def _applies(self, instruction: Instruction, kind: type) -> bool:
        component: Any = component_of(instruction.node, self._components)
        is_of_kind = instruction.action is Action.ROWS and isinstance(component, kind)
        return is_of_kind and not component.has_hooks

    def _check_cell_input(self, members: LstmMembers) -> int:
        """Check that the cell reads the gates, its state and perhaps masks. Return the delay."""
        cell_dim = self._cell_dim(members)
        inputs = self._inputs(members.cell)
        _require(len(inputs) > 1)
        gates, state, *masks = inputs
        if state is None:
            raise _NotAnLstmError
        _require(gates == Columns(members.affine.value, 0, _NUM_GATES * cell_dim))
        _require(state == Columns(members.truncation.value, 0, cell_dim, state.offset))
        _require(masks in ([], [None]))
        return state.offset

    def _check_feedback(self, members: LstmMembers, delay: int) -> None:
        """Check that c and r go into the truncation, and that the affine layer reads r from it."""
        cell_dim = self._cell_dim(members)
        truncation_dim = self._output_dim(members.truncation)
        fed_back = [columns for columns in self._inputs(members.affine) if columns]
        _require(fed_back == [Columns(members.truncation.value, cell_dim, truncation_dim, delay)])

        state = Columns(members.cell.value, 0, cell_dim)
        output = Columns(members.cell.value, cell_dim, 2 * cell_dim)
        truncated = self._inputs(members.truncation)
        if members.projection:
            recurrent = Columns(members.projection.value, 0, truncation_dim - cell_dim)
            _require(self._inputs(members.projection) == [output])
            _require(truncated == [state, recurrent])
        else:
            both = Columns(members.cell.value, 0, 2 * cell_dim)
            _require(truncated in ([state, output], [both]))

    def _check_frames(self, members: LstmMembers, frames: range, delay: int) -> int:
        """Check that every member is needed at just the frames of one pass. Return the lag."""
        lag, remainder = divmod(abs(delay), frames.step)
        _require(0 < lag < len(frames) and not remainder)
        fed_back = frames[lag:] if delay > 0 else frames[:-lag]
        _require(self._is_needed_at(members.truncation, fed_back))
        _require(self._is_needed_at(members.affine, frames))
        _require(members.projection is None or self._is_needed_at(members.projection, frames))
        return lag

    def _is_needed_at(self, instruction: Instruction, frames: range) -> bool:
        return np.array_equal(as_array(self._needed[instruction.value]), frames)

    def _find_exports(
        self, members: LstmMembers, read_outside: Collection[str]
    ) -> dict[str, Columns]:
        """Return what is read outside. Only the cell's and the projection's values can be."""
        exports = {name: self._columns(name) for name in self._instructions if name in read_outside}
        for columns in exports.values():
            _require(self._instructions[columns.value] in (members.cell, members.projection))
        return exports

    def _cell_dim(self, members: LstmMembers) -> int:
        return self._output_dim(members.cell) // 2  # Its output is c and m.

    def _output_dim(self, instruction: Instruction) -> int:
        return self._components[cast(ComponentNode, instruction.node).component].output_dim

    def _columns(self, name: str) -> Columns:
        """Return a value of the cycle as columns of a component's output."""
        instruction = self._instructions[name]
        node = instruction.node
        if not isinstance(node, DimRangeNode):
            return Columns(name, 0, self._output_dim(instruction))
        source, *further_sources = self._inputs(instruction)
        if source is None or source.offset or further_sources:
            raise _NotAnLstmError
        first = source.first + node.dim_offset
        return Columns(source.value, first, first + node.dim)

    def _inputs(self, instruction: Instruction) -> list[Columns | None]:
        """Return the columns that each part reads, or None for a part from outside the cycle."""
        frames = self._needed[instruction.value]
        return [self._read_by(part, frames) for part in instruction.parts]

    def _read_by(self, part: Part, frames: Frames) -> Columns | None:
        if not any(term.node in self._instructions for term in part.all_terms()):
            return None
        summands = summands_of(part, frames, self._availability)
        _require(len(summands) == 1)
        term, where = summands[0]
        if not isinstance(term, Term) or term.node not in self._instructions:
            raise _NotAnLstmError
        _require(term.scale == 1 and not term.pinned and not term.rounds)
        # It must be read exactly where the frame that it leads to is one of the same pass.
        exists = np.isin(as_array(frames) + term.offset, as_array(frames))
        _require(exists.all() if where is None else np.array_equal(where, exists))
        return self._columns(term.node)._replace(offset=term.offset)
