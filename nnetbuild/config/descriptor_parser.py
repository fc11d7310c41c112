"""Parsing a config's descriptors, straight into their normal form."""

from nnetbuild.config.descriptor_tokens import (
    DIM_ARGUMENT,
    OFFSET_ARGUMENT,
    DescriptorTokens,
    check_function,
    check_nesting,
)
from nnetbuild.config.descriptors import Choice, Descriptor, Part, Term
from nnetbuild.config.limits import MAX_MODULUS
from nnetbuild.config.lines import NAME
from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting

_REAL_ARGUMENT = Setting("", float, None, Rule(at_least=-1e30, at_most=1e30))
_MODULUS_ARGUMENT = Setting("", int, None, Rule(at_least=1, at_most=MAX_MODULUS))


def parse_descriptor(text: str) -> Descriptor:
    """Return the normal form of `text`, which is what follows `input=` on a config line."""
    tokens = DescriptorTokens(text)
    parts = _expression(tokens, depth=0)
    tokens.expect_end()
    return Descriptor(tuple(parts))


def _expression(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read a node's name or a function with its arguments, and return the parts that it appends."""
    check_nesting(depth)
    word = tokens.take()
    if not NAME.fullmatch(word):
        actual = quoted(word) if word else "nothing"
        raise InputError(f"expected a node name or a descriptor, found {actual}")
    if not tokens.accept("("):
        return [Part(terms=(Term(word),))]
    check_function(word, _FUNCTIONS)
    parts = _FUNCTIONS[word](tokens, depth + 1)
    tokens.expect(")", word)
    return parts


def _arguments(tokens: DescriptorTokens, depth: int) -> list[list[Part]]:
    """Read one or more expressions with commas between them."""
    arguments = [_expression(tokens, depth)]
    while tokens.accept(","):
        arguments.append(_expression(tokens, depth))
    return arguments


def _side_by_side(tokens: DescriptorTokens, depth: int, function: str) -> list[tuple[Part, ...]]:
    """Read the arguments, and return the first part of each, then the second of each, and so on.

    This moves Append outwards: F(Append(a, b), Append(c, d)) is Append(F(a, c), F(b, d)).
    """
    arguments = _arguments(tokens, depth)
    if len({len(argument) for argument in arguments}) > 1:
        raise InputError(f"the arguments of {function} must each Append the same number of parts")
    return list(zip(*arguments, strict=True))


def _append(tokens: DescriptorTokens, depth: int) -> list[Part]:
    return [part for argument in _arguments(tokens, depth) for part in argument]


def _sum(tokens: DescriptorTokens, depth: int) -> list[Part]:
    return [sum(summands, Part()) for summands in _side_by_side(tokens, depth, "Sum")]


def _if_defined(tokens: DescriptorTokens, depth: int) -> list[Part]:
    return [_choice("IfDefined", (part,)) for part in _expression(tokens, depth)]


def _failover(tokens: DescriptorTokens, depth: int) -> list[Part]:
    pairs = _side_by_side(tokens, depth, "Failover")
    if len(pairs[0]) != 2:
        raise InputError("Failover takes two arguments")
    return [_choice("Failover", pair) for pair in pairs]


def _switch(tokens: DescriptorTokens, depth: int) -> list[Part]:
    groups = _side_by_side(tokens, depth, "Switch")
    for options in groups:
        for option in options:
            if len(option.terms) != 1 or option.choices or option.constant_dim:
                raise InputError("each argument of Switch must be one node, at any time and scale")
    return [_choice("Switch", options) for options in groups]


def _choice(kind: str, options: tuple[Part, ...]) -> Part:
    return Part(choices=(Choice(kind, options),))


def _offset(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read the arguments of Offset(descriptor, t offset[, x offset])."""
    parts = _expression(tokens, depth)
    tokens.expect(",", "Offset")
    frames = tokens.take_value(OFFSET_ARGUMENT, "the time offset")
    x = tokens.take_value(OFFSET_ARGUMENT, "the x offset") if tokens.accept(",") else 0
    return [_at_x(part.shifted(frames), x, pinned=False) for part in parts]


def _replace_index(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read the arguments of ReplaceIndex(descriptor, t or x, value)."""
    parts = _expression(tokens, depth)
    tokens.expect(",", "ReplaceIndex")
    index = tokens.take()
    if index not in ("t", "x"):
        raise InputError(f"ReplaceIndex replaces t or x, not {quoted(index)}")
    tokens.expect(",", "ReplaceIndex")
    value = tokens.take_value(OFFSET_ARGUMENT, "the value of ReplaceIndex")
    if index == "x":
        return [_at_x(part, value, pinned=True) for part in parts]
    return [part.pinned(value) for part in parts]


def _at_x(part: Part, x: int, *, pinned: bool) -> Part:
    return part.map_terms(lambda term: term.at_x(x, pinned=pinned))


def _round(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read the arguments of Round(descriptor, modulus)."""
    parts = _expression(tokens, depth)
    tokens.expect(",", "Round")
    modulus = tokens.take_value(_MODULUS_ARGUMENT, "the modulus of Round")
    return [part.rounded(modulus) for part in parts]


def _scale(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read the arguments of Scale(factor, descriptor)."""
    factor = tokens.take_value(_REAL_ARGUMENT, "the factor of Scale")
    tokens.expect(",", "Scale")
    return [part.scaled(factor) for part in _expression(tokens, depth)]


def _const(tokens: DescriptorTokens, depth: int) -> list[Part]:
    """Read the arguments of Const(value, dimension)."""
    value = tokens.take_value(_REAL_ARGUMENT, "the value of Const")
    tokens.expect(",", "Const")
    dim = tokens.take_value(DIM_ARGUMENT, "the dimension of Const")
    return [Part(constant=value, constant_dim=dim)]


# Each of these reads what stands between the parentheses of its function.
_FUNCTIONS = {
    "Append": _append,
    "Sum": _sum,
    "IfDefined": _if_defined,
    "Failover": _failover,
    "Switch": _switch,
    "Offset": _offset,
    "Round": _round,
    "Scale": _scale,
    "Const": _const,
    "ReplaceIndex": _replace_index,
}
