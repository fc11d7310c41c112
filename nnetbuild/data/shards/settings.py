"""Settings of the cache and of stores. They are environment variables, so workers inherit them."""

import os
import re
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting

_UNITS = ("", "K", "M", "G", "T")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?")


def cache_folder() -> Path:
    if folder := os.environ.get("NNETBUILD_CACHE"):
        return Path(os.path.abspath(os.path.expanduser(folder)))
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(caches, "nnetbuild").absolute()


def cache_size() -> int:
    text = os.environ.get("NNETBUILD_CACHE_SIZE") or "10G"
    if not (match := _SIZE.fullmatch(text.upper())):
        raise InputError(f"NNETBUILD_CACHE_SIZE must be like 500M or 20G, not {quoted(text)}")
    return int(float(match[1]) * 1024 ** _UNITS.index(match[2]))


def format_size(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, len(_UNITS) - 1)
    return f"{size / 1024**power:.1f} {_UNITS[power]}iB" if power else f"{size} bytes"


def store_timeout() -> float:
    return float(_number("NNETBUILD_STORE_TIMEOUT", float, "15", Rule(above=0, at_most=86400)))


def store_retries() -> int:
    return int(_number("NNETBUILD_STORE_RETRIES", int, "4", Rule(at_least=0, at_most=1000)))


def _number(name: str, kind: type, default: str, rule: Rule) -> Any:
    return Setting(name, kind, None, rule).parse(os.environ.get(name) or default, name)
