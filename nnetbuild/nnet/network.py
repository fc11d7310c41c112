"""The network as a torch module."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, cast

from torch import Tensor, nn

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.nnet.arguments import (
    check_context,
    check_request,
    checked_features,
    time_major_input,
)
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import ComponentsByName
from nnetbuild.nnet.plan.lowering import Instruction, lower
from nnetbuild.nnet.plan.memory import Memory
from nnetbuild.nnet.plan.plan import Observer, Plan
from nnetbuild.nnet.recorder import recorder_of

# Version 1 has no number, and holds the graph and the caches. Version 2 holds only the nodes.
PICKLE_VERSION = 2
_MOST_PLANS_KEPT = 256


class Components(nn.Module, Mapping[str, Component[Any]]):
    """Components by their Kaldi names. torch forbids dots, so parameter names have slashes."""

    def __init__(self, components: ComponentsByName) -> None:
        super().__init__()
        for name, component in components.items():
            self._modules[_torch_name(name)] = component

    def __getitem__(self, name: str) -> Component[Any]:
        return cast(Component[Any], self._modules[_torch_name(name)])

    def __iter__(self) -> Iterator[str]:
        return map(_kaldi_name, self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    # Modules compare by identity, and mappings by content.
    __eq__ = nn.Module.__eq__
    __hash__ = nn.Module.__hash__


def _torch_name(name: str) -> str:
    """Return a component's name as a submodule. A colon keeps it apart from an attribute."""
    is_attribute = name.startswith("_") or name == "training" or hasattr(Components, name)
    return name.replace(".", "/") + (":" if is_attribute else "")


def _kaldi_name(torch_name: str) -> str:
    return torch_name.replace("/", ".").removesuffix(":")


class Network(nn.Module):
    """A Kaldi network. Get one from `nnetbuild.load`.

    Public: calling it, `compute`, `left_context`, `right_context`, `inputs`, `outputs`,
    `num_parameters`, `components`, `priors` and `optimize`. Its other attributes are internal.
    """

    def __init__(self, graph: Graph, components: ComponentsByName) -> None:
        super().__init__()
        self.graph = graph
        self._nodes = graph.nodes
        self.components = Components(components)
        self.left_context, self.right_context = graph.context(graph.main_output)
        self.inputs = dict(graph.inputs)
        self.outputs = dict(graph.outputs)
        self.optimize = True  # False turns every rewrite off, for comparison.
        self.transitions: TransitionModel | None = None
        self.priors: Array | None = None
        self.provenance: dict[str, int] = {}  # The epoch and step that training had reached.
        self._lowered: dict[object, tuple[Graph, list[Instruction]]] = {}
        self._plans: dict[object, Plan] = {}

    @cached_property
    def graph(self) -> Graph:
        """The checked wiring. An unpickled network builds it again on first use."""
        # Not in __setstate__: if a hook refers back to the network, the components are not ready.
        return Graph(self._nodes, self.components, "the network")

    @property
    def num_parameters(self) -> int:
        """The number of values that training can change."""
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(self, features: Tensor | None = None, /, **inputs: Tensor) -> Tensor:
        """Map (batch, left_context + T + right_context, dim) to (batch, T, output dim).

        Further inputs go by node name. Each is (batch, dim), or has the same frames as
        `features`.
        """
        main_input = self.graph.main_input
        if features is not None:
            if inputs.get(main_input, features) is not features:
                raise InputError(f"the input {quoted(main_input)} is given twice")
            inputs[main_input] = features
        return self.compute(inputs)[self.graph.main_output]

    def compute(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str] | None = None,
        *,
        frame_subsampling_factor: int = 1,
        extra_context: tuple[int, int] = (0, 0),
    ) -> dict[str, Tensor]:
        """Return several outputs by name, or only every nth frame. Shapes are as in a plain call.

        `outputs` may name any node, hidden ones too. With `extra_context`, the input has that many
        more frames on the left and on the right, for a recurrence to warm up on.
        """
        results = self.run(inputs, outputs, frame_subsampling_factor, extra_context=extra_context)
        return {name: value.transpose(0, 1).contiguous() for name, value in results.items()}

    def run(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str] | None = None,
        stride: int = 1,
        observe: Observer | None = None,
        extra_context: tuple[int, int] = (0, 0),
        memory: Memory | None = None,
    ) -> dict[str, Tensor]:
        """Do as `compute` does, but return each output time-major: (frames, batch, dim).

        `observe` is shown each node's value. `memory` carries recurrences on from an earlier call.
        """
        graph = self.graph
        output_names = tuple(outputs or [graph.main_output])
        check_request(graph, inputs, output_names, stride, extra_context)
        extra_left, extra_right = extra_context
        left = self.left_context + extra_left
        right = self.right_context + extra_right
        features = checked_features(graph, inputs, left, right)

        batch, length, _ = features.shape
        offered = range(-left, length - left)  # The first output frame is frame 0.
        check_context(graph, output_names, left, right)
        plan = self.plan(output_names, length - left - right, stride, offered, fuse=memory is None)
        values = {
            name: time_major_input(graph, inputs, name, frames, offered)
            for name, frames in plan.input_frames.items()
        }
        results = plan.run(self.components, values, features.transpose(0, 1), observe, memory)
        self._count_sequences(results.values(), batch)
        return {name: results[graph.output_for(name)] for name in output_names}

    def plan(
        self,
        outputs: tuple[str, ...],
        num_frames: int,
        stride: int,
        offered: range | None = None,
        *,
        fuse: bool = True,
    ) -> Plan:
        """Return the plan for every `stride`th of the outputs' first `num_frames` frames.

        The input has the frames `offered`: by default, those and the context. Without `fuse`, no
        instructions are merged into one operation. Plans are cached.
        """
        offered = offered or range(-self.left_context, num_frames + self.right_context)
        hidden = tuple(name for name in outputs if name not in self.graph.outputs)
        # Lowering depends on which components have hooks, and on which are random. That changes
        # with train() and eval().
        states = tuple((each.is_random, each.has_hooks) for each in self.components.values())
        mode = self.optimize, states, hidden
        if mode not in self._lowered:
            graph = self.graph.with_outputs_for(hidden, self.components)
            self._lowered[mode] = graph, lower(graph, self.components, share=self.optimize)
        key = (mode, outputs, num_frames, stride, offered, fuse)
        if key not in self._plans:
            if len(self._plans) >= _MOST_PLANS_KEPT:
                self._plans.clear()
            frames = range(0, num_frames, stride)
            fusable = self.components if self.optimize and fuse else None
            graph, instructions = self._lowered[mode]
            names = [self.graph.output_for(name) for name in outputs]
            self._plans[key] = Plan(graph, instructions, names, frames, offered, fusable)
        return self._plans[key]

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clear the gradients, and what the backward pass has recorded for the optimizer."""
        super().zero_grad(set_to_none)
        if recorder := recorder_of(self):
            recorder.clear()

    def _count_sequences(self, results: Iterable[Tensor], batch: int) -> None:
        """Kaldi's L2 grows with the sequences in a minibatch: count those that reach backward."""
        if recorder := recorder_of(self):
            recorder.forget_if_changed(self)
        is_counted = False

        def count_once(_gradient: Tensor) -> None:
            nonlocal is_counted
            recorder = recorder_of(self)
            if recorder and not is_counted:
                recorder.sequences[self] += batch
                is_counted = True

        for result in results:
            if result.grad_fn is not None:
                result.register_hook(count_once)  # type: ignore[no-untyped-call]

    def __getstate__(self) -> dict[str, Any]:
        """Leave out all that follows from the nodes, so that no pickle depends on its classes."""
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        for derived in ("graph", "_lowered", "_plans"):
            state.pop(derived, None)
        return state | {"pickle_version": PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        version = state.pop("pickle_version", 1)
        if version > PICKLE_VERSION:
            raise InputError("a newer nnetbuild pickled this network; upgrade to load it")
        if version == 1:
            state["_nodes"] = state.pop("graph").nodes
            del state["_steps"]
        state |= {"_lowered": {}, "_plans": {}}
        super().__setstate__(state)  # type: ignore[no-untyped-call]
