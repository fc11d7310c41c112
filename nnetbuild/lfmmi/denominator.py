"""The forward-backward pass over the denominator graph, as sparse products on any device.

Arcs are grouped by (target, pdf), so a frame is: sum each group's arcs, multiply by the group's
likelihood, and sum each state's groups. Probabilities are rescaled at every frame. The leak lets
any state jump to any other, with `leak` times the latter's initial probability.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.graph.denominator import Denominator

_LOG_FLOOR = -60.0  # Below a frame's best pdf. It keeps single precision from reaching zero.


class DenominatorMatrices(NamedTuple):
    initial: Tensor  # (states, 1)
    arcs: Tensor  # (groups, states)
    arcs_backward: Tensor
    by_target: Tensor  # (states, groups)
    by_pdf: Tensor  # (pdfs, groups)
    targets: Tensor  # Of each group.
    pdfs: Tensor

    @classmethod
    def of(cls, denominator: Denominator, like: Tensor) -> "DenominatorMatrices":
        graph, num_pdfs = denominator.graph, denominator.num_pdfs
        keys = graph.arcs["target"].astype(np.int64) * num_pdfs + graph.arcs["input"] - 1
        groups, group_of = np.unique(keys, return_inverse=True)
        targets, pdfs = np.divmod(groups, num_pdfs)
        weights, each = np.exp(-graph.arcs["cost"].astype(np.float64)), np.arange(len(groups))
        states, ones = graph.num_states, np.ones(len(groups))
        return cls(
            like.new_tensor(denominator.initial[:, None]),
            _sparse(group_of, graph.sources, weights, (len(groups), states), like),
            _sparse(graph.sources, group_of, weights, (states, len(groups)), like),
            _sparse(targets, each, ones, (states, len(groups)), like),
            _sparse(pdfs, each, ones, (num_pdfs, len(groups)), like),
            torch.tensor(targets, device=like.device),
            torch.tensor(pdfs, device=like.device),
        )


def _sparse(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int], like: Tensor
) -> Tensor:
    cells, cell_of = np.unique(rows.astype(np.int64) * shape[1] + columns, return_inverse=True)
    starts = np.searchsorted(cells // shape[1], np.arange(shape[0] + 1))
    first, rest = (like.new_tensor(part, dtype=torch.int32) for part in (starts, cells % shape[1]))
    summed = like.new_tensor(np.bincount(cell_of, values))
    with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta.
        return torch.sparse_csr_tensor(first, rest, summed, shape, check_invariants=True)


def _product(matrix: Tensor, dense: Tensor, out: Tensor) -> Tensor:
    return torch.addmm(out, matrix, dense, beta=0, out=out)


def denominator_posteriors(
    graph: DenominatorMatrices, output: Tensor, lengths: Tensor, leak: float
) -> tuple[Tensor, Tensor]:
    """Each sequence's log probability, and its gradient. `output` is (frames, sequences, pdfs)."""
    frames, sequences, _ = output.shape
    best = output.amax(2, keepdim=True)
    likelihoods = (output - best).clamp_min_(_LOG_FLOOR).exp_().transpose(1, 2).contiguous()
    is_inside = torch.arange(frames, device=output.device)[:, None] < lengths

    by_group = output.new_empty(frames, len(graph.pdfs), sequences)
    totals = output.new_empty(frames, 1, sequences)
    alpha, leaks = graph.initial.repeat(1, sequences), leak * graph.initial
    ones, gathered = torch.ones_like(leaks.T), torch.empty_like(by_group[0])
    alpha += leaks
    for now, likelihood, total in zip(by_group, likelihoods, totals, strict=True):
        torch.index_select(likelihood, 0, graph.pdfs, out=gathered)
        _product(graph.arcs, alpha, now).mul_(gathered)
        torch.mm(ones, _product(graph.by_target, now, alpha), out=total)
        torch.addcdiv(leaks, alpha, total, out=alpha)
    steps = torch.where(is_inside, totals[:, 0].log().double() + best[..., 0], 0)

    posteriors, beta = torch.zeros_like(likelihoods), torch.ones_like(alpha)
    later, weights, ends = torch.empty_like(gathered), torch.cat([leaks.T, ones]), lengths.tolist()
    for frame in reversed(range(frames)):
        if frame + 1 in ends:
            beta.masked_fill_(lengths == frame + 1, 1)
        jump, total = weights @ beta
        torch.addcdiv(jump / total, beta, total, out=beta)
        torch.index_select(beta, 0, graph.targets, out=later)
        _product(graph.by_pdf, by_group[frame].mul_(later), posteriors[frame])
        later *= torch.index_select(likelihoods[frame], 0, graph.pdfs, out=gathered)
        _product(graph.arcs_backward, later, beta)
    posteriors *= is_inside[:, None] / posteriors.sum(1, keepdim=True)
    return steps.sum(0) + math.log1p(leak), posteriors.transpose(1, 2)
