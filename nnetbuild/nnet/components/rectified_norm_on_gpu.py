"""The autograd node of `rectified_norm.py` for a GPU, on Triton's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.gpu import rectified_norm as kernels
from nnetbuild.nnet.components.batch_norm import BatchNormComponent
from nnetbuild.nnet.components.nonlinear import ROWS_REMEMBERED, RectifiedLinearComponent
from nnetbuild.nnet.frames import Piece, zeros_outside


def suits(relu: RectifiedLinearComponent, norm: BatchNormComponent) -> bool:
    """Return whether the kernels can serve these components, which must pool the same units."""
    block_dim = norm.options.block_dim
    pools_alike = not relu.is_repaired or (relu.options.block_dim or relu.input_dim) == block_dim
    return pools_alike and kernels.fits(norm.input_dim, block_dim)


def rectified_norm(
    inputs: Tensor,
    relu: RectifiedLinearComponent,
    norm: BatchNormComponent,
    mask: Tensor | None,
    bypass: Piece | None,
    bypass_weight: float,
) -> Tensor:
    """As the function of this name for a CPU."""
    is_repaired = relu.is_repaired and torch.is_grad_enabled() and inputs.requires_grad
    lowest_slope, highest_slope = relu.healthy_slopes()
    assert highest_slope is not None
    repair = kernels.Repair(
        value_avg=relu.value_avg,
        deriv_avg=relu.deriv_avg,
        rows=relu.count,
        rows_remembered=float(ROWS_REMEMBERED),
        lowest_slope=float(lowest_slope),
        highest_slope=float(highest_slope),
        scale=float(is_repaired * relu.options.self_repair_scale),
    )
    statistics = kernels.Norm(
        mean=norm.mean,
        variance=norm.variance,
        weight=norm.count,
        stats_scale=float(norm.stats_scale),
        epsilon=float(norm.options.epsilon),
        target_rms=float(norm.options.target_rms),
    )
    if mask is not None:
        mask = mask.to(inputs.dtype).expand(inputs.shape[1:]).contiguous()
    frames = range(len(bypass.source))[bypass.frames] if bypass else range(0)
    finish = kernels.Finish(mask, None, frames.start, frames.step, float(bypass_weight))
    source = bypass.source.contiguous() if bypass else None
    apply: Any = _RectifiedNorm.apply
    output: Tensor = apply(statistics, repair, finish, inputs.contiguous(), source)
    return output


class _RectifiedNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        norm: kernels.Norm,
        repair: kernels.Repair,
        finish: kernels.Finish,
        inputs: Tensor,
        bypass: Tensor | None,
    ) -> Tensor:
        output, terms = kernels.forward(inputs, norm, repair, finish._replace(bypass=bypass))
        ctx.save_for_backward(inputs, terms)
        ctx.finish = finish
        ctx.block_dim = len(norm.mean)
        ctx.bypass_shape = None if bypass is None else bypass.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        inputs, terms = ctx.saved_tensors
        finish: kernels.Finish = ctx.finish
        if ctx.needs_input_grad[-1]:
            frames = range(finish.first, finish.first + len(inputs) * finish.step, finish.step)
            finish = finish._replace(bypass=zeros_outside(frames, ctx.bypass_shape, inputs))
        d_inputs = kernels.backward(inputs, d_output.contiguous(), terms, ctx.block_dim, finish)
        return None, None, None, d_inputs, finish.bypass
