"""A vector of 16 float32 values that compiled loops hold in registers.

numba cannot tell that two short rows do not overlap, and so goes through them value by value.
These functions work only inside compiled code, where `+`, `*` and `/` apply to the vectors too.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.cgutils import get_item_pointer
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

_VECTOR = ir.VectorType(ir.FloatType(), LANES)
_ALIGNMENT = 4  # Bytes: that of any float32.


class _LanesType(types.Type):  # type: ignore[misc]
    """numba's name for the vector."""


_lanes = _LanesType("Lanes")


@register_model(_LanesType)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _row_address(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    """Return a pointer to one row of a contiguous float32 array of shape (rows, LANES)."""
    structure = context.make_array(array_type)(context, builder, array)
    first = get_item_pointer(context, builder, array_type, structure, [row, row.type(0)])
    return builder.bitcast(first, _VECTOR.as_pointer())


@intrinsic  # type: ignore[untyped-decorator]
def load(typing_context: Any, array: Any, row: Any) -> Any:
    """Return `array[row]`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_row_address(context, builder, array, *arguments), align=_ALIGNMENT)

    return _lanes(array, types.intp), generate


@intrinsic  # type: ignore[untyped-decorator]
def store(typing_context: Any, array: Any, row: Any, value: Any) -> Any:
    """Set `array[row]` to `value`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        *place, vector = arguments
        builder.store(vector, _row_address(context, builder, array, *place), align=_ALIGNMENT)

    return types.void(array, types.intp, _lanes), generate


@intrinsic  # type: ignore[untyped-decorator]
def spread(typing_context: Any, number: Any) -> Any:
    """Return a vector that has `number` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        index = ir.IntType(32)
        first = builder.insert_element(_VECTOR(None), arguments[0], index(0))
        return builder.shuffle_vector(first, first, ir.VectorType(index, LANES)(None))

    return _lanes(types.float32), generate


def _define(python_operator: Callable[[Any, Any], Any], instruction: str) -> None:
    """Make an operator apply an LLVM instruction to two vectors."""

    @type_callable(python_operator)  # type: ignore[untyped-decorator]
    def result_type(typing_context: Any) -> Any:
        return lambda left, right: _lanes if left == right == _lanes else None

    @lower_builtin(python_operator, _LanesType, _LanesType)  # type: ignore[untyped-decorator]
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments, flags=["contract"])


_define(operator.add, "fadd")
_define(operator.iadd, "fadd")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")
