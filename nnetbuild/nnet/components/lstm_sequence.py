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

from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from nnetbuild.native.product import product
from nnetbuild.nnet.components.backprop_truncation import BackpropTruncationComponent
from nnetbuild.nnet.components.lstm import LstmNonlinearityComponent, repair_terms, unit_slopes

_MASK_OF_UNIT = [0, 1, 0, 2, 2]  # Of the masks for i, f and o, the one on each unit's path.


class LstmWiring(NamedTuple):
    """The components and weights around one LSTM recurrence.

    The two matrices are detached: the caller gives them their gradients.
    """

    cell: LstmNonlinearityComponent
    truncation: BackpropTruncationComponent
    frames: Tensor  # The frames' true numbers, by which the truncation has its boundaries.
    lag: int
    feedback: Tensor  # (4 * cells, state_dim)
    projection: Tensor | None  # (projection_dim, cells). Its first rows give the state.
    is_trained: bool  # Whether a backward pass may follow.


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


class _Gains(NamedTuple):
    """The partial derivatives within one frame, which are known for all rows beforehand."""

    cell_by_ifg: Tensor  # (rows, 3, cells): of the cell, by the inputs of i, f and g.
    output_by_o: Tensor  # (rows, cells), as are the rest: of the output, by the input of o.
    output_by_cell: Tensor
    cell_by_previous: Tensor


class _Derivatives(NamedTuple):
    """What the backward pass fills in, for all rows or for one round. Many are views, as above."""

    gates: Tensor  # (rows, 4 * cells): by the inputs of i, f, g and o.
    ifg: Tensor  # (rows, 3, cells)
    o: Tensor  # (rows, cells), as are the next two.
    cell: Tensor
    output: Tensor
    fed_back: Tensor  # (rows, cells + state_dim): what arrives from the round after.
    fed_back_cell: Tensor
    fed_back_state: Tensor
    previous_cell: Tensor  # These two are `fed_back` of the round before.
    previous_state: Tensor
    zeroing_limit: Tensor  # (rows, 1): the truncation's limit on the norm of `fed_back`.


_RowsT = TypeVar("_RowsT", _Activations, _Gains, _Derivatives)


def _rounds(all_rows: _RowsT, round_size: int) -> list[_RowsT]:
    """Split each tensor into rounds of `round_size` rows, and return each round's views."""
    views = [torch.split(tensor, round_size) for tensor in all_rows]
    return [type(all_rows)._make(tensors) for tensors in zip(*views, strict=True)]


class _LstmSequence(torch.autograd.Function):
    """The whole recurrence, with back-propagation through time written out."""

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
        _forward_rounds(wiring, _rounds(values, round_size), peepholes, has_masks=masks is not None)

        results = [values.cell, values.output]
        if wiring.projection is not None and known_projection is not None:
            # The columns that are not fed back could wait, and take one product for all rows.
            state_dim = wiring.feedback.shape[1]
            not_fed_back = product(
                values.output, wiring.projection[state_dim:].T, known_projection[:, state_dim:]
            )
            results.append(torch.cat([values.state, not_fed_back], dim=1))
        if wiring.is_trained:
            units = torch.cat([values.gates.view(rows, 4, -1), values.tanh_cell[:, None]], dim=1)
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
        units, previous_cell, cell, masks, peepholes = ctx.saved_tensors
        _, _, _, needs_masks, _ = ctx.needs_input_grad
        frames, sequences, cells = d_cell.shape
        rows = frames * sequences
        previous_cell = previous_cell * wiring.truncation.options.scale

        # Start from all that reaches a row other than through the recurrence.
        d_units = repair_terms(units, wiring.cell.is_sigmoid, ctx.repair_strength)
        d_output = d_output.reshape(rows, cells).clone()
        if wiring.projection is not None and d_projected is not None:
            d_projected = d_projected.reshape(rows, -1).clone()
            product(d_projected, wiring.projection, d_output, d_output)
        d = _start_derivatives(wiring, d_units, d_cell, d_output, peepholes)

        gains = _gains(wiring, units, previous_cell, masks, peepholes)
        _backward_rounds(wiring, d, gains, round_size=wiring.lag * sequences)

        d_i, d_f, _ = d.ifg.unbind(1)
        d_peepholes = torch.stack(
            [(d_i * previous_cell).sum(0), (d_f * previous_cell).sum(0), (d.o * cell).sum(0)]
        )
        shape = (frames, sequences, -1)
        d_masks = None
        if needs_masks:
            i, f, g, o, tanh_cell = units.unbind(1)
            by_mask = [d.cell * i * g, d.cell * f * previous_cell, d.output * o * tanh_cell]
            d_masks = torch.stack([term.sum(1) for term in by_mask], dim=1).view(shape)
        if d_projected is not None:
            d_projected[:, : wiring.feedback.shape[1]] += d.fed_back_state
            d_projected = d_projected.view(shape)
        return None, d.gates.reshape(shape), d_projected, d_masks, d_peepholes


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
    gates = known_gates.clone()
    by_gate = gates.view(rows, 4, cells)
    i, f, g, o = by_gate.unbind(1)

    # These three start with a round of zeros, which stands for the time before the first frame.
    cell, output = gates.new_zeros(2, round_size + rows, cells)
    state = output
    if known_projection is not None:
        state_dim = wiring.feedback.shape[1]
        state = torch.cat([gates.new_zeros(round_size, state_dim), known_projection[:, :state_dim]])

    return _Activations(
        gates=gates,
        i_and_f=by_gate[:, :2],
        i=i,
        f=f,
        g=g,
        o=o,
        previous_cell=cell[:rows],
        cell=cell[round_size:],
        tanh_cell=gates.new_empty(rows, cells),
        output=output[round_size:],
        previous_state=state[:rows],
        state=state[round_size:],
        masks=by_gate if masks is None else masks,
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


def _gains(
    wiring: LstmWiring,
    units: Tensor,
    previous_cell: Tensor,
    masks: Tensor | None,
    peepholes: Tensor,
) -> _Gains:
    """Return the partial derivatives for `units`, (rows, 5, cells), and a scaled previous cell."""
    i, f, g, o, tanh_cell = units.unbind(1)
    w_i, w_f, w_o = peepholes.unbind()

    # In c = i g + f previous and m = o tanh(c), each unit is multiplied by one partner.
    partners = (g, previous_cell, i, tanh_cell, o)
    by_unit = unit_slopes(units, wiring.cell.is_sigmoid)
    for gain, partner in zip(by_unit.unbind(1), partners, strict=True):
        gain.mul_(partner)
    if masks is not None:
        by_unit *= masks[:, _MASK_OF_UNIT]
        f = f * masks[:, 1]

    # The peepholes add paths: from the cell through o, and from the previous cell through i and f.
    cell_by_i, cell_by_f, _, output_by_o, output_by_cell = by_unit.unbind(1)
    output_by_cell.addcmul_(output_by_o, w_o)
    cell_by_previous = torch.addcmul(f, cell_by_i, w_i).addcmul_(cell_by_f, w_f)
    cell_by_previous.mul_(wiring.truncation.options.scale)
    return _Gains(by_unit[:, :3], output_by_o, output_by_cell, cell_by_previous)


def _start_derivatives(
    wiring: LstmWiring, d_units: Tensor, d_cell: Tensor, d_output: Tensor, peepholes: Tensor
) -> _Derivatives:
    """Lay out the derivatives, holding only the terms that do not pass through the recurrence.

    `d_units`, (rows, 5, cells), holds the terms of self-repair, and `d_output` is (rows, cells).
    Both are taken over. `d_cell` is (frames, sequences, cells).
    """
    rows, _, cells = d_units.shape
    sequences = d_cell.shape[1]
    round_size = wiring.lag * sequences
    w_i, w_f, w_o = peepholes.unbind()

    # The terms of self-repair pass through the peepholes too.
    d_i, d_f, _, d_o, d_c = d_units.unbind(1)
    d_c.addcmul_(d_o, w_o).add_(d_cell.reshape(rows, cells))
    # This ends with a round of zeros, which stands for the time after the last frame.
    d_previous = d_units.new_zeros(round_size + rows, cells + wiring.feedback.shape[1])
    through_peepholes = torch.addcmul(d_i * w_i, d_f, w_f)
    d_previous[:rows, :cells] = through_peepholes.mul_(wiring.truncation.options.scale)

    limits = wiring.truncation.zeroing_limits(wiring.frames, sequences, like=d_units)
    return _Derivatives(
        gates=d_units.view(rows, -1)[:, : 4 * cells],
        ifg=d_units[:, :3],
        o=d_o,
        cell=d_c,
        output=d_output,
        fed_back=d_previous[round_size:],
        fed_back_cell=d_previous[round_size:, :cells],
        fed_back_state=d_previous[round_size:, cells:],
        previous_cell=d_previous[:rows, :cells],
        previous_state=d_previous[:rows, cells:],
        zeroing_limit=limits.view(rows, 1),
    )


def _backward_rounds(
    wiring: LstmWiring, derivatives: _Derivatives, gains: _Gains, round_size: int
) -> None:
    """Complete the derivatives in place, from the last round to the first."""
    truncation = wiring.truncation
    feedback = wiring.feedback * truncation.options.scale
    to_state = None
    if wiring.projection is not None:
        to_state = wiring.projection[: feedback.shape[1]].contiguous()

    rounds = list(zip(_rounds(derivatives, round_size), _rounds(gains, round_size), strict=True))
    for d, gain in reversed(rounds):
        d.fed_back.mul_(truncation.limiting_factors(d.fed_back, d.zeroing_limit))
        if to_state is None:
            d.output.add_(d.fed_back_state)
        else:
            product(d.fed_back_state, to_state, d.output, d.output)
        d.o.addcmul_(d.output, gain.output_by_o)
        d.cell.add_(d.fed_back_cell).addcmul_(d.output, gain.output_by_cell)
        d.ifg.addcmul_(d.cell.unsqueeze(1), gain.cell_by_ifg)
        d.previous_cell.addcmul_(d.cell, gain.cell_by_previous)
        product(d.gates, feedback, d.previous_state, d.previous_state)
