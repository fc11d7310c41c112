"""Config files as lines of `keyword name=value ...`."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from nnetbuild.errors import InputError, located, quoted
from nnetbuild.io.text import Place

log = logging.getLogger(__name__)

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_VARIABLE = re.compile(r"\$(?:\{(\w+)\}|(\w+))")
_KEY = re.compile(r"\s*([^\s=]+)\s*=")
_NEXT_KEY = re.compile(r"(?<=\s)[^\s=]+\s*=")
_CURLY_QUOTES = re.compile("[\u2018\u2019\u201c\u201d]")


@dataclass(frozen=True)
class ConfigLine:
    keyword: str
    values: Mapping[str, str]
    place: Place


def parse_lines(
    lines: Iterable[tuple[Place, str]], variables: Mapping[str, object]
) -> list[ConfigLine]:
    parsed = []
    for place, line in lines:
        if text := line.partition("#")[0].strip():
            with located(place):
                parsed.append(parse_line(_substitute(text, variables), place))
    return parsed


def _substitute(text: str, variables: Mapping[str, object]) -> str:
    def value(match: re.Match[str]) -> str:
        name = match[1] or match[2]
        if name not in variables:
            raise InputError(
                f"the variable ${name} was not filled in; write its value, or give "
                f"--set {name}=VALUE (training fills in $num_targets and $feat_dim)"
            )
        return str(variables[name])

    return _VARIABLE.sub(value, text)


def parse_line(text: str, place: Place) -> ConfigLine:
    if curly := _CURLY_QUOTES.search(text):
        raise InputError(f"{curly[0]} is a typographic quote; use a plain ' or \" instead")
    if text.endswith("\\"):
        raise InputError("a line cannot be continued with \\; write it as one line")
    keyword = text.split(None, 1)[0]
    if "=" in keyword:
        raise InputError(
            f"the line starts with the option {quoted(keyword)}; start it with a keyword such as "
            "component, or join it to the line above"
        )
    values: dict[str, str] = {}
    position = len(keyword)
    while position < len(text):
        match = _KEY.match(text, position)
        if not match:
            raise InputError(f"expected name=value, found {quoted(text[position:].strip())}")
        key = match[1]
        value, position = _read_value(text, match.end(), key)
        if values.setdefault(key, value) != value:
            log.warning(
                "%s: %s is given as %s and as %s; the first is used, as in Kaldi",
                *(place, key, values[key], value),
            )
    return ConfigLine(keyword, values, place)


def _read_value(text: str, start: int, key: str) -> tuple[str, int]:
    """A value ends at its closing quote, or else before the next `name=`."""
    quote = text[start : start + 1]
    if quote in ("'", '"'):
        end = text.find(quote, start + 1)
        if end < 0:
            raise InputError(f"the value of {key} has no closing quote ({quote})")
        return text[start + 1 : end], end + 1
    following = _NEXT_KEY.search(text, start)
    end = following.start() if following else len(text)
    return text[start:end].strip(), end
