"""Config lines to a network. Later files replace nodes and components of the same name."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from nnetbuild.config.limits import MAX_PARAMETERS
from nnetbuild.config.lines import NAME, ConfigLine
from nnetbuild.config.options import parse_options
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.text import Place
from nnetbuild.nnet.components.base import Component, component_type
from nnetbuild.nnet.graph.checked import Graph
from nnetbuild.nnet.graph.nodes import NODE_LINES, Node, parse_node
from nnetbuild.nnet.missing_files import MissingFile, stand_ins
from nnetbuild.nnet.network import Network
from nnetbuild.xconfig.output import Transform

_KEYWORDS = ("component", *NODE_LINES)


class Builder:
    """Collects nodes and components, which are checked against each other only by `build`.

    With `allow_missing`, a fixed component whose file does not exist is an identity.
    """

    def __init__(self, *, allow_missing: bool = False) -> None:
        self.allow_missing = allow_missing
        self.transforms: dict[str, Transform] = {}  # What an xconfig says of its matrices.
        self.missing: dict[str, MissingFile] = {}  # By component.
        self.nodes: dict[str, Node] = {}
        self.components: dict[str, Component[Any]] = {}
        self._unfilled: dict[str, Place] = {}  # New components, whose tensors have no values yet.

    def apply(self, lines: Sequence[ConfigLine], directory: Path) -> None:
        """Add the lines of one file. The files that they name may be in `directory`."""
        first_places: dict[tuple[str, str], Place] = {}
        for line in lines:
            with located(line.place):
                name = _checked_name(line)
                kind = "component" if line.keyword == "component" else "node"
                first_place = first_places.setdefault((kind, name), line.place)
                if first_place != line.place:
                    raise InputError(
                        f"the {kind} {quoted(name)} is already defined on line {first_place.line}; "
                        "rename one of them"
                    )
            with located(line.place, f"{kind} {quoted(name)}"):
                if kind == "component":
                    self._add_component(name, line, directory)
                else:
                    self.nodes.pop(name, None)  # As in Kaldi, a replaced node moves to the end.
                    self.nodes[name] = parse_node(line)

    def _add_component(self, name: str, line: ConfigLine, directory: Path) -> None:
        self.missing.pop(name, None)
        missing = MissingFile.of(line, directory) if self.allow_missing else None
        if missing:
            self.missing[name] = replace(missing, transform=self.transforms.get(missing.file))
            self.components[name] = missing.stand_in(1)  # Holds its place until sizes are known.
        else:
            self.components[name] = _parse_component(line, directory)
        self._unfilled[name] = line.place

    def build(self, source: str, *, allocate: bool = True) -> Network:
        """Check everything and return the network. Errors that have no line name `source`.

        Without `allocate`, new components get no memory, so the network can only be described.
        """
        self.components.update(stand_ins(self.missing, self.nodes, self.components))
        network = Network(Graph(self.nodes, self.components, source), self.components)
        if network.num_parameters > MAX_PARAMETERS:
            raise InputError(
                f"{network.num_parameters:,} parameters are above the limit of {MAX_PARAMETERS:,}",
                source,
            )
        if allocate:
            self._fill_new_components()
        return network

    def _fill_new_components(self) -> None:
        for name, place in self._unfilled.items():
            component = self.components[name]
            with located(place, f"component {quoted(name)}"):
                if name in self.missing:
                    component.fill(self.missing[name].identity(component))
                else:
                    component.fill(component.initial_values())


def _checked_name(line: ConfigLine) -> str:
    """Return the name that a line defines, having checked that it and the keyword are valid."""
    if line.keyword == "input" or line.keyword.endswith("-layer"):
        raise InputError(
            f"{quoted(line.keyword)} starts an xconfig line, but this file is a config; "
            "put layers in a file of their own"
        )
    if line.keyword not in _KEYWORDS:
        hint = suggestion(line.keyword, _KEYWORDS)
        raise InputError(f"unknown keyword {quoted(line.keyword)}{hint}")
    name = _required_option(line, "name")
    if not NAME.fullmatch(name):
        raise InputError(
            f"{quoted(name)} is not a valid name: use letters, digits, '_', '-' and '.', "
            "starting with a letter or '_'"
        )
    return name


def _required_option(line: ConfigLine, key: str) -> str:
    if key in line.values:
        return line.values[key]
    for given in line.values:
        if hint := suggestion(given, [key], list_all=False):
            raise InputError(f"unknown option {quoted(given)}{hint}")
    raise InputError(f"add the missing option {key}=")


def _parse_component(line: ConfigLine, directory: Path) -> Component[Any]:
    component_class = component_type(_required_option(line, "type"))
    values = {key: text for key, text in line.values.items() if key not in ("name", "type")}
    options: Any = parse_options(component_class.options_type, values, directory)
    return component_class(options)  # type: ignore[call-arg]
