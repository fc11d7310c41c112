"""Settings of the cache and of stores. They are environment variables, so workers inherit them."""

import os
import re
from typing import Any

from nnetbuild.errors import InputError, quoted
from nnetbuild.settings import Rule, Setting

_UNITS = ("", "K", "M", "G", "T")
_SIZE = re.compile(r"([0-9]{1,15}(?:\.[0-9]+)?) ?([KMGT]?)(?:I?B)?")


def cache_size() -> int:
    """Return the most bytes that the cache should hold."""
    text = os.environ.get("NNETBUILD_CACHE_SIZE") or "10G"
    match = _SIZE.fullmatch(text.upper())
    if not match:
        raise InputError(f"NNETBUILD_CACHE_SIZE must be like 500M or 20G, not {quoted(text)}")
    number, unit = match.groups()
    return int(float(number) * 1024 ** _UNITS.index(unit))


def has_other_nodes() -> bool:
    """Say whether this process works with others that have caches of their own."""
    workers = os.environ.get("WORLD_SIZE")
    return workers is not None and os.environ.get("LOCAL_WORLD_SIZE", workers) != workers


def format_size(size: int) -> str:
    """Return a number of bytes for a person to read, such as "1.5 GiB"."""
    for power in reversed(range(1, len(_UNITS))):
        if size >= 1024**power:
            return f"{size / 1024**power:.1f} {_UNITS[power]}iB"
    return f"{size} bytes"


def store_timeout() -> float:
    """Return the seconds that a store may take to answer a request."""
    return float(_variable("NNETBUILD_STORE_TIMEOUT", float, "15", Rule(above=0, at_most=86400)))


def store_retries() -> int:
    """Return how many times a failed request is tried again."""
    return int(_variable("NNETBUILD_STORE_RETRIES", int, "4", Rule(at_least=0, at_most=1000)))


def _variable(name: str, kind: type, default: str, rule: Rule) -> Any:
    """Return the number in an environment variable, which must obey `rule`."""
    return Setting(name, kind, None, rule).parse(os.environ.get(name) or default, name)
