"""The convolution of Kaldi's current recipes, over time and height."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional

from nnetbuild.config.limits import MAX_CONTEXT
from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError, quoted
from nnetbuild.nnet.components.base import Splice, register
from nnetbuild.nnet.components.convolution_kernels import Motion, convolve
from nnetbuild.nnet.components.layout import Field, Kind, Record
from nnetbuild.nnet.components.updatable import (
    UPDATABLE_HEADER,
    FisherOptions,
    NaturalGradientOptions,
    WeightAndBiasOptions,
    WeightMatrixComponent,
    capped_rank,
)
from nnetbuild.nnet.frames import Piece, as_taps
from nnetbuild.settings import parse_scalar, setting

_DEFAULT_RANK = 80  # Of each Fisher estimate.


def _offsets(doc: str) -> Any:
    """Return an option that lists offsets, and is empty by default."""
    return setting((), doc, at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT)


@dataclass(kw_only=True)
class TimeHeightOptions(WeightAndBiasOptions):
    """The options of a TimeHeightConvolutionComponent.

    However the offsets were given, `pairs` lists the (time, height) offsets in the order of the
    weight's columns, and `times` lists the time offsets among them. Both are sorted.
    """

    num_filters_in: int = dimension()
    num_filters_out: int = dimension()
    height_in: int = dimension()
    height_out: int = dimension()
    height_subsample_out: int = dimension(1, doc="The step along height")
    time_offsets: tuple[int, ...] = _offsets("The frames that a filter reads, relative to t")
    height_offsets: tuple[int, ...] = _offsets("Heights outside the input are zeros")
    offsets: str = setting("", "In place of those two, any time,height pairs: -1,0;0,-1;0,1")
    required_time_offsets: tuple[int, ...] = _offsets("Others are zeros if missing. Default: all")
    bias_stddev: float | None = setting(None, "Of the initial bias. Default: 0", at_least=0)
    init_unit: bool = setting(False, "Start as the identity")
    max_memory_mb: float = setting(200.0, "Stored for Kaldi's tools", above=0)
    use_natural_gradient: bool = setting(True, "False gives plain gradient descent")
    rank_in: int = setting(
        -1, "Of the input's Fisher estimate. Default: min(80, half the patch size)", at_least=1
    )
    rank_out: int = setting(
        -1, "Of the output's Fisher estimate. Default: min(80, half of num-filters-out)", at_least=1
    )
    alpha_in: float = setting(4.0, "Smoothing of the input's estimate", at_least=0)
    alpha_out: float = setting(4.0, "Smoothing of the output's estimate", at_least=0)
    num_minibatches_history: float = setting(4.0, "Steps that the estimates remember", above=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.pairs = sorted(self._given_pairs())
        self.times = sorted({time for time, _ in self.pairs})
        self.required_time_offsets = tuple(sorted(set(self.required_time_offsets or self.times)))
        if len(set(self.pairs)) < len(self.pairs):
            raise InputError("an offset is repeated")
        if not set(self.required_time_offsets) <= set(self.times):
            raise InputError("required-time-offsets must be among the time offsets")
        can_be_identity = self.num_filters_in == self.num_filters_out and (0, 0) in self.pairs
        if self.init_unit and not can_be_identity:
            raise InputError("init-unit needs the offset 0,0 and as many filters out as in")
        if self.rank_in < 0:
            self.rank_in = capped_rank(_DEFAULT_RANK, self.patch_size + 1)  # With the bias.
        if self.rank_out < 0:
            self.rank_out = capped_rank(_DEFAULT_RANK, self.num_filters_out)

    @property
    def patch_size(self) -> int:
        """How many input values one filter reads."""
        return self.num_filters_in * len(self.pairs)

    def _given_pairs(self) -> list[tuple[int, int]]:
        """Return the (time, height) offsets, from whichever of the two forms was used."""
        if self.offsets and not self.time_offsets and not self.height_offsets:
            return [_parse_pair(text) for text in self.offsets.split(";")]
        if self.time_offsets and self.height_offsets and not self.offsets:
            return list(itertools.product(self.time_offsets, self.height_offsets))
        raise InputError("give time-offsets= and height-offsets=, or else offsets=")


def _parse_pair(text: str) -> tuple[int, int]:
    """Return the time offset and the height offset in a text such as `-1,0`."""
    numbers = [parse_scalar(number.strip(), int, "each offset") for number in text.split(",")]
    if len(numbers) != 2 or max(map(abs, numbers)) > MAX_CONTEXT:
        raise InputError(
            f"offsets takes time,height pairs up to {MAX_CONTEXT:,}, not {quoted(text)}"
        )
    time, height = numbers
    return time, height


@register
class TimeHeightConvolutionComponent(WeightMatrixComponent[TimeHeightOptions]):
    """A two-dimensional convolution over time and height, where height is usually frequency.

    An input row is (`height-in`, `num-filters-in`) flattened, and an output row is (`height-out`,
    `num-filters-out`). With s = `height-subsample-out`, the filters' outputs at height h are

        y[t, h] = b + sum over the offsets (dt, dh) of W[dt, dh] x[t + dt, s h + dh]

    Each W[dt, dh] has the shape (`num-filters-out`, `num-filters-in`). The weight matrix holds them
    side by side, sorted by dt and then by dh.
    """

    options_type = TimeHeightOptions
    layout = (
        *UPDATABLE_HEADER,
        Field("Model", Kind.FLAG),
        Field("ConvolutionModel", Kind.FLAG),
        Field("NumFiltersIn", Kind.INTEGER),
        Field("NumFiltersOut", Kind.INTEGER),
        Field("HeightIn", Kind.INTEGER),
        Field("HeightOut", Kind.INTEGER),
        Field("HeightSubsampleOut", Kind.INTEGER),
        Field("Offsets", Kind.INTEGER_PAIRS, name="pairs"),
        Field("RequiredTimeOffsets", Kind.INTEGERS),
        Field("/ConvolutionModel", Kind.FLAG),
        Field("LinearParams", Kind.MATRIX, name="weight"),
        Field("BiasParams", Kind.VECTOR, name="bias"),
        Field("MaxMemoryMb", Kind.REAL),
        Field("UseNaturalGradient", Kind.BOOLEAN),
        Field("NumMinibatchesHistory", Kind.REAL),
        Field("AlphaInOut", Kind.REAL, name="alpha_in"),
        Field("", Kind.REAL, name="alpha_out"),
        Field("RankInOut", Kind.INTEGER, name="rank_in"),
        Field("", Kind.INTEGER, name="rank_out"),
    )
    examples = (
        "num-filters-in=2 num-filters-out=12 height-in=6 height-out=3 height-subsample-out=2 "
        "time-offsets=-1,0,1 height-offsets=-1,0,1 max-change=0.75",
        "num-filters-in=8 num-filters-out=4 height-in=4 height-out=4 offsets=-3,0;0,-2;0,1;2,0 "
        "required-time-offsets=0,2 use-natural-gradient=false",
    )

    def __init__(self, options: TimeHeightOptions) -> None:
        super().__init__(
            options,
            input_dim=options.height_in * options.num_filters_in,
            output_dim=options.height_out * options.num_filters_out,
        )
        self.declare_weights(options.num_filters_out, options.patch_size)
        lowest = min(height for _, height in options.pairs)
        highest = max(height for _, height in options.pairs)
        self._heights = range(lowest, highest + 1)  # The height offsets, with any gaps filled.
        # The input height at which the last output has its offset 0.
        top = (options.height_out - 1) * options.height_subsample_out
        if highest < 0 or top + lowest >= options.height_in:
            raise InputError(f"some of height-out={options.height_out} would read only padding")
        # Zeros below and above the input. A negative number drops heights that nothing reads.
        self.padding = (-lowest, top + highest + 1 - options.height_in)

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        options = self.options
        return (
            {"height": options.height_in, "filters": options.num_filters_in},
            {"height": options.height_out, "filters": options.num_filters_out},
        )

    def initial_values(self) -> Mapping[str, Any]:
        options = self.options
        values = dict(super().initial_values())
        if options.matrix is None and options.bias_stddev is None:
            del values["bias"]  # It starts at zero.
        if options.init_unit:
            identity = torch.eye(options.num_filters_in)
            zeros = torch.zeros_like(identity)
            blocks = [identity if pair == (0, 0) else zeros for pair in options.pairs]
            values["weight"] = torch.cat(blocks, dim=1)
        return values

    def splice(self) -> Splice:
        return Splice(offsets=self.options.times, required=self.options.required_time_offsets)

    def forward(self, spliced: Tensor) -> Tensor:
        options = self.options
        volume = spliced.reshape(-1, len(options.times), options.height_in, options.num_filters_in)
        volume = functional.pad(volume, (0, 0, *self.padding))
        # To `convolve`, time is x, height is y and the input filters are z, in one channel.
        motion = Motion(step=(1, options.height_subsample_out, 1), padding=(0, 0, 0))
        output = convolve(volume[:, :, None], self.filters()[:, None], self.bias, motion)
        return output.reshape(*spliced.shape[:-1], self.output_dim)

    def forward_pieces(self, pieces: Sequence[Piece]) -> Tensor:
        """Move the filters along time where the pieces allow it, which saves splicing them."""
        options = self.options
        taps = as_taps(pieces) if len(pieces) == len(options.times) else None
        below, above = self.padding
        if taps is None or self.has_hooks or below < max(above, 0):
            return super().forward_pieces(pieces)
        frames, sequences, _ = taps.frames.shape
        # To torch, this is one volume (time, sequences, height), with its channels last.
        volume = taps.frames.reshape(1, frames, sequences, options.height_in, -1).movedim(4, 1)
        output = functional.conv3d(
            volume,
            self.filters().movedim(3, 1)[:, :, :, None],
            self.bias,
            stride=(taps.stride, 1, options.height_subsample_out),
            padding=(0, 0, below),
            dilation=(taps.dilation, 1, 1),
        )
        rows = output.squeeze(0).movedim(0, 3)[:, :, : options.height_out].flatten(2)
        return rows.to(self.weight.dtype).contiguous()

    def filters(self) -> Tensor:
        """Return the weight as (filters out, times, heights, filters in).

        It is zero at the (time, height) offsets that are not used.
        """
        options = self.options
        shape = (options.num_filters_out, len(options.times), len(self._heights), -1)
        if len(options.pairs) == len(options.times) * len(self._heights):
            return self.weight.view(shape)
        blocks = self.weight.chunk(len(options.pairs), dim=1)
        block_at = dict(zip(options.pairs, blocks, strict=True))
        zeros = torch.zeros_like(blocks[0])
        grid = itertools.product(options.times, self._heights)
        return torch.cat([block_at.get(pair, zeros) for pair in grid], dim=1).view(shape)

    def natural_gradient(self) -> NaturalGradientOptions | None:
        options = self.options
        if not options.use_natural_gradient:
            return None
        history = options.num_minibatches_history
        return NaturalGradientOptions(
            input=FisherOptions(options.rank_in, options.alpha_in, minibatches_history=history),
            output=FisherOptions(options.rank_out, options.alpha_out, minibatches_history=history),
            from_rows=False,
        )

    @classmethod
    def from_record(cls, record: Record) -> Self:
        offsets = ";".join(f"{time},{height}" for time, height in record["pairs"])
        return super().from_record(record | {"offsets": offsets})

    def to_record(self) -> Record:
        return super().to_record() | {"pairs": self.options.pairs}
