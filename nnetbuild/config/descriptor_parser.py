"""Parsing descriptors, straight into their normal form."""

import re
from typing import Any

from nnetbuild.config.descriptors import Choice, Descriptor, Part, Term
from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM, MAX_MODULUS, MAX_NESTING
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.settings import Rule, Setting

_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_FRAMES = Setting("", int, None, Rule(at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT))
_FACTOR = Setting("", float, None, Rule(at_least=-1e30, at_most=1e30))
_DIM = Setting("", int, None, Rule(at_least=1, at_most=MAX_DIM))
_MODULUS = Setting("", int, None, Rule(at_least=1, at_most=MAX_MODULUS))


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

    def _side_by_side(self, function: str, depth: int) -> list[tuple[Part, ...]]:
        """The first part of each argument, then the second of each, and so on."""
        arguments = self._arguments(depth)
        if len({len(argument) for argument in arguments}) > 1:
            raise InputError(
                f"the arguments of {function} must each Append the same number of parts"
            )
        return list(zip(*arguments, strict=True))

    def append(self, depth: int) -> list[Part]:
        return [part for argument in self._arguments(depth) for part in argument]

    def sum(self, depth: int) -> list[Part]:
        return [sum(parts, Part()) for parts in self._side_by_side("Sum", depth)]

    def if_defined(self, depth: int) -> list[Part]:
        return [Part(choices=(Choice("IfDefined", (part,)),)) for part in self.expression(depth)]

    def failover(self, depth: int) -> list[Part]:
        pairs = self._side_by_side("Failover", depth)
        if len(pairs[0]) != 2:
            raise InputError("Failover takes two arguments")
        return [Part(choices=(Choice("Failover", pair),)) for pair in pairs]

    def switch(self, depth: int) -> list[Part]:
        groups = self._side_by_side("Switch", depth)
        for option in (option for options in groups for option in options):
            if len(option.terms) != 1 or option.choices or option.constant_dim:
                raise InputError("each argument of Switch must be one node, at any time and scale")
        return [Part(choices=(Choice("Switch", options),)) for options in groups]

    def offset(self, depth: int) -> list[Part]:
        parts = self.expression(depth)
        self._expect(",", "Offset")
        frames = self._number(_FRAMES, "the time offset")
        x = self._number(_FRAMES, "the x offset") if self._accept(",") else 0
        return [p.shifted(frames).map_terms(lambda term: term.at_x(x, pinned=False)) for p in parts]

    def round(self, depth: int) -> list[Part]:
        parts = self.expression(depth)
        self._expect(",", "Round")
        modulus = self._number(_MODULUS, "the modulus of Round")
        return [part.rounded(modulus) for part in parts]

    def scale(self, depth: int) -> list[Part]:
        factor = self._number(_FACTOR, "the factor of Scale")
        self._expect(",", "Scale")
        return [part.scaled(factor) for part in self.expression(depth)]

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
            return [part.map_terms(lambda term: term.at_x(value, pinned=True)) for part in parts]
        return [part.pinned(value) for part in parts]


_FUNCTIONS = {
    "Append": _Parser.append,
    "Sum": _Parser.sum,
    "IfDefined": _Parser.if_defined,
    "Failover": _Parser.failover,
    "Switch": _Parser.switch,
    "Offset": _Parser.offset,
    "Round": _Parser.round,
    "Scale": _Parser.scale,
    "Const": _Parser.const,
    "ReplaceIndex": _Parser.replace_index,
}
