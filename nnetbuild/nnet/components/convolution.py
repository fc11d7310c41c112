"""Convolutions over a row seen as a volume: x is usually time, y frequency, z deltas."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.axes import Triple, along_axes, axis_fields
from nnetbuild.nnet.components.base import Sweep, agreed_size, register
from nnetbuild.nnet.components.convolution_kernels import Motion, convolve
from nnetbuild.nnet.components.layout import Field, Kind, Presence, Record
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    WeightAndBiasOptions,
    WeightMatrixComponent,
    capped_rank,
)
from nnetbuild.settings import setting, settings_of

_ORDERS = ("yzx", "zyx")  # Model files hold the index.
_FISHER_OPTIONS = ("rank_in", "rank_out", "alpha_in", "alpha_out", "num_minibatches_history")


@dataclass(kw_only=True)
class _GeometryOptions:
    """The sizes of the input and of the filters, and how far the filters move."""

    input_x_dim: int = dimension(doc="Usually spliced time")
    input_y_dim: int = dimension(doc="Usually frequency")
    input_z_dim: int = dimension(doc="Deltas, or the last layer's filters")
    filt_x_dim: int = dimension()
    filt_y_dim: int = dimension()
    filt_z_dim: int = dimension(0, doc="Default: input-z-dim")
    filt_x_step: int = dimension(aliases=("filt-x-stride",))
    filt_y_step: int = dimension(aliases=("filt-y-stride",))
    filt_z_step: int = dimension(1, aliases=("filt-z-stride",))
    num_filters: int = dimension(0, doc="Required without matrix")
    input_vectorization_order: str = setting(
        "zyx", "zyx or yzx; the first letter varies fastest", choices=_ORDERS
    )


@dataclass(kw_only=True)
class ConvolutionOptions(WeightAndBiasOptions, _GeometryOptions):
    """The options of a ConvolutionComponent."""

    use_natural_gradient: bool = setting(False, "The options below need it")
    rank_in: int = setting(
        80, "Of the input's Fisher estimate; at most half the patch size is used", at_least=1
    )
    rank_out: int = setting(
        80, "Of the output's Fisher estimate; at most half of num-filters is used", at_least=1
    )
    alpha_in: float = setting(4.0, "Smoothing of the input's estimate", at_least=0)
    alpha_out: float = setting(4.0, "Smoothing of the output's estimate", at_least=0)
    num_minibatches_history: float = setting(4.0, "Steps that the estimates remember", above=1)

    @property
    def channels(self) -> int:
        """How many volumes an input row holds."""
        return 1

    @property
    def padding(self) -> Triple:
        """The zeros that are added on both sides of x, y and z."""
        return 0, 0, 0

    @property
    def patch_size(self) -> int:
        """How many input values one filter reads."""
        return self.channels * math.prod(along_axes(self, "filt_{}_dim"))

    def __post_init__(self) -> None:
        super().__post_init__()
        self.filt_z_dim = self.filt_z_dim or self.input_z_dim
        self._check_filters_fit()
        self._settle_num_filters()
        self._check_fisher_options()

    def _check_filters_fit(self) -> None:
        sizes = along_axes(self, "input_{}_dim")
        extents = along_axes(self, "filt_{}_dim")
        for axis, size, extent, pad in zip("xyz", sizes, extents, self.padding, strict=True):
            if extent > size + 2 * pad:
                padded = f" with pad-{axis}-dim={pad} on each side" if pad else ""
                raise InputError(
                    f"filt-{axis}-dim={extent} is larger than input-{axis}-dim={size}{padded}"
                )

    def _settle_num_filters(self) -> None:
        """Take the number of filters from the matrix if there is one, which must fit the patch."""
        if self.matrix is not None:
            rows, columns = self.matrix.shape
            self.num_filters = agreed_size("num-filters", self.num_filters, rows, "matrix")
            if columns != self.patch_size + 1:
                raise InputError(
                    f"the matrix has {columns} columns, but a filter and its bias "
                    f"need {self.patch_size + 1}"
                )
        if not self.num_filters:
            raise InputError("add the missing option num-filters=, or give matrix=")

    def _check_fisher_options(self) -> None:
        """Refuse an option of natural gradient that would have no effect."""
        for name in _FISHER_OPTIONS:
            option = settings_of(ConvolutionOptions)[name]
            if getattr(self, name) != option.default and not self.use_natural_gradient:
                raise InputError(f"{option.dashed} needs use-natural-gradient=true")


ConvolutionOptionsT = TypeVar("ConvolutionOptionsT", bound=ConvolutionOptions)

# The fields with which both layouts end.
_TRAILER = (
    Field("InputVectorization", Kind.INTEGER),
    Field("FilterParams", Kind.MATRIX, name="weight", shape=("num_filters",)),
    Field("BiasParams", Kind.VECTOR, name="bias"),
    Field("IsGradient", Kind.BOOLEAN, Presence.NEWER, default=False),
)


class _Convolution(WeightMatrixComponent[ConvolutionOptionsT]):
    """Both kinds of convolution. A row of the weight is a filter, (channels, x, y, z) flattened."""

    def __init__(self, options: ConvolutionOptionsT) -> None:
        size = along_axes(options, "input_{}_dim")
        extent = along_axes(options, "filt_{}_dim")
        step = along_axes(options, "filt_{}_step")
        positions = [
            1 + (size[axis] + 2 * options.padding[axis] - extent[axis]) // step[axis]
            for axis in range(3)
        ]
        super().__init__(
            options,
            input_dim=options.channels * math.prod(size),
            output_dim=options.num_filters * math.prod(positions),
        )
        self._size = size  # Of the input, along x, y and z.
        self._extent = extent  # Of a filter.
        self._step = step
        self._positions = positions  # Of the output.
        self.declare_weights(options.num_filters, options.patch_size)

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        input_axes = dict(zip("xyz", self._size, strict=True))
        output_axes = dict(zip("xyz", self._positions, strict=True))
        return (
            {"channels": self.options.channels, **input_axes},
            {**output_axes, "filters": self.options.num_filters},
        )

    def forward(self, rows: Tensor) -> Tensor:
        width, height, depth = self._size
        volume = rows.reshape(-1, self.options.channels, width, height * depth).transpose(1, 2)
        output = self._convolve(volume, Motion(self._step, self.options.padding))
        return output.reshape(*rows.shape[:-1], self.output_dim)

    def sweep(self) -> Sweep | None:
        x_padding, _, _ = self.options.padding
        if x_padding:  # Zeros at a window's edge are not its neighbour's frames.
            return None
        return Sweep(
            self.options.channels, size=self._size[0], taps=self._extent[0], step=self._step[0]
        )

    def forward_sweep(self, slices: Tensor, stride: int, dilation: int) -> Tensor:
        _, y_step, z_step = self._step
        motion = Motion(
            (stride, y_step, z_step), self.options.padding, x_dilation=dilation, x_axis=0
        )
        volume = torch.unflatten(slices, 2, (self.options.channels, -1))
        return self._convolve(volume, motion).flatten(2).contiguous()

    def _convolve(self, volume: Tensor, motion: Motion) -> Tensor:
        """Apply the filters to (A, B, channels, Y * Z), where one of A and B is x.

        The result is (A', B', Y', Z', filters).
        """
        filters = torch.unflatten(self.weight, 1, (self.options.channels, *self._extent))
        _, height, depth = self._size
        if self.options.input_vectorization_order == "zyx":
            volume = torch.unflatten(volume, -1, (height, depth))
        else:
            volume = torch.unflatten(volume, -1, (depth, height)).transpose(-1, -2)
        return convolve(volume, filters, self.bias, motion)

    def natural_gradient(self) -> NaturalGradientOptions | None:
        options = self.options
        if not options.use_natural_gradient:
            return None
        rank_in = capped_rank(options.rank_in, options.patch_size + 1)  # With the bias.
        rank_out = capped_rank(options.rank_out, options.num_filters)
        history = options.num_minibatches_history
        return NaturalGradientOptions(
            input=FisherOptions(rank_in, options.alpha_in, minibatches_history=history),
            output=FisherOptions(rank_out, options.alpha_out, minibatches_history=history),
            from_rows=False,  # As in Kaldi's TimeHeightConvolutionComponent.
        )

    def extension_options(self) -> Mapping[str, object]:
        if not self.options.use_natural_gradient:
            return {}
        names = ("use_natural_gradient", *_FISHER_OPTIONS)
        return {name: getattr(self.options, name) for name in names}

    @classmethod
    def from_record(cls, record: Record) -> Self:
        order = record["input_vectorization"]
        if order not in (0, 1):
            raise InputError(f"<InputVectorization> must be 0 or 1, not {order}")
        return super().from_record(record | {"input_vectorization_order": _ORDERS[order]})

    def to_record(self) -> Record:
        order = _ORDERS.index(self.options.input_vectorization_order)
        return super().to_record() | {"input_vectorization": order}


@register
class ConvolutionComponent(_Convolution[ConvolutionOptions]):
    """Filters that move along x and y, and along z too if `filt-z-dim` is less than its size.

    An input row is a volume v, flattened as (x, y, z) for the order zyx and as (x, z, y) for yzx.
    With the steps sx, sy and sz, filter f gives

        out[i, j, k, f] = b[f] + sum over p, q, r of W[f, p, q, r] v[i sx + p, j sy + q, k sz + r]

    There is no padding, so an axis has 1 + (input size - filter size) / step positions, rounded
    down. An output row is (x, y, z, filters) flattened.
    """

    options_type = ConvolutionOptions
    layout = (
        *UPDATABLE_HEADER,
        *axis_fields("Input{}Dim"),
        Field("FiltXDim", Kind.INTEGER),
        Field("FiltYDim", Kind.INTEGER),
        Field("FiltZDim", Kind.INTEGER, Presence.IF_SET),
        Field("FiltXStep", Kind.INTEGER),
        Field("FiltYStep", Kind.INTEGER),
        Field("FiltZStep", Kind.INTEGER, Presence.IF_SET),
        *_TRAILER,
    )
    examples = (
        "input-x-dim=5 input-y-dim=8 input-z-dim=1 filt-x-dim=3 filt-y-dim=4 filt-x-step=1 "
        "filt-y-step=2 num-filters=4",
        "input-x-dim=4 input-y-dim=5 input-z-dim=9 filt-x-dim=2 filt-y-dim=3 filt-x-step=2 "
        "filt-y-step=1 num-filters=3 input-vectorization-order=yzx",
    )

    def to_record(self) -> Record:
        record = super().to_record()
        # Released Kaldi has no fields for z, and can read a file whose filters span all of it.
        if self.options.filt_z_dim == self.options.input_z_dim:
            del record["filt_z_dim"], record["filt_z_step"]
        return record


def _no_upscale() -> Any:
    return setting(1, "Only 1 is supported", choices=(1,))


@dataclass(kw_only=True)
class Convolution3DOptions(ConvolutionOptions):
    """The options of a CuDNN3DConvolutionComponent."""

    filt_z_dim: int = dimension()
    filt_z_step: int = dimension(aliases=("filt-z-stride",))
    input_num_filters: int = dimension(1, doc="Input channels, the slowest axis of a row")
    pad_x_dim: int = dimension(0, at_least=0, doc="Zeros on both sides")
    pad_y_dim: int = dimension(0, at_least=0)
    pad_z_dim: int = dimension(0, at_least=0)
    upscale_x_dim: int = _no_upscale()
    upscale_y_dim: int = _no_upscale()
    upscale_z_dim: int = _no_upscale()

    @property
    def channels(self) -> int:
        return self.input_num_filters

    @property
    def padding(self) -> Triple:
        return along_axes(self, "pad_{}_dim")


@register
class CuDNN3DConvolutionComponent(_Convolution[Convolution3DOptions]):
    """Filters that move along x, y and z, with padding and input channels, on CPU or GPU.

    It computes what ConvolutionComponent does, after adding zeros on both sides of each axis, and
    sums over the channels too. So W has the shape (filters, channels, x, y, z), and an axis has
    1 + (input size + 2 padding - filter size) / step positions, rounded down.

    An input row is (channels, x, y, z) for zyx and (channels, x, z, y) for yzx. An output row is
    (x, y, z, filters). Released Kaldi does not have this component.
    """

    options_type = Convolution3DOptions
    layout = (
        *UPDATABLE_HEADER,
        *axis_fields("Input{}Dim"),
        Field("InputNumFilters", Kind.INTEGER),
        Field("OutputNumFilters", Kind.INTEGER, name="num_filters"),
        *axis_fields("Filter{}Dim", "filt_{}_dim"),
        *axis_fields("Filter{}Padding", "pad_{}_dim"),
        *axis_fields("Filter{}Stride", "filt_{}_step"),
        *axis_fields("Filter{}Upscale", "upscale_{}_dim"),
        *_TRAILER,
    )
    examples = (
        "input-x-dim=5 input-y-dim=8 input-z-dim=3 filt-x-dim=3 filt-y-dim=4 filt-z-dim=2 "
        "filt-x-step=1 filt-y-step=2 filt-z-step=1 num-filters=4 input-vectorization-order=yzx "
        "use-natural-gradient=true",
        "input-x-dim=3 input-y-dim=3 input-z-dim=2 filt-x-dim=2 filt-y-dim=3 filt-z-dim=2 "
        "filt-x-step=2 filt-y-step=1 filt-z-step=1 num-filters=2 input-num-filters=8 "
        "pad-x-dim=1 pad-z-dim=1",
    )
