"""Layer types by name. A layer is a function of a builder and a dataclass of options."""

import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.xconfig.layer import Layer
from nnetbuild.xconfig.values import Value

Build = Callable[[Layer, Any], Value | None]
BuildT = TypeVar("BuildT", bound=Build)

# The words that may be chained, in any order, in a name such as conv-relu-batchnorm-layer.
STEPS = ("relu", "sigmoid", "tanh", "renorm", "batchnorm", "so", "dropout")


@dataclass(frozen=True)
class LayerType:
    build: Build
    options_type: type


LAYER_TYPES: dict[str, LayerType] = {}
_CHAINS: dict[str, LayerType] = {}


def register(*names: str, chains: tuple[str, ...] = ()) -> Callable[[BuildT], BuildT]:
    """`chains` are words that may stand among STEPS in further names; "" is for STEPS alone."""

    def decorate(build: BuildT) -> BuildT:
        found = LayerType(build, typing.get_type_hints(build)["options"])
        LAYER_TYPES.update(dict.fromkeys(names, found))
        _CHAINS.update(dict.fromkeys(chains, found))
        return build

    return decorate


def layer_type(name: str) -> LayerType:
    if name in LAYER_TYPES:
        return LAYER_TYPES[name]
    *words, last = name.split("-")
    if last == "layer" and words and all(words) and len(set(words)) == len(words):
        core = "-".join(word for word in words if word not in STEPS)
        if core in _CHAINS:
            return _CHAINS[core]
    raise InputError(f"unknown layer type {quoted(name)}{suggestion(name, LAYER_TYPES)}")
