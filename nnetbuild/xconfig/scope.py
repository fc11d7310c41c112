"""The layers and nodes that a line may read."""

from collections.abc import Mapping

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.text import Place
from nnetbuild.xconfig.values import Value, named


class Scope:
    def __init__(self, existing: Mapping[str, int], declared: Mapping[str, Place]) -> None:
        self.nodes: dict[str, Value] = {}
        self.layers: dict[str, Value | None] = {}  # An output has no value to read.
        self._existing = {name: named(name, dim) for name, dim in existing.items()}
        self._declared = declared

    def name_above(self, distance: int) -> str:
        """The name of the layer that is `distance` lines up."""
        if distance > len(self.layers):
            above = "no layer" if not self.layers else f"no layer {distance} lines"
            raise InputError(f"there is {above} above this one to read; name one with input=")
        return list(self.layers)[-distance]

    def find(self, name: str) -> Value:
        for known in (self.layers, self.nodes, self._existing):
            if name not in known:
                continue
            if value := known[name]:
                return value
            inner = [node for node in self.nodes if node.startswith(f"{name}.")]
            example = f", or its node {quoted(inner[-1])}," if inner else ""
            raise InputError(
                f"{quoted(name)} is an output, which no layer can read; "
                f"name another layer{example} with input="
            )
        if name in self._declared:
            raise InputError(
                f"the layer {quoted(name)} is defined on line {self._declared[name].line}, "
                "but a layer can read only those above it"
            )
        hint = suggestion(name, [*self.layers, *self.nodes, *self._existing], list_all=False)
        raise InputError(f"there is no layer {quoted(name)}{hint}")
