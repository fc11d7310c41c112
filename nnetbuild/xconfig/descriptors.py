"""xconfig's descriptors: those of a config, with `-2`, `name@-2` and `[-1]` as shorthands.

They are not brought to normal form, because an expansion spells them as Kaldi's scripts do.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from nnetbuild.config.descriptor_tokens import (
    DIM_ARGUMENT,
    OFFSET_ARGUMENT,
    DescriptorTokens,
    check_function,
    check_nesting,
)
from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting
from nnetbuild.xconfig import values
from nnetbuild.xconfig.scope import Scope
from nnetbuild.xconfig.values import Value

_INTEGER = re.compile(r"[+-]?[0-9]+")
_LAYER_ABOVE = re.compile(r"\[\s*-0*(?P<distance>[1-9][0-9]{0,8})\s*\](?P<suffix>\..+)?")

_DESCRIPTOR_ARGUMENT = None
_MODULUS_ARGUMENT = Setting("", int, None, Rule(at_least=1, at_most=MAX_CONTEXT))
_REAL_ARGUMENT = Setting("", float, None, Rule())
_INDEX_ARGUMENT = Setting("", str, None, Rule(choices=("t", "x")))


class _Function(NamedTuple):
    """What a descriptor's function takes, and how its value is built from that."""

    build: Callable[..., Value]
    argument_kinds: tuple[Setting | None, ...] = (_DESCRIPTOR_ARGUMENT,)  # The last one repeats.
    min_arguments: int = 1
    max_arguments: int | None = None


_FUNCTIONS = {
    "Append": _Function(values.append),
    "Sum": _Function(values.add),
    "Switch": _Function(partial(values.combine, "Switch")),
    "Failover": _Function(partial(values.combine, "Failover"), min_arguments=2, max_arguments=2),
    "IfDefined": _Function(values.if_defined, max_arguments=1),
    "Offset": _Function(
        values.offset, (_DESCRIPTOR_ARGUMENT, OFFSET_ARGUMENT), min_arguments=2, max_arguments=3
    ),
    "Round": _Function(
        values.rounded, (_DESCRIPTOR_ARGUMENT, _MODULUS_ARGUMENT), min_arguments=2, max_arguments=2
    ),
    "ReplaceIndex": _Function(
        values.replace_index,
        (_DESCRIPTOR_ARGUMENT, _INDEX_ARGUMENT, OFFSET_ARGUMENT),
        min_arguments=3,
        max_arguments=3,
    ),
    "Scale": _Function(
        values.scale, (_REAL_ARGUMENT, _DESCRIPTOR_ARGUMENT), min_arguments=2, max_arguments=2
    ),
    "Const": _Function(
        values.const, (_REAL_ARGUMENT, DIM_ARGUMENT), min_arguments=2, max_arguments=2
    ),
}


def read_descriptor(text: str, scope: Scope) -> Value:
    """Return the value of `text`, with every layer replaced by the node that is its output."""
    tokens = DescriptorTokens(text, shorthands=True)
    value = _expression(tokens, scope, depth=0)
    tokens.expect_end()
    return value


def _expression(tokens: DescriptorTokens, scope: Scope, depth: int) -> Value:
    """Read a time offset, a layer or node with an optional `@offset`, or a function."""
    check_nesting(depth)
    word = tokens.take()
    if _INTEGER.fullmatch(word):
        return _at_offset(scope.find(scope.name_above(1)), word)

    layer_above = _LAYER_ABOVE.fullmatch(word)
    if layer_above:
        name = scope.name_above(int(layer_above["distance"])) + (layer_above["suffix"] or "")
    elif not NAME.fullmatch(word):
        actual = quoted(word) if word else "nothing"
        raise InputError(f"expected a layer, an offset, [-1] or a descriptor, found {actual}")
    elif tokens.accept("("):
        return _call(word, tokens, scope, depth + 1)
    else:
        name = word

    value = scope.find(name)
    return _at_offset(value, tokens.take()) if tokens.accept("@") else value


def _at_offset(value: Value, offset_text: str) -> Value:
    return values.shifted(value, OFFSET_ARGUMENT.parse(offset_text, "the time offset"))


def _call(name: str, tokens: DescriptorTokens, scope: Scope, depth: int) -> Value:
    """Read the arguments and the closing parenthesis of the function `name`."""
    check_function(name, _FUNCTIONS)
    function = _FUNCTIONS[name]
    kinds = function.argument_kinds
    arguments: list[Any] = []
    while not arguments or tokens.accept(","):
        index = len(arguments)
        if index == function.max_arguments:
            raise InputError(f"{name} has too many arguments; it takes {function.max_arguments}")
        kind = kinds[min(index, len(kinds) - 1)]
        if isinstance(kind, Setting):
            arguments.append(tokens.take_value(kind, f"argument {index + 1} of {name}"))
        else:
            arguments.append(_expression(tokens, scope, depth))
    if not tokens.accept(")"):
        raise tokens.unexpected("',' or ')'", name)
    if len(arguments) < function.min_arguments:
        raise InputError(
            f"{name} needs {function.min_arguments} arguments, but has {len(arguments)}"
        )
    return function.build(*arguments)
