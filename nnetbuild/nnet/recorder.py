"""How the backward pass hands an optimizer what `.grad` cannot hold.

Natural gradient needs each affine layer's input and output-derivative rows, and each row's share
of a vector's gradient. L2 needs the number of sequences. The link lives here and not in the
modules, so they can still be copied and pickled, and nothing is kept once the optimizer is gone.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class AffineRows(NamedTuple):
    """The rows that one use of an affine layer read, and the derivative of those that it gave."""

    inputs: Sequence[Tensor]  # Side by side, they are the input matrix.
    derivative: Tensor


class Recorder:
    """Collects what backward passes report about `modules`, for as long as it is alive.

    `rows` is by affine layer. `shares` is by a module and the name of its vector, and holds
    tensors of shape (rows, dim). `sequences` is by network.
    """

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.rows: dict[nn.Module, list[AffineRows]] = defaultdict(list)
        self.shares: dict[tuple[nn.Module, str], list[Tensor]] = defaultdict(list)
        self.sequences: dict[nn.Module, int] = defaultdict(int)
        self._versions: dict[nn.Module, int] = {}
        self._modules = list(modules)
        for module in self._modules:
            _recorders[module] = weakref.ref(self)

    def __reduce__(self) -> tuple[type, tuple[list[nn.Module]]]:
        return Recorder, (self._modules,)  # A copy must link itself to the copied modules.

    def forget_if_changed(self, network: nn.Module) -> None:
        """Clear the records if the network's parameters have changed since the last call.

        Rows from before another optimizer's step are of no use, and would pile up.
        """
        version = sum(parameter._version for parameter in network.parameters())
        if self._versions.setdefault(network, version) != version:
            self._versions[network] = version
            self.clear()

    def clear(self) -> None:
        """Forget all that has been recorded."""
        self.rows.clear()
        self.shares.clear()
        self.sequences.clear()


_recorders: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Recorder]] = (
    weakref.WeakKeyDictionary()
)


def recorder_of(module: nn.Module) -> Recorder | None:
    """Return the recorder of the optimizer that trains a module, if there is one."""
    reference = _recorders.get(module)
    return reference() if reference else None


def on_gradient(tensor: Tensor, hook: Callable[[Tensor], Tensor | None]) -> None:
    """Show `hook` the tensor's gradient, if it gets one. A result replaces the gradient."""
    if tensor.requires_grad:
        tensor.register_hook(  # type: ignore[no-untyped-call]
            lambda gradient: None if gradient is None else hook(gradient)
        )


def per_row(owner: nn.Module, name: str, rows: Tensor) -> Tensor:
    """Return the owner's vector `name`, repeated for each row of `rows`: (..., vector's dim).

    The backward pass records each row's share of the vector's gradient.
    """
    vector: Tensor = getattr(owner, name)
    repeated = vector.expand(*rows.shape[:-1], -1)

    def record(gradient: Tensor) -> None:
        if recorder := recorder_of(owner):
            recorder.shares[owner, name].append(gradient.detach().reshape(-1, len(vector)))

    on_gradient(repeated, record)
    return repeated
