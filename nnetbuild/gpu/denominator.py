"""The forward-backward pass over LF-MMI's denominator, in two kernels.

Every step is a sum over arcs, sorted into rows by one of their three ends:

    alpha[t + 1, target] = sum of probability * alpha[t, source] * likelihood[t, pdf]
    beta[t, source]      = sum of probability * beta[t + 1, target] * likelihood[t, pdf]
    posterior[t, pdf]    = likelihood[t, pdf] * sum of probability * alpha[t, source]
                                                                   * beta[t + 1, target]

One program takes one sequence through all its frames, in one direction, so programs never wait for
each other. Nothing is added atomically, so results repeat exactly.
"""

from typing import NamedTuple, Self

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.gpu.annotations import Pointer, Values
from nnetbuild.gpu.launching import launch
from nnetbuild.parallel.devices import uploaded

_TILE = tl.constexpr(2048)  # The arcs, or states, that a program takes at a time.
_WARPS = 16
# Most rows have a few arcs and some have thousands, so there are two shapes of tile.
_LONGEST_SHORT_ROW = 32
_SHORT_WIDTH = tl.constexpr(4)
_LONG_WIDTH = tl.constexpr(128)


class ArcRows(NamedTuple):
    """A graph's arcs, sorted into rows in one or more ways. The first axis is the way."""

    rows: Tensor  # (ways, rows, 3): its number, first arc and count of arcs. The longest first.
    num_long_rows: Tensor  # (ways,)
    others: Tensor  # (ways, arcs, 2): the two ends of each arc that are not its row.
    probabilities: Tensor  # (ways, arcs)

    @classmethod
    def of(
        cls,
        ways: list[tuple[Array, Array, Array]],
        probabilities: Array,
        num_rows: int,
        device: torch.device,
    ) -> Self:
        """Sort the arcs in each of the `ways`, which gives their rows and their two other ends."""
        tables = []
        for row_of_arc, *others in ways:
            counts = np.bincount(row_of_arc, minlength=num_rows)
            rows = np.column_stack([np.arange(num_rows), counts.cumsum() - counts, counts])
            by_row = np.argsort(row_of_arc, kind="stable")
            table = (
                rows[np.argsort(-counts, kind="stable")].astype(np.int32),
                (counts > _LONGEST_SHORT_ROW).sum(dtype=np.int32),
                np.column_stack(others)[by_row].astype(np.int32),
                probabilities[by_row].astype(np.float32),
            )
            tables.append(table)
        return cls(*(uploaded(np.stack(parts), device) for parts in zip(*tables, strict=True)))


class DenominatorRows(NamedTuple):
    """A denominator graph, as the kernels read it."""

    initial: Tensor  # (states,)
    by_state: ArcRows  # By target, and by source.
    by_pdf: ArcRows

    @classmethod
    def of(
        cls, arcs: Array, sources: Array, initial: Array, num_pdfs: int, device: torch.device
    ) -> Self:
        """Convert the arcs of an FST whose inputs are pdfs plus one."""
        targets, pdfs = arcs["target"], arcs["input"] - 1
        probabilities = np.exp(-arcs["cost"].astype(np.float64))
        directions = [(targets, sources, pdfs), (sources, targets, pdfs)]
        return cls(
            initial=uploaded(initial.astype(np.float32), device),
            by_state=ArcRows.of(directions, probabilities, len(initial), device),
            by_pdf=ArcRows.of([(pdfs, sources, targets)], probabilities, num_pdfs, device),
        )


def scales_and_posteriors(
    graph: DenominatorRows, likelihoods: Tensor, lengths: Tensor, leak: float
) -> tuple[Tensor, Tensor]:
    """Return what each frame's alphas were divided by, and the posteriors up to a factor.

    `likelihoods` and the posteriors are (frames, sequences, pdfs), and the scales are
    (frames, sequences). Beyond a sequence's length, they mean nothing, but are positive.
    """
    frames, sequences, num_pdfs = likelihoods.shape
    num_states = len(graph.initial)
    sizes = frames, sequences, num_states, num_pdfs
    likelihoods = likelihoods.contiguous()
    # The alphas and the betas, by the frames that they cover. The last row is room for raw sums.
    history = likelihoods.new_empty(2, sequences, frames + 2, num_states)
    scales = likelihoods.new_ones(frames, sequences)
    launch(
        _sweep,
        (sequences, 2),
        history,
        scales,
        likelihoods,
        lengths,
        graph.initial,
        float(leak),
        *graph.by_state,
        graph.by_state.probabilities.shape[1],
        *sizes,
        num_warps=_WARPS,
    )
    sums = torch.ones_like(likelihoods)
    grid = frames, sequences
    launch(_sum_by_pdf, grid, sums, history, lengths, *graph.by_pdf, *sizes, num_warps=_WARPS)
    return scales, sums.mul_(likelihoods)


@triton.jit(do_not_specialize=["frames", "sequences"])
def _sweep(
    history: Pointer,
    scales: Pointer,
    likelihoods: Pointer,
    lengths: Pointer,
    initial: Pointer,
    leak: Values,
    rows: Pointer,
    num_long_rows: Pointer,
    others: Pointer,
    probabilities: Pointer,
    num_arcs: Values,
    frames: Values,
    sequences: Values,
    num_states: Values,
    num_pdfs: Values,
) -> None:
    """Compute one sequence's alphas, in direction 0, or its betas."""
    sequence = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1).to(tl.int64)
    is_forward = direction == 0
    length = tl.load(lengths + sequence)
    rows += direction * num_states * 3
    others += direction * num_arcs * 2
    probabilities += direction * num_arcs
    num_long = tl.load(num_long_rows + direction)
    values = history + (direction * sequences + sequence) * (frames + 2) * num_states
    sums = values + (frames + 1) * num_states

    for first in range(0, num_states, _TILE):
        state = first + tl.arange(0, _TILE)
        start = (1 + leak) * tl.load(initial + state, state < num_states, 0.0)
        tl.store(values + state, tl.where(is_forward, start, 1.0), state < num_states)
    for step in range(length):
        tl.debug_barrier()  # Each part reads what other threads wrote in the part before.
        place = tl.where(is_forward, step, length - 1 - step) * sequences + sequence
        of_frame = likelihoods + place * num_pdfs
        _sum_rows(sums, values, of_frame, rows, others, probabilities, num_long, num_states)
        tl.debug_barrier()
        values += num_states
        scale = _rescale(values, sums, initial, leak, num_states, is_forward)
        tl.store(scales + place, scale, is_forward)


@triton.jit
def _rescale(
    values: Pointer,
    sums: Pointer,
    initial: Pointer,
    leak: Values,
    num_states: Values,
    is_forward: Values,
) -> Values:
    """Write the sums over their total, with the leak added, and return that total."""
    totals = tl.zeros((_TILE,), tl.float32)
    weighted = tl.zeros((_TILE,), tl.float32)
    for first in range(0, num_states, _TILE):
        state = first + tl.arange(0, _TILE)
        some = tl.load(sums + state, state < num_states, 0.0)
        totals += some
        weighted += some * tl.load(initial + state, state < num_states, 0.0)
    total = tl.sum(totals, 0)
    leaked_backward = tl.sum(weighted, 0) / total
    for first in range(0, num_states, _TILE):
        state = first + tl.arange(0, _TILE)
        is_state = state < num_states
        leaked = tl.where(is_forward, tl.load(initial + state, is_state, 0.0), leaked_backward)
        share = tl.load(sums + state, is_state, 0.0) / total
        tl.store(values + state, share + leak * leaked, is_state)
    return total


@triton.jit(do_not_specialize=["frames", "sequences"])
def _sum_by_pdf(
    sums: Pointer,
    history: Pointer,
    lengths: Pointer,
    rows: Pointer,
    num_long_rows: Pointer,
    others: Pointer,
    probabilities: Pointer,
    frames: Values,
    sequences: Values,
    num_states: Values,
    num_pdfs: Values,
) -> None:
    """Compute the sums in the posteriors of one frame of one sequence."""
    frame = tl.program_id(0).to(tl.int64)
    sequence = tl.program_id(1).to(tl.int64)
    frames_after = tl.load(lengths + sequence) - 1 - frame
    if frames_after >= 0:
        alphas = history + (sequence * (frames + 2) + frame) * num_states
        betas = history + ((sequences + sequence) * (frames + 2) + frames_after) * num_states
        own = sums + (frame * sequences + sequence) * num_pdfs
        _sum_rows(own, alphas, betas, rows, others, probabilities, tl.load(num_long_rows), num_pdfs)


@triton.jit
def _sum_rows(
    sums: Pointer,
    left: Pointer,
    right: Pointer,
    rows: Pointer,
    others: Pointer,
    probabilities: Pointer,
    num_long: Values,
    num_rows: Values,
) -> None:
    """Write each row's sum of probability * left * right, which the arc's other ends index."""
    _sum_tiles(sums, left, right, rows, others, probabilities, 0, num_long, _LONG_WIDTH)
    _sum_tiles(sums, left, right, rows, others, probabilities, num_long, num_rows, _SHORT_WIDTH)


@triton.jit
def _sum_tiles(
    sums: Pointer,
    left: Pointer,
    right: Pointer,
    rows: Pointer,
    others: Pointer,
    probabilities: Pointer,
    begin: Values,
    end: Values,
    width: tl.constexpr,
) -> None:
    """As `_sum_rows`, for the rows from `begin` up to `end`, and `width` arcs of each at a time."""
    height: tl.constexpr = _TILE // width
    for top in range(begin, end, height):
        row = top + tl.arange(0, height)
        first_arc = tl.load(rows + 3 * row + 1, row < end, 0)
        count = tl.load(rows + 3 * row + 2, row < end, 0)
        terms = tl.zeros((height, width), tl.float32)
        for done in range(0, tl.load(rows + 3 * top + 2), width):
            column = done + tl.arange(0, width)[None, :]
            is_arc = column < count[:, None]
            arc = first_arc[:, None] + column
            of_left = tl.load(left + tl.load(others + 2 * arc, is_arc, 0), is_arc, 0.0)
            of_right = tl.load(right + tl.load(others + 2 * arc + 1, is_arc, 0), is_arc, 0.0)
            terms += tl.load(probabilities + arc, is_arc, 0.0) * of_left * of_right
        tl.store(sums + tl.load(rows + 3 * row, row < end, 0), tl.sum(terms, 1), row < end)
