"""What the two passes of an LSTM over a sequence share. `lstm_sequence` explains the terms."""

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from nnetbuild.nnet.components.backprop_truncation import BackpropTruncationComponent
from nnetbuild.nnet.components.lstm import LstmNonlinearityComponent

Rows = TypeVar("Rows", bound=tuple[Any, ...])


class LstmWiring(NamedTuple):
    """The components and weights around one LSTM recurrence.

    The two matrices are detached: the caller gives them their gradients.
    """

    cell: LstmNonlinearityComponent
    truncation: BackpropTruncationComponent
    frames: Tensor  # The frames' true numbers, by which the truncation has its boundaries.
    lag: int
    feedback: Tensor  # (4 * cells, state_dim)
    projection: Tensor | None  # (projection_dim, cells). Its first rows give the state.
    is_trained: bool  # Whether a backward pass may follow.


def in_rounds(all_rows: Rows, round_size: int) -> list[Rows]:
    """Split each tensor of a named tuple into rounds of rows, and return each round's views."""
    views = [torch.split(tensor, round_size) for tensor in all_rows]
    return [type(all_rows)(*tensors) for tensors in zip(*views, strict=True)]
