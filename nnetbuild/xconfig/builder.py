"""The builder with which a layer writes its components and nodes."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from nnetbuild.config.lines import ConfigLine, parse_line
from nnetbuild.errors import InputError, quoted
from nnetbuild.xconfig.descriptors import read_descriptor
from nnetbuild.xconfig.options import dashed, pick
from nnetbuild.xconfig.output import Expansion
from nnetbuild.xconfig.scope import Scope
from nnetbuild.xconfig.values import Value, Volume, shaped

log = logging.getLogger(__name__)

_OPTION_NAME = re.compile(r"[a-z][a-z0-9-]*")
_WORKED_OUT = ("name", "type", "dim", "input-dim", "output-dim", "cell-dim", "recurrent-dim")


class Suffixes(NamedTuple):
    """What follows the layer's name in the names of a component and its node, if they differ."""

    component: str
    node: str


Suffix = str | Suffixes


@dataclass(frozen=True)
class LayerBuilder:
    """Writes the config lines of the layer on one xconfig `line` into `expansion`.

    Every component and node is called by the layer's `name` and a suffix. A component's `kind` is
    its type without "Component". Its options are keywords, with `_` for `-`, and are written in the
    order given. Those that are None are left out.
    """

    name: str
    line: ConfigLine
    scope: Scope
    expansion: Expansion
    components: dict[str, ConfigLine]  # The lines of all layers' components so far, by name.

    @property
    def type_words(self) -> list[str]:
        """The words of the layer's type, less the last: `relu-renorm-layer` has relu and renorm."""
        return self.line.keyword.split("-")[:-1]

    def read(self, descriptor: str) -> Value:
        """Return the value of a descriptor over the layers above."""
        return read_descriptor(descriptor, self.scope)

    def warn(self, problem: str) -> None:
        """Log a warning at the layer's line."""
        log.warning("%s: %s", self.line.place, problem)

    def write_line(self, keyword: str, suffix: str, /, **options: object) -> None:
        """Add a config line. A component that several of this layer's nodes share is added once."""
        name = self.name + suffix
        values = {"name": name}
        for key, value in options.items():
            if value is not None:
                values[dashed(key)] = _format_option(value)
        line = ConfigLine(keyword, values, self.line.place)
        if keyword == "component":
            earlier = self.components.get(name)
            if earlier is not None:
                if earlier.place == line.place:
                    return
                raise InputError(
                    f"the layer on line {earlier.place.line} also makes a component "
                    f"{quoted(name)}; rename one of them"
                )
            self.components[name] = line
        self.expansion.lines.append(line)

    def declare_node(self, suffix: str, shape: int | Volume) -> Value:
        """Return one of this layer's nodes, and let later layers read it, but write no line.

        A recurrence uses this to read a node that it has yet to write.
        """
        node = shaped(self.name + suffix, shape)
        self.scope.nodes[node.text] = node
        return node

    def apply(
        self, suffix: Suffix, kind: str, source: Value, shape: int | Volume, /, **options: object
    ) -> Value:
        """Write a component, and return the node that applies it to `source` and gives `shape`."""
        suffixes = Suffixes(suffix, suffix) if isinstance(suffix, str) else suffix
        component = self.name + suffixes.component
        self.write_line("component", suffixes.component, type=f"{kind}Component", **options)
        self.write_line("component-node", suffixes.node, component=component, input=source.text)
        return self.declare_node(suffixes.node, shape)

    def apply_same_dim(
        self, suffix: Suffix, kind: str, source: Value, /, **options: object
    ) -> Value:
        """Apply a component that takes a `dim`, and keeps the dimension and layout of `source`."""
        node = self.apply(suffix, kind, source, source.dim, dim=source.dim, **options)
        node = replace(node, volume=source.volume)
        self.scope.nodes[node.text] = node
        return node

    def apply_new_dim(
        self, suffix: Suffix, kind: str, source: Value, dim: int, /, **options: object
    ) -> Value:
        """Apply a component that takes an `input-dim` and an `output-dim`, which is `dim`."""
        return self.apply(
            suffix, kind, source, dim, input_dim=source.dim, output_dim=dim, **options
        )

    def affine(self, suffix: Suffix, source: Value, dim: int, /, **options: object) -> Value:
        """Apply a NaturalGradientAffineComponent that gives `dim` columns."""
        return self.apply_new_dim(suffix, "NaturalGradientAffine", source, dim, **options)

    def dim_range(self, suffix: str, source: Value, *, start: int, dim: int) -> Value:
        """Write and return a node that holds `dim` columns of the node `source`, from `start`."""
        self.write_line(
            "dim-range-node", suffix, input_node=source.node_name(), dim_offset=start, dim=dim
        )
        return self.declare_node(suffix, dim)

    def merge_options(
        self,
        options: object,
        quoted_field: str,
        fields: Sequence[str] = (),
        fixed: Mapping[str, object] | None = None,
    ) -> dict[str, Any]:
        """Return a component's options, from three places. The first wins, as in Kaldi.

        First are the `fixed` ones. Next are those within the `quoted_field` of the layer's
        `options`, such as `ng-affine-options="max-change=2"`. Last are the layer's other `fields`.
        """
        fixed = fixed or {}
        merged = dict(fixed)
        label = dashed(quoted_field)
        quoted_line = f"{label} {getattr(options, quoted_field)}".strip()
        for key, text in parse_line(quoted_line, self.line.place).values.items():
            if key in _WORKED_OUT or not _OPTION_NAME.fullmatch(key):
                raise InputError(f"{label} cannot set {quoted(key)}")
            used = _format_option(merged.setdefault(key.replace("-", "_"), text))
            if used != text:
                self.warn(f"{key} in {label} has no effect, as in Kaldi; {used} is used")
        for name, value in pick(options, *fields).items():
            if name not in merged:
                merged[name] = value
            elif name not in fixed and dashed(name) in self.line.values:
                self.warn(f"{dashed(name)} gives way to the one in {label}, as in Kaldi")
        return merged


def _format_option(value: object) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool) else str(value)
