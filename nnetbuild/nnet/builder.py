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
    def __init__(self, *, allow_missing: bool = False) -> None:
        """With `allow_missing`, a fixed component whose file does not exist is an identity."""
        self.allow_missing = allow_missing
        self.transforms: dict[str, Transform] = {}  # What an xconfig says of its matrices.
        self.missing: dict[str, MissingFile] = {}
        self.nodes: dict[str, Node] = {}
        self.components: dict[str, Component[Any]] = {}
        self._unfilled: dict[str, Place] = {}

    def apply(self, lines: Sequence[ConfigLine], directory: Path) -> None:
        """Add the lines of one file. The files that they name may be in `directory`."""
        first_places: dict[tuple[str, str], Place] = {}
        for line in lines:
            with located(line.place):
                name = _name_of(line)
                kind = "component" if line.keyword == "component" else "node"
                first = first_places.setdefault((kind, name), line.place)
                if first != line.place:
                    raise InputError(
                        f"the {kind} {quoted(name)} is already defined on line {first.line}; "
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
        if self.allow_missing and (missing := MissingFile.of(line, directory)):
            self.missing[name] = replace(missing, transform=self.transforms.get(missing.file))
            self.components[name] = missing.stand_in(1)  # Holds its place until sizes are known.
        else:
            self.components[name] = _parse_component(line, directory)
        self._unfilled[name] = line.place

    def build(self, source: str, *, allocate: bool = True) -> Network:
        self.components.update(stand_ins(self.missing, self.nodes, self.components))
        network = Network(Graph(self.nodes, self.components, source), self.components)
        if network.num_parameters > MAX_PARAMETERS:
            raise InputError(
                f"{network.num_parameters:,} parameters are above the limit of {MAX_PARAMETERS:,}",
                source,
            )
        if allocate:
            for name, place in self._unfilled.items():
                part, missing = self.components[name], self.missing.get(name)
                with located(place, f"component {quoted(name)}"):
                    part.fill(missing.identity(part) if missing else part.initial_values())
        return network


def _name_of(line: ConfigLine) -> str:
    if line.keyword == "input" or line.keyword.endswith("-layer"):
        raise InputError(
            f"{quoted(line.keyword)} starts an xconfig line, but this file is a config; "
            "put layers in a file of their own"
        )
    if line.keyword not in _KEYWORDS:
        hint = suggestion(line.keyword, _KEYWORDS)
        raise InputError(f"unknown keyword {quoted(line.keyword)}{hint}")
    name = _required(line, "name")
    if not NAME.fullmatch(name):
        raise InputError(
            f"{quoted(name)} is not a valid name: use letters, digits, '_', '-' and '.', "
            "starting with a letter or '_'"
        )
    return name


def _required(line: ConfigLine, key: str) -> str:
    if key in line.values:
        return line.values[key]
    for given in line.values:
        if hint := suggestion(given, [key], list_all=False):
            raise InputError(f"unknown option {quoted(given)}{hint}")
    raise InputError(f"add the missing option {key}=")


def _parse_component(line: ConfigLine, directory: Path) -> Component[Any]:
    cls = component_type(_required(line, "type"))
    values = {key: text for key, text in line.values.items() if key not in ("name", "type")}
    return cls(parse_options(cls.options_type, values, directory))  # type: ignore[call-arg]
