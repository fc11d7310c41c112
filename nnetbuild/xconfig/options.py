"""Options that many layers share, and the reading of a layer's options."""

from collections.abc import Mapping
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import Any

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import parse_options
from nnetbuild.settings import Setting, setting, settings_of

_OFF_AT_MINUS_ONE = ("dropout_proportion", "decay_time", "param_stddev")


@dataclass(kw_only=True)
class LayerOptions:
    input: str = setting("[-1]", "A descriptor")


def amount(default: float | None = None, doc: str = "") -> Any:
    """A number that is not negative. None leaves the component its own default."""
    return setting(default, doc, at_least=0)


def proportion(default: float | None = None, doc: str = "") -> Any:
    return setting(default, doc, at_least=0, at_most=1)


def frames(default: Any = MISSING, doc: str = "", at_least: int = -MAX_CONTEXT) -> Any:
    return setting(default, doc, at_least=at_least, at_most=MAX_CONTEXT)


class WatchedOptions:
    """A layer's options, which note what is read so that an option with no effect is found."""

    def __init__(self, cls: type, values: Mapping[str, str]) -> None:
        known = {key: s for s in settings_of(cls).values() for key in (s.dashed, *s.rule.aliases)}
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
        return list(self._unread.values())


def _means_unset(option: Setting, text: str) -> bool:
    """Kaldi's recipes leave an option out by giving it nothing, or -1."""
    if not text:
        return option.default is None
    is_optional_size = option.default == 0 and option.rule.at_least == 1
    can_be_off = option.default is None and option.name in _OFF_AT_MINUS_ONE
    return text in ("-1", "-1.0") and (is_optional_size or can_be_off)
