"""Fixed components whose file does not exist yet, because training is to estimate it."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from nnetbuild.config.descriptors import Part
from nnetbuild.config.limits import MAX_DIM
from nnetbuild.config.lines import ConfigLine
from nnetbuild.config.options import find_file, parse_options
from nnetbuild.errors import InputError, located, quoted, suggestion
from nnetbuild.io.streams import is_command
from nnetbuild.nnet.components.base import Component, component_type
from nnetbuild.nnet.graph.nodes import (
    ComponentNode,
    ComponentsByName,
    DimRangeNode,
    InputNode,
    Node,
)
from nnetbuild.xconfig.output import Transform

# The option that names each type's file, and the options that can take the place of that one.
_FILE_OPTIONS = {"FixedAffineComponent": "matrix", "FixedScaleComponent": "scales"}
_DIM_OPTIONS = {"matrix": ("input-dim", "output-dim"), "scales": ("dim",)}


@dataclass(frozen=True)
class MissingFile:
    """A component's config line, whose `option` names a file that does not exist."""

    line: ConfigLine
    option: str  # "matrix" or "scales".
    transform: Transform | None = None  # What an xconfig says of the matrix.

    @classmethod
    def of(cls, line: ConfigLine, directory: Path) -> "MissingFile | None":
        """Return the file that a component's line lacks, if any. It may lie in `directory`."""
        option = _FILE_OPTIONS.get(line.values.get("type", ""))
        if option is None:
            return None
        name = line.values.get(option)
        if not name or is_command(name) or find_file(name, directory):
            return None
        return cls(line, option)

    @property
    def file(self) -> str:
        """The file's name, as the line gives it."""
        return self.line.values[self.option]

    def stand_in(self, dim: int) -> Component[Any]:
        """Return the component for an input of dimension `dim`, not yet filled."""
        if "scale" in self.line.values and self.option == "scales":
            raise InputError("give scales= or scale=, not both")
        component_class = component_type(self.line.values["type"])
        values = dict.fromkeys(_DIM_OPTIONS[self.option], str(min(dim, MAX_DIM)))
        if self.transform:
            values["output-dim"] = str(self.transform.output_dim)
        skipped = ("name", "type", self.option)
        values |= {key: text for key, text in self.line.values.items() if key not in skipped}
        options: Any = parse_options(component_class.options_type, values, Path())
        return component_class(options)  # type: ignore[call-arg]

    def identity(self, component: Component[Any]) -> dict[str, Any]:
        """Return the values for `fill` that make the stand-in pass its input through."""
        if self.option == "scales":
            return {"factors": np.ones(component.input_dim, np.float32)}
        return {"weight": np.eye(component.output_dim, component.input_dim, dtype=np.float32)}


def stand_ins(
    missing: Mapping[str, MissingFile], nodes: Mapping[str, Node], components: ComponentsByName
) -> dict[str, Component[Any]]:
    """Return a component for each missing file, by name, as large as what its node reads."""
    sizer = _StandInSizer(missing, nodes, components)
    return {name: sizer.stand_in(name) for name in missing}


class _StandInSizer:
    """Finds dimensions before the graph has been checked. One stand-in may read another."""

    def __init__(
        self,
        missing: Mapping[str, MissingFile],
        nodes: Mapping[str, Node],
        components: ComponentsByName,
    ) -> None:
        self._missing = missing
        self._nodes = nodes
        self._components = components
        self._started: set[str] = set()
        self._finished: dict[str, Component[Any]] = {}

    def stand_in(self, name: str) -> Component[Any]:
        if name in self._finished:
            return self._finished[name]
        missing = self._missing[name]
        with located(missing.line.place, f"component {quoted(name)}"):
            node = node_of(name, self._nodes)
            depends_on_itself = name in self._started
            if node is None or depends_on_itself:
                raise InputError(
                    f"the file {quoted(missing.file, limit=200)} does not exist, and no "
                    "node's input gives its size"
                )
            self._started.add(name)
            input_dim = sum(self._part_dim(part, node) for part in node.input.parts)
            self._finished[name] = missing.stand_in(input_dim)
        return self._finished[name]

    def _part_dim(self, part: Part, reader: Node) -> int:
        constant_dim = max(option.constant_dim for option in part.nested())
        return constant_dim or self._node_dim(next(part.all_terms()).node, reader)

    def _node_dim(self, name: str, reader: Node) -> int:
        node = self._nodes.get(name)
        if isinstance(node, InputNode | DimRangeNode):
            return node.dim
        if not isinstance(node, ComponentNode):
            hint = suggestion(name, self._nodes.keys() - {name, reader.name}, list_all=False)
            problem = f"there is no node {quoted(name)} to read{hint}"
            raise InputError(f"node {quoted(reader.name)}: {problem}", reader.place)
        if node.component in self._missing:
            return self.stand_in(node.component).output_dim
        if node.component not in self._components:
            problem = f"there is no component {quoted(node.component)}"
            raise InputError(f"node {quoted(name)}: {problem}", node.place)
        return self._components[node.component].output_dim


def node_of(component: str, nodes: Mapping[str, Node]) -> ComponentNode | None:
    """Return the first node that uses the named component, or None if no node does."""
    for node in nodes.values():
        if isinstance(node, ComponentNode) and node.component == component:
            return node
    return None
