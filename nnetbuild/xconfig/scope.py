"""The layers and nodes that a line may read."""

from collections.abc import Mapping

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.io.text import Place
from nnetbuild.xconfig.values import Value, shaped


class Scope:
    """The layers and nodes of the lines so far, and the nodes of the model that they extend.

    `model_dims` gives the dimension of each of the model's nodes. `layer_places` says where each
    layer of the whole file is first defined.
    """

    def __init__(self, model_dims: Mapping[str, int], layer_places: Mapping[str, Place]) -> None:
        self.nodes: dict[str, Value] = {}
        self.layers: dict[str, Value | None] = {}  # An output has no value to read.
        self._model_nodes = {name: shaped(name, dim) for name, dim in model_dims.items()}
        self._layer_places = layer_places

    def check_unused(self, name: str) -> None:
        """Refuse `name` for a layer if one above has it."""
        if name in self.layers:
            raise InputError(
                f"the layer {quoted(name)} is already defined on line "
                f"{self._layer_places[name].line}; rename one of them"
            )

    def name_above(self, distance: int) -> str:
        """Return the name of the layer that is `distance` lines up."""
        if distance > len(self.layers):
            absent = f"no layer {distance} lines" if self.layers else "no layer"
            raise InputError(f"there is {absent} above this one to read; name one with input=")
        return list(self.layers)[-distance]

    def find(self, name: str) -> Value:
        """Return the output of the layer `name`, or else the xconfig's or the model's node."""
        for known in (self.layers, self.nodes, self._model_nodes):
            if name in known:
                value = known[name]
                if value is None:
                    raise self._output_is_unreadable(name)
                return value
        if name in self._layer_places:
            raise InputError(
                f"the layer {quoted(name)} is defined on line {self._layer_places[name].line}, "
                "but a layer can read only those above it"
            )
        names = self.layers | self.nodes | self._model_nodes
        hint = suggestion(name, names, list_all=False)
        raise InputError(f"there is no layer {quoted(name)}{hint}")

    def _output_is_unreadable(self, name: str) -> InputError:
        inner_nodes = [node for node in self.nodes if node.startswith(f"{name}.")]
        example = f", or its node {quoted(inner_nodes[-1])}," if inner_nodes else ""
        return InputError(
            f"{quoted(name)} is an output, which no layer can read; "
            f"name another layer{example} with input="
        )
