"""Components that users define, as ordinary torch modules.

In a model file, such a component has the usual header of a trained one, `<StateVersion>`, each
argument of its constructor under its own name, and `<State>`: the tensors of the module's state
dict, flattened into one vector of doubles.
"""

import dataclasses
import inspect
from collections.abc import Mapping, Sequence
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
_KIND_OF_ANNOTATION = {int: Kind.INTEGER, float: Kind.DOUBLE, bool: Kind.BOOLEAN}
# Names that the config line or the record of every component uses.
_RESERVED = {"name", "type", "state", "state_version", "is_gradient", *settings_of(LearningOptions)}


class _Custom(TrainedComponent[Any]):
    """Wraps a user's module. `register_component` makes one subclass for each type of module."""

    module_type: ClassVar[type[nn.Module]]
    arguments: ClassVar[tuple[str, ...]]  # The options that the module's constructor takes.

    def __init__(self, options: Any) -> None:
        arguments = {name: getattr(options, name) for name in self.arguments}
        try:
            module: Any = self.module_type(**arguments)
        except ValueError as error:
            raise InputError(str(error)) from None
        dims = [getattr(module, name, None) for name in ("input_dim", "output_dim")]
        if not all(isinstance(dim, int) and dim > 0 for dim in dims):
            raise InputError(f"{type(module).__name__} must set positive input_dim and output_dim")
        super().__init__(options, module.input_dim, module.output_dim)
        self.module: nn.Module = module

    def __reduce__(self) -> tuple[Any, ...]:
        """Name the user's class, since pickle cannot find one that was made at run time."""
        state = self.__getstate__()  # type: ignore[no-untyped-call]
        return _blank_component, (self.module_type,), state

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
        tensors = self.module.state_dict().values()
        vectors = [tensor.flatten().double().cpu().numpy() for tensor in tensors]
        state = np.concatenate(vectors) if vectors else np.zeros(0)
        return dict(vars(self.options)) | {"state_version": STATE_VERSION, "state": state}


def register_component(module_type: ModuleClass) -> ModuleClass:
    """Let configs and model files name a torch module, by its class name.

    The constructor's arguments, annotated as int, float or bool, are its options. It must set
    `input_dim` and `output_dim`, and `forward` must map (rows, input_dim) to (rows, output_dim).
    The class is returned unchanged, so this can be used as a decorator.
    """
    name = module_type.__name__
    if name in COMPONENT_TYPES and not issubclass(COMPONENT_TYPES[name], _Custom):
        raise InputError(f"{name} is a built-in component; rename the class")
    COMPONENT_TYPES[name] = _component_type(module_type)
    return module_type


_wrappers: dict[type[nn.Module], type[_Custom]] = {}


def _component_type(module_type: type[nn.Module]) -> type[_Custom]:
    """Return the one subclass of `_Custom` that wraps this type of module."""
    if module_type not in _wrappers:
        _wrappers[module_type] = _new_component_type(module_type)
    return _wrappers[module_type]


def _new_component_type(module_type: type[nn.Module]) -> type[_Custom]:
    name = module_type.__name__
    arguments = list(inspect.signature(module_type, eval_str=True).parameters.values())
    for argument in arguments:
        _check_argument(name, argument)
    attributes = {
        "__doc__": module_type.__doc__,
        "module_type": module_type,
        "arguments": tuple(argument.name for argument in arguments),
        "options_type": _options_type(module_type, arguments),
        "layout": _layout(arguments),
        "examples": (),
    }
    return type(name, (_Custom,), attributes)


# Pickles name these two functions, so they must stay here.


def _blank_component(module_type: type[nn.Module]) -> _Custom:
    return object.__new__(_component_type(module_type))


def _options_of(module_type: type[nn.Module], values: Mapping[str, Any]) -> object:
    return _component_type(module_type).options_type(**values)


def _check_argument(class_name: str, argument: inspect.Parameter) -> None:
    """Raise an InputError unless a constructor's argument can be an option."""
    name = argument.name
    if argument.annotation not in _KIND_OF_ANNOTATION:
        raise InputError(f"{class_name}: annotate the argument '{name}' as int, float or bool")
    if name in _RESERVED:
        raise InputError(f"{class_name}: every component has '{name}' already; rename the argument")


def _options_type(module_type: type[nn.Module], arguments: Sequence[inspect.Parameter]) -> type:
    """Return a dataclass of the learning options and a constructor's arguments."""
    fields: list[Any] = []
    for argument in arguments:
        if argument.default is argument.empty:
            fields.append((argument.name, argument.annotation))
        else:
            fields.append((argument.name, argument.annotation, argument.default))
    return dataclasses.make_dataclass(
        f"{module_type.__name__}Options",
        fields,
        bases=(LearningOptions,),
        namespace={"__reduce__": lambda self: (_options_of, (module_type, vars(self)))},
        kw_only=True,
    )


def _layout(arguments: Sequence[inspect.Parameter]) -> tuple[Field, ...]:
    """Return the fields in a model file of a module whose constructor has these arguments."""
    fields = [*UPDATABLE_HEADER, Field("StateVersion", Kind.INTEGER)]
    for argument in arguments:
        # An argument with a default may have been added since a file was written.
        presence = Presence.ALWAYS if argument.default is argument.empty else Presence.NEWER
        kind = _KIND_OF_ANNOTATION[argument.annotation]
        fields.append(Field(argument.name, kind, presence, name=argument.name))
    return (*fields, Field("State", Kind.DOUBLE_VECTOR))
