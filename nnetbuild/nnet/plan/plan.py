"""The plan: which frames each instruction computes for one request, and running it.

Exactly the frames that the outputs need are computed. That is a matter of correctness as well as
speed, because batch norm and the Fisher estimates see every row.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from torch import Tensor

from nnetbuild.config.descriptors import Descriptor
from nnetbuild.nnet.frames import Frames
from nnetbuild.nnet.graph.availability import Availability
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentsByName, Node
from nnetbuild.nnet.plan.demand import needed_frames
from nnetbuild.nnet.plan.fused_layer import FusedLayer, with_fused_layers
from nnetbuild.nnet.plan.lowering import Instruction
from nnetbuild.nnet.plan.lstm_cycle import LstmCycle
from nnetbuild.nnet.plan.lstm_pattern import find_lstm
from nnetbuild.nnet.plan.memory import Memory
from nnetbuild.nnet.plan.operation import Operation, Runnable
from nnetbuild.nnet.plan.recurrence import Recurrence

# Is shown each node's value, (frames, sequences, dim), as soon as it has been computed.
Observer = Callable[[Node, Tensor], None]


class Plan:
    """The operations that compute `frames` of the outputs, from the input frames `offered`.

    Given the components as `fusable`, it runs each LSTM, and each ReLU with its batch norm, as
    one operation. `input_frames` has the frames that it takes of each input that it reads.
    """

    def __init__(
        self,
        graph: Graph,
        instructions: Sequence[Instruction],
        outputs: Sequence[str],
        frames: range,
        offered: range,
        fusable: ComponentsByName | None = None,
    ) -> None:
        availability = graph.availability(offered) if graph.has_choices else None
        needed = needed_frames(graph, outputs, frames, availability)
        used = [instruction for instruction in instructions if instruction.vertex.name in needed]
        self.outputs = tuple(outputs)
        self.input_frames = {name: needed[name] for name in graph.inputs if name in needed}
        self.operations = _operations(used, needed, self.input_frames, availability, fusable)
        self._last_read_by = _values_last_read(self.operations)
        self._observable_nodes = {
            instruction.value: instruction.node
            for instruction in used
            if not instruction.vertex.is_gathered_input
        }

    def run(
        self,
        components: ComponentsByName,
        inputs: Mapping[str, Tensor],
        like: Tensor,
        observe: Observer | None = None,
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        """Return the outputs by name, for inputs that hold `input_frames`.

        All tensors are (frames, sequences, dim). Only a plan without `fusable` can take `memory`.
        """
        values = dict(inputs)
        for operation in self.operations:
            if isinstance(operation, Recurrence):
                results = operation.run(components, values, like, memory)
            elif isinstance(operation, FusedLayer) and observe:
                results = operation.run_apart(components, values, like)
            else:
                results = operation.run(components, values, like)
            values |= results
            if observe:
                for name, result in results.items():
                    if name in self._observable_nodes:
                        observe(self._observable_nodes[name], result)
            for name in self._last_read_by[operation]:
                del values[name]
        return {name: values[name] for name in self.outputs}


def _operations(
    instructions: Sequence[Instruction],
    needed: Mapping[str, Frames],
    input_frames: Mapping[str, Frames],
    availability: Availability | None,
    fusable: ComponentsByName | None,
) -> list[Runnable]:
    """Bind the instructions to their frames: each alone, but those of a recurrence together."""
    held = dict(input_frames)
    operations: list[Runnable] = []
    for recurrence, group in groupby(instructions, lambda instruction: instruction.recurrence):
        if recurrence is None:
            for instruction in group:
                frames = needed[instruction.vertex.name]
                operation = Operation(instruction, frames, held, availability)
                operations.append(operation)
                held[instruction.value] = operation.frames
            continue
        members = list(group)
        lstm = None
        if fusable:
            read_outside = _named_outside(recurrence, instructions)
            lstm = find_lstm(members, fusable, needed, availability, read_outside)
        if lstm:
            operations.append(LstmCycle(lstm, needed, held, availability))
        else:
            operations.append(Recurrence(members, needed, held, availability))
        held |= {member.value: needed[member.value] for member in members}
    if fusable:
        operations = list(with_fused_layers(operations, fusable, held))

    read = {name for operation in operations for name in operation.sources}
    for runnable in operations:
        if isinstance(runnable, Recurrence):
            runnable.export(read)
    return operations


def _named_outside(recurrence: str, instructions: Sequence[Instruction]) -> set[str]:
    """Return every value that an instruction outside the recurrence might read."""
    return {
        term.node
        for instruction in instructions
        if instruction.recurrence != recurrence
        for term in Descriptor(instruction.parts).terms()
    }


def _values_last_read(operations: Sequence[Runnable]) -> dict[Runnable, list[str]]:
    """Return for each operation the values that can be freed once it has run."""
    last_readers = {name: operation for operation in operations for name in operation.sources}
    last_read: dict[Runnable, list[str]] = {operation: [] for operation in operations}
    for name, operation in last_readers.items():
        last_read[operation].append(name)
    return last_read
