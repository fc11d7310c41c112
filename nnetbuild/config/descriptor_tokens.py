"""The tokens of a descriptor, and the checks that a config's and an xconfig's parsers share."""

import re
from collections.abc import Collection
from typing import Any

from nnetbuild.config.limits import MAX_CONTEXT, MAX_DIM, MAX_NESTING
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.settings import Rule, Setting

# The arguments that have the same limits in both kinds of file.
OFFSET_ARGUMENT = Setting("", int, None, Rule(at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT))
DIM_ARGUMENT = Setting("", int, None, Rule(at_least=1, at_most=MAX_DIM))

_TOKEN = re.compile(r"[(),]|[^\s(),]+")
_TOKEN_WITH_SHORTHANDS = re.compile(
    r"""
      [(),@]
    | \[ [^][(),]* \] [^\s(),@]*    # Such as [-1] or [ -2 ].affine: brackets may hold spaces.
    | [^\s(),@]+
    """,
    re.VERBOSE,
)


class DescriptorTokens:
    """A descriptor's parentheses, commas and words, which a parser takes from left to right.

    With `shorthands`, as in an xconfig, `@` and a layer's position such as `[-1]` are tokens too.
    `ahead` is the next token, which is "" at the end.
    """

    def __init__(self, text: str, *, shorthands: bool = False) -> None:
        pattern = _TOKEN_WITH_SHORTHANDS if shorthands else _TOKEN
        self._remaining = (match[0] for match in pattern.finditer(text))
        self.ahead = next(self._remaining, "")

    def take(self) -> str:
        """Return the next token, and move past it."""
        token = self.ahead
        self.ahead = next(self._remaining, "")
        return token

    def take_value(self, argument: Setting, label: str) -> Any:
        """Return the next token as a checked value of `argument`, which messages call `label`."""
        return argument.parse(self.take(), label)

    def accept(self, token: str) -> bool:
        """Move past the next token if it is `token`, and return whether it was."""
        if self.ahead != token:
            return False
        self.take()
        return True

    def expect(self, token: str, function: str) -> None:
        """Move past `token`, which must come next among the arguments of `function`."""
        if not self.accept(token):
            raise self.unexpected(f"'{token}'", function)

    def unexpected(self, expected: str, function: str) -> InputError:
        """Return the error for a next token, within `function`, that is not what was `expected`."""
        actual = quoted(self.ahead) if self.ahead else "the end of the descriptor"
        return InputError(f"expected {expected} in {function}(...), found {actual}")

    def expect_end(self) -> None:
        """Refuse any token that is left after a whole descriptor."""
        if self.ahead:
            raise InputError(
                f"unexpected {quoted(self.ahead)} after the end of the descriptor; "
                "check its parentheses, or join several inputs with Append(...)"
            )


def check_nesting(depth: int) -> None:
    """Refuse an expression within `depth` functions, before Python's stack would overflow."""
    if depth > MAX_NESTING:
        raise InputError(f"descriptors are nested deeper than the limit of {MAX_NESTING}")


def check_function(name: str, known: Collection[str]) -> None:
    """Refuse a function that is not among `known`, and suggest the nearest that is."""
    if name not in known:
        raise InputError(f"unknown descriptor {quoted(name)}{suggestion(name, known)}")
