"""Back-propagation through time for `lstm_sequence`, in compiled loops or in torch's operations."""

from typing import NamedTuple

import torch
from torch import Tensor

from nnetbuild.arrays import Array
from nnetbuild.bypass.conditions import suits_compiled_loops
from nnetbuild.native.product import product
from nnetbuild.nnet.components.lstm import repair_terms, unit_slopes
from nnetbuild.nnet.components.lstm_wiring import LstmWiring, in_rounds

_MASK_OF_UNIT = [0, 1, 0, 2, 2]  # Of the masks for i, f and o, the one on each unit's path.


class Saved(NamedTuple):
    """What the forward pass leaves."""

    units: Tensor  # (rows, 5, cells)
    previous_cell: Tensor  # (rows, cells), not yet scaled.
    cell: Tensor
    masks: Tensor | None  # (rows, 3, 1)
    peepholes: Tensor
    repair_strength: Tensor


class Gradients(NamedTuple):
    """What the backward pass finds."""

    gates: Tensor  # (rows, 4 * cells)
    fed_back_state: Tensor  # (rows, state_dim): by the state, through the recurrence.
    peepholes: Tensor
    masks: Tensor | None = None  # (rows, 3)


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


class _Recurrence:
    """The steps of a round that lead from one round to the one before."""

    def __init__(self, wiring: LstmWiring) -> None:
        self._truncation = wiring.truncation
        self._feedback = wiring.feedback * wiring.truncation.options.scale
        self._to_state = None
        if wiring.projection is not None:
            self._to_state = wiring.projection[: wiring.feedback.shape[1]].contiguous()

    def arrive(self, fed_back: Tensor, its_state: Tensor, limit: Tensor, d_output: Tensor) -> None:
        """Truncate what comes from the round after, and add its state's part to `d_output`."""
        fed_back.mul_(self._truncation.limiting_factors(fed_back, limit))
        if self._to_state is None:
            d_output.add_(its_state)
        else:
            product(its_state, self._to_state, d_output, d_output)

    def pass_on(self, d_gates: Tensor, d_previous_state: Tensor) -> None:
        """Set the derivative by the state that the gates were fed."""
        product(d_gates, self._feedback, out=d_previous_state)


def through_time(
    wiring: LstmWiring, saved: Saved, d_cell: Tensor, d_output: Tensor, *, needs_masks: bool
) -> Gradients:
    """Return the gradients, given the derivatives that do not pass through the recurrence.

    `d_cell` is (frames, sequences, cells). `d_output` is (rows, cells), and is taken over.
    """
    tensors = (tensor for tensor in (*saved, d_cell, d_output) if tensor is not None)
    if not needs_masks and suits_compiled_loops(*tensors):
        return _in_loops(wiring, saved, d_cell, d_output)

    units, previous_cell, cell, masks, peepholes, repair_strength = saved
    previous_cell = previous_cell * wiring.truncation.options.scale
    d_units = repair_terms(units, wiring.cell.is_sigmoid, repair_strength)
    d = _start_derivatives(wiring, d_units, d_cell, d_output, peepholes)
    gains = _gains(wiring, units, previous_cell, masks, peepholes)
    _backward_rounds(wiring, d, gains, round_size=wiring.lag * d_cell.shape[1])

    d_i, d_f, _ = d.ifg.unbind(1)
    d_peepholes = torch.stack(
        [(d_i * previous_cell).sum(0), (d_f * previous_cell).sum(0), (d.o * cell).sum(0)]
    )
    d_masks = None
    if needs_masks:
        i, f, g, o, tanh_cell = units.unbind(1)
        by_mask = [d.cell * i * g, d.cell * f * previous_cell, d.output * o * tanh_cell]
        d_masks = torch.stack([term.sum(1) for term in by_mask], dim=1)
    return Gradients(d.gates, d.fed_back_state, d_peepholes, d_masks)


def _in_loops(wiring: LstmWiring, saved: Saved, d_cell: Tensor, d_output: Tensor) -> Gradients:
    from nnetbuild.nnet.components import lstm_loops  # Only training waits for the compiler.

    rows, cells = d_output.shape
    sequences = d_cell.shape[1]
    round_size = wiring.lag * sequences
    d_gates = d_output.new_empty(rows, 4, cells)
    # This ends with a round of zeros, which stands for the time after the last frame.
    d_previous = d_output.new_empty(rows + round_size, cells + wiring.feedback.shape[1])
    d_previous[rows:] = 0
    d_peepholes = torch.zeros_like(saved.peepholes)

    masks = d_output.new_ones(rows, 3) if saved.masks is None else saved.masks.view(rows, 3)
    repair = saved.repair_strength.expand(-1, cells)
    used = saved.units, saved.previous_cell, saved.cell, masks, saved.peepholes, repair
    scale = d_output.numpy().dtype.type(wiring.truncation.options.scale)
    forward = lstm_loops.Forward._make([*map(_as_array, used), scale])
    filled = (
        d_cell.flatten(0, 1),
        d_output,
        d_gates,
        d_previous,
        d_peepholes,
        d_cell.new_empty(cells),
    )
    backward = lstm_loops.Backward._make(map(_as_array, filled))

    recurrence = _Recurrence(wiring)
    limits = wiring.truncation.zeroing_limits(wiring.frames, sequences, like=d_output).view(rows, 1)
    fed_back = d_previous[round_size:]
    for start in reversed(range(0, rows, round_size)):
        now = slice(start, min(start + round_size, rows))
        recurrence.arrive(fed_back[now], fed_back[now, cells:], limits[now], d_output[now])
        lstm_loops.backward_round(forward, backward, now.start, now.stop, round_size)
        recurrence.pass_on(d_gates[now].flatten(1), d_previous[now, cells:])
    return Gradients(d_gates.flatten(1), fed_back[:, cells:], d_peepholes)


def _as_array(tensor: Tensor) -> Array:
    return tensor.detach().contiguous().numpy()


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
    recurrence = _Recurrence(wiring)
    rounds = zip(in_rounds(derivatives, round_size), in_rounds(gains, round_size), strict=True)
    for d, gain in reversed(list(rounds)):
        recurrence.arrive(d.fed_back, d.fed_back_state, d.zeroing_limit, d.output)
        d.o.addcmul_(d.output, gain.output_by_o)
        d.cell.add_(d.fed_back_cell).addcmul_(d.output, gain.output_by_cell)
        d.ifg.addcmul_(d.cell.unsqueeze(1), gain.cell_by_ifg)
        d.previous_cell.addcmul_(d.cell, gain.cell_by_previous)
        recurrence.pass_on(d.gates, d.previous_state)
