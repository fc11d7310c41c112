"""A copy of a recipe and its configs, so that editing them cannot change a queued job."""

import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from nnetbuild.config.lines import parse_lines
from nnetbuild.io.atomic import write_bytes
from nnetbuild.io.tables import entry_file
from nnetbuild.io.text import read_lines
from nnetbuild.jobs.settings import ClusterSettings
from nnetbuild.nnet.files.sources import is_config
from nnetbuild.recipe.settings import Recipe, anchor_ivectors
from nnetbuild.settings import changed_values

# The values of these options are names and descriptors, even if a file is called the same.
_OPTIONS_WITHOUT_FILES = ("name", "type", "input", "component", "input-node")
# A config is read here only for the files that it names, so any sizes will do.
_PLACEHOLDER_SIZES = {"feat_dim": 0, "num_targets": 0}
_UNLIMITED_LINE_WIDTH = 2**20


def write_snapshot(recipe: Recipe, folder: Path) -> Path:
    """Copy a recipe and its configs into `folder`, and return the path of the new recipe file.

    The copy has the overrides applied and no `cluster` section, and points to the data where it is.
    """
    copy = replace(recipe, net=_copy_config(recipe.net, folder, "net"), cluster=ClusterSettings())
    if recipe.net_config:
        copy = replace(copy, net_config=_copy_config(recipe.net_config, folder, "net_config"))
    values = _to_yaml_value(copy)
    _pin_ivector_tables(values)
    path = folder / "recipe.yaml"
    write_bytes(path, yaml.safe_dump(values, sort_keys=False, width=_UNLIMITED_LINE_WIDTH).encode())
    return path


def _to_yaml_value(value: Any) -> Any:
    """Return settings as dicts, lists and scalars, without their defaults and empty sections."""
    if dataclasses.is_dataclass(value):
        fields = {name: _to_yaml_value(field) for name, field in changed_values(value).items()}
        return {name: field for name, field in fields.items() if field != {}}
    if isinstance(value, tuple):
        return [_to_yaml_value(item) for item in value]
    if isinstance(value, Path):
        return _escape_variables(str(value))
    return value if isinstance(value, bool | int | float | None) else str(value)


def _pin_ivector_tables(values: dict[str, Any]) -> None:
    """Rewrite the tables of i-vectors so that they name the same files from the job's folder."""
    # A table that is still relative came from --set, and so starts from the current directory.
    anchor_ivectors(values, Path.cwd() / "recipe.yaml", {})
    for section in (values.get("train_ivectors", {}), values.get("test_ivectors", {})):
        for key in section.keys() & {"ivectors", "online_ivectors"}:
            section[key] = _escape_variables(section[key])


def _escape_variables(text: str) -> str:
    """Reading a recipe expands `$work` and the like in its paths and tables."""
    return text.replace("$", "$$")


def _copy_config(config: Path, snapshot: Path, key: str) -> Path:
    """Copy a config and the files that it names by relative paths, and return the copy's path.

    That path starts from the folder `snapshot`, which may be sent to another machine.
    A trained model stays where it is, like data.
    """
    if not is_config(config):
        return config
    files = [Path(config.name), *_relative_files_named_in(config)]
    # The text must stay the same, or training would start again. So leave room for each `..`.
    levels_up = max(file.parts.count("..") for file in files)
    folder = snapshot / key
    for _ in range(levels_up):
        folder /= "_"
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(folder / file, (config.parent / file).read_bytes())
    return (folder / config.name).relative_to(snapshot)


def _relative_files_named_in(config: Path) -> Iterator[Path]:
    for value in _option_values(config):
        file = entry_file(value)
        if file and not file.is_absolute() and os.path.isfile(config.parent / file):
            yield file


def _option_values(config: Path) -> Iterator[str]:
    """Yield the value of every option in a config that could name a file."""
    for line in parse_lines(read_lines(config), _PLACEHOLDER_SIZES):
        for option, value in line.values.items():
            if option not in _OPTIONS_WITHOUT_FILES:
                yield value
                yield from re.findall(r"=(\S+)", value)  # A composite nests its options.
