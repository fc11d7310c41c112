"""Components that draw random masks in training: shared dropout, gate masks and SpecAugment."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.frames import Frames, Piece, as_tensor, join
from nnetbuild.settings import setting

_CONTINUOUS = Field("Continuous", Kind.FLAG, Presence.IF_SET, default=False)
_TEST_MODE = Field("TestMode", Kind.FLAG, Presence.IF_SET, default=False)

_SMALLEST_KEPT_PROPORTION = 1e-10  # Avoids dividing by zero when everything is dropped.
_LONGEST_KEPT_STRETCH = 2**31  # Frames. Keeps a sum of stretches within 64 bits.


@dataclass(kw_only=True)
class _MaskOptions:
    dropout_proportion: float = setting(0.5, at_least=0, at_most=1)
    continuous: bool = setting(False, "Scale by a uniform factor within 1 +- twice the proportion")
    test_mode: bool = setting(False, "Behave as in evaluation, even in training")


def _continuous_mask(uniform: Tensor, proportion: float) -> Tensor:
    """Map draws from [0, 1) to factors from 1 - 2 * proportion to 1 + 2 * proportion."""
    return 1 + 2 * proportion * (2 * uniform - 1)


@dataclass(kw_only=True)
class GeneralDropoutOptions(_MaskOptions):
    """The options of `GeneralDropoutComponent`."""

    dim: int = dimension()
    block_dim: int = dimension(0, doc="Units this far apart share their mask")
    time_period: int = dimension(
        0, at_least=0, doc="Frames that share a mask; 0 for the whole chunk"
    )
    specaugment_max_proportion: float = setting(
        0.0, "In place of dropout, zero a band of up to this share", at_least=0, at_most=1
    )
    specaugment_max_regions: int = setting(1, "Break the band up", at_least=1, at_most=100)

    def __post_init__(self) -> None:
        self.block_dim = block_size(self.block_dim, self.dim)
        if self.specaugment_max_proportion and self.continuous:
            raise InputError("specaugment-max-proportion cannot go with continuous=true")


@register
class GeneralDropoutComponent(Component[GeneralDropoutOptions]):
    """Applies dropout with one mask for a whole chunk, or for each `time-period` frames.

    Input and output have `dim` values. In training, with p the `dropout-proportion`, each unit is
    multiplied by 0 with probability p, and otherwise by 1 / (1 - p). With `continuous=true`, the
    factor is uniform between 1 - 2p and 1 + 2p. With `specaugment-max-proportion`, a random band of
    units is set to 0 and the rest are not scaled. Evaluation passes the input on unchanged.
    """

    options_type = GeneralDropoutOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("BlockDim", Kind.INTEGER),
        Field("TimePeriod", Kind.INTEGER),
        Field("DropoutProportion", Kind.REAL),
        Field(
            "SpecAugmentMaxProportion",
            Kind.REAL,
            Presence.IF_SET,
            name="specaugment_max_proportion",
        ),
        Field("SpecAugmentMaxRegions", Kind.INTEGER, Presence.IF_SET, 1, "specaugment_max_regions"),
        _TEST_MODE,
        _CONTINUOUS,
    )
    examples = (
        "dim=6 dropout-proportion=0.25 continuous=true",
        "dim=6 block-dim=3 time-period=2",
        "dim=12 specaugment-max-proportion=0.5 specaugment-max-regions=3",
    )

    def __init__(self, options: GeneralDropoutOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    @property
    def is_random(self) -> bool:
        options = self.options
        drops = options.dropout_proportion or options.specaugment_max_proportion
        return self.training and not options.test_mode and bool(drops)

    def can_share(self, slice_dim: int) -> bool:
        return True

    def forward_at(self, pieces: Sequence[Piece], frames: Frames) -> Tensor:
        output: Tensor = self(join(pieces), frames=frames)
        return output

    def forward(self, rows: Tensor, frames: Frames | None = None) -> Tensor:
        if frames is None:  # Each row is a sequence of its own.
            one_frame = rows.reshape(1, -1, rows.shape[-1])
            return self.forward(one_frame, range(1)).view(rows.shape)
        if not self.is_random:
            return rows
        period = self.options.time_period
        first_period = int(frames[0]) // period if period else 0
        last_period = int(frames[-1]) // period if period else 0
        masks = self.masks(rows, last_period - first_period + 1)
        if last_period > first_period:
            mask_of_frame = as_tensor(frames, rows.device) // period - first_period
            masks = masks.index_select(0, mask_of_frame)
        return rows * masks

    def masks(self, like: Tensor, count: int) -> Tensor:
        """Draw masks, (count, sequences, dim), for values `like`, (frames, sequences, dim)."""
        options = self.options
        shape = (count, like.shape[1], options.block_dim)
        if options.specaugment_max_proportion:
            block_masks = self._band_masks(shape, like.device)
        else:
            block_masks = self._dropout_masks(shape, like.device)
        blocks = self.input_dim // options.block_dim
        return block_masks.repeat(1, 1, blocks).to(like.dtype)

    def _dropout_masks(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        proportion = self.options.dropout_proportion
        uniform = torch.rand(shape, device=device)
        if self.options.continuous:
            return _continuous_mask(uniform, proportion)
        return (uniform >= proportion) / max(1 - proportion, _SMALLEST_KEPT_PROPORTION)

    def _band_masks(self, shape: tuple[int, int, int], device: torch.device) -> Tensor:
        """Draw SpecAugment's frequency masks, which are False in a band that may wrap around."""
        count, sequences, num_bins = shape
        bins = torch.arange(num_bins, device=device)

        def draw_below(limit: int) -> Tensor:
            return torch.randint(limit, (count, sequences, 1), device=device)

        widest = int(num_bins * self.options.specaugment_max_proportion + 0.5)
        band_start = draw_below(num_bins)
        band_width = draw_below(widest + 1)
        is_kept = (bins - band_start) % num_bins >= band_width

        # Mirroring a random half of the bins may cut the band in two, and keeps its total width.
        half = num_bins // 2
        for _ in range(self.options.specaugment_max_regions - 1):
            start = draw_below(num_bins)
            distance = (bins - start) % num_bins
            mirrored = torch.where(distance <= half, half - distance, distance)
            is_kept = is_kept.gather(2, (start + mirrored) % num_bins)
        return is_kept


@dataclass(kw_only=True)
class DropoutMaskOptions(_MaskOptions):
    """The options of `DropoutMaskComponent`."""

    output_dim: int = dimension()


@register
class DropoutMaskComponent(Component[DropoutMaskOptions]):
    """Gives a dropout mask of `output-dim` values for each frame, for the gates of an LSTM.

    It reads no input. In training, with p the `dropout-proportion`, each value is 0 with
    probability p, and otherwise 1. With two or three values, the first two (the input gate and the
    forget gate) are never 0 together while p is below 0.5. With `continuous=true`, each value is
    uniform between 1 - 2p and 1 + 2p. Evaluation gives the mean: 1 - p, or 1 if continuous.
    """

    options_type = DropoutMaskOptions
    layout = (
        Field("OutputDim", Kind.INTEGER),
        Field("DropoutProportion", Kind.REAL),
        Field("TestMode", Kind.BOOLEAN, Presence.NEWER),
        _CONTINUOUS,
    )
    examples = ("output-dim=3 dropout-proportion=0.25", "output-dim=4 continuous=true")

    def __init__(self, options: DropoutMaskOptions) -> None:
        super().__init__(options, 0, options.output_dim)

    @property
    def is_random(self) -> bool:
        return self.training and not self.options.test_mode and self.options.dropout_proportion > 0

    def forward(self, rows: Tensor) -> Tensor:
        shape = (*rows.shape[:-1], self.output_dim)
        proportion = self.options.dropout_proportion
        if not self.is_random:
            return rows.new_full(shape, 1 if self.options.continuous else 1 - proportion)
        uniform = torch.rand(shape, device=rows.device)
        if self.options.continuous:
            return _continuous_mask(uniform, proportion).to(rows.dtype)
        if self.output_dim in (2, 3):  # Where one gate's draw is low, the other's is high.
            uniform[..., 1] = 1 - uniform[..., 0]
        return (uniform >= proportion).to(rows.dtype)


@dataclass(kw_only=True)
class TimeMaskOptions:
    """The options of `SpecAugmentTimeMaskComponent`."""

    dim: int = dimension()
    zeroed_proportion: float = setting(0.25, at_least=0, below=1)
    time_mask_max_frames: int = dimension(10)
    test_mode: bool = setting(False, "Mask nothing, even in training")


@register
class SpecAugmentTimeMaskComponent(Component[TimeMaskOptions]):
    """Sets random stretches of frames to 0 in training: the time masking of SpecAugment.

    Input and output have `dim` values. Each stretch has from 1 to `time-mask-max-frames` frames,
    and together they cover about `zeroed-proportion` of a sequence. The other frames are not
    scaled. Evaluation passes the input on unchanged.
    """

    options_type = TimeMaskOptions
    layout = (
        Field("Dim", Kind.INTEGER),
        Field("ZeroedProportion", Kind.REAL),
        Field("TimeMaskMaxFrames", Kind.INTEGER),
        _TEST_MODE,
    )
    examples = ("dim=6 zeroed-proportion=0.2 time-mask-max-frames=3",)

    def __init__(self, options: TimeMaskOptions) -> None:
        super().__init__(options, options.dim, options.dim)

    @property
    def is_random(self) -> bool:
        return self.training and not self.options.test_mode and self.options.zeroed_proportion > 0

    def forward(self, frames: Tensor) -> Tensor:
        """Return `frames`, (frames, sequences, dim), with a new mask on each sequence."""
        if not self.is_random:
            return frames
        is_kept = self._draw_kept_frames(frames.shape[1], len(frames), frames.device)
        return frames * is_kept.T[..., None].to(frames.dtype)

    def _draw_kept_frames(self, sequences: int, length: int, device: torch.device) -> Tensor:
        """Return whether each frame is kept, (sequences, length)."""
        proportion = self.options.zeroed_proportion
        longest_zeroed = self.options.time_mask_max_frames
        longest_kept = int(longest_zeroed * (1 - proportion) / proportion)
        longest_kept = min(max(1, longest_kept), _LONGEST_KEPT_STRETCH)

        # Kept and zeroed stretches alternate. Each has a frame at least, so `length` pairs suffice.
        kept_lengths = torch.randint(1, longest_kept + 1, (sequences, length), device=device)
        zeroed_lengths = torch.randint(1, longest_zeroed + 1, (sequences, length), device=device)
        starts_kept = torch.rand(sequences, device=device) >= proportion
        kept_lengths[:, 0] *= starts_kept

        stretch_ends = torch.stack([kept_lengths, zeroed_lengths], dim=2).flatten(1).cumsum(1)
        times = torch.arange(length, device=device).repeat(sequences, 1)
        stretch_of_frame = torch.searchsorted(stretch_ends, times, right=True)
        return stretch_of_frame % 2 == 0
