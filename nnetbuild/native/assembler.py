"""Just enough of LLVM to write loops over vectors of floats, and to call the result.

numba cannot say which values stay in vector registers, and takes a second to load.
"""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from llvmlite import binding, ir

LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8

_INTEGER, _WORD, _FLOAT = ir.IntType(64), ir.IntType(32), ir.FloatType()
_VECTOR = ir.VectorType(_FLOAT, LANES)

Vector = Any  # An LLVM value of LANES floats.


class Number:
    """An integer or an address that the code works out as it runs. Addresses count floats."""

    def __init__(self, builder: Any, value: Any) -> None:
        self.builder = builder
        self.value: Any = value.value if isinstance(value, Number) else value
        if isinstance(value, int):
            self.value = _INTEGER(value)

    def _with(self, operation: Callable[[Any, Any], Any], other: "Number | int") -> "Number":
        return Number(self.builder, operation(self.value, Number(self.builder, other).value))

    def __add__(self, other: "Number | int") -> "Number":
        if self.value.type.is_pointer:
            return self._with(lambda start, offset: self.builder.gep(start, [offset]), other)
        return self._with(self.builder.add, other)

    def __sub__(self, other: "Number | int") -> "Number":
        return self._with(self.builder.sub, other)

    def __mul__(self, other: "Number | int") -> "Number":
        if self.value == _INTEGER(1):
            return Number(self.builder, other)
        return self._with(self.builder.mul, other)

    def __or__(self, other: "Number") -> "Number":
        return self._with(self.builder.or_, other)

    def __floordiv__(self, other: "Number | int") -> "Number":
        return self._with(self.builder.sdiv, other)

    def __lt__(self, other: "Number | int") -> "Number":
        return self._with(lambda a, b: self.builder.icmp_signed("<", a, b), other)

    def choose(self, if_true: "Number", otherwise: "Number | int") -> "Number":
        return if_true._with(lambda a, b: self.builder.select(self.value, a, b), otherwise)

    def at_most(self, limit: "Number | int") -> "Number":
        return (self < limit).choose(self, limit)


class Assembler:
    """Builds one function, whose arguments are addresses and then integers."""

    zeros: Vector = _VECTOR(None)

    def __init__(self, addresses: int, integers: int) -> None:
        self._module = ir.Module()
        types = [_FLOAT.as_pointer()] * addresses + [_INTEGER] * integers
        function = ir.Function(self._module, ir.FunctionType(ir.VoidType(), types), "run")
        self._builder = ir.IRBuilder(function.append_basic_block())
        self.arguments = [self.number(argument) for argument in function.args]
        self._signature = [ctypes.c_void_p] * addresses + [ctypes.c_int64] * integers

    def number(self, value: Any) -> Number:
        return Number(self._builder, value)

    def scratch(self, floats: int) -> Number:
        space = self._builder.alloca(_FLOAT, floats)
        space.align = 64
        return self.number(space)

    def range(
        self,
        start: Number | int,
        stop: Number,
        step: Number | int,
        carried: list[Vector] | None = None,
    ) -> Iterator[Number]:
        """The body of a Python loop over this becomes the body of a loop in the code.

        It may replace the items of `carried`, for the next round and for after the loop.
        """
        vectors = [] if carried is None else carried
        builder = self._builder
        before, (head, body, after) = builder.block, (builder.append_basic_block() for _ in "123")
        builder.branch(head)
        builder.position_at_end(head)
        initial = [self.number(start).value, *vectors]
        variables = [builder.phi(value.type) for value in initial]
        index, vectors[:] = self.number(variables[0]), variables[1:]
        builder.cbranch((index < stop).value, body, after)
        builder.position_at_end(body)
        yield index
        following = [(index + step).value, *vectors]
        for variable, first, later in zip(variables, initial, following, strict=True):
            variable.add_incoming(first, before)
            variable.add_incoming(later, builder.block)
        builder.branch(head)
        builder.position_at_end(after)
        vectors[:] = variables[1:]

    def branches(self, condition: Number) -> AbstractContextManager[Any]:
        """Gives two contexts: for where the condition holds, and for where it does not."""
        contexts: AbstractContextManager[Any] = self._builder.if_else(condition.value)
        return contexts

    def load(self, address: Number) -> Vector:
        return self._builder.load(self._as_address_of(_VECTOR, address), align=4)

    def load_one(self, address: Number) -> Any:
        return self._builder.load(address.value)

    def broadcast(self, address: Number) -> Vector:
        one = self._builder.insert_element(self.zeros, self.load_one(address), _WORD(0))
        return self._builder.shuffle_vector(one, one, ir.VectorType(_WORD, LANES)(None))

    def store(self, value: Any, address: Number) -> None:
        self._builder.store(value, self._as_address_of(value.type, address), align=4)

    def multiply_add(self, left: Vector, right: Vector, addend: Vector) -> Vector:
        return self._call(f"fmuladd.v{LANES}f32", _VECTOR, (left, right, addend))

    def add(self, left: Any, right: Any) -> Any:
        return self._builder.fadd(left, right)

    def opaque(self, number: Number) -> Number:
        """The same number, kept in a register: LLVM may not rewrite the addresses made with it."""
        signature = ir.FunctionType(_INTEGER, [_INTEGER])
        return self.number(self._builder.asm(signature, "", "=r,0", [number.value], False))

    def prefetch(self, address: Number) -> None:
        """Into the second-level cache. Any address will do, since this cannot fault."""
        line = self._as_address_of(ir.IntType(8), address)
        self._call("prefetch.p0", ir.VoidType(), (line, _WORD(0), _WORD(2), _WORD(1)))

    def _as_address_of(self, kind: Any, address: Number) -> Any:
        return self._builder.bitcast(address.value, kind.as_pointer())

    def _call(self, intrinsic: str, result: Any, arguments: Sequence[Any]) -> Any:
        name, signature = f"llvm.{intrinsic}", ir.FunctionType(result, [a.type for a in arguments])
        function = self._module.globals.get(name) or ir.Function(self._module, signature, name)
        return self._builder.call(function, arguments)

    def compile(self) -> Callable[..., None]:
        self._builder.ret_void()
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        binding.initialize_native_asmparser()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=2
        )
        engine = binding.create_mcjit_compiler(binding.parse_assembly(str(self._module)), machine)
        engine.finalize_object()
        function: Any = ctypes.CFUNCTYPE(None, *self._signature)(engine.get_function_address("run"))
        function.engine = engine  # It owns the machine code.
        compiled: Callable[..., None] = function
        return compiled
