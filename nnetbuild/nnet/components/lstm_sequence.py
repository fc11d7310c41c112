"""An LSTM over a whole sequence, as one autograd node. `lstm` has the equations.

All that does not depend on the recurrence is done for all frames at once, so a round is a product
and a dozen small operations. Time runs forward here, and frame t reads frame t - lag.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.native.product import product
from nnetbuild.nnet.components.backprop_truncation import BackpropTruncationComponent
from nnetbuild.nnet.components.lstm import LstmNonlinearityComponent, slopes


class Wiring(NamedTuple):
    cell: LstmNonlinearityComponent
    truncation: BackpropTruncationComponent
    frames: Tensor  # Their true numbers, by which the truncation has its boundaries.
    lag: int
    feedback: Tensor  # (4 cells, fed back), detached: the caller gives it its gradient.
    projection: Tensor | None  # Likewise. Its first rows give what is fed back.
    is_trained: bool


def run_lstm(
    wiring: Wiring, gates: Tensor, projected: Tensor | None, masks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The cell, the output, and the projection (or the output again).

    `gates` and `projected` hold the parts of their affine maps that are known beforehand.
    """
    apply: Any = _Sequence.apply
    cell, output, *rest = apply(wiring, gates, projected, masks, wiring.cell.weight)
    return cell, output, rest[0] if rest else output


def delayed(values: Tensor, lag: int) -> Tensor:
    return torch.cat([torch.zeros_like(values[:lag]), values[:-lag]])


def _rounds(size: int, *tensors: Tensor) -> list[tuple[Tensor, ...]]:
    return list(zip(*(torch.split(tensor, size) for tensor in tensors), strict=True))


class _Sequence(torch.autograd.Function):
    """Inside, frames and sequences are one axis of rows, and a round is `size` of them."""

    @staticmethod
    def forward(
        ctx: Any,
        wiring: Wiring,
        known: Tensor,
        known_projection: Tensor | None,
        masks: Tensor | None,
        peepholes: Tensor,
    ) -> tuple[Tensor, ...]:
        frames, sequences, _ = known.shape
        rows, size, cells = frames * sequences, wiring.lag * sequences, peepholes.shape[1]
        scale, width = wiring.truncation.options.scale, wiring.feedback.shape[1]
        gates = known.reshape(rows, 4 * cells).clone()
        # These start with a round of zeros, which stands for the time before the first frame.
        cell, output = known.new_zeros(2, size + rows, cells)
        state, squashed = output, known.new_empty(rows, cells)
        if known_projection is not None and wiring.projection is not None:
            projected = known_projection.reshape(rows, -1)
            state = torch.cat([known.new_zeros(size, width), projected[:, :width]])
            projection = wiring.projection[:width].T.contiguous()
        feedback = (wiring.feedback * scale).T.contiguous()
        w_if, w_o = peepholes[:2], peepholes[2]
        by_gate = gates.view(rows, 4, cells)
        kept = masks.reshape(rows, 3, 1) if masks is not None else by_gate
        for now, i_f, i, f, g, o, old, new, tanh, m, old_r, new_r, mask in _rounds(
            size,
            *(gates, by_gate[:, :2], *by_gate.unbind(1), cell[:rows], cell[size:], squashed),
            *(output[size:], state[:rows], state[size:], kept),
        ):
            product(old_r, feedback, now, now)
            i_f.addcmul_(old[:, None], w_if, value=scale).sigmoid_()
            if masks is not None:
                i, f = (i_f * mask[:, :2]).unbind(1)
            torch.mul(i, g.tanh_(), out=new).addcmul_(f, old, value=scale)
            torch.mul(o.addcmul_(new, w_o).sigmoid_(), torch.tanh(new, out=tanh), out=m)
            if masks is not None:
                m.mul_(mask[:, 2])
            if state is not output:
                product(m, projection, new_r, new_r)

        results = [cell[size:], output[size:]]
        if wiring.projection is not None:
            rest = product(output[size:], wiring.projection[width:].T, projected[:, width:])
            results.append(torch.cat([state[size:], rest], dim=1))
        if wiring.is_trained:
            units = torch.cat([by_gate, squashed[:, None]], dim=1)
            ctx.wiring, ctx.strength = wiring, wiring.cell.repair_strength(units)
            ctx.save_for_backward(units, cell, masks, peepholes)
        return tuple(result.view(frames, sequences, -1) for result in results)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *derivatives: Tensor) -> tuple[Tensor | None, ...]:
        wiring: Wiring = ctx.wiring
        (units, cell, masks, peepholes), sigmoid = ctx.saved_tensors, wiring.cell.is_sigmoid
        (rows, _, cells), shape = units.shape, (*derivatives[0].shape[:2], -1)
        size, scale = len(cell) - rows, wiring.truncation.options.scale
        (i, f, g, o, squashed), old = units.unbind(1), cell[:rows] * scale
        w_i, w_f, w_o = peepholes.unbind()

        # d(gate) = repair + factor * d(cell), or * d(output) for the output gate.
        factors = slopes(units, sigmoid)
        for factor, partner in zip(factors.unbind(1), (g, old, i, squashed, o), strict=True):
            factor.mul_(partner)
        carried = f
        if masks is not None:
            by_row = masks.reshape(rows, 3, 1)
            factors *= by_row[:, [0, 1, 0, 2, 2]]
            carried = f * by_row[:, 1]
        k_i, k_f, _, k_o, k_c = factors.unbind(1)
        k_c.addcmul_(k_o, w_o)
        k_old = torch.addcmul(carried, k_i, w_i).addcmul_(k_f, w_f).mul_(scale)
        d_units = torch.addcmul(-ctx.strength * sigmoid, ctx.strength * (1 + sigmoid), units)
        d_i, d_f, _, d_o, d_c = d_units.unbind(1)
        d_c.addcmul_(d_o, w_o).add_(derivatives[0].reshape(rows, cells))
        d_output, width = derivatives[1].reshape(rows, cells).clone(), wiring.feedback.shape[1]
        if (projection := wiring.projection) is not None:
            d_projected = derivatives[2].reshape(rows, -1).clone()
            product(d_projected, projection, d_output, d_output)
            projection = projection[:width].contiguous()
        d_state = units.new_zeros(size + rows, cells + width)
        d_state[:rows, :cells] = torch.addcmul(d_i * w_i, d_f, w_f).mul_(scale)
        d_gates, feedback = d_units.view(rows, -1)[:, : 4 * cells], wiring.feedback * scale
        limits = wiring.truncation.zeroing_limits(wiring.frames, shape[1], units).view(rows, 1)

        for later, later_c, later_r, limit, dm, dc, d_ifg, do, now, *more in reversed(
            _rounds(
                size,
                *(d_state[size:], d_state[size:, :cells], d_state[size:, cells:], limits),
                *(d_output, d_c, d_units[:, :3], d_o, d_gates, factors[:, :3], k_o, k_c, k_old),
                *(d_state[:rows, :cells], d_state[:rows, cells:]),
            )
        ):
            by_ifg, by_o, by_c, by_old, earlier_c, earlier_r = more
            later.mul_(wiring.truncation.shrinking(later, limit))
            dm.add_(later_r) if projection is None else product(later_r, projection, dm, dm)
            do.addcmul_(dm, by_o)
            dc.add_(later_c).addcmul_(dm, by_c)
            d_ifg.addcmul_(dc[:, None], by_ifg)
            earlier_c.addcmul_(dc, by_old)
            product(now, feedback, earlier_r, earlier_r)

        d_peepholes = torch.stack(
            [(d_i * old).sum(0), (d_f * old).sum(0), (d_o * cell[size:]).sum(0)]
        )
        d_masks = d_known_projection = None
        if ctx.needs_input_grad[3]:
            parts = d_c * i * g, d_c * f * old, d_output * o * squashed
            d_masks = torch.stack([part.sum(1) for part in parts], dim=1).view(shape)
        if projection is not None:
            d_projected[:, :width] += d_state[size:, cells:]
            d_known_projection = d_projected.view(shape)
        return None, d_gates.reshape(shape), d_known_projection, d_masks, d_peepholes
