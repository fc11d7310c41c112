"""The network as a torch module."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from torch import Tensor, nn

from nnetbuild.arrays import Array
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.hmm.transitions import TransitionModel
from nnetbuild.nnet.components.base import Component
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.frames import Frames, Selection, join
from nnetbuild.nnet.plan.lowering import Step, lower
from nnetbuild.nnet.plan.plan import Observer, Plan
from nnetbuild.nnet.plan.recurrence import Memory
from nnetbuild.nnet.recorder import recorder_of

_PLANS_KEPT = 256


def _key(name: str) -> str:
    is_attribute = name.startswith("_") or name == "training" or hasattr(Components, name)
    return name.replace(".", "/") + (":" if is_attribute else "")


class Components(nn.Module, Mapping[str, Component[Any]]):
    """Components by their Kaldi names. torch forbids dots, so parameter names have slashes."""

    def __init__(self, components: Mapping[str, Component[Any]]) -> None:
        super().__init__()
        self._modules.update({_key(name): value for name, value in components.items()})

    def __getitem__(self, name: str) -> Component[Any]:
        return cast(Component[Any], self._modules[_key(name)])

    def __iter__(self) -> Iterator[str]:
        return (key.replace("/", ".").removesuffix(":") for key in self._modules)

    def __len__(self) -> int:
        return len(self._modules)

    # Modules compare by identity, and mappings by content.
    __eq__ = nn.Module.__eq__
    __hash__ = nn.Module.__hash__


class Network(nn.Module):
    """A Kaldi network. Get one from `nnetbuild.load`.

    Public: calling it, `compute`, `left_context`, `right_context`, `inputs`, `outputs`,
    `num_parameters`, `components`, `priors` and `optimize`. Its other attributes are internal.
    """

    def __init__(self, graph: Graph, components: Mapping[str, Component[Any]]) -> None:
        super().__init__()
        self.graph = graph
        self.components = Components(components)
        self.left_context, self.right_context = graph.context(graph.main_output)
        self.inputs = dict(graph.inputs)
        self.outputs = dict(graph.outputs)
        self.optimize = True  # False turns every rewrite off, for comparison.
        self.transitions: TransitionModel | None = None
        self.priors: Array | None = None
        self.provenance: dict[str, int] = {}  # The epoch and step that training had reached.
        self._steps: dict[object, list[Step]] = {}
        self._plans: dict[object, Plan] = {}

    @property
    def num_parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def forward(self, features: Tensor | None = None, /, **inputs: Tensor) -> Tensor:
        """(batch, left_context + T + right_context, dim) -> (batch, T, output dim).

        Further inputs go by node name. Each is (batch, dim), or has the same frames as
        `features`.
        """
        main = self.graph.main_input
        if features is not None and inputs.setdefault(main, features) is not features:
            raise InputError(f"the input {quoted(main)} is given twice")
        return self.compute(inputs)[self.graph.main_output]

    def compute(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str] | None = None,
        *,
        frame_subsampling_factor: int = 1,
        extra_context: tuple[int, int] = (0, 0),
    ) -> dict[str, Tensor]:
        """Several outputs at once, or only every nth frame. Shapes are as in a plain call.

        With `extra_context`, the input has that many more frames on the left and on the right,
        for a recurrence to warm up on.
        """
        results = self.run(inputs, outputs, frame_subsampling_factor, None, extra_context)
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
        """As `compute`, with the results left time-major."""
        names = tuple(outputs or [self.graph.main_output])
        context = self.left_context + extra_context[0], self.right_context + extra_context[1]
        self._check_request(inputs, names, stride, context)
        features = inputs[self.graph.main_input]
        batch, length = features.shape[:2]
        offered = range(-context[0], length - context[0])
        plan = self.plan(names, length - sum(context), stride, offered, fuse=not memory)
        values = {
            name: self._frames_of(name, inputs, frames, offered)
            for name, frames in plan.input_frames.items()
        }
        results = plan.run(self.components, values, features.transpose(0, 1), observe, memory)
        self._count_sequences(list(results.values()), batch)
        return results

    def plan(
        self,
        outputs: tuple[str, ...],
        num_frames: int,
        stride: int,
        offered: range | None = None,
        *,
        fuse: bool = True,
    ) -> Plan:
        offered = offered or range(-self.left_context, num_frames + self.right_context)
        mode = self.optimize, tuple(part.is_random for part in self.components.values())
        if mode not in self._steps:
            self._steps[mode] = lower(self.graph, self.components, share=self.optimize)
        key = mode, outputs, num_frames, stride, offered, fuse
        if key not in self._plans:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            frames = range(0, num_frames, stride)
            steps, fusable = self._steps[mode], self.components if self.optimize and fuse else None
            self._plans[key] = Plan(self.graph, steps, outputs, frames, offered, fusable)
        return self._plans[key]

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        if recorder := recorder_of(self):
            recorder.clear()

    def _check_request(
        self,
        inputs: Mapping[str, Tensor],
        outputs: Sequence[str],
        stride: int,
        context: tuple[int, int],
    ) -> None:
        for kind, given, known in (
            ("input", inputs, self.inputs),
            ("output", outputs, self.outputs),
        ):
            for name in given:
                if name not in known:
                    raise InputError(f"there is no {kind} {quoted(name)}{suggestion(name, known)}")
        if context[0] < self.left_context or context[1] < self.right_context:
            raise InputError("extra context cannot be negative")
        if stride < 1:
            raise InputError(f"the frame subsampling factor must be at least 1, not {stride}")
        for name, value in inputs.items():
            if not isinstance(value, Tensor):
                raise InputError(
                    f"the input {quoted(name)} must be a torch tensor, not {type(value).__name__}"
                )
        main = self.graph.main_input
        shape = tuple(inputs[main].shape) if main in inputs else ()
        if len(shape) != 3 or shape[2] != self.inputs[main] or not shape[0]:
            raise InputError(
                f"the input {quoted(main)} must be (batch, frames, {self.inputs[main]}), "
                f"not {shape or 'missing'}"
            )
        if shape[1] <= sum(context):
            raise InputError(
                f"the input has {shape[1]} frames, but one output frame needs "
                f"{context[0]} + 1 + {context[1]}; pad it with its edge frames"
            )

    def _frames_of(
        self, name: str, inputs: Mapping[str, Tensor], frames: Frames, available: range
    ) -> Tensor:
        """The needed frames of an input, time-major."""
        batch, dim = len(inputs[self.graph.main_input]), self.inputs[name]
        length = len(available)
        if name not in inputs:
            raise InputError(f"the input {quoted(name)}, of dimension {dim}, is missing")
        value = inputs[name]
        if value.shape == (batch, length, dim):
            if frames[0] < available[0] or frames[-1] > available[-1]:
                raise InputError(
                    f"frames {frames[0]} to {frames[-1]} of {quoted(name)} are needed, but it has "
                    f"only {available[0]} to {available[-1]}"
                )
            return join([Selection(available, frames).pick(value.transpose(0, 1))]).contiguous()
        if value.shape in ((batch, dim), (batch, 1, dim)):
            return value.reshape(1, batch, dim).expand(len(frames), -1, -1)
        raise InputError(
            f"the input {quoted(name)} must be ({batch}, {dim}) or ({batch}, {length}, {dim}), "
            f"not {tuple(value.shape)}"
        )

    def _count_sequences(self, results: list[Tensor], batch: int) -> None:
        """Kaldi's L2 grows with the sequences in a minibatch: count those that reach backward."""
        uncounted = [batch]
        if recorder := recorder_of(self):
            recorder.forget_if_changed(self)

        def count(_: Tensor) -> None:
            if uncounted and (recorder := recorder_of(self)):
                recorder.sequences[self] += uncounted.pop()

        for result in results:
            if result.grad_fn is not None:
                result.register_hook(count)  # type: ignore[no-untyped-call]
