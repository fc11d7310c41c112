"""The four kinds of node, to and from their config lines."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nnetbuild.config.descriptor_parser import parse_descriptor
from nnetbuild.config.descriptors import Descriptor
from nnetbuild.config.lines import ConfigLine
from nnetbuild.config.options import dimension, parse_options
from nnetbuild.io.text import Place
from nnetbuild.nnet.components.base import Component
from nnetbuild.settings import setting

ComponentsByName = Mapping[str, Component[Any]]


@dataclass(frozen=True)
class _Node:
    """What all nodes have. `str` gives a node's config line, and `place` is where it was read."""

    name: str
    place: Place = field(compare=False)
    input: Descriptor


@dataclass(frozen=True)
class InputNode(_Node):
    """Values that the caller gives. Its `input` is empty."""

    dim: int

    def __str__(self) -> str:
        return f"input-node name={self.name} dim={self.dim}"


@dataclass(frozen=True)
class ComponentNode(_Node):
    """The named component, applied to `input`. Several nodes may share a component."""

    component: str

    def __str__(self) -> str:
        return f"component-node name={self.name} component={self.component} input={self.input}"


@dataclass(frozen=True)
class DimRangeNode(_Node):
    """The `dim` columns of one other node that start at `dim_offset`."""

    dim_offset: int
    dim: int

    def __str__(self) -> str:
        return (
            f"dim-range-node name={self.name} input-node={self.input} "
            f"dim-offset={self.dim_offset} dim={self.dim}"
        )


@dataclass(frozen=True)
class OutputNode(_Node):
    """Values that the caller can ask for. `objective` is `linear` or `quadratic`."""

    objective: str

    def __str__(self) -> str:
        return f"output-node name={self.name} input={self.input} objective={self.objective}"


Node = InputNode | ComponentNode | DimRangeNode | OutputNode


def component_of(node: Node, components: ComponentsByName) -> Component[Any] | None:
    """Return the component that a node applies, or None if it is another kind of node."""
    return components[node.component] if isinstance(node, ComponentNode) else None


# The options of each kind of line.


@dataclass(kw_only=True)
class _InputLine:
    name: str
    dim: int = dimension()

    def node(self, place: Place) -> Node:
        return InputNode(self.name, place, Descriptor(()), self.dim)


@dataclass(kw_only=True)
class _ComponentLine:
    name: str
    component: str
    input: str

    def node(self, place: Place) -> Node:
        return ComponentNode(self.name, place, parse_descriptor(self.input), self.component)


@dataclass(kw_only=True)
class _DimRangeLine:
    name: str
    input_node: str
    dim_offset: int = dimension(at_least=0)
    dim: int = dimension()

    def node(self, place: Place) -> Node:
        source = Descriptor.of_node(self.input_node)
        return DimRangeNode(self.name, place, source, self.dim_offset, self.dim)


@dataclass(kw_only=True)
class _OutputLine:
    name: str
    input: str
    objective: str = setting("linear", choices=("linear", "quadratic"))

    def node(self, place: Place) -> Node:
        return OutputNode(self.name, place, parse_descriptor(self.input), self.objective)


NODE_LINES: dict[str, type[_InputLine | _ComponentLine | _DimRangeLine | _OutputLine]] = {
    "input-node": _InputLine,
    "component-node": _ComponentLine,
    "dim-range-node": _DimRangeLine,
    "output-node": _OutputLine,
}


def parse_node(line: ConfigLine) -> Node:
    """Return the node that a line defines. Its keyword must be one of `NODE_LINES`."""
    options = parse_options(NODE_LINES[line.keyword], line.values, Path())
    return options.node(line.place)
