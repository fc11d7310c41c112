"""The element-wise part of training an LSTM, as compiled loops for the CPU.

With torch's operations, it crosses the whole minibatch's activations about thirty times. These
loops take a row at a time, which stays in the cache. `lstm` has the equations and the five units.
Each inner loop writes one array, since the compiler does not vectorize one that writes many.
"""

from typing import NamedTuple

import numpy as np

from nnetbuild.arrays import Array
from nnetbuild.compiled import compiled, compiled_in_place


class Forward(NamedTuple):
    """What the forward pass used and found."""

    units: Array  # (rows, 5, cells)
    previous_cell: Array  # (rows, cells), not yet scaled.
    cell: Array
    masks: Array  # (rows, 3)
    peepholes: Array  # (3, cells)
    repair: Array  # (5, cells): the strength of self-repair.
    scale: float  # Of the truncation.


class Backward(NamedTuple):
    """The derivatives. The first two are given, and the others are filled in."""

    cell: Array  # (rows, cells): other than through the output and the recurrence.
    output: Array  # (rows, cells)
    gates: Array  # (rows, 4, cells)
    previous: Array  # (rows and a round more, cells and then the state): by what a row was fed.
    peepholes: Array  # (3, cells), which is added to.
    whole_cell: Array  # (cells,), to work in.


@compiled
def unit_sums(units: Array) -> Array:
    """Return the sums of rows, (rows, dim), and of their squares, as (2, dim)."""
    sums = np.zeros((2, units.shape[1]))
    values, squares = sums[0], sums[1]
    for row in units:
        for n in range(len(row)):
            values[n] += row[n]
            squares[n] += row[n] * row[n]
    return sums


@compiled_in_place
def backward_round(forward: Forward, d: Backward, start: int, end: int, round_size: int) -> None:
    """Fill in the derivatives of one round's rows, but for those by the previous state."""
    one = forward.units.dtype.type(1)
    scale = forward.scale
    cells = range(forward.cell.shape[1])
    w_i, w_f, w_o = forward.peepholes[0], forward.peepholes[1], forward.peepholes[2]
    d_w_i, d_w_f, d_w_o = d.peepholes[0], d.peepholes[1], d.peepholes[2]
    repair = forward.repair
    r_i, r_f, r_g, r_o, r_c = repair[0], repair[1], repair[2], repair[3], repair[4]
    d_c = d.whole_cell
    for row in range(start, end):
        units, d_gates = forward.units[row], d.gates[row]
        i, f, g, o, t = units[0], units[1], units[2], units[3], units[4]
        d_i, d_f, d_g, d_o = d_gates[0], d_gates[1], d_gates[2], d_gates[3]
        m_i, m_f, m_o = forward.masks[row, 0], forward.masks[row, 1], forward.masks[row, 2]
        c, previous = forward.cell[row], forward.previous_cell[row]
        d_m, given = d.output[row], d.cell[row]
        d_previous, fed_back = d.previous[row], d.previous[row + round_size]

        for n in cells:
            d_o[n] = m_o * d_m[n] * t[n] * o[n] * (one - o[n]) + r_o[n] * (o[n] + o[n] - one)
        for n in cells:
            d_c[n] = m_o * d_m[n] * o[n] * (one - t[n] * t[n]) + r_c[n] * t[n]
        for n in cells:
            d_c[n] += given[n] + fed_back[n] + d_o[n] * w_o[n]
        for n in cells:
            d_i[n] = m_i * d_c[n] * g[n] * i[n] * (one - i[n]) + r_i[n] * (i[n] + i[n] - one)
        for n in cells:
            slope = m_f * scale * previous[n] * f[n] * (one - f[n])
            d_f[n] = d_c[n] * slope + r_f[n] * (f[n] + f[n] - one)
        for n in cells:
            d_g[n] = m_i * d_c[n] * i[n] * (one - g[n] * g[n]) + r_g[n] * g[n]
        for n in cells:
            d_previous[n] = scale * (m_f * d_c[n] * f[n] + d_i[n] * w_i[n] + d_f[n] * w_f[n])
        for n in cells:
            d_w_i[n] += scale * d_i[n] * previous[n]
        for n in cells:
            d_w_f[n] += scale * d_f[n] * previous[n]
        for n in cells:
            d_w_o[n] += d_o[n] * c[n]
