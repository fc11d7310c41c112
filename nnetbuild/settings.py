"""Dataclass fields that carry their own limits: component options, recipe keys, flags."""

import dataclasses
import math
import re
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any

from nnetbuild.errors import InputError, quoted, suggestion

_INTEGER = re.compile(r"[+-]?[0-9]{1,30}")
_REAL = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")
_BOOLEANS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


@dataclasses.dataclass(frozen=True)
class Rule:
    """What a setting means, which values it may take, and which other names it goes by."""

    doc: str = ""
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    below: float | None = None
    choices: Collection[object] = ()
    aliases: Sequence[str] = ()
    pattern: str = ""  # A regular expression for the whole value, which `doc` puts in words.


def setting(default: Any = dataclasses.MISSING, doc: str = "", **limits: Any) -> Any:
    """Return a dataclass field that carries `Rule(doc, **limits)`.

    The limits hold only for what users give, so a default outside them can stand for "unset".
    """
    return dataclasses.field(default=default, metadata={"rule": Rule(doc, **limits)})


@dataclasses.dataclass(frozen=True)
class Setting:
    """A value that a user may give. `kind` is bool, int, float, str, or a tuple of one of them.

    A field of another type, such as a recipe's section, is described too, but is not parsed here.
    """

    name: str
    kind: Any
    default: Any
    rule: Rule

    @property
    def dashed(self) -> str:
        """The name as a flag or a config line spells it."""
        return self.name.replace("_", "-")

    @property
    def required(self) -> bool:
        """Whether the setting has no default."""
        return self.default is dataclasses.MISSING

    @property
    def description(self) -> str:
        """The text for help and the manual: the doc, and the default if that is a real value."""
        if not self._has_real_default():
            return self.rule.doc
        values = self.default if isinstance(self.default, tuple) else (self.default,)
        default = "Default: " + ",".join(format_scalar(value) for value in values)
        return f"{self.rule.doc}. {default}" if self.rule.doc else default

    def _has_real_default(self) -> bool:
        """Return whether there is a default that does not just stand for "unset"."""
        if self.required or self.default in (None, "", ()):
            return False
        if not isinstance(self.default, int | float):
            return True
        if self.rule.at_least and self.default < self.rule.at_least:
            return False
        return self.default != self.rule.above

    def parse(self, text: str, label: str) -> Any:
        """Return the checked value of `text`, in which commas separate the items of a tuple.

        Messages call the setting `label`.
        """
        if typing.get_origin(self.kind) is tuple:
            item_kind = typing.get_args(self.kind)[0]
            items = (parse_scalar(item.strip(), item_kind, label) for item in text.split(","))
            return self.check(tuple(items), label)
        return self.check(parse_scalar(text, self.kind, label), label)

    def check(self, value: Any, label: str) -> Any:
        """Return `value` if it, or each of its items, keeps the rule. Messages call it `label`."""
        if isinstance(value, tuple):
            return tuple(self.check(item, label) for item in value)
        rule = self.rule
        if rule.choices and value not in rule.choices:
            allowed = [str(choice) for choice in rule.choices]
            hint = suggestion(str(value), allowed)
            raise InputError(f"{label} cannot be {quoted(str(value))}{hint}")
        if rule.pattern and not re.fullmatch(rule.pattern, value):
            raise InputError(f"{label} must be {rule.doc}, not {quoted(value)}")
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
    """Return `text` as a value of type `kind`. Messages call it `label`.

    This is stricter than `int` and `float`, which take "1_000", "nan" and other scripts' digits.
    """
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
    """Return `value` as a user would write it: True is "true", and 2.0 is "2"."""
    if isinstance(value, bool | float):
        return str(value).lower().removesuffix(".0")
    return str(value)


def changed_values(options: object) -> dict[str, Any]:
    """Return, by name, the fields of the dataclass `options` that differ from their defaults.

    What is stored from this stays the same when a later release adds a field.
    """
    changed = {}
    for name, field in settings_of(type(options)).items():
        value = getattr(options, name)
        if value != field.default:
            changed[name] = value
    return changed


def checked_values(cls: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return a Python caller's keyword arguments for `cls`, checked as if they were flags."""
    known = settings_of(cls)
    for name in values:
        if name not in known:
            raise InputError(f"unknown option {quoted(name)}{suggestion(name, known)}")
    return {name: known[name].parse(format_scalar(value), name) for name, value in values.items()}


def settings_of(cls: type) -> dict[str, Setting]:
    """Return the fields of the dataclass `cls` by name, with a type `X | None` reduced to X."""
    return _cached_settings_of(cls)


@cache  # Apart from settings_of, because mypy does not take every class for hashable.
def _cached_settings_of(cls: Any) -> dict[str, Setting]:
    hints = typing.get_type_hints(cls)
    settings = {}
    for field in dataclasses.fields(cls):
        kind = hints[field.name]
        if typing.get_origin(kind) in (types.UnionType, typing.Union):
            kind = typing.get_args(kind)[0]
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        rule = field.metadata.get("rule", Rule())
        settings[field.name] = Setting(field.name, kind, default, rule)
    return settings
