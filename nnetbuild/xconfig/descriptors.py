"""xconfig's descriptors: those of a config, with `-2`, `name@-2` and `[-1]` as shorthands."""

import re
from collections.abc import Callable
from typing import Any

from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM, MAX_NESTING
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.settings import Rule, Setting
from nnetbuild.xconfig import values
from nnetbuild.xconfig.scope import Scope
from nnetbuild.xconfig.values import Value

_TOKEN = re.compile(r"[(),@]|\[[^][(),]*\][^\s(),@]*|[^\s(),@]+")
_LAYER_ABOVE = re.compile(r"\[\s*-0*([1-9][0-9]{0,8})\s*\](\..+)?")
_INTEGER = re.compile(r"[+-]?[0-9]+")
_FRAMES = Setting("", int, None, Rule(at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT))
_PERIOD = Setting("", int, None, Rule(at_least=1, at_most=MAX_CONTEXT))
_DIM = Setting("", int, None, Rule(at_least=1, at_most=MAX_DIM))
_REAL = Setting("", float, None, Rule())
_INDEX = Setting("", str, None, Rule(choices=("t", "x")))

# The kinds of each function's arguments, where None is a descriptor; how many it needs; and how
# many it takes. The last kind repeats.
_SIGNATURES: dict[str, tuple[tuple[Setting | None, ...], int, int | None]] = {
    "Append": ((None,), 1, None),
    "Sum": ((None,), 1, None),
    "Switch": ((None,), 1, None),
    "Failover": ((None,), 2, 2),
    "IfDefined": ((None,), 1, 1),
    "Offset": ((None, _FRAMES), 2, 3),
    "Round": ((None, _PERIOD), 2, 2),
    "ReplaceIndex": ((None, _INDEX, _FRAMES), 3, 3),
    "Scale": ((_REAL, None), 2, 2),
    "Const": ((_REAL, _DIM), 2, 2),
}
_BUILDERS: dict[str, Callable[..., Value]] = {
    "Append": values.append,
    "Offset": values.offset,
    "Scale": values.scale,
    "Const": values.const,
}


def read_descriptor(text: str, scope: Scope) -> Value:
    """The value of `text`, with every layer replaced by the node that is its output."""
    parser = _Parser(text, scope)
    value = parser.expression(depth=0)
    if parser.ahead:
        raise InputError(
            f"unexpected {quoted(parser.ahead)} after the end of the descriptor; "
            "check its parentheses, or join several inputs with Append(...)"
        )
    return value


class _Parser:
    def __init__(self, text: str, scope: Scope) -> None:
        self._scope = scope
        self._tokens = (match[0] for match in _TOKEN.finditer(text))
        self.ahead = next(self._tokens, "")

    def _take(self) -> str:
        token, self.ahead = self.ahead, next(self._tokens, "")
        return token

    def _accept(self, token: str) -> bool:
        return self.ahead == token and bool(self._take())

    def expression(self, depth: int) -> Value:
        if depth > MAX_NESTING:
            raise InputError(f"descriptors are nested deeper than the limit of {MAX_NESTING}")
        word = self._take()
        if _INTEGER.fullmatch(word):
            return self._at(self._scope.name_above(1), word)
        if above := _LAYER_ABOVE.fullmatch(word):
            word = self._scope.name_above(int(above[1])) + (above[2] or "")
        elif not NAME.fullmatch(word):
            found = quoted(word) if word else "nothing"
            raise InputError(f"expected a layer, an offset, [-1] or a descriptor, found {found}")
        elif self._accept("("):
            return self._call(word, depth + 1)
        return self._at(word, self._take() if self._accept("@") else "0")

    def _at(self, name: str, frames: str) -> Value:
        return values.shifted(self._scope.find(name), _FRAMES.parse(frames, "the time offset"))

    def _call(self, function: str, depth: int) -> Value:
        if function not in _SIGNATURES:
            hint = suggestion(function, _SIGNATURES)
            raise InputError(f"unknown descriptor {quoted(function)}{hint}")
        kinds, least, most = _SIGNATURES[function]
        arguments: list[Any] = []
        while not arguments or self._accept(","):
            if len(arguments) == most:
                raise InputError(f"{function} has too many arguments; it takes {most}")
            kind = kinds[min(len(arguments), len(kinds) - 1)]
            label = f"argument {len(arguments) + 1} of {function}"
            arguments.append(kind.parse(self._take(), label) if kind else self.expression(depth))
        if not self._accept(")"):
            found = quoted(self.ahead) if self.ahead else "the end of the descriptor"
            raise InputError(f"expected ',' or ')' in {function}(...), found {found}")
        if len(arguments) < least:
            raise InputError(f"{function} needs {least} arguments, but has {len(arguments)}")
        if function in _BUILDERS:
            return _BUILDERS[function](*arguments)
        return (values.wrap if any(kinds) else values.combine)(function, *arguments)
