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

_NODE_OPTIONS = ("name", "type", "input", "component", "input-node")


def write_snapshot(recipe: Recipe, folder: Path) -> Path:
    """Return the new recipe. It has the overrides applied, and points to the data where it is."""
    recipe = replace(
        recipe,
        net=_copy_config(recipe.net, folder / "net"),
        net_config=recipe.net_config and _copy_config(recipe.net_config, folder / "net_config"),
        cluster=ClusterSettings(),
    )
    values, path = _plain(recipe), folder / "recipe.yaml"
    # A table from --set starts from the current directory. Reading any table expands `$`.
    anchor_ivectors(values, Path.cwd() / path.name, {})
    for section in (values.get("train_ivectors", {}), values.get("test_ivectors", {})):
        for key in section.keys() & {"ivectors", "online_ivectors"}:
            section[key] = section[key].replace("$", "$$")
    write_bytes(path, yaml.safe_dump(values, sort_keys=False, width=2**20).encode())
    return path


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {name: _plain(field) for name, field in changed_values(value).items()}
        return {name: field for name, field in fields.items() if field != {}}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Path):
        return str(value).replace("$", "$$")
    return value if isinstance(value, bool | int | float | None) else str(value)


def _copy_config(config: Path, folder: Path) -> Path:
    """With the files beside it that it names. A trained model stays where it is, like data."""
    if not is_config(config):
        return config
    files = [Path(config.name), *_files_beside(config)]
    # The text must stay the same, or training would start again. So leave room for each `..`.
    folder = folder.joinpath(*["_"] * max(file.parts.count("..") for file in files))
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        write_bytes(folder / file, (config.parent / file).read_bytes())
    return folder / config.name


def _files_beside(config: Path) -> Iterator[Path]:
    for line in parse_lines(read_lines(config), {"feat_dim": 0, "num_targets": 0}):
        for value in (text for key, text in line.values.items() if key not in _NODE_OPTIONS):
            for name in (value, *re.findall(r"=(\S+)", value)):  # A composite nests its options.
                file = entry_file(name)
                if file and not file.is_absolute() and os.path.isfile(config.parent / file):
                    yield file
