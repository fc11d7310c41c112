"""Kaldi's option files, such as mfcc.conf and cmvn_opts: `--name=value` and comments."""

import dataclasses
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.text import read_lines
from nnetbuild.settings import Setting, format_scalar, settings_of

HIDDEN_FROM_KALDI = "#nnetbuild "  # A line that begins so is a comment only to Kaldi.


def read_flags(path: Path, cls: type) -> dict[str, Any]:
    """Return the checked values that a file gives for the fields of the dataclass `cls`."""
    settings = {f"--{setting.dashed}": setting for setting in settings_of(cls).values()}
    values: dict[str, Any] = {}
    for place, line in read_lines(path):
        flags, _, _comment = line.removeprefix(HIDDEN_FROM_KALDI).partition("#")
        with located(place):
            values.update(_parse_flag(flag, settings) for flag in flags.split())
    return values


def _parse_flag(flag: str, settings: Mapping[str, Setting]) -> tuple[str, Any]:
    """Return the field that a flag sets, and its value. A bare `--name` means true."""
    name, equals, text = flag.partition("=")
    if not name.startswith("--"):
        raise InputError(f"expected --name=value, found {quoted(flag)}")
    setting = settings.get(name.replace("_", "-").lower())
    if setting is None:
        raise InputError(f"unknown option {quoted(name)}{suggestion(name, settings)}")
    return setting.name, setting.parse(text.strip("'\"") if equals else "true", name)


def format_flags(options: Any) -> Iterator[str]:
    """Yield `--name=value` for each field of a dataclass that is not None."""
    for name, value in dataclasses.asdict(options).items():
        if value is not None:
            yield f"--{name.replace('_', '-')}={format_scalar(value)}"
