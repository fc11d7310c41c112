"""Kaldi's option files, such as mfcc.conf and cmvn_opts: `--name=value` and comments."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.text import read_lines
from nnetbuild.settings import format_scalar, settings_of


def read_flags(path: Path, cls: type) -> dict[str, Any]:
    """The checked values that a file gives for the fields of the dataclass `cls`."""
    known = {f"--{setting.dashed}": setting for setting in settings_of(cls).values()}
    values = {}
    for place, line in read_lines(path):
        with located(place):
            for flag in line.partition("#")[0].split():
                name, equals, text = flag.partition("=")
                setting = known.get(name.replace("_", "-").lower())
                if not name.startswith("--"):
                    raise InputError(f"expected --name=value, found {quoted(flag)}")
                if setting is None:
                    raise InputError(f"unknown option {quoted(name)}{suggestion(name, known)}")
                values[setting.name] = setting.parse(text.strip("'\"") if equals else "true", name)
    return values


def format_flags(options: Any) -> Iterator[str]:
    for name, value in dataclasses.asdict(options).items():
        if value is not None:
            yield f"--{name.replace('_', '-')}={format_scalar(value)}"
