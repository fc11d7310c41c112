"""The forward-backward pass over numerators.

Without Triton's kernels it runs on the host, as Kaldi's does, since they are small and all
different. Only the pdfs that a numerator uses then leave the device.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled
from nnetbuild.gpu.launching import can_use_kernels
from nnetbuild.graph.denominator import WeightedNumerator
from nnetbuild.parallel.devices import uploaded


def numerator_posteriors(
    numerators: Sequence[WeightedNumerator | None], output: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each sequence's log probability, (sequences,), and the posteriors of the pdfs.

    `output` is (frames, sequences, pdfs), and so are the posteriors, which are the gradient of
    the log probability. Both results are zero for a sequence without a numerator.
    """
    if can_use_kernels(output):
        from nnetbuild.gpu.numerator import log_probs_and_posteriors

        return log_probs_and_posteriors(numerators, output)
    used_pdfs, arc_columns = _used_pdfs(numerators)
    index = uploaded(used_pdfs, output.device).expand(len(output), -1, -1)
    scores = output.gather(2, index).cpu().double().numpy()

    log_probs = np.zeros(len(numerators))
    posteriors = np.zeros_like(scores)
    for sequence, numerator in enumerate(numerators):
        if numerator:
            log_probs[sequence] = _forward_backward(
                numerator.arcs,
                numerator.costs,
                numerator.is_final,
                arc_columns[sequence],
                scores,
                posteriors,
                sequence,
            )
    of_used = uploaded(torch.from_numpy(posteriors).to(output.dtype), output.device)
    all_posteriors = torch.zeros_like(output).scatter_add_(2, index, of_used)
    return uploaded(log_probs, output.device), all_posteriors


def _used_pdfs(numerators: Sequence[WeightedNumerator | None]) -> tuple[Array, dict[int, Array]]:
    """Return a table of the pdfs that each numerator uses, and the column there of each arc.

    The table is (sequences, most pdfs), padded with zeros. The columns are by sequence.
    """
    pdfs = {}
    columns = {}
    for sequence, numerator in enumerate(numerators):
        if numerator:
            arc_pdfs = numerator.arcs["pdf"]
            pdfs[sequence], columns[sequence] = np.unique(arc_pdfs, return_inverse=True)
    table = np.zeros((len(numerators), max(map(len, pdfs.values()), default=1)), int)
    for sequence, row in pdfs.items():
        table[sequence, : len(row)] = row
    return table, columns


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
    """Return one sequence's log probability, and fill in its part of `posteriors`.

    That and `scores` are (frames, sequences, columns), and `columns` has the column of each arc.
    """
    frames = arcs["end"].max()
    log_alpha = np.full((frames + 1, len(is_final)), -np.inf)
    log_alpha[0, 0] = 0
    for frame in range(frames):
        for index, arc in enumerate(arcs):
            if arc["first"] <= frame < arc["end"]:
                arc_score = scores[frame, sequence, columns[index]] - costs[index]
                through_arc = log_alpha[frame, arc["source"]] + arc_score
                so_far = log_alpha[frame + 1, arc["target"]]
                log_alpha[frame + 1, arc["target"]] = np.logaddexp(so_far, through_arc)
    log_prob = -np.inf
    for ending in log_alpha[frames][is_final]:
        log_prob = np.logaddexp(log_prob, ending)

    # A state's posterior is shared among the arcs into it, so no second table is needed.
    occupancy = np.exp(np.where(is_final, log_alpha[frames] - log_prob, -np.inf))
    for frame in range(frames - 1, -1, -1):
        earlier_occupancy = np.zeros(len(is_final))
        for index, arc in enumerate(arcs):
            if arc["first"] <= frame < arc["end"] and occupancy[arc["target"]] > 0:
                arc_score = scores[frame, sequence, columns[index]] - costs[index]
                through_arc = log_alpha[frame, arc["source"]] + arc_score
                share = math.exp(through_arc - log_alpha[frame + 1, arc["target"]])
                posterior = occupancy[arc["target"]] * share
                earlier_occupancy[arc["source"]] += posterior
                posteriors[frame, sequence, columns[index]] += posterior
        occupancy = earlier_occupancy
    return log_prob
