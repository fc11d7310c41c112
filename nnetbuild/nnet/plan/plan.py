"""The plan: which frames each step computes for one request, and running it.

Exactly the frames that the outputs need are computed. That is a matter of correctness as well as
speed, because batch norm and the Fisher estimates see every row.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from torch import Tensor

from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import Node
from nnetbuild.nnet.plan.demand import needed_frames
from nnetbuild.nnet.plan.fused_layer import FusedLayer, with_fused_layers
from nnetbuild.nnet.plan.lowering import Step
from nnetbuild.nnet.plan.lstm_cycle import LstmCycle, NotAnLstmError
from nnetbuild.nnet.plan.operation import Operation
from nnetbuild.nnet.plan.recurrence import Memory, Recurrence

Observer = Callable[[Node, Tensor], None]


class Plan:
    def __init__(
        self,
        graph: Graph,
        steps: Sequence[Step],
        outputs: Sequence[str],
        frames: range,
        offered: range,
        fusable: Mapping[str, Component[Any]] | None = None,
    ) -> None:
        """Compute `frames` of the outputs, where the input has the frames `offered`.

        Given the components as `fusable`, it runs each LSTM, and each ReLU with its batch norm,
        as one operation.
        """
        availability = graph.availability(offered) if graph.has_choices else None
        needed = needed_frames(graph, outputs, frames, availability)
        self.outputs = tuple(outputs)
        self.input_frames = {name: needed[name] for name in graph.inputs if name in needed}
        held = dict(self.input_frames)
        self.operations: list[Operation | FusedLayer | Recurrence | LstmCycle] = []
        used = [step for step in steps if step.vertex.name in needed]
        for recurrence, group in groupby(used, lambda step: step.recurrence):
            if recurrence:
                members = list(group)
                cycle: Recurrence | LstmCycle | None = None
                if fusable:
                    others = (step for step in used if step.recurrence != recurrence)
                    read = {t.node for s in others for part in s.parts for t in part.all_terms()}
                    with suppress(NotAnLstmError):
                        cycle = LstmCycle(members, fusable, needed, held, availability, read)
                self.operations.append(cycle or Recurrence(members, needed, held, availability))
                held |= {step.value: needed[step.value] for step in members}
                continue
            for step in group:
                operation = Operation(step, needed[step.vertex.name], held, availability)
                self.operations.append(operation)
                held[step.value] = operation.frames
        if fusable:
            self.operations = list(with_fused_layers(self.operations, fusable, held))

        last_readers = {name: op for op in self.operations for name in op.sources}
        self._releases: dict[object, list[str]] = {operation: [] for operation in self.operations}
        for name, reader in last_readers.items():
            self._releases[reader].append(name)
        for loop in self.operations:
            if isinstance(loop, Recurrence):
                loop.exported = set(last_readers)
        self._nodes = {step.value: step.node for step in steps if not step.vertex.is_gathered_input}

    def run(
        self,
        components: Mapping[str, Component[Any]],
        inputs: Mapping[str, Tensor],
        like: Tensor,
        observe: Observer | None = None,
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        """All tensors are (frames, sequences, dim). Constants are made to match `like`."""
        values = dict(inputs)
        for operation in self.operations:
            if isinstance(operation, Recurrence):
                results = operation.run(components, values, like, memory)
            elif isinstance(operation, FusedLayer) and observe:
                results = operation.run_apart(components, values, like)
            else:
                results = operation.run(components, values, like)
            values |= results
            for name, result in results.items():
                if observe and name in self._nodes:
                    observe(self._nodes[name], result)
            for name in self._releases[operation]:
                del values[name]
        return {name: values[name] for name in self.outputs}
