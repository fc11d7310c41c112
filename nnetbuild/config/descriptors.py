"""Descriptors, the expressions after `input=`, parsed straight into a normal form.

Every descriptor is an Append of parts, and every part is a sum of terms and a constant.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM, MAX_NESTING
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.writer import format_real
from nnetbuild.settings import Rule, Setting

_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_UNSUPPORTED = ("IfDefined", "Failover", "Round", "Switch")
_FRAMES = Setting("", int, None, Rule(at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT))
_FACTOR = Setting("", float, None, Rule(at_least=-1e30, at_most=1e30))
_DIM = Setting("", int, None, Rule(at_least=1, at_most=MAX_DIM))


@dataclass(frozen=True)
class Term:
    """`scale` times a node at frame t + offset or, if pinned, at frame `offset` for every t."""

    node: str
    offset: int = 0
    pinned: bool = False
    scale: float = 1.0

    def shifted(self, frames: int) -> "Term":
        return self if self.pinned else replace(self, offset=self.offset + frames)

    def __str__(self) -> str:
        text = self.node if self.scale == 1 else f"Scale({format_real(self.scale)}, {self.node})"
        if self.pinned:
            return f"ReplaceIndex({text}, t, {self.offset})"
        return f"Offset({text}, {self.offset})" if self.offset else text


@dataclass(frozen=True)
class Part:
    terms: tuple[Term, ...] = ()
    constant: float = 0.0
    constant_dim: int = 0  # 0 when the sum has no Const.

    @property
    def scales_one_node_twice(self) -> bool:
        return len({(t.node, t.scale) for t in self.terms}) > len({t.node for t in self.terms})

    def map_terms(self, change: Callable[[Term], Term]) -> "Part":
        return replace(self, terms=tuple(map(change, self.terms)))

    def shifted(self, frames: int) -> "Part":
        return self.map_terms(lambda term: term.shifted(frames))

    def __str__(self) -> str:
        summands = [str(term) for term in self.terms]
        if self.constant_dim:
            summands.append(f"Const({format_real(self.constant)}, {self.constant_dim})")
        return summands[0] if len(summands) == 1 else f"Sum({', '.join(summands)})"


@dataclass(frozen=True)
class Descriptor:
    parts: tuple[Part, ...]

    @classmethod
    def of_node(cls, name: str) -> "Descriptor":
        return cls((Part((Term(name),)),))

    def terms(self) -> Iterator[Term]:
        return (term for part in self.parts for term in part.terms)

    def __str__(self) -> str:
        parts = ", ".join(map(str, self.parts))
        return parts if len(self.parts) == 1 else f"Append({parts})"


def parse_descriptor(text: str) -> Descriptor:
    parser = _Parser(text)
    parts = parser.expression(depth=0)
    if parser.ahead:
        raise InputError(
            f"unexpected {quoted(parser.ahead)} after the end of the descriptor; "
            "check its parentheses, or join several inputs with Append(...)"
        )
    return Descriptor(tuple(parts))


class _Parser:
    def __init__(self, text: str) -> None:
        self._tokens = (match[0] for match in _TOKEN.finditer(text))
        self.ahead = next(self._tokens, "")

    def _take(self) -> str:
        token, self.ahead = self.ahead, next(self._tokens, "")
        return token

    def _accept(self, token: str) -> bool:
        return self.ahead == token and bool(self._take())

    def _expect(self, token: str, function: str) -> None:
        if not self._accept(token):
            found = quoted(self.ahead) if self.ahead else "the end of the descriptor"
            raise InputError(f"expected '{token}' in {function}(...), found {found}")

    def _number(self, setting: Setting, label: str) -> Any:
        return setting.parse(self._take(), label)

    def expression(self, depth: int) -> list[Part]:
        if depth > MAX_NESTING:
            raise InputError(f"descriptors are nested deeper than the limit of {MAX_NESTING}")
        word = self._take()
        if not NAME.fullmatch(word):
            found = quoted(word) if word else "nothing"
            raise InputError(f"expected a node name or a descriptor, found {found}")
        if not self._accept("("):
            return [Part((Term(word),))]
        if word in _UNSUPPORTED:
            raise InputError(f"the descriptor {word} is not supported yet")
        if word not in _FUNCTIONS:
            raise InputError(f"unknown descriptor {quoted(word)}{suggestion(word, _FUNCTIONS)}")
        parts = _FUNCTIONS[word](self, depth + 1)
        self._expect(")", word)
        return parts

    def _arguments(self, depth: int) -> list[list[Part]]:
        arguments = [self.expression(depth)]
        while self._accept(","):
            arguments.append(self.expression(depth))
        return arguments

    def append(self, depth: int) -> list[Part]:
        return [part for argument in self._arguments(depth) for part in argument]

    def sum(self, depth: int) -> list[Part]:
        arguments = self._arguments(depth)
        if len({len(argument) for argument in arguments}) > 1:
            raise InputError("the arguments of Sum must each Append the same number of parts")
        return [reduce(_add, parts) for parts in zip(*arguments, strict=True)]

    def offset(self, depth: int) -> list[Part]:
        parts = self.expression(depth)
        self._expect(",", "Offset")
        frames = self._number(_FRAMES, "the time offset")
        if self._accept(",") and self._number(_FRAMES, "the x offset"):
            raise InputError("Offset can move along t only: every input has x = 0")
        return [part.shifted(frames) for part in parts]

    def scale(self, depth: int) -> list[Part]:
        factor = self._number(_FACTOR, "the factor of Scale")
        self._expect(",", "Scale")
        return [
            replace(part, constant=part.constant * factor).map_terms(
                lambda term: replace(term, scale=term.scale * factor)
            )
            for part in self.expression(depth)
        ]

    def const(self, depth: int) -> list[Part]:
        value = self._number(_FACTOR, "the value of Const")
        self._expect(",", "Const")
        return [Part((), value, self._number(_DIM, "the dimension of Const"))]

    def replace_index(self, depth: int) -> list[Part]:
        parts = self.expression(depth)
        self._expect(",", "ReplaceIndex")
        index = self._take()
        if index not in ("t", "x"):
            raise InputError(f"ReplaceIndex replaces t or x, not {quoted(index)}")
        self._expect(",", "ReplaceIndex")
        value = self._number(_FRAMES, "the value of ReplaceIndex")
        if index == "x":
            if value:
                raise InputError("ReplaceIndex can set x to 0 only: every input has x = 0")
            return parts
        return [part.shifted(value).map_terms(lambda t: replace(t, pinned=True)) for part in parts]


def _add(first: Part, second: Part) -> Part:
    dims = sorted({first.constant_dim, second.constant_dim} - {0})
    if len(dims) > 1:
        raise InputError(f"Sum adds constants of dimension {dims[0]} and {dims[1]}")
    return Part(first.terms + second.terms, first.constant + second.constant, max(dims, default=0))


_FUNCTIONS = {
    "Append": _Parser.append,
    "Sum": _Parser.sum,
    "Offset": _Parser.offset,
    "Scale": _Parser.scale,
    "Const": _Parser.const,
    "ReplaceIndex": _Parser.replace_index,
}
