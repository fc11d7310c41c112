"""Config files as lines of `keyword name=value ...`."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.text import Place

log = logging.getLogger(__name__)

# What a node, a component or a layer may be called.
NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")

_VARIABLE = re.compile(r"\$(?:\{(?P<braced>\w+)\}|(?P<bare>\w+))")
_KEY = re.compile(r"\s*(?P<key>[^\s=]+)\s*=")
_NEXT_KEY = re.compile(r"(?<=\s)[^\s=]+\s*=")
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True)
class ConfigLine:
    """A line of a config or an xconfig: its first word, its options as text, and its place."""

    keyword: str
    values: Mapping[str, str]
    place: Place


def parse_lines(
    lines: Iterable[tuple[Place, str]], variables: Mapping[str, object]
) -> list[ConfigLine]:
    """Parse a file's lines, less comments and blanks, with each `$name` taken from `variables`."""
    parsed = []
    for place, line in lines:
        text = line.partition("#")[0].strip()
        if text:
            with located(place):
                parsed.append(parse_line(_fill_in_variables(text, variables), place))
    return parsed


def _fill_in_variables(text: str, variables: Mapping[str, object]) -> str:
    def value_of(match: re.Match[str]) -> str:
        name = match["braced"] or match["bare"]
        if name not in variables:
            raise InputError(
                f"the variable ${name} was not filled in; write its value, or give "
                f"--set {name}=VALUE (training fills in $num_targets and $feat_dim)"
            )
        return str(variables[name])

    return _VARIABLE.sub(value_of, text)


def parse_line(text: str, place: Place) -> ConfigLine:
    """Parse one line, which is not blank and has no comment and no spaces at its ends."""
    curly_quote = _CURLY_QUOTES.search(text)
    if curly_quote:
        raise InputError(f"{curly_quote[0]} is a typographic quote; use a plain ' or \" instead")
    if text.endswith("\\"):
        raise InputError("a line cannot be continued with \\; write it as one line")
    keyword = text.split(maxsplit=1)[0]
    if "=" in keyword:
        raise InputError(
            f"the line starts with the option {quoted(keyword)}; start it with a keyword such as "
            "component, or join it to the line above"
        )
    return ConfigLine(keyword, _read_options(text, len(keyword), place), place)


def _read_options(text: str, position: int, place: Place) -> dict[str, str]:
    """Return the `name=value` pairs from `position` on. A repeated name keeps its first value."""
    values: dict[str, str] = {}
    while position < len(text):
        match = _KEY.match(text, position)
        if not match:
            raise InputError(f"expected name=value, found {quoted(text[position:].strip())}")
        key = match["key"]
        value, position = _read_value(text, match.end(), key)
        first_value = values.setdefault(key, value)
        if first_value != value:
            log.warning(
                "%s: %s is given as %s and as %s; the first is used, as in Kaldi",
                place,
                key,
                first_value,
                value,
            )
    return values


def _read_value(text: str, start: int, key: str) -> tuple[str, int]:
    """Return the value that begins at `start`, and the position after it.

    A value ends at its closing quote, or else before the next `name=`.
    """
    quote = text[start : start + 1]
    if quote in ("'", '"'):
        end = text.find(quote, start + 1)
        if end < 0:
            raise InputError(f"the value of {key} has no closing quote ({quote})")
        return text[start + 1 : end], end + 1
    next_key = _NEXT_KEY.search(text, start)
    end = next_key.start() if next_key else len(text)
    return text[start:end].strip(), end
