"""Random masks that are shared across time, or that stand alone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from nnetbuild.config.options import dimension
from nnetbuild.errors import InputError
from nnetbuild.nnet.components.base import Component, block_size, register
from nnetbuild.nnet.components.layout import Field, Kind, Presence
from nnetbuild.nnet.graph.frames import Frames, Piece, as_tensor, join
from nnetbuild.settings import setting

_CONTINUOUS = Field("Continuous", Kind.FLAG, Presence.IF_SET, default=False)
_TEST_MODE = Field("TestMode", Kind.FLAG, Presence.IF_SET, default=False)


@dataclass(kw_only=True)
class _MaskOptions:
    dropout_proportion: float = setting(0.5, at_least=0, at_most=1)
    continuous: bool = setting(False, "Scale by a uniform factor within 1 +- twice the proportion")
    test_mode: bool = setting(False, "Behave as in evaluation, even in training")


def _continuous_mask(uniform: Tensor, proportion: float) -> Tensor:
    return 1 + 2 * proportion * (2 * uniform - 1)


@dataclass(kw_only=True)
class GeneralDropoutOptions(_MaskOptions):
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
    """Dropout with one mask for all frames of a chunk. Evaluation passes its input unchanged."""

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

    def forward(self, rows: Tensor) -> Tensor:
        return self.forward_at([Piece(rows.reshape(1, -1, rows.shape[-1]))], range(1)).view(
            rows.shape
        )

    def forward_at(self, pieces: Sequence[Piece], frames: Frames) -> Tensor:
        values, period = join(pieces), self.options.time_period
        if not self.is_random:
            return values
        first, last = (int(frames[end]) // period if period else 0 for end in (0, -1))
        masks = self.masks(values, last - first + 1)
        if last > first:
            masks = masks.index_select(0, as_tensor(frames, values.device) // period - first)
        return values * masks

    def masks(self, like: Tensor, count: int) -> Tensor:
        """New ones, (count, sequences, dim)."""
        blocks = self.input_dim // self.options.block_dim
        return self._block_masks(like, count).repeat(1, 1, blocks).to(like.dtype)

    def _block_masks(self, like: Tensor, count: int) -> Tensor:
        options, size = self.options, self.options.block_dim
        shape, proportion = (count, like.shape[1], 1), options.dropout_proportion
        if not options.specaugment_max_proportion:
            uniform = torch.rand(*shape[:2], size, device=like.device)
            if options.continuous:
                return _continuous_mask(uniform, proportion)
            return (uniform >= proportion) / max(1 - proportion, 1e-10)

        def around_a_random_bin() -> tuple[Tensor, Tensor]:
            start = torch.randint(size, shape, device=like.device)
            return start, (torch.arange(size, device=like.device) - start) % size

        widest = int(size * options.specaugment_max_proportion + 0.5)
        kept = around_a_random_bin()[1] >= torch.randint(widest + 1, shape, device=like.device)
        for _ in range(options.specaugment_max_regions - 1):  # Mirror a random half of the bins.
            start, place = around_a_random_bin()
            mirrored = torch.where(place <= size // 2, size // 2 - place, place)
            kept = kept.gather(2, (start + mirrored) % size)
        return kept


@dataclass(kw_only=True)
class DropoutMaskOptions(_MaskOptions):
    output_dim: int = dimension()


@register
class DropoutMaskComponent(Component[DropoutMaskOptions]):
    """A dropout mask for each frame, from no input: for the gates of an LSTM.

    With two or three columns, the first two (input and forget gate) never drop together.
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
        shape, proportion = (*rows.shape[:-1], self.output_dim), self.options.dropout_proportion
        if not self.is_random:
            return rows.new_full(shape, 1 if self.options.continuous else 1 - proportion)
        uniform = torch.rand(shape, device=rows.device)
        if self.options.continuous:
            return _continuous_mask(uniform, proportion).to(rows.dtype)
        if self.output_dim in (2, 3):
            uniform[..., 1] = 1 - uniform[..., 0]
        return (uniform >= proportion).to(rows.dtype)


@dataclass(kw_only=True)
class TimeMaskOptions:
    dim: int = dimension()
    zeroed_proportion: float = setting(0.25, at_least=0, below=1)
    time_mask_max_frames: int = dimension(10)
    test_mode: bool = setting(False, "Mask nothing, even in training")


@register
class SpecAugmentTimeMaskComponent(Component[TimeMaskOptions]):
    """Zeroes random stretches of frames in training."""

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
        """`frames` is (time, sequences, dim)."""
        if not self.is_random:
            return frames
        share, longest = self.options.zeroed_proportion, self.options.time_mask_max_frames
        length, sequences, device = len(frames), frames.shape[1], frames.device
        # Kept and zeroed stretches alternate. Each has a frame at least, so `length` pairs suffice.
        kept, zeroed = (
            torch.randint(1, most + 1, (sequences, length), device=device)
            for most in (min(max(1, int(longest * (1 - share) / share)), 2**31), longest)
        )
        kept[:, 0] *= torch.rand(sequences, device=device) >= share
        ends = torch.stack([kept, zeroed], dim=2).flatten(1).cumsum(1)
        times = torch.arange(length, device=device).repeat(sequences, 1)
        is_kept = torch.searchsorted(ends, times, right=True) % 2 == 0
        return frames * is_kept.T[..., None].to(frames.dtype)
