"""The lines of an xconfig to the lines of a config."""

from collections.abc import Mapping, Sequence

import nnetbuild.xconfig.layers  # noqa: F401  (It registers the layer types.)
from nnetbuild.config.lines import NAME, ConfigLine
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.options import WatchedOptions
from nnetbuild.xconfig.output import Expansion, Transform
from nnetbuild.xconfig.registry import LAYER_TYPES, layer_type
from nnetbuild.xconfig.scope import Scope

__all__ = ["Expansion", "Transform", "expand", "is_xconfig"]

_CONFIG_KEYWORDS = ("component", "component-node", "dim-range-node", "input-node", "output-node")


def is_xconfig(lines: Sequence[ConfigLine]) -> bool:
    """Decided by most of the lines, so that a stray one is the one that gets reported."""
    layers = sum(line.keyword in LAYER_TYPES or line.keyword.endswith("-layer") for line in lines)
    return layers > sum(line.keyword in _CONFIG_KEYWORDS for line in lines)


def expand(lines: Sequence[ConfigLine], existing: Mapping[str, int] | None = None) -> Expansion:
    """`existing` gives the dimensions of a model's nodes, which the layers may read or replace."""
    declared = {line.values.get("name", ""): line.place for line in reversed(lines)}
    scope, expansion = Scope(existing or {}, declared), Expansion()
    components: dict[str, ConfigLine] = {}
    for line in lines:
        with located(line.place):
            if line.keyword in _CONFIG_KEYWORDS:
                raise InputError(
                    f"{line.keyword} starts a config line, but this file is an xconfig; "
                    "use a layer, or move the line to a config that is applied afterwards"
                )
            kind = layer_type(line.keyword)
            name = _name_of(line)
            if name in scope.layers:
                raise InputError(
                    f"the layer {quoted(name)} is already defined on line {declared[name].line}; "
                    "rename one of them"
                )
        with located(line.place, f"layer {quoted(name)}"):
            layer = Layer(name, line, scope, expansion, components)
            values = {key: text for key, text in line.values.items() if key != "name"}
            options = WatchedOptions(kind.options_type, values)
            scope.layers[name] = kind.build(layer, options)
        for key in options.unread():
            layer.warn(f"{key} has no effect on the {line.keyword} {quoted(name)}")
    return expansion


def _name_of(line: ConfigLine) -> str:
    if "name" not in line.values:
        for key in line.values:
            if hint := suggestion(key, ["name"], list_all=False):
                raise InputError(f"unknown option {quoted(key)}{hint}")
        raise InputError("add the missing option name=")
    name = line.values["name"]
    if not NAME.fullmatch(name):
        raise InputError(
            f"{quoted(name)} is not a valid name: use letters, digits, '_', '-' and '.', "
            "starting with a letter or '_'"
        )
    return name
