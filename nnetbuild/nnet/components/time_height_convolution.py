"""The convolution of Kaldi's current recipes, over time and height."""

from collections.abc import Mapping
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
    UpdatableComponent,
    UpdatableOptions,
)
from nnetbuild.settings import parse_scalar, setting


def _offsets(doc: str = "") -> Any:
    return setting((), doc, at_least=-MAX_CONTEXT, at_most=MAX_CONTEXT)


@dataclass(kw_only=True)
class TimeHeightOptions(UpdatableOptions):
    num_filters_in: int = dimension()
    num_filters_out: int = dimension()
    height_in: int = dimension()
    height_out: int = dimension()
    height_subsample_out: int = dimension(1, doc="The step along height")
    time_offsets: tuple[int, ...] = _offsets()
    height_offsets: tuple[int, ...] = _offsets("Heights outside the input are zeros")
    offsets: str = setting("", "In place of those two, any time,height pairs: -1,0;0,-1;0,1")
    required_time_offsets: tuple[int, ...] = _offsets("Others are zeros if missing. Default: all")
    bias_stddev: float | None = setting(None, "Default: 0", at_least=0)
    init_unit: bool = setting(False, "Start as the identity")
    max_memory_mb: float = setting(200.0, "Stored for Kaldi's tools", above=0)
    use_natural_gradient: bool = setting(True)
    rank_in: int = setting(-1, "Default: min(80, half the patch size)", at_least=1)
    rank_out: int = setting(-1, "Default: min(80, half of num-filters-out)", at_least=1)
    alpha_in: float = setting(4.0, at_least=0)
    alpha_out: float = setting(4.0, at_least=0)
    num_minibatches_history: float = setting(4.0, above=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        grid = [(time, height) for time in self.time_offsets for height in self.height_offsets]
        if bool(self.offsets) == bool(grid) or (
            self.offsets and self.time_offsets + self.height_offsets
        ):
            raise InputError("give time-offsets= and height-offsets=, or else offsets=")
        self.pairs = sorted(grid or map(_pair, self.offsets.split(";")))
        self.times = sorted({time for time, _ in self.pairs})
        self.required_time_offsets = tuple(sorted(set(self.required_time_offsets or self.times)))
        if len(set(self.pairs)) < len(self.pairs):
            raise InputError("an offset is repeated")
        if not set(self.required_time_offsets) <= set(self.times):
            raise InputError("required-time-offsets must be among the time offsets")
        if self.init_unit and (
            self.num_filters_in != self.num_filters_out or (0, 0) not in self.pairs
        ):
            raise InputError("init-unit needs the offset 0,0 and as many filters out as in")
        if self.rank_in < 0:
            self.rank_in = min(80, (self.num_filters_in * len(self.pairs) + 2) // 2)
        if self.rank_out < 0:
            self.rank_out = min(80, (self.num_filters_out + 1) // 2)


def _pair(text: str) -> tuple[int, int]:
    numbers = [parse_scalar(number.strip(), int, "each offset") for number in text.split(",")]
    if len(numbers) != 2 or max(map(abs, numbers)) > MAX_CONTEXT:
        raise InputError(
            f"offsets takes time,height pairs up to {MAX_CONTEXT:,}, not {quoted(text)}"
        )
    return numbers[0], numbers[1]


@register
class TimeHeightConvolutionComponent(UpdatableComponent[TimeHeightOptions]):
    """Filters that move along time and height. Rows are (height, filters), in and out."""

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
        input_dim = options.height_in * options.num_filters_in
        super().__init__(options, input_dim, options.height_out * options.num_filters_out)
        self.declare_weights(options.num_filters_out, options.num_filters_in * len(options.pairs))
        heights = [height for _, height in options.pairs]
        self._heights = range(min(heights), max(heights) + 1)
        top = (options.height_out - 1) * options.height_subsample_out
        if self._heights[-1] < 0 or top + self._heights[0] >= options.height_in:
            raise InputError(f"some of height-out={options.height_out} would read only padding")
        self.padding = -self._heights[0], top + self._heights[-1] + 1 - options.height_in

    def shapes(self) -> tuple[Mapping[str, int], Mapping[str, int]]:
        options = self.options
        return (
            {"height": options.height_in, "filters": options.num_filters_in},
            {"height": options.height_out, "filters": options.num_filters_out},
        )

    def initial_values(self) -> Mapping[str, Any]:
        options, values = self.options, dict(super().initial_values())
        if options.matrix is None and options.bias_stddev is None:
            del values["bias"]
        if options.init_unit:
            blocks = [torch.eye(options.num_filters_in) * (p == (0, 0)) for p in options.pairs]
            values["weight"] = torch.cat(blocks, dim=1)
        return values

    def splice(self) -> Splice:
        return Splice(self.options.times, self.options.required_time_offsets)

    def forward(self, spliced: Tensor) -> Tensor:
        options = self.options
        volume = spliced.reshape(-1, len(options.times), options.height_in, options.num_filters_in)
        volume = functional.pad(volume, (0, 0, *self.padding))
        motion = Motion((1, options.height_subsample_out, 1), (0, 0, 0))
        output = convolve(volume[:, :, None], self.filters()[:, None], self.bias, motion)
        return output.reshape(*spliced.shape[:-1], self.output_dim)

    def filters(self) -> Tensor:
        """(filters out, times, heights, filters in), with zeros for offsets that are not used."""
        options = self.options
        shape = options.num_filters_out, len(options.times), len(self._heights), -1
        if len(options.pairs) == len(options.times) * len(self._heights):
            return self.weight.view(shape)
        blocks = dict(zip(options.pairs, self.weight.chunk(len(options.pairs), dim=1), strict=True))
        zeros = torch.zeros_like(blocks[options.pairs[0]])
        grid = [blocks.get((t, height), zeros) for t in options.times for height in self._heights]
        return torch.cat(grid, dim=1).view(shape)

    def natural_gradient(self) -> NaturalGradientOptions | None:
        options = self.options
        input_side, output_side = (
            FisherOptions(rank, alpha, minibatches_history=options.num_minibatches_history)
            for rank, alpha in (
                (options.rank_in, options.alpha_in),
                (options.rank_out, options.alpha_out),
            )
        )
        both = NaturalGradientOptions(input_side, output_side, from_rows=False)
        return both if options.use_natural_gradient else None

    @classmethod
    def from_record(cls, record: Record) -> Self:
        offsets = ";".join(f"{time},{height}" for time, height in record["pairs"])
        return super().from_record(record | {"offsets": offsets})

    def to_record(self) -> Record:
        return super().to_record() | {"pairs": self.options.pairs}
