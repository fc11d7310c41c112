"""An LSTM over a whole sequence, as one autograd node. `lstm` has the equations of a frame.

Time runs forward here, and frame t reads frame t - lag. With m the output of the LSTM's core, and
s the scale of the truncation,

    (i, f, g, o parts)[t] = known gates[t] + feedback (s state[t - lag])
    previous cell[t]      = s cell[t - lag]
    projected[t]          = known projection[t] + projection m[t]

The state is the first columns of the projection, or m itself if there is none.

Frames and sequences are flattened into one axis of rows. A round is the rows of `lag` frames, which
do not depend on each other. All that does not depend on the recurrence is done for all rows at
once, so a round is a product and a dozen small operations in place.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.native.product import product
from nnetbuild.nnet.components.lstm_backward import Saved, through_time
from nnetbuild.nnet.components.lstm_wiring import LstmWiring, in_rounds


def run_lstm(
    wiring: LstmWiring, gates: Tensor, projected: Tensor | None, masks: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cell, the output, and the projection, or the output again if there is none.

    `gates` and `projected` hold the terms of their affine maps that are known beforehand, and
    `masks` the dropout masks of i, f and o. Every tensor is (frames, sequences, dim).
    """
    apply: Any = _LstmSequence.apply
    results = apply(wiring, gates, projected, masks, wiring.cell.weight)
    if wiring.projection is None:
        cell, output = results
        return cell, output, output
    cell, output, projection = results
    return cell, output, projection


def delayed(values: Tensor, lag: int) -> Tensor:
    """Return `values`, (frames, ...), moved `lag` frames later, with zeros in the first ones."""
    return torch.cat([torch.zeros_like(values[:lag]), values[:-lag]])


class _Activations(NamedTuple):
    """What the forward pass fills in, for all rows or for one round.

    Many are views of one another, made once because slicing in each round would cost as much as
    the arithmetic. Each `previous_` tensor is its namesake, one round earlier and not yet scaled.
    """

    units: Tensor  # (rows, 5, cells): the gates, and then `tanh_cell`.
    gates: Tensor  # (rows, 4 * cells): the inputs of i, f, g and o, and in the end their values.
    i_and_f: Tensor  # (rows, 2, cells)
    i: Tensor  # (rows, cells), as are the next seven.
    f: Tensor
    g: Tensor
    o: Tensor
    previous_cell: Tensor
    cell: Tensor
    tanh_cell: Tensor
    output: Tensor
    previous_state: Tensor  # (rows, state_dim), as is the next.
    state: Tensor
    masks: Tensor  # (rows, 3, 1). Without dropout it is a stand-in that nothing reads.


class _LstmSequence(torch.autograd.Function):
    """The whole recurrence, with back-propagation through time in `lstm_backward`."""

    @staticmethod
    def forward(
        ctx: Any,
        wiring: LstmWiring,
        known_gates: Tensor,
        known_projection: Tensor | None,
        masks: Tensor | None,
        peepholes: Tensor,
    ) -> tuple[Tensor, ...]:
        frames, sequences, _ = known_gates.shape
        rows = frames * sequences
        round_size = wiring.lag * sequences
        known_gates = known_gates.reshape(rows, -1)
        if known_projection is not None:
            known_projection = known_projection.reshape(rows, -1)
        if masks is not None:
            masks = masks.reshape(rows, 3, 1)

        values = _start_activations(wiring, known_gates, known_projection, masks, round_size)
        _forward_rounds(
            wiring, in_rounds(values, round_size), peepholes, has_masks=masks is not None
        )

        results = [values.cell, values.output]
        if wiring.projection is not None and known_projection is not None:
            # The columns that are not fed back could wait, and take one product for all rows.
            state_dim = wiring.feedback.shape[1]
            not_fed_back = product(
                values.output, wiring.projection[state_dim:].T, known_projection[:, state_dim:]
            )
            results.append(torch.cat([values.state, not_fed_back], dim=1))
        if wiring.is_trained:
            units = values.units
            ctx.wiring = wiring
            ctx.repair_strength = wiring.cell.repair_strength(units)
            ctx.save_for_backward(units, values.previous_cell, values.cell, masks, peepholes)
        return tuple(result.view(frames, sequences, -1) for result in results)

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, d_cell: Tensor, d_output: Tensor, d_projected: Tensor | None = None
    ) -> tuple[Tensor | None, ...]:
        wiring: LstmWiring = ctx.wiring
        saved = Saved._make([*ctx.saved_tensors, ctx.repair_strength])
        _, _, _, needs_masks, _ = ctx.needs_input_grad
        frames, sequences, cells = d_cell.shape
        rows = frames * sequences

        # Start from all that reaches the output other than through the recurrence.
        d_output = d_output.reshape(rows, cells).clone(memory_format=torch.contiguous_format)
        if wiring.projection is not None and d_projected is not None:
            d_projected = d_projected.reshape(rows, -1).clone()
            product(d_projected, wiring.projection, d_output, d_output)
        d = through_time(wiring, saved, d_cell, d_output, needs_masks=needs_masks)

        shape = (frames, sequences, -1)
        if d_projected is not None:
            d_projected[:, : wiring.feedback.shape[1]] += d.fed_back_state
            d_projected = d_projected.view(shape)
        d_masks = None if d.masks is None else d.masks.view(shape)
        return None, d.gates.reshape(shape), d_projected, d_masks, d.peepholes


def _start_activations(
    wiring: LstmWiring,
    known_gates: Tensor,
    known_projection: Tensor | None,
    masks: Tensor | None,
    round_size: int,
) -> _Activations:
    """Allocate the activations, holding only the terms that are known beforehand."""
    rows = len(known_gates)
    cells = known_gates.shape[1] // 4
    units = known_gates.new_empty(rows, 5, cells)
    gates = units.view(rows, -1)[:, : 4 * cells].copy_(known_gates)
    i, f, g, o, tanh_cell = units.unbind(1)

    # These three start with a round of zeros, which stands for the time before the first frame.
    cell, output = gates.new_zeros(2, round_size + rows, cells)
    state = output
    if known_projection is not None:
        state_dim = wiring.feedback.shape[1]
        state = torch.cat([gates.new_zeros(round_size, state_dim), known_projection[:, :state_dim]])

    return _Activations(
        units=units,
        gates=gates,
        i_and_f=units[:, :2],
        i=i,
        f=f,
        g=g,
        o=o,
        previous_cell=cell[:rows],
        cell=cell[round_size:],
        tanh_cell=tanh_cell,
        output=output[round_size:],
        previous_state=state[:rows],
        state=state[round_size:],
        masks=units if masks is None else masks,
    )


def _forward_rounds(
    wiring: LstmWiring, rounds: list[_Activations], peepholes: Tensor, *, has_masks: bool
) -> None:
    """Complete the activations in place, from the first round to the last."""
    scale = wiring.truncation.options.scale
    feedback = (wiring.feedback * scale).T.contiguous()
    to_state = None
    if wiring.projection is not None:
        to_state = wiring.projection[: len(feedback)].T.contiguous()
    w_i_and_f = peepholes[:2]
    w_o = peepholes[2]

    for now in rounds:
        product(now.previous_state, feedback, now.gates, now.gates)
        now.i_and_f.addcmul_(now.previous_cell.unsqueeze(1), w_i_and_f, value=scale).sigmoid_()
        i, f = (now.i_and_f * now.masks[:, :2]).unbind(1) if has_masks else (now.i, now.f)
        now.g.tanh_()
        torch.mul(i, now.g, out=now.cell).addcmul_(f, now.previous_cell, value=scale)
        now.o.addcmul_(now.cell, w_o).sigmoid_()
        torch.tanh(now.cell, out=now.tanh_cell)
        torch.mul(now.o, now.tanh_cell, out=now.output)
        if has_masks:
            now.output.mul_(now.masks[:, 2])
        if to_state is not None:
            product(now.output, to_state, now.state, now.state)
