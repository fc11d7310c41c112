'''What every component is: a torch module, a dataclass of options and a layout in model files.

A component is the function that a node of the network applies to each row of its input. A row is
the vector of one frame of one sequence. This is a whole component:

    @dataclass(kw_only=True)
    class ShiftOptions:
        dim: int = dimension()
        shift: float = setting(1.0, "Added to every value")

    @register
    class ShiftComponent(Component[ShiftOptions]):
        """Adds a constant to each of `dim` values: y = x + shift."""

        options_type = ShiftOptions
        layout = (Field("Dim", Kind.INTEGER), Field("Shift", Kind.REAL))
        examples = ("dim=6 shift=0.5",)

        def __init__(self, options: ShiftOptions) -> None:
            super().__init__(options, input_dim=options.dim, output_dim=options.dim)

        def forward(self, rows: Tensor) -> Tensor:
            return rows + self.options.shift

Once its module is listed in this package's `__init__.py`, a config can say
`component name=c type=ShiftComponent dim=40`, model files can hold it, `docs/generate.py` gives it
a section, and the common tests run on each of its `examples`. Its ONNX form goes in
`nnetbuild.export`.

    A component that                   needs                           See
    has tensors that are not trained   declare_buffer, initial_values  fixed_bias.py
    is trained                         updatable.TrainedComponent      block_affine.py
    draws random numbers               is_random                       dropout.py
    reads frames other than its own    splice                          tdnn.py
    sums over ranges of frames         pooling                         statistics.py
    is stored in another form          from_record, to_record          clip_gradient.py
'''

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import torch
from torch import Tensor, nn

from nnetbuild.arrays import Array
from nnetbuild.config.limits import MAX_DIM, MAX_PARAMETERS
from nnetbuild.errors import InputError, quoted, suggestion
from nnetbuild.nnet.components.layout import Field, Record
from nnetbuild.nnet.frames import Frames, Piece, join
from nnetbuild.settings import settings_of

OptionsT = TypeVar("OptionsT")


class Splice(NamedTuple):
    """The input frames that a component reads side by side, as offsets from the output frame."""

    offsets: Sequence[int]
    required: Sequence[int]  # The other offsets read zeros where their frame cannot be computed.


class Pooling(NamedTuple):
    """The input frames that a component sums.

    Let t0 be t rounded down to a multiple of `period`. Output frame t sums whichever of the frames
    t0 + `offsets` exist, and needs at least one of them.
    """

    offsets: range
    period: int
    strict: bool  # Whether the output exists only at multiples of `period`.


class Sweep(NamedTuple):
    """How a filter moves along the x axis of an input row of shape (channels, x, the rest)."""

    channels: int
    size: int  # The length of the x axis.
    taps: int  # How many positions along x the filter covers.
    step: int  # How far it moves between two outputs.


class Overlap(NamedTuple):
    """How one sequence of slices stands for several overlapping windows.

    A window is a row made of slices from consecutive frames, so neighbouring windows have most of
    their slices in common.
    """

    uses: Tensor  # (slices in a window, frames): 1 at [p, t] if frame t is some window's slice p.
    windows: int  # How many windows there are in each sequence.


class Component(nn.Module, Generic[OptionsT]):
    """A function from rows (..., input_dim) to rows (..., output_dim).

    A subclass sets the three class attributes below, and defines a constructor that takes its
    options, and `forward`. Every other method has a default that suits a plain function of one row.

    A component is made in two steps, so that a whole network is checked before it takes any memory.
    The constructor only declares the shapes of its tensors. `fill` then gives them values, from
    `initial_values` or from a model file.

    With an `input_dim` of 0, the component reads nothing, whatever its node names as input.
    """

    options_type: ClassVar[type]  # A dataclass, whose fields are the options of its config line.
    layout: ClassVar[tuple[Field, ...]]  # What a model file holds of it, in Kaldi's order.
    examples: ClassVar[tuple[str, ...]]  # Options to test it with. The manual shows the first.

    def __init__(self, options: OptionsT, input_dim: int, output_dim: int) -> None:
        super().__init__()
        for side, dim in (("input", input_dim), ("output", output_dim)):
            if dim > MAX_DIM:
                raise InputError(f"the {side} dimension is {dim}, above the limit of {MAX_DIM:,}")
        self.options = options
        self.input_dim = input_dim
        self.output_dim = output_dim
        self._carried: Record = {}  # Kaldi's diagnostics from a file, kept only to be written back.

    # Description.

    @property
    def type_name(self) -> str:
        """The name by which configs and model files know this type of component."""
        return type(self).__name__

    def extra_repr(self) -> str:
        return f"{self.input_dim} -> {self.output_dim}"

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]] | None:
        """Return the sizes of the named axes of an input row and of an output row, slowest first.

        The result is None where rows are plain vectors.
        """
        return None

    # Tensors.

    def declare_parameter(self, name: str, *shape: int) -> None:
        """Add a trained float32 tensor as the attribute `name`. It has no values until `fill`."""
        self.register_parameter(name, nn.Parameter(_placeholder(shape, torch.float32)))

    def declare_buffer(self, name: str, *shape: int, dtype: torch.dtype = torch.float32) -> None:
        """Add a tensor that is saved but not trained. It has no values until `fill`."""
        self.register_buffer(name, _placeholder(shape, dtype))

    def initial_values(self) -> Mapping[str, Any]:
        """Return the values of a new component's tensors, by name. Those left out start at zero."""
        return {}

    def fill(self, values: Mapping[str, Any]) -> None:
        """Give each declared tensor a copy of the array of its name in `values`, or else zeros.

        An array of the wrong shape, or one that is not finite, raises an InputError.
        """
        for name, declared in self.state_dict(keep_vars=True).items():
            tensor = _checked_copy(name, values.get(name), declared)
            is_parameter = isinstance(declared, nn.Parameter)
            setattr(self, name, nn.Parameter(tensor) if is_parameter else tensor)

    # Computation. The plan calls these on time-major tensors, (frames, sequences, dim).

    def forward_at(self, pieces: Sequence[Piece], frames: Frames) -> Tensor:
        """Return the output, (frames, sequences, output_dim), at the frames numbered `frames`.

        Override this only if the result depends on those numbers, and then call the module itself,
        so that its hooks run.
        """
        output: Tensor = self(join(pieces)) if self.has_hooks else self.forward_pieces(pieces)
        return output

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        """Return the output, (frames, sequences, output_dim), for `pieces` set side by side.

        Override this only if it saves the copy that joining the pieces takes.
        """
        output: Tensor = self(join(pieces))
        return output

    @property
    def is_random(self) -> bool:
        """Whether equal rows can give different results, so that each must be computed anew."""
        return False

    @property
    def has_hooks(self) -> bool:
        """Whether a torch hook watches its calls, so that no short cut may be taken."""
        return bool(
            self._forward_hooks
            or self._forward_pre_hooks
            or self._backward_hooks
            or self._backward_pre_hooks
        )

    # Reading several frames. The component only says which, and the plan fetches them.

    def splice(self) -> Splice | None:
        """Return the frames that an output frame reads, or None if it reads only its own.

        `forward_pieces` then gets one piece for each offset, and `forward` gets rows of shape
        (..., offsets * input_dim).
        """
        return None

    def pooling(self) -> Pooling | None:
        """Return the frames that an output frame sums, or None if it sums none.

        `forward` then takes `frames`, (frames, sequences, input_dim), `starts` and `ends`. It gives
        (len(starts), sequences, output_dim), where frame i pools `frames[starts[i]:ends[i]]`.
        """
        return None

    # Short cuts. These let the plan do less work for the same result, and all may be left out.

    def affine_map(self) -> tuple[Tensor, Tensor | None] | None:
        """Return W, (output_dim, inputs), and b, (output_dim,) or None, if this is y = W x + b.

        A recurrence can then multiply the inputs that it knows beforehand for all frames at once.
        """
        return None

    def can_share(self, slice_dim: int) -> bool:
        """Return whether each `slice_dim` values of a row are treated alike and on their own.

        If so, and the rows are overlapping windows, the plan may call `forward_shared`.
        """
        return False

    def forward_shared(self, slices: Tensor, overlap: Overlap) -> Tensor:
        """Compute each of `slices`, (frames, sequences, slice_dim), once for all its windows.

        A component that gathers statistics overrides this, to count a slice once for each window.
        """
        output: Tensor = self(slices)
        return output

    def sweep(self) -> Sweep | None:
        """Return how the filter moves, if this is one that treats every position along x alike.

        Where x is spliced time, the plan may then call `forward_sweep` and never make the splice.
        """
        return None

    def forward_sweep(self, slices: Tensor, stride: int, dilation: int) -> Tensor:
        """Move the filter along the frames of `slices` in place of x.

        `slices` is (frames, sequences, the inputs at one x), and the result is (positions,
        sequences, the outputs at one x). Tap k of position p reads frame p * stride + k * dilation.
        """
        raise NotImplementedError

    # Model files. A record holds the values of the fields in `layout`, by their keys.

    @classmethod
    def from_record(cls, record: Record) -> Self:
        """Return the filled component that a record from a model file describes.

        Each option and each tensor comes from the key of its own name. Where a file holds one in
        another form, override this to add that key.
        """
        component = cls(_options_from(record, cls.options_type))  # type: ignore[call-arg]
        component.fill(record)
        used_keys = {*settings_of(cls.options_type), *component.state_dict()}
        component._carried = {key: value for key, value in record.items() if key not in used_keys}
        return component

    def to_record(self) -> Record:
        """Return what a model file is to hold: the options, and the tensors as NumPy arrays."""
        options: Any = self.options
        values = {field.name: getattr(options, field.name) for field in dataclasses.fields(options)}
        arrays = {
            name: tensor.to("cpu", torch.promote_types(tensor.dtype, torch.float32)).numpy()
            for name, tensor in self.state_dict().items()
        }
        return self._carried | values | arrays

    def extension_options(self) -> Mapping[str, object]:
        """Return the options that Kaldi cannot read, which a model file holds in a comment line."""
        return {}


def _placeholder(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return a tensor that has a shape but takes no memory."""
    if math.prod(shape) > MAX_PARAMETERS:
        raise InputError(
            f"{_format_shape(shape)} values are above the limit of {MAX_PARAMETERS:,} parameters"
        )
    return torch.empty(tuple(shape), dtype=dtype, device="meta")


def _checked_copy(name: str, value: Any, declared: Tensor) -> Tensor:
    """Return `value`, or zeros for None, as a new tensor with the declared shape and type."""
    if value is None:
        return torch.zeros(declared.shape, dtype=declared.dtype)
    # Always a copy: torch aligns its own memory, and BLAS results depend on that.
    tensor = torch.as_tensor(value, dtype=declared.dtype).contiguous().clone()
    if tensor.shape != declared.shape:
        raise InputError(
            f"{name} is {_format_shape(tensor.shape)}, "
            f"but the other options need {_format_shape(declared.shape)}"
        )
    if not tensor.isfinite().all():
        raise InputError(f"{name} holds NaN or infinity")
    return tensor


def _format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def _options_from(record: Record, options_type: type) -> Any:
    """Return the options in a record, held to the same limits as those of a config line."""
    settings = settings_of(options_type)
    given = {}
    for name, setting in settings.items():
        # A default is not checked, since one that means "unset" lies outside the limits.
        if name in record and (setting.required or record[name] != setting.default):
            given[name] = setting.check(record[name], setting.dashed)
    for name, setting in settings.items():
        if setting.required and name not in given:
            raise InputError(f"{setting.dashed} is missing")
    return options_type(**given)


# Types by name.

COMPONENT_TYPES: dict[str, type[Component[Any]]] = {}
ComponentClass = TypeVar("ComponentClass", bound=type[Component[Any]])


def register(cls: ComponentClass) -> ComponentClass:
    """Make a class available to configs and model files, under its own name."""
    COMPONENT_TYPES[cls.__name__] = cls
    return cls


def component_type(name: str) -> type[Component[Any]]:
    """Return the class registered as `name`, or raise an InputError that suggests a near one."""
    if name in COMPONENT_TYPES:
        return COMPONENT_TYPES[name]
    raise InputError(f"unknown component type {quoted(name)}{suggestion(name, COMPONENT_TYPES)}")


# Options that several components have.


def agreed_size(option: str, given: int, in_file: int, source: str) -> int:
    """Return the size of the file that the option `source` names, once `option` agrees with it.

    `given` is the value of `option`, and 0 if it was left out.
    """
    if given and given != in_file:
        raise InputError(f"{option} is {given}, but the {source} file gives {in_file}")
    return in_file


def block_size(block_dim: int, dim: int) -> int:
    """Return the option block-dim, which must divide `dim`, or all of `dim` if it is 0."""
    if block_dim and dim % block_dim:
        raise InputError(f"block-dim={block_dim} must divide the dimension, {dim}")
    return block_dim or dim


def split_bias(matrix: Array) -> dict[str, Any]:
    """Return the `weight` and `bias` of a matrix in Kaldi's form, whose last column is the bias."""
    return {"weight": matrix[:, :-1], "bias": matrix[:, -1]}
