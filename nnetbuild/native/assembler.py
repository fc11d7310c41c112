"""Just enough of LLVM to write loops over vectors of floats, and to call the result.

numba cannot say which values stay in vector registers, and takes a second to load.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from llvmlite import binding, ir

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # Floats in a vector.

_INTEGER = ir.IntType(64)
_WORD = ir.IntType(32)
_BYTE = ir.IntType(8)
_FLOAT = ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)

_FLOAT_BYTES = 4  # All that a tensor's address is known to be aligned to.
_CACHE_LINE_BYTES = 64
_FUNCTION_NAME = "run"

Vector = Any  # An LLVM value of LANES floats.
Scalar = Any  # An LLVM value of one float.


class Number:
    """An integer, a condition or an address that the code works out as it runs.

    Each operator adds its instruction to the code. Offsets to an address count floats.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        """`value` is an LLVM value, a Python integer or another Number."""
        self.builder = builder
        self.value: Any = value.value if isinstance(value, Number) else value
        if isinstance(value, int):
            self.value = _INTEGER(value)

    def _emit(self, instruction: Callable[[Any, Any], Any], operand: "Number | int") -> "Number":
        return Number(self.builder, instruction(self.value, Number(self.builder, operand).value))

    def __add__(self, operand: "Number | int") -> "Number":
        if self.value.type.is_pointer:
            return self._emit(lambda start, offset: self.builder.gep(start, [offset]), operand)
        return self._emit(self.builder.add, operand)

    def __sub__(self, operand: "Number | int") -> "Number":
        return self._emit(self.builder.sub, operand)

    def __mul__(self, operand: "Number | int") -> "Number":
        if self.value == _INTEGER(1):
            return Number(self.builder, operand)
        return self._emit(self.builder.mul, operand)

    def __or__(self, operand: "Number") -> "Number":
        return self._emit(self.builder.or_, operand)

    def __floordiv__(self, operand: "Number | int") -> "Number":
        return self._emit(self.builder.sdiv, operand)

    def __lt__(self, operand: "Number | int") -> "Number":
        return self._emit(partial(self.builder.icmp_signed, "<"), operand)

    def choose(self, if_true: "Number", otherwise: "Number | int") -> "Number":
        """Return one of two numbers, by whether this condition holds."""
        return if_true._emit(partial(self.builder.select, self.value), otherwise)

    def at_most(self, limit: "Number | int") -> "Number":
        """Return the smaller of this number and `limit`."""
        return (self < limit).choose(self, limit)


class Assembler:
    """Builds one function, whose `arguments` are some addresses of floats and then some integers.

    Each method adds instructions at the end of the function, and `compile` finishes it.
    """

    zeros: Vector = _VECTOR(None)

    def __init__(self, addresses: int, integers: int) -> None:
        self._module = ir.Module()
        types = [_FLOAT.as_pointer()] * addresses + [_INTEGER] * integers
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), types), _FUNCTION_NAME)
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [self.number(argument) for argument in function.args]
        self._c_types = [ctypes.c_void_p] * addresses + [ctypes.c_int64] * integers

    def number(self, value: Any) -> Number:
        """Return a Python integer or an LLVM value as a Number."""
        return Number(self._builder, value)

    def scratch(self, floats: int) -> Number:
        """Return the address of room for some floats on the stack, at the start of a cache line."""
        space = self._builder.alloca(_FLOAT, floats)
        space.align = _CACHE_LINE_BYTES
        return self.number(space)

    def range(
        self,
        start: Number | int,
        stop: Number,
        step: Number | int,
        carried: list[Vector] | None = None,
    ) -> Iterator[Number]:
        """Yield an index once: the body of a Python loop over this becomes a loop in the code.

        The body may replace the items of `carried`, for the next round and for after the loop.
        """
        carried = [] if carried is None else carried
        builder = self._builder
        before = builder.block
        head = builder.append_basic_block()
        body = builder.append_basic_block()
        after = builder.append_basic_block()

        # The head has a phi node for each variable: its first value, or that of the last round.
        builder.branch(head)
        builder.position_at_end(head)
        first_values = [self.number(start).value, *carried]
        variables = [builder.phi(value.type) for value in first_values]
        index = self.number(variables[0])
        builder.cbranch((index < stop).value, body, after)

        builder.position_at_end(body)
        carried[:] = variables[1:]
        yield index
        next_values = [(index + step).value, *carried]
        for variable, first, later in zip(variables, first_values, next_values, strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(later, builder.block)
        builder.branch(head)

        builder.position_at_end(after)
        carried[:] = variables[1:]

    def branches(self, condition: Number) -> AbstractContextManager[Any]:
        """Give two contexts: for the code where the condition holds, and where it does not."""
        contexts: AbstractContextManager[Any] = self._builder.if_else(condition.value)
        return contexts

    def load(self, address: Number) -> Vector:
        """Return the LANES floats that start at an address."""
        return self._builder.load(self._pointer_to(_VECTOR, address), align=_FLOAT_BYTES)

    def load_scalar(self, address: Number) -> Scalar:
        """Return the float at an address."""
        return self._builder.load(address.value)

    def broadcast(self, address: Number) -> Vector:
        """Return a vector with the float at an address in every lane."""
        in_first_lane = self._builder.insert_element(
            self.zeros, self.load_scalar(address), _WORD(0)
        )
        always_first_lane = ir.VectorType(_WORD, LANES)(None)
        return self._builder.shuffle_vector(in_first_lane, in_first_lane, always_first_lane)

    def store(self, value: Vector | Scalar, address: Number) -> None:
        """Write a vector or a float to an address."""
        self._builder.store(value, self._pointer_to(value.type, address), align=_FLOAT_BYTES)

    def multiply_add(self, left: Vector, right: Vector, addend: Vector) -> Vector:
        """Return left * right + addend, by one instruction if the processor has it."""
        return self._call_intrinsic(f"fmuladd.v{LANES}f32", _VECTOR, (left, right, addend))

    def add(self, left: Vector | Scalar, right: Vector | Scalar) -> Vector | Scalar:
        """Return the sum of two vectors or of two floats."""
        return self._builder.fadd(left, right)

    def at_least(self, value: Vector, floor: Vector) -> Vector:
        """Return the larger of the two in each lane. A NaN in `value` stays."""
        return self._builder.select(self._builder.fcmp_ordered("<", value, floor), floor, value)

    def opaque(self, number: Number) -> Number:
        """Return the number in a register, so that LLVM cannot rewrite addresses made with it."""
        signature = ir.FunctionType(_INTEGER, [_INTEGER])
        # Empty assembly, whose result is in the same register as its operand.
        result = self._builder.asm(signature, "", "=r,0", [number.value], side_effect=False)
        return self.number(result)

    def prefetch(self, address: Number) -> None:
        """Fetch a line into the second-level cache. Any address will do: this cannot fault."""
        for_reading = _WORD(0)
        second_level = _WORD(2)
        data_cache = _WORD(1)
        arguments = (self._pointer_to(_BYTE, address), for_reading, second_level, data_cache)
        self._call_intrinsic("prefetch.p0", ir.VoidType(), arguments)

    def _pointer_to(self, pointee_type: Any, address: Number) -> Any:
        return self._builder.bitcast(address.value, pointee_type.as_pointer())

    def _call_intrinsic(self, intrinsic: str, result_type: Any, arguments: Sequence[Any]) -> Any:
        name = f"llvm.{intrinsic}"
        signature = ir.FunctionType(result_type, [argument.type for argument in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self._builder.call(function, arguments)

    def compile(self) -> Callable[..., None]:
        """End the function, and return it as machine code for this processor."""
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine)
        engine.finalize_object()
        prototype = ctypes.CFUNCTYPE(None, *self._c_types)
        function: Any = prototype(engine.get_function_address(_FUNCTION_NAME))
        function.engine = engine  # It owns the machine code.
        compiled: Callable[..., None] = function
        return compiled
