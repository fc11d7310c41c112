"""The passes of `denominator.py` as compiled loops, for float32 on a CPU.

They take 16 sequences at once, and cross the graph once for each frame and direction. The sparse
products cross it five times.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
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
    frames, pdfs, sequences = likelihoods.shape
    leaks = np.float32(leak) * graph.initial
    all_scales = np.empty((frames, sequences), np.float32)
    all_posteriors = np.empty_like(likelihoods)
    # As one array, these would be too large for the allocator to keep from step to step.
    alphas = [_aligned(len(leaks)) for _ in range(frames + 1)]
    beta, earlier_beta = _aligned(len(leaks)), _aligned(len(leaks))
    scale, posteriors, block = _aligned(1), _aligned(pdfs), _aligned(pdfs)

    for first in range(0, sequences, LANES):
        taken = slice(first, first + LANES)
        used = slice(len(lengths[taken]))
        block[:] = 1
        alphas[0][:] = (graph.initial + leaks)[:, None]
        for frame in range(frames):
            block[:, used] = likelihoods[frame, :, taken]
            _forward(graph, leaks, block, alphas[frame], alphas[frame + 1], scale)
            all_scales[frame, taken] = scale[0, used]

        beta[:] = 1
        for frame in reversed(range(frames)):
            for lane in np.flatnonzero(lengths[taken] == frame + 1):
                beta[:, lane] = 1
            block[:, used] = likelihoods[frame, :, taken]
            _backward(graph, leaks, block, alphas[frame], beta, earlier_beta, posteriors)
            all_posteriors[frame, :, taken] = posteriors[:, used]
            beta, earlier_beta = earlier_beta, beta
    return all_scales, all_posteriors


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
