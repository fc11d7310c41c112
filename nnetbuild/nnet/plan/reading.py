"""Evaluating one part of a descriptor at some frames."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.frames import Frames, Piece, as_array, join, shifted, simplified
from nnetbuild.nnet.graph.availability import Availability, Summand, plain_summands
from nnetbuild.nnet.plan.selection import Selection


def summands_of(part: Part, frames: Frames, availability: Availability | None) -> list[Summand]:
    """Return what a part adds up at `frames`. Only a part with choices needs `availability`."""
    if availability and part.choices:
        return list(availability.summands(part, as_array(frames)))
    return plain_summands(part)


def frames_read(term: Term, frames: Frames, where: Array | None) -> Frames:
    """Return the frame of the term's node for each of `frames` that the mask `where` keeps."""
    if where is not None:
        frames = simplified(as_array(frames)[where])
    if term.pinned or term.rounds:
        return simplified(term.frame(as_array(frames)))
    return shifted(frames, term.offset)


class _Addend(NamedTuple):
    """`scale` times some frames of the value `name` or, for a constant, times one."""

    name: str
    source: Selection | None  # None for a constant.
    scale: float
    target: Selection | None  # The frames of the sum that it is added to. None stands for all.

    @property
    def is_unscaled_term(self) -> bool:
        return self.source is not None and self.scale == 1


class PartReader:
    """Adds up the summands of one part, of dimension `dim`, at `frames`.

    `sources` names the values that it reads.
    """

    def __init__(
        self, summands: Sequence[Summand], dim: int, frames: Frames, held: Mapping[str, Frames]
    ) -> None:
        self._num_frames = len(frames)
        self._dim = dim
        addends = [_addend(summand, frames, held) for summand in summands]
        self.sources = [addend.name for addend in addends if addend.source]
        # Adding scales for free, so a term that needs no scaling goes first.
        self._addends = sorted(addends, key=lambda addend: not addend.is_unscaled_term)

    def read(self, values: Mapping[str, Tensor], like: Tensor) -> Piece:
        """Return the sum, (frames, sequences, dim). A lone unscaled term is not copied."""
        total: Tensor | None = None
        for name, source, scale, target in self._addends:
            if source:
                piece = source.pick(values[name])
                if len(self._addends) == 1 and scale == 1 and not target:
                    return piece
                rows = target.spread(join([piece])) if target else join([piece])
            else:
                ones = target.mask(like) if target else like.new_ones(self._num_frames)
                rows = ones[:, None, None].expand(-1, like.shape[1], self._dim)
            if total is None:
                total = rows if scale == 1 else rows * scale
            else:
                total = torch.add(total, rows, alpha=scale)
        if total is None:
            total = like.new_zeros(self._num_frames, like.shape[1], self._dim)
        return Piece(total)


def _addend(summand: Summand, frames: Frames, held: Mapping[str, Frames]) -> _Addend:
    value, where = summand
    target = None if where is None else Selection(range(len(frames)), np.flatnonzero(where))
    if isinstance(value, Term):
        source = Selection(held[value.node], frames_read(value, frames, where))
        return _Addend(value.node, source, value.scale, target)
    return _Addend(name="", source=None, scale=value, target=target)


def sources_of(readers: Sequence[PartReader | None]) -> list[str]:
    """Return the names of the values that the readers read, once for each time that they do."""
    return [source for reader in readers if reader for source in reader.sources]
