"""A fixed reordering of the dimensions."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from nnetbuild.errors import InputError
from nnetbuild.io.reader import Reader
from nnetbuild.nnet.components.base import Component, register
from nnetbuild.nnet.components.layout import Field, Kind
from nnetbuild.settings import setting


@dataclass(kw_only=True)
class PermuteOptions:
    """The options of `PermuteComponent`."""

    column_map: tuple[int, ...] = setting(doc="For each output, the input that it copies, from 0")

    def __post_init__(self) -> None:
        dim = len(self.column_map)
        needed = set(range(max(dim, 1)))  # An empty map is refused too.
        if missing := needed.difference(self.column_map):
            raise InputError(
                f"column-map must hold each number from 0 to {dim - 1} once, "
                f"but lacks {min(missing)}"
            )


def _read_column_map(reader: Reader) -> tuple[int, ...]:
    """Read the map as Kaldi writes it, which is as integers or, in early files, as floats."""
    holds_floats = reader.binary and reader.peek(1) == b"F"
    if not holds_floats:
        return tuple(reader.packed_integers().tolist())
    # Whatever the last float is, Kaldi takes it to be the last column.
    columns = np.nan_to_num(reader.vector(), nan=-1).tolist()
    return (*map(round, columns[:-1]), len(columns) - 1)


@register
class PermuteComponent(Component[PermuteOptions]):
    """Reorders the values of a row: `y[i] = x[column-map[i]]`.

    Input and output have as many values as `column-map` has entries.
    """

    options_type = PermuteOptions
    layout = (Field("ColumnMap", Kind.INTEGERS, read=_read_column_map),)
    examples = ("column-map=2,0,3,1,4",)

    columns: Tensor

    def __init__(self, options: PermuteOptions) -> None:
        super().__init__(options, len(options.column_map), len(options.column_map))
        self.register_buffer("columns", torch.tensor(options.column_map), persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        # Much faster than index_select along the last axis.
        return rows.gather(-1, self.columns.expand(rows.shape))
