"""Building an ONNX graph, one operation at a time."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from torch import Tensor

# The name of a tensor in the graph. Those made here hold a slash, which no node's name does.
Value = str

_CONSTANT_TYPES = {"f": np.float32, "b": np.bool_}  # By numpy's kind. All others are int64.


class GraphBuilder:
    """Collects the `nodes` and `constants` of a graph. It is usually named `op`.

    `op("Add", x, 1.0)` adds an operation, and returns its result. An operand that is not a
    `Value` becomes a constant, and keywords are the operation's attributes.
    """

    def __init__(self, serial_numbers: Iterator[int] | None = None) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []
        self._serial_numbers = serial_numbers or count()

    def __call__(self, operation: str, *operands: Any, **attributes: Any) -> Value:
        return self.with_results(operation, 1, *operands, **attributes)[0]

    def with_results(
        self, operation: str, num_results: int, *operands: Any, **attributes: Any
    ) -> list[Value]:
        """Add an operation that may have several results, and return them."""
        outputs = [self.new_name(operation) for _ in range(num_results)]
        inputs = [self.constant(operand) for operand in operands]
        node = helper.make_node(operation, inputs, outputs, name=outputs[0], **attributes)
        self.nodes.append(node)
        return outputs

    def subgraph(self) -> "GraphBuilder":
        """Return a builder for a loop's body, which may read this graph's values."""
        return GraphBuilder(self._serial_numbers)

    def new_name(self, prefix: str) -> Value:
        """Return a name that no other value has, here or in a subgraph."""
        return f"{prefix}/{next(self._serial_numbers)}"

    def constant(self, value: Any) -> Value:
        """Store a number, a sequence, an array or a tensor. A `Value` is returned as it is."""
        if isinstance(value, str):
            return value
        array = np.asarray(value.detach() if isinstance(value, Tensor) else value)
        dtype = _CONSTANT_TYPES.get(array.dtype.kind, np.int64)
        name = self.new_name("c")
        self.constants.append(numpy_helper.from_array(array.astype(dtype), name))
        return name

    def split(self, value: Value, sizes: Sequence[int]) -> list[Value]:
        """Cut the last axis into parts of these sizes."""
        return self.with_results("Split", len(sizes), value, sizes, axis=-1)

    def join(self, values: Sequence[Value], axis: int = -1) -> Value:
        """Concatenate one or more values."""
        return self("Concat", *values, axis=axis) if len(values) > 1 else values[0]

    def fold(self, operation: str, values: Sequence[Value]) -> Value:
        """Combine one or more values, from the left, by an operation that takes two."""
        result = values[0]
        for value in values[1:]:
            result = self(operation, result, value)
        return result

    def scaled(self, value: Value, scale: float) -> Value:
        """Return the value times `scale`, which takes no operation if that is 1."""
        return value if scale == 1 else self("Mul", value, float(scale))

    def reshape_rows(self, rows: Value, *shape: int) -> Value:
        """Reshape (frames, sequences, ...) to (frames, sequences, *shape)."""
        return self("Reshape", rows, [0, 0, *shape])  # A 0 keeps that axis as it is.

    def size(self, value: Value, axis: int) -> Value:
        """Return the length of one axis, as a vector of one number."""
        return self("Shape", value, start=axis, end=axis + 1)


def declaration(
    name: str, shape: Sequence[int | str] | None = None, dtype: int = TensorProto.FLOAT
) -> ValueInfoProto:
    """Describe an input or output of a graph. A string in `shape` names a size that varies."""
    return helper.make_tensor_value_info(name, dtype, shape)
