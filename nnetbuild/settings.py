"""Dataclass fields that carry their own limits: component options, recipe keys, flags."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from nnetbuild.errors import InputError, quoted, suggestion

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_REAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Rule:
    doc: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Sequence[object] = ()
    aliases: Sequence[str] = ()


def setting(default: Any = dataclasses.MISSING, doc: str = "", **limits: Any) -> Any:
    """A dataclass field. The limits hold for what users give, so a default may mean "unset"."""
    return dataclasses.field(default=default, metadata={"rule": Rule(doc, **limits)})


@dataclasses.dataclass(frozen=True)
class Setting:
    name: str
    kind: Any
    default: Any
    rule: Rule

    @property
    def dashed(self) -> str:
        return self.name.replace("_", "-")

    @property
    def required(self) -> bool:
        return self.default is dataclasses.MISSING

    @property
    def description(self) -> str:
        """The doc, with the default unless that stands for "unset"."""
        default, least = self.default, self.rule.at_least
        is_number = isinstance(default, int | float)
        is_outside = is_number and ((least and default < least) or default == self.rule.above)
        if self.required or default in (None, "", ()) or is_outside:
            return self.rule.doc
        values = default if isinstance(default, tuple) else (default,)
        text = ",".join(format_scalar(value) for value in values)
        return f"{self.rule.doc}. Default: {text}".removeprefix(". ")

    def parse(self, text: str, label: str) -> Any:
        """The checked value of `text`. Messages call the setting `label`."""
        if typing.get_origin(self.kind) is tuple:
            kind = typing.get_args(self.kind)[0]
            items = (parse_scalar(item.strip(), kind, label) for item in text.split(","))
            return self.check(tuple(items), label)
        return self.check(parse_scalar(text, self.kind, label), label)

    def check(self, value: Any, label: str) -> Any:
        if isinstance(value, tuple):
            return tuple(self.check(item, label) for item in value)
        rule = self.rule
        if rule.choices and value not in rule.choices:
            allowed = [str(choice) for choice in rule.choices]
            hint = suggestion(str(value), allowed)
            raise InputError(f"{label} cannot be {quoted(str(value))}{hint}")
        if isinstance(value, float) and not math.isfinite(value):
            raise InputError(f"{label} is {value}, but must be a finite number")
        if rule.at_least is not None and value < rule.at_least:
            raise InputError(f"{label} is {value}, but must be at least {rule.at_least:,}")
        if rule.above is not None and value <= rule.above:
            raise InputError(f"{label} is {value}, but must be greater than {rule.above:,}")
        if rule.at_most is not None and value > rule.at_most:
            raise InputError(f"{label} is {value}, above the limit of {rule.at_most:,}")
        if rule.below is not None and value >= rule.below:
            raise InputError(f"{label} is {value}, but must be less than {rule.below:,}")
        return value


def parse_scalar(text: str, kind: Any, label: str) -> Any:
    if kind is bool:
        if text.lower() not in _BOOLEANS:
            raise InputError(f"{label} must be true or false, not {quoted(text)}")
        return _BOOLEANS[text.lower()]
    if kind is int and not _INTEGER.fullmatch(text):
        raise InputError(f"{label} must be a whole number, not {quoted(text)}")
    if kind is float and not (_REAL.fullmatch(text) and math.isfinite(float(text))):
        raise InputError(f"{label} must be a number, not {quoted(text)}")
    return kind(text)


def format_scalar(value: object) -> str:
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return str(value)


def changed_values(options: object) -> dict[str, Any]:
    """The fields that differ from their defaults, so that adding a field changes nothing."""
    values = {s.name: (getattr(options, s.name), s) for s in settings_of(type(options)).values()}
    return {name: value for name, (value, known) in values.items() if value != known.default}


def checked_values(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Keyword arguments from a Python caller, held to the limits of flags."""
    known = settings_of(cls)
    for name in values.keys() - known.keys():
        raise InputError(f"unknown option {quoted(name)}{suggestion(name, known)}")
    return {name: known[name].parse(format_scalar(value), name) for name, value in values.items()}


def settings_of(cls: type) -> dict[str, Setting]:
    """The fields of a dataclass by name, with `X | None` reduced to X."""
    return _settings_of(cls)


@cache
def _settings_of(cls: Any) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    found = {}
    for field in dataclasses.fields(cls):
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        found[field.name] = Setting(field.name, kind, default, field.metadata.get("rule", Rule()))
    return found
