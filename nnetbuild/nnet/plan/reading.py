"""Evaluating one part of a descriptor at some frames."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from nnetbuild.config.descriptors import Part, Term
from nnetbuild.nnet.graph.availability import Availability, Summand, plain_summands
from nnetbuild.nnet.graph.frames import (
    Frames,
    Piece,
    Selection,
    as_array,
    join,
    read_by,
    simplified,
)


def summands_of(part: Part, frames: Frames, availability: Availability | None) -> list[Summand]:
    if availability and part.choices:
        return list(availability.summands(part, as_array(frames)))
    return plain_summands(part)


def frames_read(summand: Summand, term: Term, frames: Frames) -> Frames:
    if summand.where is not None:
        frames = simplified(as_array(frames)[summand.where])
    return read_by(term, frames)


class PartReader:
    def __init__(
        self, summands: Sequence[Summand], dim: int, frames: Frames, held: Mapping[str, Frames]
    ) -> None:
        self._shape = len(frames), dim
        self._summands = []
        self.sources = []
        for summand in summands:
            value, where = summand
            source = place = None
            if isinstance(value, Term):
                source = Selection(held[value.node], frames_read(summand, value, frames))
                self.sources.append(value.node)
            if where is not None:
                place = Selection(range(len(frames)), np.flatnonzero(where))
            self._summands.append((value, source, place))
        # Adding scales for free, so a term that needs no scaling goes first.
        self._summands.sort(key=lambda summand: getattr(summand[0], "scale", 0) != 1)

    def read(self, values: Mapping[str, Tensor], like: Tensor) -> Piece:
        """Constants get the number of sequences, the type and the device of `like`."""
        length, dim = self._shape
        total: Tensor | None = None
        for value, source, place in self._summands:
            if source and isinstance(value, Term):
                piece, scale = source.pick(values[value.node]), value.scale
                if len(self._summands) == 1 and scale == 1 and not place:
                    return piece
                addend = place.spread(join([piece])) if place else join([piece])
            else:
                ones = place.mask(like) if place else like.new_ones(length)
                addend = ones[:, None, None].expand(-1, like.shape[1], dim)
                scale = 0.0 if isinstance(value, Term) else value
            if total is None:
                total = addend if scale == 1 else addend * scale
            else:
                total = torch.add(total, addend, alpha=scale)
        return Piece(like.new_zeros(length, like.shape[1], dim) if total is None else total)
