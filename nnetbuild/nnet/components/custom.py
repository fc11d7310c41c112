"""Components that users define, as ordinary torch modules."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import COMPONENT_TYPES
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    LearningOptions,
    ParameterBlock,
    TrainedComponent,
)
from nnetbuild.settings import settings_of

ModuleClass = TypeVar("ModuleClass", bound=type[nn.Module])

STATE_VERSION = 1
_KINDS = {int: Kind.INTEGER, float: Kind.DOUBLE, bool: Kind.BOOLEAN}
_RESERVED = {"name", "type", "state", "state_version", "is_gradient", *settings_of(LearningOptions)}


class _Custom(TrainedComponent[Any]):
    """In a model file: the options by name, then all the module's state as one vector."""

    module_type: ClassVar[type[nn.Module]]
    arguments: ClassVar[tuple[str, ...]]

    def __init__(self, options: Any) -> None:
        try:
            module: Any = self.module_type(
                **{name: getattr(options, name) for name in self.arguments}
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        dims = [getattr(module, name, None) for name in ("input_dim", "output_dim")]
        if not all(isinstance(dim, int) and dim > 0 for dim in dims):
            raise InputError(f"{type(module).__name__} must set positive input_dim and output_dim")
        super().__init__(options, module.input_dim, module.output_dim)
        self.module: nn.Module = module

    def forward(self, rows: Tensor) -> Tensor:
        output: Tensor = self.module(rows.reshape(-1, self.input_dim))
        if output.shape != (rows.numel() // self.input_dim, self.output_dim):
            raise InputError(
                f"{self.type_name} must give (rows, {self.output_dim}), not {tuple(output.shape)}"
            )
        return output.reshape(*rows.shape[:-1], self.output_dim)

    def parameter_blocks(self) -> list[ParameterBlock]:
        return [ParameterBlock((name,), None) for name, _ in self.named_parameters()]

    def fill(self, values: Mapping[str, Any]) -> None:
        if "state" not in values:  # The module has initialized itself.
            return
        state = self.module.state_dict()
        sizes = [tensor.numel() for tensor in state.values()]
        if sum(sizes) != len(values["state"]):
            raise InputError(
                f"the file has {len(values['state'])} values, but the class needs {sum(sizes)}"
            )
        pieces = torch.as_tensor(values["state"]).split_with_sizes(sizes) if sizes else ()
        for tensor, piece in zip(state.values(), pieces, strict=True):
            tensor.copy_(piece.view(tensor.shape))

    @classmethod
    def from_record(cls, record: Record) -> Self:
        if record["state_version"] > STATE_VERSION:
            raise InputError("a newer nnetbuild wrote this component; upgrade to read it")
        return super().from_record(record)

    def to_record(self) -> Record:
        tensors = [t.flatten().double().cpu().numpy() for t in self.module.state_dict().values()]
        state = np.concatenate([np.zeros(0), *tensors])
        return dict(vars(self.options)) | {"state_version": STATE_VERSION, "state": state}


def register_component(module_type: ModuleClass) -> ModuleClass:
    """Let configs and model files name a torch module, by its class name.

    The constructor's arguments, annotated as int, float or bool, are its options. It must set
    `input_dim` and `output_dim`, and `forward` must map (rows, input_dim) to (rows, output_dim).
    """
    name = module_type.__name__
    if name in COMPONENT_TYPES and not issubclass(COMPONENT_TYPES[name], _Custom):
        raise InputError(f"{name} is a built-in component; rename the class")
    arguments = inspect.signature(module_type, eval_str=True).parameters
    fields: list[Any] = []
    layout = [*UPDATABLE_HEADER, Field("StateVersion", Kind.INTEGER)]
    for key, argument in arguments.items():
        if argument.annotation not in _KINDS:
            raise InputError(f"{name}: annotate the argument '{key}' as int, float or bool")
        if key in _RESERVED:
            raise InputError(f"{name}: every component has '{key}' already; rename the argument")
        required = argument.default is argument.empty
        fields.append((key, argument.annotation, *([] if required else [argument.default])))
        # An argument with a default may have been added since a file was written.
        presence = Presence.ALWAYS if required else Presence.NEWER
        layout.append(Field(key, _KINDS[argument.annotation], presence, name=key))
    attributes = {
        "__doc__": module_type.__doc__,
        "module_type": module_type,
        "arguments": tuple(arguments),
        "options_type": dataclasses.make_dataclass(
            f"{name}Options", fields, bases=(LearningOptions,), kw_only=True
        ),
        "layout": (*layout, Field("State", Kind.DOUBLE_VECTOR)),
        "examples": (),
    }
    COMPONENT_TYPES[name] = type(name, (_Custom,), attributes)
    return module_type
