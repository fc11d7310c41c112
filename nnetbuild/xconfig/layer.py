"""The builder with which a layer writes its components and nodes."""

import logging
import re
from dataclasses import dataclass, replace
from typing import Any

from nnetbuild.config.lines import ConfigLine, parse_line
from nnetbuild.errors import InputError, quoted
from nnetbuild.xconfig.descriptors import read_descriptor
from nnetbuild.xconfig.output import Expansion
from nnetbuild.xconfig.scope import Scope
from nnetbuild.xconfig.values import Value, Volume, named

log = logging.getLogger(__name__)

# What follows the layer's name: one suffix, or the component's and then the node's.
Suffix = str | tuple[str, str]

_OPTION = re.compile(r"[a-z][a-z0-9-]*")
_WORKED_OUT = ("name", "type", "dim", "input-dim", "output-dim", "cell-dim", "recurrent-dim")


@dataclass(frozen=True)
class Layer:
    """Options are given as keywords, with `_` for `-`. Those that are None are left out."""

    name: str
    line: ConfigLine
    scope: Scope
    expansion: Expansion
    components: dict[str, ConfigLine]

    @property
    def words(self) -> list[str]:
        """The parts of the layer's type: `relu-renorm-layer` has relu and renorm."""
        return self.line.keyword.split("-")[:-1]

    def read(self, descriptor: str) -> Value:
        return read_descriptor(descriptor, self.scope)

    def warn(self, problem: str) -> None:
        log.warning("%s: %s", self.line.place, problem)

    def write(self, keyword: str, suffix: str, /, **options: object) -> None:
        values = {"name": self.name + suffix}
        values |= {_dashed(key): _text(item) for key, item in options.items() if item is not None}
        line = ConfigLine(keyword, values, self.line.place)
        if keyword == "component":
            first = self.components.setdefault(values["name"], line)
            if first.place != line.place:
                raise InputError(
                    f"the layer on line {first.place.line} also makes a component "
                    f"{quoted(values['name'])}; rename one of them"
                )
            if first is not line:  # Several nodes of this layer share it.
                return
        self.expansion.lines.append(line)

    def node(self, suffix: str, shape: int | Volume) -> Value:
        """One of this layer's nodes, which a recurrence may name before it is written."""
        value = self.scope.nodes[self.name + suffix] = named(self.name + suffix, shape)
        return value

    def apply(
        self, suffix: Suffix, kind: str, source: Value, shape: int | Volume, /, **options: object
    ) -> Value:
        """A component of type `kind`, and the node that applies it to `source`."""
        component, node = (suffix, suffix) if isinstance(suffix, str) else suffix
        self.write("component", component, type=f"{kind}Component", **options)
        self.write("component-node", node, component=self.name + component, input=source.text)
        return self.node(node, shape)

    def keep(self, suffix: Suffix, kind: str, source: Value, /, **options: object) -> Value:
        """A component that keeps the dimension and layout of its input."""
        shape = source.volume or source.dim
        node = self.apply(suffix, kind, source, shape, dim=source.dim, **options)
        node = self.scope.nodes[node.text] = replace(node, volume=source.volume)
        return node

    def map(
        self, suffix: Suffix, kind: str, source: Value, dim: int, /, **options: object
    ) -> Value:
        """A component with an `input-dim` and an `output-dim`."""
        sizes = {"input_dim": source.dim, "output_dim": dim}
        return self.apply(suffix, kind, source, dim, **sizes, **options)

    def affine(self, suffix: Suffix, source: Value, dim: int, /, **options: object) -> Value:
        return self.map(suffix, "NaturalGradientAffine", source, dim, **options)

    def columns(self, suffix: str, source: Value, start: int, dim: int) -> Value:
        node = source.node_name()
        self.write("dim-range-node", suffix, input_node=node, dim_offset=start, dim=dim)
        return self.node(suffix, dim)

    def passed_on(
        self, options: object, quoted_option: str, *names: str, **fixed: object
    ) -> dict[str, Any]:
        """A component's options: `fixed`, then those inside `quoted_option`, then `names`.

        Of two with one name the first is used, as in Kaldi.
        """
        label = _dashed(quoted_option)
        merged = dict(fixed)
        inner = parse_line(f"{label} {getattr(options, quoted_option)}".strip(), self.line.place)
        for key, text in inner.values.items():
            if key in _WORKED_OUT or not _OPTION.fullmatch(key):
                raise InputError(f"{label} cannot set {quoted(key)}")
            used = _text(merged.setdefault(key.replace("-", "_"), text))
            if used != text:
                self.warn(f"{key} in {label} has no effect, as in Kaldi; {used} is used")
        for name, value in chosen(options, *names).items():
            if name in merged and name not in fixed and _dashed(name) in self.line.values:
                self.warn(f"{_dashed(name)} gives way to the one in {label}, as in Kaldi")
            merged.setdefault(name, value)
        return merged


def chosen(options: object, *names: str) -> dict[str, Any]:
    """Options that a layer hands to a component unchanged."""
    return {name: getattr(options, name) for name in names}


def _dashed(name: str) -> str:
    return name.replace("_", "-")


def _text(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
