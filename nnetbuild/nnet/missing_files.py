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
from nnetbuild.nnet.graph.nodes import ComponentNode, DimRangeNode, InputNode, Node
from nnetbuild.xconfig.output import Transform

_FILE_OPTIONS = {"FixedAffineComponent": "matrix", "FixedScaleComponent": "scales"}
_DIM_OPTIONS = {"matrix": ("input-dim", "output-dim"), "scales": ("dim",)}


@dataclass(frozen=True)
class MissingFile:
    line: ConfigLine
    option: str
    transform: Transform | None = None

    @classmethod
    def of(cls, line: ConfigLine, directory: Path) -> "MissingFile | None":
        option = _FILE_OPTIONS.get(line.values.get("type", ""), "")
        name = line.values.get(option)
        if not name or is_command(name) or find_file(name, directory):
            return None
        return cls(line, option)

    @property
    def file(self) -> str:
        return self.line.values[self.option]

    def stand_in(self, dim: int) -> Component[Any]:
        """The component for an input of dimension `dim`, not yet filled."""
        if "scale" in self.line.values and self.option == "scales":
            raise InputError("give scales= or scale=, not both")
        cls = component_type(self.line.values["type"])
        values = dict.fromkeys(_DIM_OPTIONS[self.option], str(min(dim, MAX_DIM)))
        if self.transform:
            values["output-dim"] = str(self.transform.output_dim)
        skipped = ("name", "type", self.option)
        values |= {key: text for key, text in self.line.values.items() if key not in skipped}
        return cls(parse_options(cls.options_type, values, Path()))  # type: ignore[call-arg]

    def identity(self, component: Component[Any]) -> dict[str, Any]:
        if self.option == "scales":
            return {"factors": np.ones(component.input_dim, np.float32)}
        return {"weight": np.eye(component.output_dim, component.input_dim, dtype=np.float32)}


def stand_ins(
    missing: Mapping[str, MissingFile],
    nodes: Mapping[str, Node],
    components: Mapping[str, Component[Any]],
) -> dict[str, Component[Any]]:
    """A component for each missing file, as large as what its node reads."""
    made: dict[str, Component[Any]] = {}
    started = set()

    def output_dim(name: str, reader: Node) -> int:
        node = nodes.get(name)
        if isinstance(node, InputNode | DimRangeNode):
            return node.dim
        if not isinstance(node, ComponentNode):
            hint = suggestion(name, nodes.keys() - {name, reader.name}, list_all=False)
            problem = f"there is no node {quoted(name)} to read{hint}"
            raise InputError(f"node {quoted(reader.name)}: {problem}", reader.place)
        if node.component in missing:
            return make(node.component).output_dim
        if node.component not in components:
            problem = f"there is no component {quoted(node.component)}"
            raise InputError(f"node {quoted(name)}: {problem}", node.place)
        return components[node.component].output_dim

    def part_dim(part: Part, reader: Node) -> int:
        constant = max(option.constant_dim for option in part.nested())
        return constant or output_dim(next(part.all_terms()).node, reader)

    def make(name: str) -> Component[Any]:
        if name not in made:
            with located(missing[name].line.place, f"component {quoted(name)}"):
                node = node_of(name, nodes)
                if node is None or name in started:
                    raise InputError(
                        f"the file {quoted(missing[name].file, 200)} does not exist, and no "
                        "node's input gives its size"
                    )
                started.add(name)
                made[name] = missing[name].stand_in(
                    sum(part_dim(p, node) for p in node.input.parts)
                )
        return made[name]

    return {name: make(name) for name in missing}


def node_of(component: str, nodes: Mapping[str, Node]) -> ComponentNode | None:
    users = (n for n in nodes.values() if isinstance(n, ComponentNode) and n.component == component)
    return next(users, None)
