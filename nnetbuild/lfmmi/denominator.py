"""The forward-backward pass over the denominator graph, as sparse products on any device.

Arcs are grouped by (target, pdf), so a frame is: sum each group's arcs, multiply by the group's
likelihood, and sum each state's groups. Probabilities are rescaled at every frame. The leak lets
any state jump to any other, with `leak` times the latter's initial probability. In float32,
compiled loops on a CPU and Triton's kernels on a GPU take the place of the products.
"""

import math
import warnings
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.bypass.conditions import can_bypass_torch
from nnetbuild.gpu.launching import can_use_kernels
from nnetbuild.graph.denominator import Denominator
from nnetbuild.lfmmi.denominator_loops import GroupedArcs, scales_and_posteriors

if TYPE_CHECKING:
    from nnetbuild.gpu.denominator import DenominatorRows

DenominatorTensors: TypeAlias = "DenominatorMatrices | DenominatorRows"

_LOG_FLOOR = -60.0  # Below a frame's best pdf. It keeps single precision from reaching zero.


class DenominatorMatrices(NamedTuple):
    """A denominator graph as tensors. The four matrices are sparse."""

    initial: Tensor  # (states, 1)
    arcs: Tensor  # (groups, states): the probability of a group's arcs from each state.
    arcs_backward: Tensor  # (states, groups): its transpose.
    by_target: Tensor  # (states, groups): sums the groups that enter each state.
    by_pdf: Tensor  # (pdfs, groups): sums the groups that emit each pdf.
    targets: Tensor  # (groups,)
    pdfs: Tensor  # (groups,)

    @classmethod
    def of(cls, denominator: Denominator, like: Tensor) -> "DenominatorMatrices":
        """Convert a denominator, to the device and the precision of `like`."""
        graph = denominator.graph
        num_states = graph.num_states
        num_pdfs = denominator.num_pdfs
        keys = graph.arcs["target"].astype(np.int64) * num_pdfs + graph.arcs["input"] - 1
        group_keys, group_of_arc = np.unique(keys, return_inverse=True)
        targets, pdfs = np.divmod(group_keys, num_pdfs)
        num_groups = len(group_keys)

        sources = graph.sources
        weights = np.exp(-graph.arcs["cost"].astype(np.float64))
        groups = np.arange(num_groups)
        ones = np.ones(num_groups)
        return cls(
            initial=like.new_tensor(denominator.initial[:, None]),
            arcs=_sparse(group_of_arc, sources, weights, (num_groups, num_states), like),
            arcs_backward=_sparse(sources, group_of_arc, weights, (num_states, num_groups), like),
            by_target=_sparse(targets, groups, ones, (num_states, num_groups), like),
            by_pdf=_sparse(pdfs, groups, ones, (num_pdfs, num_groups), like),
            targets=torch.tensor(targets, device=like.device),
            pdfs=torch.tensor(pdfs, device=like.device),
        )

    def for_loops(self) -> GroupedArcs:
        """Return the same graph as arrays. It must be on the CPU."""
        return GroupedArcs(
            initial=self.initial[:, 0].numpy(),
            first_group=self.by_target.crow_indices().numpy().view(np.uint32),
            first_arc=self.arcs.crow_indices().numpy().view(np.uint32),
            pdfs=self.pdfs.numpy(),
            sources=self.arcs.col_indices().numpy(),
            probabilities=self.arcs.values().numpy(),
        )


def _sparse(
    rows: Array, columns: Array, values: Array, shape: tuple[int, int], like: Tensor
) -> Tensor:
    """Return a matrix in compressed rows. Values that fall in one cell are summed."""
    num_rows, num_columns = shape
    cells, cell_of = np.unique(rows.astype(np.int64) * num_columns + columns, return_inverse=True)
    cell_rows, cell_columns = np.divmod(cells, num_columns)
    row_starts = np.searchsorted(cell_rows, np.arange(num_rows + 1))
    with warnings.catch_warnings(action="ignore"):  # torch calls the layout a beta.
        return torch.sparse_csr_tensor(
            like.new_tensor(row_starts, dtype=torch.int32),
            like.new_tensor(cell_columns, dtype=torch.int32),
            like.new_tensor(np.bincount(cell_of, values)),
            shape,
            check_invariants=True,
        )


def _multiply(sparse: Tensor, dense: Tensor, out: Tensor) -> None:
    torch.addmm(out, sparse, dense, beta=0, out=out)


def tensors_of(denominator: Denominator, like: Tensor) -> DenominatorTensors:
    """Convert a denominator to the form that suits the device and the precision of `like`."""
    if not can_use_kernels(like):
        return DenominatorMatrices.of(denominator, like)
    from nnetbuild.gpu.denominator import DenominatorRows

    graph = denominator.graph
    return DenominatorRows.of(
        graph.arcs, graph.sources, denominator.initial, denominator.num_pdfs, like.device
    )


def denominator_posteriors(
    graph: DenominatorTensors, output: Tensor, lengths: Tensor, leak: float
) -> tuple[Tensor, Tensor]:
    """Return each sequence's log probability, (sequences,), and the posteriors of the pdfs.

    `output` is (frames, sequences, pdfs), and so are the posteriors, which are the gradient of
    the log probability. They are zero beyond each sequence's length.
    """
    best = output.amax(2, keepdim=True)
    likelihoods = (output - best).clamp_min_(_LOG_FLOOR).exp_()
    if isinstance(graph, DenominatorMatrices):
        scales, posteriors = _scales_and_posteriors(graph, likelihoods, lengths, leak)
    else:
        from nnetbuild.gpu import denominator as kernels

        scales, posteriors = kernels.scales_and_posteriors(graph, likelihoods, lengths, leak)

    is_inside = torch.arange(len(output), device=output.device)[:, None] < lengths
    frame_log_probs = torch.where(is_inside, scales.log().double() + best[..., 0], 0)
    log_probs = frame_log_probs.sum(0) + math.log1p(leak)  # A path may leak after its last frame.
    posteriors *= is_inside[..., None] / posteriors.sum(2, keepdim=True)
    return log_probs, posteriors


def _scales_and_posteriors(
    graph: DenominatorMatrices, likelihoods: Tensor, lengths: Tensor, leak: float
) -> tuple[Tensor, Tensor]:
    """Return what each frame's alphas were divided by, and the posteriors up to a factor."""
    by_pdf = likelihoods.transpose(1, 2).contiguous()
    if by_pdf.dtype == torch.float32 and can_bypass_torch(by_pdf):
        arrays = scales_and_posteriors(graph.for_loops(), by_pdf.numpy(), lengths.numpy(), leak)
        scales, posteriors = map(torch.from_numpy, arrays)
    else:
        leaks = leak * graph.initial
        group_alphas, scales = _forward(graph, by_pdf, leaks)
        posteriors = _backward(graph, by_pdf, leaks, group_alphas, lengths)
    return scales, posteriors.transpose(1, 2)


def _forward(
    graph: DenominatorMatrices, likelihoods: Tensor, leaks: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the forward probability of each group, and what each frame's were then divided by.

    `likelihoods` is (frames, pdfs, sequences), and `leaks` is (states, 1). The results are
    (frames, groups, sequences) and (frames, sequences).
    """
    frames, _, sequences = likelihoods.shape
    group_alphas = likelihoods.new_empty(frames, len(graph.pdfs), sequences)
    scales = likelihoods.new_empty(frames, 1, sequences)
    group_likelihoods = torch.empty_like(group_alphas[0])
    sum_states = torch.ones_like(leaks.T)

    alpha = graph.initial.repeat(1, sequences)
    alpha += leaks
    for group_alpha, likelihood, scale in zip(group_alphas, likelihoods, scales, strict=True):
        torch.index_select(likelihood, 0, graph.pdfs, out=group_likelihoods)
        _multiply(graph.arcs, alpha, out=group_alpha)
        group_alpha *= group_likelihoods
        _multiply(graph.by_target, group_alpha, out=alpha)
        torch.mm(sum_states, alpha, out=scale)
        torch.addcdiv(leaks, alpha, scale, out=alpha)  # alpha / scale + leaks
    return group_alphas, scales[:, 0]


def _backward(
    graph: DenominatorMatrices,
    likelihoods: Tensor,
    leaks: Tensor,
    group_alphas: Tensor,
    lengths: Tensor,
) -> Tensor:
    """Return the posteriors, (frames, pdfs, sequences), up to a factor for each frame.

    `group_alphas` is overwritten.
    """
    frames, _, sequences = likelihoods.shape
    posteriors = torch.zeros_like(likelihoods)
    group_beta = torch.empty_like(group_alphas[0])
    group_likelihoods = torch.empty_like(group_beta)
    leak_and_sum = torch.cat([leaks.T, torch.ones_like(leaks.T)])  # One product gives both.
    last_frames = {length - 1 for length in lengths.tolist()}

    beta = likelihoods.new_ones(len(leaks), sequences)
    for frame in reversed(range(frames)):
        if frame in last_frames:
            beta.masked_fill_(lengths == frame + 1, 1)
        leaked, scale = leak_and_sum @ beta
        torch.addcdiv(leaked / scale, beta, scale, out=beta)  # (beta + leaked) / scale
        torch.index_select(beta, 0, graph.targets, out=group_beta)
        group_posteriors = group_alphas[frame].mul_(group_beta)
        _multiply(graph.by_pdf, group_posteriors, out=posteriors[frame])
        torch.index_select(likelihoods[frame], 0, graph.pdfs, out=group_likelihoods)
        group_beta *= group_likelihoods
        _multiply(graph.arcs_backward, group_beta, out=beta)
    return posteriors
