"""The forward-backward pass over LF-MMI's numerators, in two kernels.

A minibatch's graphs are laid end to end, with one numbering of states and of arcs. The sums are of
logarithms in double precision, since a numerator has no leak to keep its paths within range.
"""

from collections.abc import Sequence

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.gpu.annotations import Pointer, Values
from nnetbuild.gpu.launching import launch
from nnetbuild.parallel.devices import uploaded

Graph = tuple[Array, Array, Array]  # Timed arcs, their costs, and whether each state is final.

_ARC_FIELDS = ("source", "target", "pdf", "first", "end")
_STATES_AT_ONCE = tl.constexpr(256)
_ARCS_OF_A_STATE = tl.constexpr(4)
_ARCS_AT_ONCE = tl.constexpr(512)
_NEVER = tl.constexpr(float("-inf"))
_VARYING = ["frames", "sequences", "num_states", "num_arcs"]  # No new kernel for their values.


def log_probs_and_posteriors(
    graphs: Sequence[Graph | None], scores: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each sequence's log probability, (sequences,), and the posteriors of the pdfs.

    `scores` and the posteriors are (frames, sequences, pdfs). With no graph, both are zero.
    """
    frames, sequences, num_pdfs = scores.shape
    scores = scores.contiguous()
    log_probs = scores.new_zeros(sequences, dtype=torch.float64)
    posteriors = torch.zeros_like(scores)
    if not any(graphs):
        return log_probs, posteriors
    spans, arcs, costs, is_final = _end_to_end(graphs)
    num_states = len(is_final)
    ends = arcs[:, 1::-1].T  # The state that each arc adds to: forward, and backward.
    order = np.argsort(ends, axis=1, kind="stable").astype(np.int32)
    counts = np.stack([np.bincount(states + 1, minlength=num_states + 1) for states in ends])
    starts = np.full((2, num_states), -np.inf)
    starts[0, [span[1] for span, graph in zip(spans, graphs, strict=True) if graph]] = 0
    starts[1, is_final] = 0

    device = scores.device
    graph = [uploaded(part, device) for part in (spans, arcs, costs)]
    by_state = [uploaded(part, device) for part in (order, counts.cumsum(1, dtype=np.int32))]
    history = log_probs.new_empty(2, frames + 1, num_states)  # By the frames that they cover.
    history[:, 0] = uploaded(starts, device)
    sizes = frames, sequences, num_states, num_pdfs
    launch(_sweep, (sequences, 2), history, scores, *graph, *by_state, len(arcs), *sizes)
    grid = frames, sequences
    launch(_add_posteriors, grid, posteriors, log_probs, history, scores, *graph, *sizes)
    return log_probs, posteriors


def _end_to_end(graphs: Sequence[Graph | None]) -> tuple[Array, Array, Array, Array]:
    """Return the spans, and all arcs, (arcs, 5), their costs, and whether each state is final.

    A sequence's span is its frames, its first state and the next's, and the same of its arcs.
    """
    spans = np.zeros((len(graphs), 5), np.int32)
    parts = []
    state = arc = 0
    for span, graph in zip(spans, graphs, strict=True):
        if graph:
            arcs, costs, is_final = graph
            span[:] = arcs["end"].max(), state, state + len(is_final), arc, arc + len(arcs)
            table = np.column_stack([arcs[field] for field in _ARC_FIELDS])
            table[:, :2] += state
            parts.append((table, costs.astype(np.float64), is_final))
            state += len(is_final)
            arc += len(arcs)
    all_arcs, all_costs, all_final = map(np.concatenate, zip(*parts, strict=True))
    return spans, all_arcs, all_costs, all_final


@triton.jit
def _arc_scores(
    arc: Values, is_arc: Values, frame: Values, scores: Pointer, arcs: Pointer, costs: Pointer
) -> Values:
    """Return the log weights of arcs at a frame, whose `scores` are given. Some cannot be taken."""
    is_open = tl.load(arcs + 5 * arc + 3, is_arc, 0) <= frame
    is_open &= frame < tl.load(arcs + 5 * arc + 4, is_arc, 0)
    score = tl.load(scores + tl.load(arcs + 5 * arc + 2, is_open, 0), is_open, _NEVER)
    return score.to(tl.float64) - tl.load(costs + arc, is_open, 0.0)


@triton.jit(do_not_specialize=_VARYING)
def _sweep(
    history: Pointer,
    scores: Pointer,
    spans: Pointer,
    arcs: Pointer,
    costs: Pointer,
    order: Pointer,
    first_in_order: Pointer,
    num_arcs: Values,
    frames: Values,
    sequences: Values,
    num_states: Values,
    num_pdfs: Values,
) -> None:
    """Compute one sequence's log alphas, in direction 0, or its log betas."""
    sequence = tl.program_id(0).to(tl.int64)
    direction = tl.program_id(1).to(tl.int64)
    length = tl.load(spans + 5 * sequence)
    first_state = tl.load(spans + 5 * sequence + 1)
    end_state = tl.load(spans + 5 * sequence + 2)
    order += direction * num_arcs
    first_in_order += direction * (num_states + 1)
    values = history + direction * (frames + 1) * num_states
    for step in range(length):
        frame = tl.where(direction == 0, step, length - 1 - step).to(tl.int64)
        of_frame = scores + (frame * sequences + sequence) * num_pdfs
        for top in range(first_state, end_state, _STATES_AT_ONCE):
            state = top + tl.arange(0, _STATES_AT_ONCE)
            first = tl.load(first_in_order + state, state < end_state, 0)
            count = tl.load(first_in_order + state + 1, state < end_state, 0) - first
            total = tl.full((_STATES_AT_ONCE,), _NEVER, tl.float64)
            for done in range(0, tl.max(count, 0), _ARCS_OF_A_STATE):
                column = done + tl.arange(0, _ARCS_OF_A_STATE)[None, :]
                is_arc = column < count[:, None]
                arc = tl.load(order + first[:, None] + column, is_arc, 0)
                other_end = tl.load(arcs + 5 * arc + direction, is_arc, 0)
                through = tl.load(values + other_end, is_arc, _NEVER)
                through += _arc_scores(arc, is_arc, frame, of_frame, arcs, costs)
                peak = tl.maximum(total, tl.max(through, 1))
                peak = tl.where(peak == _NEVER, 0.0, peak)
                added = tl.exp(total - peak) + tl.sum(tl.exp(through - peak[:, None]), 1)
                total = peak + tl.log(added)
            tl.store(values + num_states + state, total, state < end_state)
        values += num_states
        tl.debug_barrier()  # The next frame reads what other threads have written.


@triton.jit(do_not_specialize=_VARYING[:3])
def _add_posteriors(
    posteriors: Pointer,
    log_probs: Pointer,
    history: Pointer,
    scores: Pointer,
    spans: Pointer,
    arcs: Pointer,
    costs: Pointer,
    frames: Values,
    sequences: Values,
    num_states: Values,
    num_pdfs: Values,
) -> None:
    """Add up the posteriors of one frame of one sequence. Frame 0 writes its log probability."""
    frame = tl.program_id(0).to(tl.int64)
    sequence = tl.program_id(1).to(tl.int64)
    span = spans + 5 * sequence
    frames_after = tl.load(span) - 1 - frame
    if frames_after >= 0:
        alphas = history + frame * num_states
        betas = history + (frames + 1 + frames_after) * num_states
        log_prob = tl.load(betas + (frame + 1) * num_states + tl.load(span + 1))
        tl.store(log_probs + sequence, log_prob, frame == 0)
        offset = (frame * sequences + sequence) * num_pdfs
        end_arc = tl.load(span + 4)
        for first in range(tl.load(span + 3), end_arc, _ARCS_AT_ONCE):
            arc = first + tl.arange(0, _ARCS_AT_ONCE)
            is_arc = arc < end_arc
            through = _arc_scores(arc, is_arc, frame, scores + offset, arcs, costs)
            through += tl.load(alphas + tl.load(arcs + 5 * arc, is_arc, 0), is_arc, _NEVER)
            through += tl.load(betas + tl.load(arcs + 5 * arc + 1, is_arc, 0), is_arc, _NEVER)
            pdf = tl.load(arcs + 5 * arc + 2, is_arc, 0)
            posterior = tl.exp(through - log_prob).to(tl.float32)
            tl.atomic_add(posteriors + offset + pdf, posterior, through != _NEVER, sem="relaxed")
