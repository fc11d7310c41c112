"""The passes of `denominator.py` as compiled loops, for float32 on a CPU.

They take 16 sequences at once, and cross the graph once for each frame and direction. The sparse
products cross it five times.
"""

import math
from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.bypass.threads import share_out
from nnetbuild.compiled import compiled
from nnetbuild.lfmmi.lanes import LANES, load, spread, store


class GroupedArcs(NamedTuple):
    """A denominator whose arcs are grouped by target and pdf, in the order of the targets."""

    initial: Array  # (states,)
    first_group: Array  # (states + 1,): the groups that enter each state.
    first_arc: Array  # (groups + 1,)
    pdfs: Array  # (groups,)
    sources: Array  # (arcs,)
    probabilities: Array  # (arcs,)


def scales_and_posteriors(
    graph: GroupedArcs, likelihoods: Array, lengths: Array, leak: float
) -> tuple[Array, Array]:
    """Return what each frame's forward probabilities were divided by, and the pdfs' posteriors.

    `likelihoods` is (frames, pdfs, sequences), and so are the posteriors, which are right up to a
    factor for each frame. The scales are (frames, sequences).
    """
    frames, _, sequences = likelihoods.shape
    leaks = np.float32(leak) * graph.initial
    scales = np.empty((frames, sequences), np.float32)
    posteriors = np.empty_like(likelihoods)

    def some_blocks(start: int, stop: int) -> None:
        for block in range(start, stop):
            taken = slice(block * LANES, (block + 1) * LANES)
            results = scales[:, taken], posteriors[..., taken]
            _pass_over_block(graph, leaks, likelihoods[..., taken], lengths[taken], *results)

    share_out(some_blocks, math.ceil(sequences / LANES), least=1)
    return scales, posteriors


def _pass_over_block(
    graph: GroupedArcs,
    leaks: Array,
    likelihoods: Array,
    lengths: Array,
    all_scales: Array,
    all_posteriors: Array,
) -> None:
    """Fill in the scales and the posteriors of up to LANES sequences."""
    frames, pdfs, used = likelihoods.shape
    # As one array, these would be too large for the allocator to keep from step to step.
    alphas = [_aligned(len(leaks)) for _ in range(frames + 1)]
    beta, earlier_beta = _aligned(len(leaks)), _aligned(len(leaks))
    scale, posteriors, block = _aligned(1), _aligned(pdfs), _aligned(pdfs)

    block[:] = 1
    alphas[0][:] = (graph.initial + leaks)[:, None]
    for frame in range(frames):
        block[:, :used] = likelihoods[frame]
        _forward(graph, leaks, block, alphas[frame], alphas[frame + 1], scale)
        all_scales[frame] = scale[0, :used]

    beta[:] = 1
    for frame in reversed(range(frames)):
        for lane in np.flatnonzero(lengths == frame + 1):
            beta[:, lane] = 1
        block[:, :used] = likelihoods[frame]
        _backward(graph, leaks, block, alphas[frame], beta, earlier_beta, posteriors)
        all_posteriors[frame] = posteriors[:, :used]
        beta, earlier_beta = earlier_beta, beta


def _aligned(rows: int) -> Array:
    """Return an empty array, (rows, LANES), in which no row straddles two cache lines."""
    values = np.empty((rows + 1) * LANES, np.float32)
    start = -(values.ctypes.data // values.itemsize) % LANES
    return values[start : start + rows * LANES].reshape(rows, LANES)


@compiled
def _forward(
    graph: GroupedArcs, leaks: Array, likelihoods: Array, alpha: Array, later: Array, scale: Array
) -> None:
    """Write the forward probabilities after one frame to `later`, and their divisor to `scale`."""
    _, first_group, first_arc, pdfs, sources, probabilities = graph
    total = spread(0)
    for state in range(len(leaks)):
        entering = spread(0)
        for group in range(first_group[state], first_group[state + 1]):
            flow = spread(0)
            for arc in range(first_arc[group], first_arc[group + 1]):
                flow += spread(probabilities[arc]) * load(alpha, sources[arc])
            entering += flow * load(likelihoods, pdfs[group])
        store(later, state, entering)
        total += entering
    store(scale, 0, total)
    factor = spread(1) / total
    for state in range(len(leaks)):
        store(later, state, load(later, state) * factor + spread(leaks[state]))


@compiled
def _backward(
    graph: GroupedArcs,
    leaks: Array,
    likelihoods: Array,
    alpha: Array,
    beta: Array,
    earlier: Array,
    posteriors: Array,
) -> None:
    """Write one frame's `posteriors`, and the backward probabilities before it to `earlier`."""
    _, first_group, first_arc, pdfs, sources, probabilities = graph
    total = spread(0)
    leaked = spread(0)
    for state in range(len(leaks)):
        total += load(beta, state)
        leaked += spread(leaks[state]) * load(beta, state)
        store(earlier, state, spread(0))
    factor = spread(1) / total
    for pdf in range(len(posteriors)):
        store(posteriors, pdf, spread(0))

    for state in range(len(leaks)):
        onward = (load(beta, state) + leaked) * factor
        for group in range(first_group[state], first_group[state + 1]):
            pdf = pdfs[group]
            group_beta = onward * load(likelihoods, pdf)
            flow = spread(0)
            for arc in range(first_arc[group], first_arc[group + 1]):
                source = sources[arc]
                probability = spread(probabilities[arc])
                flow += probability * load(alpha, source)
                store(earlier, source, load(earlier, source) + probability * group_beta)
            store(posteriors, pdf, load(posteriors, pdf) + flow * group_beta)
