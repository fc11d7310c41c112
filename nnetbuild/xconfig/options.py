"""Options that many layers share, and the reading of a layer's options."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import options_by_key, parse_options
from nnetbuild.settings import Setting, setting

_OFF_AT_MINUS_ONE = ("dropout_proportion", "decay_time", "param_stddev")


@dataclass(kw_only=True)
class LayerOptions:
    """The option of every layer that reads another. By default it reads the one above."""

    input: str = setting("[-1]", "A descriptor")


def non_negative(default: float | None = None, doc: str = "") -> Any:
    """Return a field for a number of at least 0. None leaves the component its own default."""
    return setting(default, doc, at_least=0)


def proportion(default: float | None = None, doc: str = "") -> Any:
    """Return a field for a number from 0 to 1. None leaves the component its own default."""
    return setting(default, doc, at_least=0, at_most=1)


def frames(default: Any = MISSING, doc: str = "", at_least: int = -MAX_CONTEXT) -> Any:
    """Return a field for a number of frames, or a tuple of them, within the limit on context."""
    return setting(default, doc, at_least=at_least, at_most=MAX_CONTEXT)


def pick(options: object, *names: str) -> dict[str, Any]:
    """Return the named fields of a layer's `options`, to hand to a component unchanged."""
    return {name: getattr(options, name) for name in names}


def dashed(name: str) -> str:
    """Return a field's name as a line spells it."""
    return name.replace("_", "-")


class WatchedOptions:
    """A stand-in for the dataclass `cls`, filled from a line's `values`, that notes what is read.

    An option that was given and never read has no effect, which earns the user a warning. So a
    layer reads an option only where it uses it.
    """

    def __init__(self, cls: type, values: Mapping[str, str]) -> None:
        known = options_by_key(cls)
        given = {
            key: text
            for key, text in values.items()
            if key not in known or not _means_unset(known[key], text)
        }
        self._options: object = parse_options(cls, given, Path())
        self._unread = {known[key].name: key for key in given}

    def __getattr__(self, name: str) -> Any:
        self._unread.pop(name, None)
        return getattr(self._options, name)

    def unread(self) -> list[str]:
        """Return the options that were given and not read, as the line spells them."""
        return list(self._unread.values())


def _means_unset(option: Setting, text: str) -> bool:
    """Return whether `text` leaves the option out, as Kaldi's recipes do with nothing or -1."""
    if not text:
        return option.default is None
    is_optional_size = option.default == 0 and option.rule.at_least == 1
    can_be_off = option.default is None and option.name in _OFF_AT_MINUS_ONE
    return text in ("-1", "-1.0") and (is_optional_size or can_be_off)
