"""How the backward pass hands an optimizer what `.grad` cannot hold.

Natural gradient needs each affine layer's input and output-derivative rows, and L2 needs the
number of sequences. The link lives here and not in the modules, so they can still be copied and
pickled, and nothing is kept once the optimizer is gone.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn


class AffineRows(NamedTuple):
    inputs: Sequence[Tensor]  # Side by side, they are the input matrix.
    derivative: Tensor


class Recorder:
    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self.rows: dict[nn.Module, list[AffineRows]] = defaultdict(list)
        self.sequences: dict[nn.Module, int] = defaultdict(int)
        for module in modules:
            _recorders[module] = weakref.ref(self)

    def clear(self) -> None:
        self.rows.clear()
        self.sequences.clear()


_recorders: weakref.WeakKeyDictionary[nn.Module, weakref.ref[Recorder]] = (
    weakref.WeakKeyDictionary()
)


def recorder_of(module: nn.Module) -> Recorder | None:
    reference = _recorders.get(module)
    return reference() if reference else None
