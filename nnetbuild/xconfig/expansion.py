"""Expanding the lines of an xconfig to the lines of a config."""

from collections.abc import Mapping, Sequence

import nnetbuild.xconfig.layers  # noqa: F401  (It registers the layer types.)
from nnetbuild.config.lines import NAME, ConfigLine
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.options import WatchedOptions
from nnetbuild.xconfig.output import Expansion
from nnetbuild.xconfig.registry import LAYER_TYPES, find_layer_type
from nnetbuild.xconfig.scope import Scope

_CONFIG_KEYWORDS = ("component", "component-node", "dim-range-node", "input-node", "output-node")


def is_xconfig(lines: Sequence[ConfigLine]) -> bool:
    """Return whether more of a file's lines are layers than are config lines.

    Going by the majority means that a stray line is the one that gets reported.
    """
    keywords = [line.keyword for line in lines]
    num_layers = sum(keyword in LAYER_TYPES or keyword.endswith("-layer") for keyword in keywords)
    num_config_lines = sum(keyword in _CONFIG_KEYWORDS for keyword in keywords)
    return num_layers > num_config_lines


def expand(lines: Sequence[ConfigLine], existing: Mapping[str, int] | None = None) -> Expansion:
    """Return the config lines and matrices that an xconfig's `lines` stand for.

    `existing` gives the dimensions of a model's nodes, which the layers may read or replace.
    """
    # Reversed, so that a name that is used twice keeps its first place.
    layer_places = {line.values.get("name", ""): line.place for line in reversed(lines)}
    scope = Scope(existing or {}, layer_places)
    expansion = Expansion()
    components: dict[str, ConfigLine] = {}
    for line in lines:
        with located(line.place):
            _refuse_config_line(line)
            layer_type = find_layer_type(line.keyword)
            name = _layer_name(line)
            scope.check_unused(name)
        layer = LayerBuilder(name, line, scope, expansion, components)
        values = {key: text for key, text in line.values.items() if key != "name"}
        with located(line.place, f"layer {quoted(name)}"):
            options = WatchedOptions(layer_type.options_type, values)
            scope.layers[name] = layer_type.build(layer, options)
        for key in options.unread():
            layer.warn(f"{key} has no effect on the {line.keyword} {quoted(name)}")
    return expansion


def _refuse_config_line(line: ConfigLine) -> None:
    if line.keyword in _CONFIG_KEYWORDS:
        raise InputError(
            f"{line.keyword} starts a config line, but this file is an xconfig; "
            "use a layer, or move the line to a config that is applied afterwards"
        )


def _layer_name(line: ConfigLine) -> str:
    """Return the line's `name`, which must be there and be valid."""
    if "name" not in line.values:
        for key in line.values:
            hint = suggestion(key, ["name"], list_all=False)
            if hint:
                raise InputError(f"unknown option {quoted(key)}{hint}")
        raise InputError("add the missing option name=")
    name = line.values["name"]
    if not NAME.fullmatch(name):
        raise InputError(
            f"{quoted(name)} is not a valid name: use letters, digits, '_', '-' and '.', "
            "starting with a letter or '_'"
        )
    return name
