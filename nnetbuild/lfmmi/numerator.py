"""The forward-backward pass over numerators.

They are small and all different, so this runs on the host, as Kaldi's does. Only the pdfs that
a numerator uses leave the device.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.graph.denominator import WeightedNumerator


def numerator_posteriors(
    numerators: Sequence[WeightedNumerator | None], output: Tensor
) -> tuple[Tensor, Tensor]:
    """Each sequence's log probability, and its gradient. `output` is (frames, sequences, pdfs)."""
    used = {
        index: np.unique(numerator.arcs["pdf"], return_inverse=True)
        for index, numerator in enumerate(numerators)
        if numerator
    }
    table = np.zeros((len(numerators), max((len(p) for p, _ in used.values()), default=1)), int)
    for index, (pdfs, _) in used.items():
        table[index, : len(pdfs)] = pdfs
    columns = torch.tensor(table, device=output.device).expand(len(output), -1, -1)
    scores = output.gather(2, columns).cpu().double().numpy()
    totals, posteriors = np.zeros(len(numerators)), np.zeros_like(scores)
    for index, numerator in enumerate(numerators):
        if numerator:
            totals[index] = _forward_backward(
                *(numerator.arcs, numerator.costs, numerator.is_final, used[index][1]),
                *(scores, posteriors, index),
            )
    gradient = torch.zeros_like(output).scatter_add_(2, columns, output.new_tensor(posteriors))
    return torch.tensor(totals, device=output.device), gradient


@compiled
def _forward_backward(
    arcs: Array,
    costs: Array,
    is_final: Array,
    columns: Array,
    scores: Array,
    posteriors: Array,
    sequence: int,
) -> float:
    frames = arcs["end"].max()
    alpha = np.full((frames + 1, len(is_final)), -np.inf)
    alpha[0, 0] = 0
    for frame in range(frames):
        for index, arc in enumerate(arcs):
            if arc["first"] <= frame < arc["end"]:
                step = scores[frame, sequence, columns[index]] - costs[index]
                alpha[frame + 1, arc["target"]] = np.logaddexp(
                    alpha[frame + 1, arc["target"]], alpha[frame, arc["source"]] + step
                )
    total = -np.inf
    for value in alpha[frames][is_final]:
        total = np.logaddexp(total, value)
    # A state's posterior is shared among the arcs into it, so no second table is needed.
    occupancy = np.exp(np.where(is_final, alpha[frames] - total, -np.inf))
    for frame in range(frames - 1, -1, -1):
        earlier = np.zeros(len(is_final))
        for index, arc in enumerate(arcs):
            if arc["first"] <= frame < arc["end"] and occupancy[arc["target"]] > 0:
                step = scores[frame, sequence, columns[index]] - costs[index]
                share = alpha[frame, arc["source"]] + step - alpha[frame + 1, arc["target"]]
                posterior = occupancy[arc["target"]] * math.exp(share)
                earlier[arc["source"]] += posterior
                posteriors[frame, sequence, columns[index]] += posterior
        occupancy = earlier
    return total
