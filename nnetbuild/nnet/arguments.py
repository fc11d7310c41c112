"""The arguments of a call to a network: checking them, and taking the frames that it needs."""

from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.nnet.frames import Frames, join
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.plan.selection import Selection


def check_request(
    graph: Graph,
    inputs: Iterable[str],
    outputs: Iterable[str],
    stride: int,
    extra_context: tuple[int, int],
) -> None:
    """Raise InputError if a name is unknown, or the stride or extra context is out of range."""
    _check_known("input", inputs, graph.inputs)
    _check_known("output or node", outputs, graph.nodes)
    if min(extra_context) < 0:
        raise InputError("extra context cannot be negative")
    if stride < 1:
        raise InputError(f"the frame subsampling factor must be at least 1, not {stride}")


def check_context(graph: Graph, outputs: Iterable[str], left: int, right: int) -> None:
    """Raise InputError if a hidden node among `outputs` needs more context than is given."""
    for name in outputs:
        needed_left, needed_right = graph.context(name)
        if name not in graph.outputs and (needed_left > left or needed_right > right):
            raise InputError(
                f"node {quoted(name)} needs {needed_left} frames on the left and {needed_right} on "
                f"the right, but gets {left} and {right}; give the rest as extra_context"
            )


def _check_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise InputError(f"there is no {kind} {quoted(name)}{suggestion(name, known)}")


def checked_features(graph: Graph, inputs: Mapping[str, Tensor], left: int, right: int) -> Tensor:
    """Return the main input, (batch, frames, dim), having checked that all inputs are tensors.

    It must have enough frames for one output frame, between `left` and `right` of context.
    """
    for name, value in inputs.items():
        if not isinstance(value, Tensor):
            raise InputError(
                f"the input {quoted(name)} must be a torch tensor, not {type(value).__name__}"
            )
    name = graph.main_input
    dim = graph.inputs[name]
    shape = tuple(inputs[name].shape) if name in inputs else ()
    if len(shape) != 3 or shape[2] != dim or not shape[0]:
        raise InputError(
            f"the input {quoted(name)} must be (batch, frames, {dim}), not {shape or 'missing'}"
        )
    _, length, _ = shape
    if length <= left + right:
        raise InputError(
            f"the input has {length} frames, but one output frame needs "
            f"{left} + 1 + {right}; pad it with its edge frames"
        )
    return inputs[name]


def time_major_input(
    graph: Graph, inputs: Mapping[str, Tensor], name: str, frames: Frames, offered: range
) -> Tensor:
    """Return `frames` of the named input, as (frames, batch, dim).

    The input is (batch, frames offered, dim), or else one vector for each sequence.
    """
    batch = len(inputs[graph.main_input])
    dim = graph.inputs[name]
    if name not in inputs:
        raise InputError(f"the input {quoted(name)}, of dimension {dim}, is missing")
    value = inputs[name]
    if value.shape == (batch, len(offered), dim):
        if frames[0] < offered[0] or frames[-1] > offered[-1]:
            raise InputError(
                f"frames {frames[0]} to {frames[-1]} of {quoted(name)} are needed, but it has "
                f"only {offered[0]} to {offered[-1]}"
            )
        return join([Selection(offered, frames).pick(value.transpose(0, 1))]).contiguous()
    if value.shape in ((batch, dim), (batch, 1, dim)):
        return value.reshape(1, batch, dim).expand(len(frames), -1, -1)
    raise InputError(
        f"the input {quoted(name)} must be ({batch}, {dim}) or ({batch}, {len(offered)}, {dim}), "
        f"not {tuple(value.shape)}"
    )
