"""Building an ONNX graph, one operation at a time."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor

Value = str  # The name of a tensor. No name of a network's node holds the slash that ours do.


class Builder:
    """An operand that is not a name becomes a constant: of int64 or of float32."""

    def __init__(self, numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._numbers = numbers or count()

    def inner(self) -> "Builder":
        """For a loop's body, which may read all that is already built."""
        return Builder(self._numbers)

    def name(self, hint: str) -> Value:
        return f"{hint}/{next(self._numbers)}"

    def constant(self, value: Any) -> Value:
        if isinstance(value, str):
            return value
        array = np.asarray(value.detach() if isinstance(value, Tensor) else value)
        kind = {"f": np.float32, "b": np.bool_}.get(array.dtype.kind, np.int64)
        self.constants.append(numpy_helper.from_array(array.astype(kind), name := self.name("c")))
        return name

    def __call__(self, operation: str, *operands: Any, **attributes: Any) -> Value:
        return self.several(operation, 1, *operands, **attributes)[0]

    def several(
        self, operation: str, results: int, *operands: Any, **attributes: Any
    ) -> list[Value]:
        outputs = [self.name(operation) for _ in range(results)]
        inputs = list(map(self.constant, operands))
        self.nodes.append(helper.make_node(operation, inputs, outputs, outputs[0], **attributes))
        return outputs

    def split(self, value: Value, sizes: Sequence[int]) -> list[Value]:
        return self.several("Split", len(sizes), value, sizes, axis=-1)

    def join(self, values: Sequence[Value], axis: int = -1) -> Value:
        return self("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    def fold(self, operation: str, values: Sequence[Value]) -> Value:
        total = values[0]
        for value in values[1:]:
            total = self(operation, total, value)
        return total

    def scaled(self, value: Value, scale: float) -> Value:
        return value if scale == 1 else self("Mul", value, float(scale))

    def reshaped(self, rows: Value, *shape: int) -> Value:
        """With the axes of frames and of sequences as they are."""
        return self("Reshape", rows, [0, 0, *shape])

    def size(self, value: Value, axis: int) -> Value:
        """As a vector of one number."""
        return self("Shape", value, start=axis, end=axis + 1)
