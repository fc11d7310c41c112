"""What every component is: a torch module, a dataclass of options and a file layout."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from nnetbuild.config.limits import MAX_DIM, MAX_PARAMETERS
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.nnet.components.layout import Field, Record
from nnetbuild.nnet.graph.frames import Frames, Piece, join
from nnetbuild.settings import settings_of

OptionsT = TypeVar("OptionsT")


class Splice(NamedTuple):
    """The input frames, relative to t, that a component reads side by side.

    Those that are not required are zeros where they cannot be computed.
    """

    offsets: Sequence[int]
    required: Sequence[int]


class Pooling(NamedTuple):
    """Frame t sums whichever of the frames t0 + `offsets` exist, and needs one at least.

    t0 is t rounded down to a multiple of `period`. With `strict`, other frames do not exist.
    """

    offsets: range
    period: int
    strict: bool


class Sweep(NamedTuple):
    """How a filter moves along x, over rows laid out as (channels, size, the rest)."""

    channels: int
    size: int
    taps: int
    step: int


class Overlap(NamedTuple):
    """How one sequence of slices stands for `windows` overlapping windows.

    `uses[p, t]` is 1 where frame t of the sequence is slice p of some window.
    """

    uses: Tensor
    windows: int


class Component(nn.Module, Generic[OptionsT]):
    """Maps rows (..., input_dim) to rows (..., output_dim).

    The constructor declares tensors on the meta device, so that a whole network is checked
    before any memory is taken. `fill` then gives them values. With an `input_dim` of 0, the
    component reads nothing, whatever its node names as input.
    """

    options_type: ClassVar[type]
    layout: ClassVar[tuple[Field, ...]]
    examples: ClassVar[tuple[str, ...]]  # Option strings, for the common tests and the docs.

    def __init__(self, options: OptionsT, input_dim: int, output_dim: int) -> None:
        super().__init__()
        for side, dim in (("input", input_dim), ("output", output_dim)):
            if dim > MAX_DIM:
                raise InputError(f"the {side} dimension is {dim}, above the limit of {MAX_DIM:,}")
        self.options = options
        self.input_dim = input_dim
        self.output_dim = output_dim
        self._carried: Record = {}  # Diagnostics from a file, kept only to be written back.

    @property
    def type_name(self) -> str:
        return type(self).__name__

    @property
    def has_hooks(self) -> bool:
        """Whether someone watches its calls, so that it must not be merged with others."""
        forward = self._forward_hooks or self._forward_pre_hooks
        return bool(forward or self._backward_hooks or self._backward_pre_hooks)

    def extra_repr(self) -> str:
        return f"{self.input_dim} -> {self.output_dim}"

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        """The named axes of an input row and an output row, where they have any."""
        return None

    def declare_parameter(self, name: str, *shape: int) -> None:
        self.register_parameter(name, nn.Parameter(_placeholder(shape, torch.float32)))

    def declare_buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        self.register_buffer(name, _placeholder(shape, dtype))

    def initial_values(self) -> Mapping[str, Any]:
        """Values for a new component's tensors. Those left out start at zero."""
        return {}

    def fill(self, values: Mapping[str, Any]) -> None:
        for name, declared in self.state_dict(keep_vars=True).items():
            value = values.get(name)
            if value is None:
                tensor = torch.zeros(declared.shape, dtype=declared.dtype)
            else:
                # Always a copy: torch aligns its own memory, and BLAS results depend on that.
                tensor = torch.as_tensor(value, dtype=declared.dtype).contiguous().clone()
            if tensor.shape != declared.shape:
                raise InputError(
                    f"{name} is {_shape(tensor)}, but the other options need {_shape(declared)}"
                )
            if not tensor.isfinite().all():
                raise InputError(f"{name} holds NaN or infinity")
            is_parameter = isinstance(declared, nn.Parameter)
            setattr(self, name, nn.Parameter(tensor) if is_parameter else tensor)

    # Execution. The plan calls these on time-major tensors, (frames, sequences, dim).

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        result: Tensor = self(join(pieces))
        return result

    def forward_at(self, pieces: Sequence[Piece], frames: Frames) -> Tensor:
        """For a component that needs to know which frames it is computing."""
        return self.forward_pieces(pieces)

    def splice(self) -> Splice | None:
        """For a component that reads other frames than t. It then gets one piece for each."""
        return None

    def pooling(self) -> Pooling | None:
        return None

    def forward_pooled(self, frames: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
        """Output frame i pools `frames[starts[i]:ends[i]]`."""
        raise NotImplementedError

    def affine_map(self) -> tuple[Tensor, Tensor | None] | None:
        """The weight and bias, if the component is no more than these."""
        return None

    @property
    def is_random(self) -> bool:
        """Whether equal rows can give different results, which rules out sharing them."""
        return False

    def can_share(self, slice_dim: int) -> bool:
        """Whether every `slice_dim` values of a row are treated alike and on their own."""
        return False

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        """Compute each slice once, however many windows hold it."""
        result: Tensor = self(slices)
        return result

    def sweep(self) -> Sweep | None:
        """For a filter that treats every position along x alike: how it moves."""
        return None

    def forward_sweep(self, slices: Tensor, stride: int, dilation: int) -> Tensor:
        """Move the filter along the frames of `slices`, in place of x."""
        raise NotImplementedError

    # Model files.

    @classmethod
    def from_record(cls, record: Record) -> Self:
        settings = settings_of(cls.options_type)
        options = {
            name: setting.check(record[name], setting.dashed)
            for name, setting in settings.items()
            if name in record and (setting.required or record[name] != setting.default)
        }
        if missing := [s.dashed for s in settings.values() if s.required and s.name not in options]:
            raise InputError(f"{missing[0]} is missing")
        component = cls(cls.options_type(**options))  # type: ignore[call-arg]
        component.fill(record)
        used = {*settings, *component.state_dict()}
        component._carried = {key: value for key, value in record.items() if key not in used}
        return component

    def to_record(self) -> Record:
        options: Any = self.options
        values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        tensors = {
            name: tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()
            for name, tensor in self.state_dict().items()
        }
        return self._carried | values | tensors

    def extension_options(self) -> Mapping[str, object]:
        """Options that Kaldi's layout has no field for."""
        return {}


def _placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    if math.prod(shape) > MAX_PARAMETERS:
        sizes = " x ".join(map(str, shape))
        raise InputError(f"{sizes} values are above the limit of {MAX_PARAMETERS:,} parameters")
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _shape(tensor: Tensor) -> str:
    return " x ".join(map(str, tensor.shape))


def agreed_size(option: str, given: int, found: int, source: str) -> int:
    """The size that a file gives, which the option, if present, must match."""
    if given and given != found:
        raise InputError(f"{option} is {given}, but the {source} file gives {found}")
    return found


def block_size(block_dim: int, dim: int) -> int:
    if block_dim and dim % block_dim:
        raise InputError(f"block-dim={block_dim} must divide the dimension, {dim}")
    return block_dim or dim


def split_bias(matrix: np.ndarray[Any, Any]) -> dict[str, Any]:
    return {"weight": matrix[:, :-1], "bias": matrix[:, -1]}


COMPONENT_TYPES: dict[str, type[Component[Any]]] = {}
ComponentClass = TypeVar("ComponentClass", bound=type[Component[Any]])


def register(cls: ComponentClass) -> ComponentClass:
    """Make a class available to configs and model files, under its own name."""
    COMPONENT_TYPES[cls.__name__] = cls
    return cls


def component_type(name: str) -> type[Component[Any]]:
    if name in COMPONENT_TYPES:
        return COMPONENT_TYPES[name]
    raise InputError(f"unknown component type {quoted(name)}{suggestion(name, COMPONENT_TYPES)}")
