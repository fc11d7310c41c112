"""Layer types by name. A layer is a function of a builder and a dataclass of options."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.xconfig.builder import LayerBuilder
from nnetbuild.xconfig.values import Value

# It writes the layer's lines, and returns the layer's output, or None if no layer may read that.
LayerFunction = Callable[[LayerBuilder, Any], Value | None]
LayerFunctionT = TypeVar("LayerFunctionT", bound=LayerFunction)

# The words that may stand, in any order, around the core of a name: conv-relu-batchnorm-layer has
# the core conv and two modifiers. Each adds one component, as layers/modifiers.py says.
MODIFIERS = ("relu", "sigmoid", "tanh", "renorm", "batchnorm", "so", "dropout")


@dataclass(frozen=True)
class LayerType:
    """A layer's function, and the dataclass that its line's options are read into."""

    build: LayerFunction
    options_type: type


LAYER_TYPES: dict[str, LayerType] = {}
_TYPES_BY_CORE: dict[str, LayerType] = {}


def register(
    *names: str, cores: tuple[str, ...] = ()
) -> Callable[[LayerFunctionT], LayerFunctionT]:
    """Return a decorator that makes a function the layer type of each of `names`.

    The annotation of the function's `options` gives their dataclass. It also serves every name that
    is one of `cores` among MODIFIERS, where the core "" stands for modifiers alone.
    """

    def decorate(build: LayerFunctionT) -> LayerFunctionT:
        layer_type = LayerType(build, typing.get_type_hints(build)["options"])
        LAYER_TYPES.update(dict.fromkeys(names, layer_type))
        _TYPES_BY_CORE.update(dict.fromkeys(cores, layer_type))
        return build

    return decorate


def find_layer_type(name: str) -> LayerType:
    """Return the type that is registered as `name`, or whose core `name` has among modifiers."""
    if name in LAYER_TYPES:
        return LAYER_TYPES[name]
    words = name.removesuffix("-layer").split("-")
    each_word_once = len(set(words)) == len(words)
    if name.endswith("-layer") and all(words) and each_word_once:
        core = "-".join(word for word in words if word not in MODIFIERS)
        if core in _TYPES_BY_CORE:
            return _TYPES_BY_CORE[core]
    raise InputError(f"unknown layer type {quoted(name)}{suggestion(name, LAYER_TYPES)}")
