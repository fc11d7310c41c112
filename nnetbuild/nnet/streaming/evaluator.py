"""A network that is ready for streams, and one stream's run through it."""

import copy
import math
from collections.abc import Sequence
from queue import Empty, SimpleQueue

import numpy as np
import torch

from nnetbuild.arrays import Array
from nnetbuild.features.pieces import NOTHING, Piece, joined
from nnetbuild.native.packed_layer import PackedLayer
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import component_of
from nnetbuild.nnet.network import Network
from nnetbuild.nnet.plan.demand import is_causal
from nnetbuild.nnet.plan.lowering import Action, lower
from nnetbuild.nnet.streaming.fusion import Layer, fused_groups
from nnetbuild.nnet.streaming.schedule import Schedule, Task
from nnetbuild.nnet.streaming.steps import (
    ComponentStep,
    ConvolutionStep,
    LayerStep,
    ScaleStep,
    Step,
    Workspace,
    new_buffer,
    taps_in_place,
)

_BLOCK_FRAMES = 192  # Input frames. So few keep a layer's input and output in the cache.


def obstacle_to_streaming(graph: Graph) -> str | None:
    """Return why a network cannot run on frames as they arrive, and what would let it."""
    if graph.is_local or is_causal(graph):
        return None
    if any(vertex.pooling for vertex in graph.vertices.values()):
        return "its network pools statistics; train one without stats-layer"
    if graph.modulus > 1 or graph.pins_its_input:
        return "its network has Round, Switch or ReplaceIndex on its frames; train one without"
    return (
        "its network reads later frames where there are any, as a backward recurrence does; "
        "train one in which every recurrence has a negative delay, such as delay=-3"
    )


class StreamingNetwork:
    """A network's main output for streams, which any number of threads can share.

    It runs on the CPU, and there must be no `obstacle_to_streaming`. There is an output frame for
    every `stride` input frames. A recurrence starts on `extra_left` more copies of the first frame.
    """

    def __init__(self, network: Network, stride: int = 1, extra_left: int = 0) -> None:
        if not all(tensor.is_cpu for tensor in network.state_dict().values()):
            network = copy.deepcopy(network).cpu()
        self._network = network.eval()
        self.graph = graph = network.graph
        self.stride = stride
        self.block_outputs = math.ceil(_BLOCK_FRAMES / stride)
        instructions = lower(graph, network.components, share=True)
        self.schedule = Schedule(graph, instructions, stride, network.left_context + extra_left)
        with torch.inference_mode():
            self._groups = fused_groups(self.schedule, network.components)
        members = [member for group in self._groups for member in group]
        self._packed = {
            layer.value: PackedLayer(layer.weight, _num_taps(layer), layer.finish)
            for layer in members
            if isinstance(layer, Layer)
        }
        inputs = {name: dim for name, dim in graph.inputs.items() if name in self.schedule.grids}
        self._dims = inputs | {member.value: self._dim_of(member) for member in members}
        # Output frame t can be computed once input frame t + look_ahead has come.
        self.look_ahead = max([0, *(self.schedule.grids[name].lead for name in inputs)])
        self._idle: SimpleQueue[NetworkStream] = SimpleQueue()

    def start(self) -> "NetworkStream":
        """Start a stream, and return its piece."""
        try:
            return self._idle.get_nowait()
        except Empty:
            return self._new_stream()

    def recycle(self, stream: "NetworkStream") -> None:
        """Take back a stream that will not be used again, to spare the next one the setting up."""
        stream.rewind()
        self._idle.put(stream)

    def _new_stream(self) -> "NetworkStream":
        buffers = {}
        for name, dim in self._dims.items():
            grid = self.schedule.grids[name]
            rows = grid.history + self.block_outputs * self.stride // grid.step
            buffers[name] = new_buffer(rows, dim)
        workspace = Workspace(self.schedule, buffers)
        steps = [[self._step(member, workspace) for member in group] for group in self._groups]
        recurrent = [_task_of(group[0]).instruction.recurrence for group in self._groups]
        groups = [(group, bool(name)) for group, name in zip(steps, recurrent, strict=True)]
        return NetworkStream(self, workspace, groups)

    def _dim_of(self, member: Task | Layer) -> int:
        instruction = _task_of(member).instruction
        return self.graph.dims[instruction.vertex.name] // len(instruction.window)

    def _step(self, member: Task | Layer, workspace: Workspace) -> Step:
        if isinstance(member, Layer):
            kind = ConvolutionStep if member.convolution else LayerStep
            return kind(member, self._packed[member.value], workspace)
        component = component_of(member.instruction.node, self._network.components)
        if isinstance(component, BatchNormComponent) and member.instruction.action is Action.ROWS:
            return ScaleStep(member, component, workspace)
        return ComponentStep(member, component, workspace)


def _num_taps(layer: Layer) -> int:
    if layer.convolution:
        return len(layer.convolution.options.times)
    return taps_in_place(layer.task) or 1


def _task_of(member: Task | Layer) -> Task:
    return member.task if isinstance(member, Layer) else member


class NetworkStream(Piece):
    """Turns frames into the output, (frames / stride, output dim), with the edge frames repeated.

    A frame holds the main input, and then any others in the network's order. So an i-vector may
    change at every frame, and a node reads that of its own frame.
    """

    def __init__(
        self,
        network: StreamingNetwork,
        workspace: Workspace,
        groups: Sequence[tuple[Sequence[Step], bool]],
    ) -> None:
        self._network = network
        self._workspace = workspace  # The steps hold the addresses of its buffers.
        self._groups = groups  # Each with whether it is a recurrence.
        self._stride = stride = network.stride
        grids = network.schedule.grids
        self._histories = [
            (buffer, grids[name].history, stride // grids[name].step)
            for name, buffer in workspace.buffers.items()
            if grids[name].history
        ]
        self._inputs = []
        column = 0
        graph = network.graph
        for name in sorted(graph.inputs, key=lambda name: name != graph.main_input):
            columns = slice(column, column + graph.inputs[name])
            column = columns.stop
            if name in grids:
                self._inputs.append((grids[name], workspace.block(name), columns))
        self._output = workspace.block(graph.main_output)
        self.rewind()

    def rewind(self) -> None:
        """Go back to the start. No row is read before it is written, so the buffers can stay."""
        grids = self._network.schedule.grids.values()
        # It starts below 0, with the output frames for which only earlier layers have work.
        self._num_outputs = min((grid.first - grid.lead - 1) // self._stride + 1 for grid in grids)
        self._frames = NOTHING  # The latest, as far back as they are still to be read.
        self._num_frames = 0

    def accept(self, block: Array) -> Array:
        self._frames = joined([self._frames, block])
        self._num_frames += len(block)
        if not self._num_frames:
            return NOTHING
        output = self._run_until(
            math.ceil((self._num_frames - self._network.look_ahead) / self._stride)
        )
        last_output = (self._num_outputs - 1) * self._stride
        last_read = last_output + min((grid.lead for grid, _, _ in self._inputs), default=0)
        self._frames = self._frames[-max(1, self._num_frames - last_read) :].copy()
        return output

    def finish(self) -> Array:
        if not self._num_frames:
            return NOTHING
        return self._run_until(math.ceil(self._num_frames / self._stride))

    @torch.inference_mode()
    def _run_until(self, num_outputs: int) -> Array:
        outputs = []
        while self._num_outputs < num_outputs:
            count = min(num_outputs - self._num_outputs, self._network.block_outputs)
            self._run_block((self._num_outputs - 1) * self._stride, count * self._stride)
            outputs.append(self._output[max(0, -self._num_outputs) : count].copy())
            self._num_outputs += count
            for buffer, history, rows_per_output in self._histories:
                rows = count * rows_per_output
                buffer[:history] = buffer[rows : rows + history]
        return joined(outputs)

    def _run_block(self, time: int, length: int) -> None:
        """Move every value on by `length` frames, from where output frame `time` left it."""
        first_held = self._num_frames - len(self._frames)
        for grid, block, columns in self._inputs:
            rows = np.arange(grid.step, length + 1, grid.step) + (time + grid.lead - first_held)
            block[: len(rows)] = self._frames.take(rows, axis=0, mode="clip")[:, columns]
        for steps, is_recurrent in self._groups:
            if is_recurrent:
                _run_frame_by_frame(steps, time, length)
                continue
            (step,) = steps
            grid = step.grid
            frame = time + grid.lead + grid.step
            start = max(0, (grid.first - frame) // grid.step)
            stop = length // grid.step
            if start < stop:
                step.run(start, stop, frame + start * grid.step)


def _run_frame_by_frame(steps: Sequence[Step], time: int, length: int) -> None:
    for elapsed in range(1, length + 1):
        for step in steps:
            grid = step.grid
            frame = time + grid.lead + elapsed
            if elapsed % grid.step == 0 and frame >= grid.first:
                row = elapsed // grid.step - 1
                step.run(row, row + 1, frame)
